/* The simulated host's meminfo. As on GB10, no field names the driver's memory. */
#include "common.h"

#include <fcntl.h>
#include <string.h>
#include <unistd.h>

/* Lines of this length keep each number inside one cache line, so that a racing reader never sees half of one. */
#define LINE_BYTES 32
#define MAX_LINES 64
#define UNIT " kB\n"
#define VMALLOC_TOTAL_BYTES (1ULL << 45)
#define HUGE_PAGE_BYTES (2 << 20)
/* Writers lock the byte of the state file after those of the slots. The holder may be a stopped process,
 * so the wait is short. */
#define WRITER_BYTE MAX_SLOTS
#define WRITER_TRIES 200
#define WRITER_PAUSE_US 100

struct field {
    const char *name;
    uint64_t bytes;
};

/* Format a line by hand, because this runs on every call and printf would be most of its cost. */
static void format_line(char *line, const struct field *field)
{
    char *unit = line + LINE_BYTES - strlen(UNIT);
    memset(line, ' ', LINE_BYTES);
    memcpy(line, field->name, strlen(field->name));
    memcpy(unit, UNIT, strlen(UNIT));

    char *digit = unit;
    uint64_t kib = field->bytes / 1024;
    do {
        digit--;
        *digit = '0' + kib % 10;
        kib /= 10;
    } while (kib);
}

/* Format the whole file, and return its length. This also notes a new peak. */
static size_t format_meminfo(struct state *state, char *text)
{
    const struct config *host = &state->config;
    uint64_t taken = 0;
    uint64_t shared = state->other[OTHER_TMPFS];
    for (int kind = 0; kind < OTHERS; kind++)
        taken += state->other[kind];
    for (int index = 0; index < state->slots_touched; index++) {
        taken += state->slots[index].host_bytes;
        shared += state->slots[index].shared_bytes;
    }
    sim_raise_to_at_least(&state->most_taken, taken);

    /* What is in use at the start is half anonymous, a tenth the kernel's and otherwise unexplained. */
    uint64_t used_at_start = host->host_total - host->host_available;
    uint64_t slab = used_at_start / 16;
    uint64_t stacks = used_at_start / 128;
    uint64_t page_tables = used_at_start / 32;
    uint64_t anonymous = used_at_start / 2 + min_u64(state->other[OTHER_ANONYMOUS], host->host_available);

    uint64_t available = saturating_sub(host->host_available, taken);
    uint64_t cache = min_u64(host->host_cache, available);
    uint64_t free_bytes = available - cache;
    const struct field fields[] = {
        {"MemTotal:", host->host_total},
        {"MemFree:", free_bytes},
        {"MemAvailable:", available},
        {"Buffers:", 0},
        {"Cached:", cache + shared},
        {"SwapCached:", 0},
        {"Active:", anonymous},
        {"Inactive:", cache + shared},
        {"Active(anon):", anonymous},
        {"Inactive(anon):", shared},
        {"Active(file):", 0},
        {"Inactive(file):", cache},
        {"Unevictable:", 0},
        {"Mlocked:", 0},
        {"SwapTotal:", host->host_swap},
        {"SwapFree:", host->host_swap},
        {"Zswap:", 0},
        {"Zswapped:", 0},
        {"Dirty:", 0},
        {"Writeback:", 0},
        {"AnonPages:", anonymous},
        {"Mapped:", 0},
        {"Shmem:", shared},
        {"KReclaimable:", 0},
        {"Slab:", slab},
        {"SReclaimable:", 0},
        {"SUnreclaim:", slab},
        {"KernelStack:", stacks},
        {"PageTables:", page_tables},
        {"SecPageTables:", 0},
        {"NFS_Unstable:", 0},
        {"Bounce:", 0},
        {"WritebackTmp:", 0},
        {"CommitLimit:", host->host_total / 2 + host->host_swap},
        {"Committed_AS:", anonymous},
        {"VmallocTotal:", VMALLOC_TOTAL_BYTES},
        {"VmallocUsed:", stacks},
        {"VmallocChunk:", 0},
        {"Percpu:", 0},
        {"AnonHugePages:", 0},
        {"ShmemHugePages:", 0},
        {"FileHugePages:", 0},
        {"CmaTotal:", 0},
        {"CmaFree:", min_u64(host->host_cma, free_bytes)},
        {"Hugepagesize:", HUGE_PAGE_BYTES},
        {"Hugetlb:", state->other[OTHER_HUGE_PAGES]},
    };
    _Static_assert(LENGTH(fields) <= MAX_LINES, "the caller's buffer is too small");
    for (size_t i = 0; i < LENGTH(fields); i++)
        format_line(text + i * LINE_BYTES, &fields[i]);
    return LENGTH(fields) * LINE_BYTES;
}

/* Try for the lock that keeps an older meminfo from being written over a newer one. */
static void try_writer_lock(struct sim *sim)
{
    for (int attempt = 0; attempt < WRITER_TRIES; attempt++) {
        if (sim_lock_byte(sim->state_fd, F_SETLK, F_WRLCK, WRITER_BYTE))
            return;
        usleep(WRITER_PAUSE_US);
    }
}

void sim_publish_meminfo(struct sim *sim)
{
    struct state *state = sim->state;
    if (!state->config.host_total)
        return;
    state->generation++;
    try_writer_lock(sim);
    /* Another writer may have gone ahead without the lock. If so, write again, in case this text was the older. */
    char text[MAX_LINES * LINE_BYTES];
    uint64_t generation;
    do {
        generation = state->generation;
        size_t length = format_meminfo(state, text);
        if (pwrite(sim->meminfo_fd, text, length, 0) <= 0)
            break;
    } while (generation != state->generation);
    sim_lock_byte(sim->state_fd, F_SETLK, F_UNLCK, WRITER_BYTE);
}
