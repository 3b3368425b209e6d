// SPDX-License-Identifier: MIT OR GPL-2.0-only
/*
 * The leak watch: tells of each allocation and free in one process, with the stack of that moment.
 * It only reads, and is attached only for the watch. watchdogd/daemon/leaks/probes.py mirrors the structs.
 */

#include "helpers.h"

#define MOST_THREADS 256
#define PYTHON_FRAMES 128
#define FRAME_WORDS 16
#define NATIVE_CHUNKS 16
#define NEAR_ITS_DESCRIPTOR (2 << 20)
#define AUTOGRAD_NAME 0x676f7475615f7470ULL /* "pt_autog" */

enum { TENSOR, ALLOC, ALLOC_PITCH, MAP_RANGE, FREE, UNMAP_RANGE };

struct target {
	u64 pid;
	u64 lost;
	u64 thread_list; /* where the interpreter keeps its newest thread state, or 0 with no Python */
	u64 main_thread;
	u64 last_thread; /* the last one that allocated */
	u64 next, thread_id, frame, inner_frame; /* offsets in a thread state. The last is 1 more, or 0 for none. */
	u64 back, code, position; /* words of a frame */
};

struct event {
	u64 time_ns, address, stack;
	s64 size; /* not positive for a free */
	u64 is_tensor;
};

struct stack {
	u64 id, caller; /* with no caller, the words are pairs of a code object and a place in it */
	u64 words[];
};

DECLARE_MAP(target)
DECLARE_MAP(pending)
DECLARE_MAP(seen)
DECLARE_MAP(events)
DECLARE_MAP(stacks)

INLINE struct target *find_target(void)
{
	u32 zero = 0;
	struct target *target = map_find(MAP(target), &zero);

	return target && target->pid == pid_and_tid() >> 32 ? target : 0;
}

/*
 * Allocators run without the GIL, so the thread is known by its stack, at whose top glibc keeps its descriptor.
 * Small stacks lie close together, so the nearest wins: by a mask, not a branch, which keeps the verifier's work small.
 */
INLINE u64 own_thread(struct target *target, u64 sp)
{
	u64 ids = pid_and_tid(), thread, own = 0, nearest = NEAR_ITS_DESCRIPTOR;

	if ((u32)ids == ids >> 32)
		return target->main_thread;
	thread = user_word(target->thread_list);
	for (int i = 0; i < MOST_THREADS && thread; i++) {
		u64 distance = user_word(thread + target->thread_id) - sp, nearer = (distance - nearest) & ~distance;

		opaque(nearer);
		nearer = (s64)nearer >> 63;
		opaque(nearer);
		nearest ^= (nearest ^ distance) & nearer;
		own ^= (own ^ thread) & nearer;
		thread = user_word(thread + target->next);
	}
	return own;
}

INLINE u64 top_frame(struct target *target, u64 thread)
{
	u64 frame = thread ? user_word(thread + target->frame) : 0;

	return frame && target->inner_frame ? user_word(frame + target->inner_frame - 1) : frame;
}

/* Bounded at each use, since older verifiers lose the bounds of a value that was spilled. */
#define within_frame(word) (*(volatile u64 *)&(word) % FRAME_WORDS)

/* Returns a hash of the frames, and copies them if there is somewhere to. */
INLINE u64 walk(struct target *target, u64 frame, u64 *copy)
{
	u64 words[FRAME_WORDS] = {}, hash = 0;

	for (int i = 0; i < PYTHON_FRAMES; i++) {
		int ended = !frame || read_user(words, within_frame(target->position) * 8 + 8, frame);
		u64 code = words[within_frame(target->code)], position = words[within_frame(target->position)];

		if (copy)
			copy[2 * i] = ended ? 0 : code;
		if (ended)
			break;
		/* Python 3.10 has a 32-bit index there, and other fields beside it. */
		if (copy)
			copy[2 * i + 1] = (u32)position;
		hash = (hash ^ hash >> 29 ^ code ^ position << 32) * 0x9e3779b97f4a7c15ULL;
		frame = words[within_frame(target->back)];
	}
	return hash | 1;
}

INLINE u64 python_stack(struct target *target, u64 sp)
{
	u64 thread = own_thread(target, sp), frame = top_frame(target, thread), name[2] = {};

	thread_name(name, sizeof(name));
	if (name[0] != AUTOGRAD_NAME && frame)
		target->last_thread = thread;
	else if (name[0] == AUTOGRAD_NAME && !frame) /* it works for the thread that waits in backward() */
		frame = top_frame(target, target->last_thread);
	if (!frame)
		return 0;

	u64 id = walk(target, frame, 0);
	struct stack *stack;

	if (map_find(MAP(seen), &id) || !(stack = ring_reserve(MAP(stacks), sizeof(*stack) + PYTHON_FRAMES * 16, 0)))
		return id;
	stack->id = id;
	stack->caller = 0;
	walk(target, frame, stack->words);
	ring_submit(stack, RING_QUIET);
	map_put(MAP(seen), &id, &id, PUT_ANY);
	return id;
}

/* Few programs keep frame pointers, so the top of the stack is copied for a scan. */
INLINE u64 native_stack(u64 *regs)
{
	struct stack *stack = ring_reserve(MAP(stacks), sizeof(*stack) + NATIVE_CHUNKS * 512, 0);
	u64 id = (now_ns() ^ pid_and_tid() << 42) << 1;

	if (!stack)
		return 0;
	stack->id = id;
	stack->caller = CALLER(regs) | 1ULL << 63;
	for (int i = 0; i < NATIVE_CHUNKS; i++) /* in pieces, since the stack may end sooner */
		read_user(&stack->words[64 * i], 512, regs[R_SP] + RETURN_POPS + 512 * i);
	ring_submit(stack, RING_QUIET);
	return id;
}

INLINE void tell(struct target *target, struct event *event)
{
	event->time_ns = now_ns();
	if (ring_put(MAP(events), event, sizeof(*event), RING_QUIET))
		target->lost = 1;
}

PROGRAM("uprobe", on_enter)
{
	use_own_stack();

	struct target *target = find_target();
	u64 op = attach_cookie(ctx);
	u32 tid = pid_and_tid();
	struct event event = { .address = ctx[R_ARG1], .size = ctx[R_ARG2], .is_tensor = op == TENSOR };

	if (!target)
		return 0;
	if (op == ALLOC_PITCH)
		event.size = ctx[R_ARG3] * ctx[R_ARG4];
	else if (op == FREE || op == UNMAP_RANGE)
		event.size = op == FREE ? 0 : -event.size;
	if (event.size > 0 && !(target->thread_list && (event.stack = python_stack(target, ctx[R_SP]))))
		event.stack = native_stack(ctx);
	if (op == ALLOC || op == ALLOC_PITCH)
		map_put(MAP(pending), &tid, &event, PUT_ANY);
	else
		tell(target, &event);
	return 0;
}

INLINE void leave(u64 *regs)
{
	struct target *target = find_target();
	u32 tid = pid_and_tid();
	struct event *event = map_find(MAP(pending), &tid);

	if (!target || !event || event->size <= 0)
		return;
	if (!(u32)regs[R_RESULT]) {
		event->address = user_word(event->address);
		tell(target, event);
	}
	event->size = 0;
}

PROGRAM("uretprobe", on_return)
{
	use_own_stack();
	leave(ctx);
	return 0;
}
