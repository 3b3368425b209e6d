// SPDX-License-Identifier: MIT OR GPL-2.0-only
/* Helpers and registers. No kernel struct and no global variable, so both loaders can build it. */

#define map_find ((void *(*)(void *, const void *))1)
#define map_put ((long (*)(void *, const void *, const void *, u64))2)
#define map_remove ((long (*)(void *, const void *))3)
#define now_ns ((u64 (*)(void))5)
#define tail_call ((long (*)(void))12)
#define pid_and_tid ((u64 (*)(void))14)
#define uid_and_gid ((u64 (*)(void))15)
#define thread_name ((long (*)(void *, u32))16)
#define cgroup_id ((u64 (*)(void))80)
#define read_user ((long (*)(void *, u32, u64))112)
#define ring_put ((long (*)(void *, void *, u64, u64))130)
#define ring_reserve ((void *(*)(void *, u64, u64))131)
#define ring_submit ((void (*)(void *, u64))132)
#define current_task ((void *(*)(void))158)
#define attach_cookie ((u64 (*)(void *))174)
#define loop ((long (*)(u32, void *, void *, u64))181)
#define read_task ((long (*)(void *, u32, u64, void *, u64))191)

#define PUT_ANY 0
#define PUT_NEW 1
#define RING_QUIET 1
#define RING_WAKE 2
#define KILL_SIGNAL 9
#define OUT_OF_MEMORY 2
#define GOLDEN_RATIO 0x9e3779b97f4a7c15ULL /* 2^64 / phi. A product with it mixes every bit into the top ones. */
#define MOST_LOOPS (1 << 23) /* the kernel's limit */

/* Keeps clang from replacing a check with an equivalent that the verifier cannot follow. */
#define opaque(value) asm volatile("" : "+r"(value))
#define add(place, amount) __sync_fetch_and_add(&(place), (amount))
#define replace(place, old, new) (__sync_val_compare_and_swap(&(place), (old), (new)) == (old))
#define read_once(place) (*(volatile typeof(place) *)&(place))

/* Call step(index, state) until it returns 1. */
#define REPEAT(step, state) loop(MOST_LOOPS, STEP_POINTER(step), state, 0)

/*
 * From Linux 6.13 the JIT may keep a program's stack in one place for each CPU. A uprobe's program can be preempted,
 * so another thread's run then overwrites its pointers, and the kernel oopses. A program with a tail call is never
 * given such a stack. The verifier sees that this one cannot be reached, and removes it.
 */
#define use_own_stack() \
	do { \
		u64 never = 0; \
		opaque(never); \
		if (never) \
			tail_call(); \
	} while (0)

/* Word indices into the registers that a uprobe is given. */
#ifdef ARCH_x86_64
enum { R_ARG1 = 14, R_ARG2 = 13, R_ARG3 = 12, R_ARG4 = 11, R_RESULT = 10, R_IP = 16, R_SP = 19 };
#define RETURN_POPS 8
#define CALLER(regs) user_word((regs)[R_SP])
#else
enum { R_ARG1, R_ARG2, R_ARG3, R_ARG4, R_RESULT = 0, R_LINK = 30, R_SP = 31, R_IP = 32 };
#define RETURN_POPS 0
#define CALLER(regs) ((regs)[R_LINK])
#endif

INLINE u64 user_word(u64 address)
{
	u64 word = 0;

	read_user(&word, sizeof(word), address);
	return word;
}
