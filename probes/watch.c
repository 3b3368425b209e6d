// SPDX-License-Identifier: MIT OR GPL-2.0-only
/*
 * The leak watch reports each allocation and free in one process, with the stack of that moment.
 * It only reads, and is attached only while a watch lasts. watchdogd/daemon/leaks/probes.py mirrors the structs.
 */

#include "helpers.h"

/* The verifier needs a bound on each loop. */
#define MAX_THREADS 256
#define PYTHON_FRAMES 128
#define FRAME_WORDS 16 /* the fields that are read lie within this many words of a frame's start */
#define NATIVE_CHUNKS 16
#define CHUNK_WORDS 64
#define CHUNK_BYTES (8 * CHUNK_WORDS)
#define MAX_STACK_DEPTH_BYTES (2 << 20) /* how far below its thread's descriptor a stack pointer may be */
#define AUTOGRAD_NAME 0x676f7475615f7470ULL /* "pt_autog", with which the names of torch's backward threads begin */
#define NATIVE_STACK_BIT (1ULL << 63) /* keeps a native stack's `caller` from being 0 */
#define TID_SHIFT 42 /* a thread's id has 22 bits */

/* The attach cookie: which function fired. */
enum { TENSOR, ALLOC, ALLOC_PITCH, MAP_RANGE, FREE, UNMAP_RANGE };

/* The watched process, and the layout of its Python. */
struct target {
	u64 pid;
	u64 lost;
	u64 thread_list; /* where the interpreter keeps its newest thread state, or 0 with no Python */
	u64 main_thread;
	u64 last_thread; /* the last one that allocated */
	/* Offsets in a thread state, in bytes */
	u64 next;
	u64 thread_id;
	u64 frame;
	u64 inner_frame; /* if `frame` leads to a pointer to the frame, that pointer's offset plus 1, or else 0 */
	/* Offsets in a frame, in words */
	u64 back;
	u64 code;
	u64 position;
};

struct event {
	u64 time_ns;
	u64 address;
	u64 stack; /* its id */
	s64 size; /* not positive for a free */
	u64 is_tensor;
};

struct stack {
	u64 id; /* odd for a Python stack, and even for a native one */
	u64 caller; /* 0 for a Python stack */
	u64 words[]; /* pairs of a code object and a position in it, or the top of the native stack */
};

DECLARE_MAP(target)
DECLARE_MAP(pending)
DECLARE_MAP(seen)
DECLARE_MAP(events)
DECLARE_MAP(stacks)

/* Find the target, or return 0 if the probe has fired in another process. */
INLINE struct target *find_target(void)
{
	u32 zero = 0;
	struct target *target = map_find(MAP(target), &zero);

	if (!target || target->pid != own_pid())
		return 0;
	return target;
}

/* Return all ones if 0 <= distance < nearest, or else 0. Having no branch keeps the verifier's work small. */
INLINE u64 mask_if_nearer(u64 distance, u64 nearest)
{
	u64 mask = (distance - nearest) & ~distance;

	opaque(mask);
	mask = (s64)mask >> 63;
	opaque(mask);
	return mask;
}

/* Return `chosen` if the mask is all ones, and `other` if it is 0. */
INLINE u64 choose_by_mask(u64 mask, u64 chosen, u64 other)
{
	return other ^ ((other ^ chosen) & mask);
}

/*
 * Find the running thread's Python thread state. Allocators run without the GIL, so the thread is known by its stack,
 * at whose top glibc keeps its descriptor. Small stacks lie close together, so the nearest descriptor above sp wins.
 */
INLINE u64 find_thread_state(struct target *target, u64 sp)
{
	u64 nearest_distance = MAX_STACK_DEPTH_BYTES;
	u64 nearest_state = 0;

	if (own_tid() == own_pid())
		return target->main_thread;

	u64 state = user_word(target->thread_list);

	for (int i = 0; i < MAX_THREADS && state; i++) {
		u64 descriptor = user_word(state + target->thread_id);
		u64 distance = descriptor - sp;
		u64 is_nearer = mask_if_nearer(distance, nearest_distance);

		nearest_distance = choose_by_mask(is_nearer, distance, nearest_distance);
		nearest_state = choose_by_mask(is_nearer, state, nearest_state);
		state = user_word(state + target->next);
	}
	return nearest_state;
}

INLINE u64 top_frame(struct target *target, u64 thread_state)
{
	if (!thread_state)
		return 0;

	u64 frame = user_word(thread_state + target->frame);

	if (frame && target->inner_frame)
		return user_word(frame + target->inner_frame - 1);
	return frame;
}

/* Bound an offset at each use, since older verifiers lose the bounds of a value that was spilled. */
#define within_frame(word) (*(volatile u64 *)&(word) % FRAME_WORDS)

/* Return an odd hash of a Python stack. If `copy` is given, write the frames there, and 0 after the last. */
INLINE u64 walk_frames(struct target *target, u64 frame, u64 *copy)
{
	u64 words[FRAME_WORDS] = {};
	u64 hash = 0;

	for (int i = 0; i < PYTHON_FRAMES; i++) {
		/* The position is the last of the fields that are read. */
		int ended = !frame || read_user(words, 8 * (within_frame(target->position) + 1), frame) != 0;
		u64 code = words[within_frame(target->code)];
		u64 position = words[within_frame(target->position)];

		if (copy)
			copy[2 * i] = ended ? 0 : code;
		if (ended)
			break;
		/* Python 3.10 has a 32-bit index there, and other fields beside it. */
		if (copy)
			copy[2 * i + 1] = (u32)position;
		hash ^= hash >> 29;
		hash ^= code ^ (position << 32);
		hash *= GOLDEN_RATIO;
		frame = words[within_frame(target->back)];
	}
	return hash | 1;
}

/* Return the id of the thread's Python stack, or 0 if it has none. Each stack is sent to the daemon once. */
INLINE u64 capture_python_stack(struct target *target, u64 sp)
{
	u64 thread_state = find_thread_state(target, sp);
	u64 frame = top_frame(target, thread_state);
	u64 name[2] = {};

	thread_name(name, sizeof(name));
	if (name[0] == AUTOGRAD_NAME) {
		/* This thread works for the one that waits in backward(). */
		if (!frame)
			frame = top_frame(target, target->last_thread);
	} else if (frame) {
		target->last_thread = thread_state;
	}
	if (!frame)
		return 0;

	u64 id = walk_frames(target, frame, 0);

	if (map_find(MAP(seen), &id))
		return id;

	struct stack *stack = ring_reserve(MAP(stacks), sizeof(*stack) + PYTHON_FRAMES * 2 * sizeof(u64), 0);

	if (!stack)
		return id;
	stack->id = id;
	stack->caller = 0;
	walk_frames(target, frame, stack->words);
	ring_submit(stack, RING_QUIET);
	map_put(MAP(seen), &id, &id, PUT_ANY);
	return id;
}

/* Send the top of the stack for the daemon to scan, since few programs keep frame pointers. Returns its id, or 0. */
INLINE u64 capture_native_stack(u64 *regs)
{
	struct stack *stack = ring_reserve(MAP(stacks), sizeof(*stack) + NATIVE_CHUNKS * CHUNK_BYTES, 0);
	u64 unique = now_ns() ^ (pid_and_tid() << TID_SHIFT);
	u64 id = unique << 1;

	if (!stack)
		return 0;
	stack->id = id;
	stack->caller = CALLER(regs) | NATIVE_STACK_BIT;
	/* Read in pieces, since the stack may end sooner. */
	for (int i = 0; i < NATIVE_CHUNKS; i++)
		read_user(&stack->words[CHUNK_WORDS * i], CHUNK_BYTES, regs[R_SP] + RETURN_POPS + CHUNK_BYTES * i);
	ring_submit(stack, RING_QUIET);
	return id;
}

INLINE void send_event(struct target *target, struct event *event)
{
	event->time_ns = now_ns();
	if (ring_put(MAP(events), event, sizeof(*event), RING_QUIET) != 0)
		target->lost = 1;
}

PROGRAM("uprobe", on_enter)
{
	use_own_stack();

	struct target *target = find_target();
	u64 op = attach_cookie(ctx);
	u32 tid = own_tid();
	struct event event = { .address = ctx[R_ARG1], .size = ctx[R_ARG2], .is_tensor = op == TENSOR };

	if (!target)
		return 0;
	if (op == ALLOC_PITCH)
		event.size = ctx[R_ARG3] * ctx[R_ARG4];
	else if (op == FREE)
		event.size = 0;
	else if (op == UNMAP_RANGE)
		event.size = -event.size;

	if (event.size > 0) {
		if (target->thread_list)
			event.stack = capture_python_stack(target, ctx[R_SP]);
		if (!event.stack)
			event.stack = capture_native_stack(ctx);
	}
	if (op == ALLOC || op == ALLOC_PITCH)
		map_put(MAP(pending), &tid, &event, PUT_ANY); /* the address is known only when the call returns */
	else
		send_event(target, &event);
	return 0;
}

PROGRAM("uretprobe", on_return)
{
	use_own_stack();

	struct target *target = find_target();
	u32 tid = own_tid();
	struct event *event = map_find(MAP(pending), &tid);

	if (!target || !event || event->size <= 0)
		return 0;

	u32 error = ctx[R_RESULT];

	if (!error) {
		event->address = user_word(event->address);
		send_event(target, event);
	}
	event->size = 0; /* no longer pending */
	return 0;
}
