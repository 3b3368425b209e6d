/* Ways to write an export of two arguments. Those named stub_* lead to allocate(). No other is a stub. */
#define HIDDEN __attribute__((visibility("hidden")))
#define SHUT_DOWN (state == 0x321cba00)
#define SHAPE(name) int name(void **out, unsigned long size)

typedef int function(void **, unsigned long);
struct table {
    long padding[5000];
    function *allocate;
};
struct error {
    int code;
    const char *name, *text;
};

HIDDEN unsigned state, calls;
HIDDEN struct error errors[100];
/* Another library's, so that no compiler knows what they do. */
void report(const char *call, const char *error, int code);
void adjust(int *result);
int elsewhere(void **out, unsigned long size);

HIDDEN __attribute__((noinline)) SHAPE(allocate)
{
    return elsewhere(out, size + calls++);
}

HIDDEN __attribute__((noinline)) int allocate_with(void **out, unsigned long size, int flags)
{
    return elsewhere(out, size + flags + calls++);
}

HIDDEN function *slot = allocate, *other_slot = elsewhere, *late_slot;
HIDDEN struct table table = {.allocate = allocate}, *current_table = &table;
struct table exported_table = {.allocate = allocate};

SHAPE(stub_marker) { return SHUT_DOWN ? 4 : slot(out, size); }
SHAPE(stub_bare) { return slot(out, size); }
SHAPE(stub_direct) { return SHUT_DOWN ? 4 : allocate(out, size); }
SHAPE(stub_table) { return table.allocate(out, size); }
SHAPE(stub_table_pointer) { return SHUT_DOWN ? 4 : current_table->allocate(out, size); }
SHAPE(stub_got) { return SHUT_DOWN ? 4 : exported_table.allocate(out, size); }
SHAPE(stub_atomic) { return __atomic_load_n(&state, __ATOMIC_ACQUIRE) & 8 ? 4 : slot(out, size); }
SHAPE(stub_checks_arguments) { return out && size ? slot(out, size) : 1; }

SHAPE(stub_reports_errors)
{
    if (SHUT_DOWN)
        return 4;
    int result = slot(out, size);
    if (result)
        report("call", 0, result);
    return result;
}

/* As drivers 575 and 590 do on x86-64. */
SHAPE(stub_looks_up_errors)
{
    int result = SHUT_DOWN ? 4 : slot(out, size);
    if (result == 0 || result == 600 || result == 3 || result == 4)
        return result;
    const char *name = "unknown";
    for (unsigned low = 0, high = 99; low <= high;) {
        unsigned middle = (low + high) / 2;
        if ((unsigned)result < (unsigned)errors[middle].code) {
            high = middle - 1;
        } else if ((unsigned)result > (unsigned)errors[middle].code) {
            low = middle + 1;
        } else {
            name = errors[middle].name;
            break;
        }
    }
    report("call", name, result);
    return result;
}

SHAPE(rounds_size) { return slot(out, (size + 511) & ~511ul); }
SHAPE(pads_size) { return slot(out, size + 64); }
SHAPE(truncates_size) { return slot(out, (unsigned)size); }
SHAPE(swaps_arguments) { return slot((void **)size, (unsigned long)out); }
SHAPE(adds_argument) { return allocate_with(out, size, 1); }
SHAPE(has_two_targets) { return size > 4096 ? slot(out, size) : allocate(out, size); }
SHAPE(leaves_library) { return other_slot(out, size); }
SHAPE(is_bound_late) { return late_slot(out, size); }
SHAPE(changes_result) { return slot(out, size) ? 999 : 0; }
SHAPE(drops_result) { slot(out, size); return 0; }
SHAPE(retries) { return slot(out, size) ? slot(out, size) : 0; }
SHAPE(stores_first) { calls++; return slot(out, size); }
SHAPE(calls_first) { report("call", 0, 0); return slot(out, size); }
SHAPE(lends_result) { int result = slot(out, size); adjust(&result); return result; }
SHAPE(takes_too_long) { __asm__ volatile(".rept 1000; nop; .endr"); return slot(out, size); }
SHAPE(never_ends) { for (;;) __asm__ volatile(""); }

SHAPE(serves_small_sizes_itself)
{
    if (size >= 64)
        return slot(out, size);
    *out = &calls;
    return 0;
}

SHAPE(works_after_success)
{
    int result = slot(out, size);
    if (!result)
        *out = (char *)*out + 16;
    return result;
}

/* The rest bear CUDA's names, and show what their neighbours do to the choice of a probe point. */
int cuMemHostAlloc(void **out, unsigned long size, int flags) { return allocate_with(out, size, flags); }
SHAPE(cuMemAllocHost_v2) { return allocate_with(out, size, 0); }
SHAPE(cuMemAlloc_v2) { return slot(out, size); }
