// SPDX-License-Identifier: MIT OR GPL-2.0-only
/* BPF helpers and registers. The probes use no kernel struct and no global variable, so both loaders can build them. */

/* Each number is the helper's in <linux/bpf.h>. The names differ from the kernel's, which BCC declares itself. */
#define map_find ((void *(*)(void *, const void *))1)
#define map_put ((long (*)(void *, const void *, const void *, u64))2)
#define map_remove ((long (*)(void *, const void *))3)
#define now_ns ((u64 (*)(void))5)
#define tail_call ((long (*)(void))12)
#define pid_and_tid ((u64 (*)(void))14)
#define uid_and_gid ((u64 (*)(void))15)
#define thread_name ((long (*)(void *, u32))16)
#define cgroup_id ((u64 (*)(void))80)
/* This never waits for a page. bpf_copy_from_user() is quicker, but a job that stalls it blocks every detach. */
#define read_user ((long (*)(void *, u32, u64))112)
#define now_ticks ((u64 (*)(void))118) /* jiffies, which cost one load */
#define ring_put ((long (*)(void *, void *, u64, u64))130)
#define ring_reserve ((void *(*)(void *, u64, u64))131)
#define ring_submit ((void (*)(void *, u64))132)
#define current_task ((void *(*)(void))158)
#define attach_cookie ((u64 (*)(void *))174)
#define loop ((long (*)(u32, void *, void *, u64))181)
#define read_task ((long (*)(void *, u32, u64, void *, u64))191)

#define PUT_ANY 0
#define PUT_NEW 1 /* fail if the key exists */
#define RING_QUIET 1 /* do not wake the reader */
#define RING_WAKE 2
#define KILL_SIGNAL 9
#define OUT_OF_MEMORY 2 /* CUDA_ERROR_OUT_OF_MEMORY */
#define GOLDEN_RATIO 0x9e3779b97f4a7c15ULL /* 2^64 / phi. A product with it mixes every bit into the top ones. */
#define MAX_LOOPS (1 << 23) /* the kernel's limit for one bpf_loop() */

/* Hide a value from clang, which might otherwise replace a check with one that the verifier cannot follow. */
#define opaque(value) asm volatile("" : "+r"(value))
/* Keep clang from moving any access to memory past this point. */
#define keep_order() asm volatile("" ::: "memory")
/* Add atomically, and give the old value. */
#define add(place, amount) __sync_fetch_and_add(&(place), (amount))
/* Compare and swap, and tell whether the swap was made. */
#define replace(place, old, new) (__sync_val_compare_and_swap(&(place), (old), (new)) == (old))
#define read_once(place) (*(volatile typeof(place) *)&(place))

/* Call step(index, state) until it returns STOP_LOOP. Gives the number of calls. */
#define REPEAT(step, state) loop(MAX_LOOPS, STEP_POINTER(step), state, 0)
#define CONTINUE_LOOP 0
#define STOP_LOOP 1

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

/* Word indices into the registers that a uprobe is given. A return pops RETURN_POPS bytes from the stack. */
#ifdef ARCH_x86_64
enum { R_ARG1 = 14, R_ARG2 = 13, R_ARG3 = 12, R_ARG4 = 11, R_RESULT = 10, R_IP = 16, R_SP = 19 };
#define RETURN_POPS 8
#define CALLER(regs) user_word((regs)[R_SP])
#else
enum { R_ARG1, R_ARG2, R_ARG3, R_ARG4, R_RESULT = 0, R_LINK = 30, R_SP = 31, R_IP = 32 };
#define RETURN_POPS 0
#define CALLER(regs) ((regs)[R_LINK])
#endif

/* Read a word before all that follows. x86-64 keeps that order by itself, and aarch64 for an atomic instruction. */
INLINE u64 load_acquire(u64 *word)
{
#ifdef ARCH_x86_64
	u64 value = read_once(*word);

	keep_order();
	return value;
#else
	return add(*word, 0);
#endif
}

/* Write a word after all that came before. */
INLINE void store_release(u64 *word, u64 value)
{
#ifdef ARCH_x86_64
	keep_order();
	*(volatile u64 *)word = value;
#else
	__sync_lock_test_and_set(word, value); /* BPF's xchg, which is fully ordered */
#endif
}

/* Read 8 bytes of the probed process's memory. Returns 0 if they cannot be read. */
INLINE u64 user_word(u64 address)
{
	u64 word = 0;

	read_user(&word, sizeof(word), address);
	return word;
}

INLINE u32 own_pid(void)
{
	return pid_and_tid() >> 32;
}

INLINE u32 own_tid(void)
{
	return pid_and_tid();
}

INLINE u64 smaller(u64 one, u64 other)
{
	return one < other ? one : other;
}

/* Limit a signed amount to the range from 0 to `most`. */
INLINE u64 from_zero_to(s64 amount, u64 most)
{
	if (amount <= 0)
		return 0;
	return smaller(amount, most);
}
