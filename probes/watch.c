// SPDX-License-Identifier: MIT OR GPL-2.0-only
/*
 * The leak watch samples a job's allocations by their bytes, and reports each sample with its stack, and its free.
 * It only reads, and is attached only while a watch lasts. watchdogd/daemon/leaks/probes.py mirrors the structs.
 */

#include "helpers.h"

/* The verifier needs a bound on each loop. */
#define MAX_THREADS 256
#define PYTHON_FRAMES 128
#define FRAME_WORDS 16 /* the fields that are read lie within this many words of a frame's start */
#define NATIVE_CHUNKS 8
#define CHUNK_WORDS 64
#define CHUNK_BYTES (8 * CHUNK_WORDS)
#define MAX_STACK_DEPTH_BYTES (2 << 20) /* how far below its thread's descriptor a stack pointer may be */
#define AUTOGRAD_NAME 0x676f7475615f7470ULL /* "pt_autog", with which the names of torch's backward threads begin */
#define NATIVE_STACK_BIT (1ULL << 63) /* keeps a native stack's `caller` from being 0 */
#define TID_SHIFT 42 /* a thread's id has 22 bits */

#define SAMPLE_BITS 15 /* a block of 32 KiB is always sampled, and a smaller one in proportion to its size */
#define PAGE_STRIDE_BYTES (128 << 10) /* the first page of each stretch of this size is sampled */
#define MALLOC_SIZE_BITS 0xfffffffff0ULL /* of the word that glibc keeps before a block. Others have anything there. */
#define MAPPING_IS_SHARED 1 /* MAP_SHARED */
/* Public attributes of CuPy's objects, which have been here from 12 to 14. */
#define CUPY_POINTER_ADDRESS 24 /* MemoryPointer.ptr */
#define CUPY_MEMORY_ADDRESS 16 /* BaseMemory.ptr */
#define CUPY_MEMORY_SIZE 24

/* What a trap costs the job, as measured in a virtual machine. The kernel emulates a few kinds of instruction. */
#define TRAP_NS 1000
#ifdef ARCH_x86_64
#define STEP_NS 13000 /* it single-steps the rest */
#define R_DEVICE 9 /* the fifth argument */
#define FAULT_ADDRESS 22 /* in bpf_perf_event_data, after the registers and the period */
#define FAULT_CALLER(regs) ((regs)[R_IP])
#else
#define STEP_NS 1000
#define R_DEVICE 4
#define FAULT_ADDRESS 35
#define FAULT_CALLER(regs) ((regs)[R_LINK])
#endif

/* The allocators, as watchdogd/daemon/leaks/layer_rules.py has them. */
enum { TENSORS, POOLS, DRIVER, CPU_TENSORS, ARRAYS, MALLOC, MAPPINGS, PAGES, LAYERS };

/* A function's signature. From OUT_SIZE on, its block is known only when it returns. */
enum {
	TORCH_REPORT,
	SELF_ADDRESS_SIZE,
	SELF_ADDRESS,
	ADDRESS_SIZE,
	FREE,
	FREE_RANGE,
	CUPY_FREE,
	OUT_SIZE,
	OUT_PINNED_SIZE,
	OUT_PITCH,
	OUT_ALIGNMENT_SIZE,
	SIZE,
	SIZE_SECOND,
	COUNT_SIZE,
	RESIZE,
	MAPPING,
	SIZE_THIRD,
	CUPY_MALLOC,
};

/* The attach cookie. */
#define SIGNATURE_OF(cookie) ((cookie) & 0xff)
#define LAYER_OF(cookie) ((cookie) >> 8 & (LAYERS - 1))
#define IS_STEPPED(cookie) ((cookie) >> 16 & 1)

/* A watched process, and the layout of its Python. */
struct target {
	u64 cost_ns[LAYERS]; /* how long each layer's probes have delayed it */
	u64 lost[LAYERS]; /* how many of each layer's events did not fit the ring */
	u64 page_bytes;
	u64 thread_list; /* where the interpreter keeps its newest thread state, or 0 with no Python */
	u64 main_thread;
	u64 last_thread; /* the last one that allocated on the GPU */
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
	s64 size; /* negative for a free, or 0 for one of unknown size */
	u64 total; /* of torch's tensors on the device */
	u32 pid;
	unsigned char layer;
	unsigned char device;
	unsigned char is_pinned;
	unsigned char unused;
};

/* A call that has not returned. */
struct call {
	u64 out; /* where it puts the block's address, or 0 if it returns that */
	s64 size;
};

struct block {
	u64 address;
	u32 pid;
	u32 layer;
};

struct stack {
	u64 id; /* odd for a Python stack, and even for a native one */
	u64 pid;
	u64 caller; /* 0 for a Python stack */
	u64 words[]; /* pairs of a code object and a position in it, or the top of the native stack */
};

DECLARE_MAP(targets)
DECLARE_MAP(pending)
DECLARE_MAP(sampled)
DECLARE_MAP(seen)
DECLARE_MAP(events)
DECLARE_MAP(stacks)

/* Find the running process's target, or return 0 if it is not watched. */
INLINE struct target *find_target(void)
{
	u32 pid = own_pid();

	return map_find(MAP(targets), &pid);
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
	u64 hash = own_pid() * GOLDEN_RATIO;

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
INLINE u64 capture_python_stack(struct target *target, u64 sp, int is_gpu)
{
	u64 thread_state = find_thread_state(target, sp);
	u64 frame = top_frame(target, thread_state);
	u64 name[2] = {};

	thread_name(name, sizeof(name));
	if (name[0] == AUTOGRAD_NAME) {
		/* This thread works for the one that waits in backward(). */
		if (!frame)
			frame = top_frame(target, target->last_thread);
	} else if (frame && is_gpu) {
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
	stack->pid = own_pid();
	stack->caller = 0;
	walk_frames(target, frame, stack->words);
	ring_submit(stack, RING_QUIET);
	map_put(MAP(seen), &id, &id, PUT_ANY);
	return id;
}

/* Send the top of the stack for the daemon to scan, since few programs keep frame pointers. Returns its id, or 0. */
INLINE u64 capture_native_stack(u64 sp, u64 caller)
{
	struct stack *stack = ring_reserve(MAP(stacks), sizeof(*stack) + NATIVE_CHUNKS * CHUNK_BYTES, 0);
	u64 unique = now_ns() ^ (pid_and_tid() << TID_SHIFT);
	u64 id = unique << 1;

	if (!stack)
		return 0;
	stack->id = id;
	stack->pid = own_pid();
	stack->caller = caller | NATIVE_STACK_BIT;
	/* Read in pieces, since the stack may end sooner. */
	for (int i = 0; i < NATIVE_CHUNKS; i++)
		read_user(&stack->words[CHUNK_WORDS * i], CHUNK_BYTES, sp + CHUNK_BYTES * i);
	ring_submit(stack, RING_QUIET);
	return id;
}

INLINE void send_event(struct target *target, struct event *event)
{
	event->time_ns = now_ns();
	event->pid = own_pid();
	if (ring_put(MAP(events), event, sizeof(*event), RING_QUIET) != 0)
		add(target->lost[event->layer % LAYERS], 1);
}

INLINE void send_with_stack(struct target *target, struct event *event, u64 sp, u64 caller)
{
	u64 start_ns = now_ns();

	if (target->thread_list)
		event->stack = capture_python_stack(target, sp, event->layer <= DRIVER);
	if (!event->stack)
		event->stack = capture_native_stack(sp, caller);
	send_event(target, event);
	add(target->cost_ns[event->layer % LAYERS], event->time_ns - start_ns);
}

/* The other layers have fewer calls, and a free there may not give its block's size. */
INLINE int is_sampled_layer(u64 layer)
{
	return layer != POOLS && layer != DRIVER && layer != MAPPINGS;
}

/* The address decides, so that a block from before the watch has the same chance when it is freed. */
INLINE int is_chosen(u64 address, u64 size)
{
	u64 hash = address * GOLDEN_RATIO;

	hash = (hash ^ hash >> 32) * GOLDEN_RATIO;
	return hash >> (64 - SAMPLE_BITS) < size;
}

INLINE void report_allocation(struct target *target, struct event *event, u64 sp, u64 caller)
{
	struct block block = { .address = event->address, .pid = own_pid(), .layer = event->layer };

	if (!event->address || event->size <= 0)
		return;
	if (is_sampled_layer(event->layer)) {
		if (!is_chosen(event->address, event->size))
			return;
		/* With no room in the map its free could be missed, which would look like a leak. */
		if (map_put(MAP(sampled), &block, &block.pid, PUT_ANY) != 0)
			return;
	}
	send_with_stack(target, event, sp, caller);
}

INLINE void report_free(struct target *target, struct event *event)
{
	struct block block = { .address = event->address, .pid = own_pid(), .layer = event->layer };

	if (!event->address)
		return;
	if (is_sampled_layer(event->layer)) {
		if (!event->size)
			event->size = -(user_word(event->address - 8) & MALLOC_SIZE_BITS);
		if (map_find(MAP(sampled), &block))
			map_remove(MAP(sampled), &block);
		else if (!is_chosen(event->address, -event->size))
			return;
	}
	send_event(target, event);
}

/* One call can be inside another, as malloc() is inside the driver's. */
INLINE u64 call_key(u64 cookie)
{
	return (u64)own_tid() << 16 | (cookie & 0xffff);
}

/* Keep the arguments of a call whose block is known only when it returns. */
INLINE void remember_call(u64 *regs, u64 cookie)
{
	u64 key = call_key(cookie);
	u64 signature = SIGNATURE_OF(cookie);
	u64 first = regs[R_ARG1];
	u64 second = regs[R_ARG2];
	u64 third = regs[R_ARG3];
	u64 fourth = regs[R_ARG4];
	struct call call = { .out = signature < SIZE ? first : 0, .size = second };

	if (signature == OUT_PITCH)
		call.size = third * fourth;
	else if (signature == OUT_ALIGNMENT_SIZE || signature == SIZE_THIRD)
		call.size = third;
	else if (signature == SIZE)
		call.size = first;
	else if (signature == COUNT_SIZE)
		call.size = first * second;
	else if (signature == MAPPING && !(fourth & MAPPING_IS_SHARED))
		call.size = 0;

	struct call *last = map_find(MAP(pending), &key);

	if (last)
		*last = call;
	else
		map_put(MAP(pending), &key, &call, PUT_ANY);
}

PROGRAM("uprobe", on_enter)
{
	use_own_stack();

	struct target *target = find_target();
	u64 cookie = attach_cookie(ctx);
	u64 signature = SIGNATURE_OF(cookie);
	u64 first = read_once(ctx[R_ARG1]);
	u64 second = read_once(ctx[R_ARG2]);
	u64 third = read_once(ctx[R_ARG3]);
	u64 device = read_once(ctx[R_DEVICE]);
	struct event event = { .address = first, .layer = LAYER_OF(cookie) };

	if (!target)
		return 0;
	add(target->cost_ns[LAYER_OF(cookie)], TRAP_NS + IS_STEPPED(cookie) * STEP_NS);
	if (signature >= OUT_SIZE) {
		remember_call(ctx, cookie);
		if (signature != RESIZE)
			return 0;
	}

	if (signature == TORCH_REPORT) {
		/* A c10::Device has its type and then its index. The CPU, type 0, is reported only under a profiler. */
		if (!(device & 0xff))
			return 0;
		event.size = second;
		event.total = third;
		event.device = device >> 8;
	} else if (signature == SELF_ADDRESS_SIZE) {
		if (!third)
			return 0;
		event.address = second;
		event.size = third;
	} else if (signature == SELF_ADDRESS) {
		event.address = second;
	} else if (signature == ADDRESS_SIZE) {
		event.size = second;
	} else if (signature == FREE_RANGE) {
		event.size = -second;
	} else if (signature == CUPY_FREE) {
		event.address = user_word(first + CUPY_MEMORY_ADDRESS);
		event.size = -user_word(first + CUPY_MEMORY_SIZE);
	}

	if (event.size > 0)
		report_allocation(target, &event, ctx[R_SP] + RETURN_POPS, CALLER(ctx));
	else
		report_free(target, &event);
	return 0;
}

PROGRAM("uretprobe", on_return)
{
	use_own_stack();

	struct target *target = find_target();
	u64 cookie = attach_cookie(ctx);
	u64 key = call_key(cookie);
	u64 result = ctx[R_RESULT];
	struct call *call = map_find(MAP(pending), &key);

	if (!target || !call)
		return 0;
	add(target->cost_ns[LAYER_OF(cookie)], TRAP_NS);

	struct event event = {
		.address = result,
		.size = call->size,
		.layer = LAYER_OF(cookie),
		.is_pinned = SIGNATURE_OF(cookie) == OUT_PINNED_SIZE,
	};

	call->size = 0; /* no longer pending */
	if (call->out)
		event.address = (u32)result ? 0 : user_word(call->out);
	else if (SIGNATURE_OF(cookie) == CUPY_MALLOC)
		event.address = user_word(result + CUPY_POINTER_ADDRESS);
	if (event.address != ~0ULL) /* MAP_FAILED */
		report_allocation(target, &event, ctx[R_SP], ctx[R_IP]);
	return 0;
}

/* Report who first touches a page. That finds memory which no probed allocator hands out. */
PROGRAM("perf_event", on_fault)
{
	u64 address = ctx[FAULT_ADDRESS];
	struct target *target = find_target();

	if (!target || address % PAGE_STRIDE_BYTES >= target->page_bytes)
		return 0;

	struct event event = { .address = address - address % PAGE_STRIDE_BYTES, .size = PAGE_STRIDE_BYTES, .layer = PAGES };

	send_with_stack(target, &event, ctx[R_SP], FAULT_CALLER(ctx));
	return 0;
}
