// SPDX-License-Identifier: MIT OR GPL-2.0-only
/*
 * The ledger: BPF programs that count each process's GPU memory, and hold an allocation that may not fit.
 *
 * One entry probe and two return probes serve all of libcuda's functions, which the attach cookie tells apart.
 * This file has the entry probe, and the program through which the daemon and the tracer send commands.
 * The loader puts libbpf.h or bcc.h before it.
 */

#include "types.h" /* the layout of the maps */
#include "helpers.h"
#include "common.h"
#include "cookie.h"
#include "meters.h" /* whether a call fits */
#include "terms.h" /* which limits apply to a process */
#include "gate.h" /* holding a call that does not fit */
#include "allocations.h" /* where allocations are stored */
#include "memory.h" /* allocations, contexts and pools */
#include "blocks.h" /* cuMemCreate's memory */
#include "returns.h" /* the return probe */
#include "answers.h" /* telling a job how much it can have */
#include "lifecycle.h" /* fork, exec, signals and exit */

/* A call that began longer ago than this is taken to have been abandoned, and not to enclose a new one. */
#define NESTED_WITHIN_TICKS 10000 /* 10 s at 1,000 Hz, and 100 s at 100 */

/* Fill in `self`, and add the process to the ledger if this is its first call. Returns 0 if there is no room. */
INLINE int find_or_add_process(struct thread *self, u64 op)
{
	u64 ids = pid_and_tid();
	u32 pid = ids >> 32;

	if (find_thread(self, ids) && self->process->id)
		return 1;
	if (!self->shared)
		return 0;
	map_put(MAP(processes), &pid, self->shared->blank, PUT_NEW);
	self->process = map_find(MAP(processes), &pid);
	if (!self->process) {
		add(self->shared->lost, 1);
		return 0;
	}
	/* Of several threads that make their first calls together, only one sets the process up. */
	if (replace(self->process->id, 0, new_id(self->shared))) {
		self->process->seen_whole = op == OP_INIT;
		self->process->place = own_place();
		create_rules(self);
		wake_daemon(EV_PROCESS, pid);
	}
	return 1;
}

/* Find the thread's call record, or make one. Returns 0 if there is no room. */
INLINE struct call *find_or_add_call(struct thread *self)
{
	u32 tid = self->tid;
	struct call *call = map_find(MAP(calls), &tid);

	if (call && call->owner == self->process->id)
		return call;
	call = 0;
	if (map_put(MAP(calls), &tid, self->shared->blank, PUT_ANY) == 0)
		call = map_find(MAP(calls), &tid);
	if (!call) {
		note_loss(self);
		return 0;
	}
	call->owner = self->process->id;
	return call;
}

/* Follow a change of the thread's current context. XLA makes one for each operation, so it must cost one look-up. */
INLINE void follow_context(u64 op, u64 handle)
{
	struct thread self;
	struct call *call = find_call(own_tid());

	if (!call && find_or_add_process(&self, op))
		call = find_or_add_call(&self);
	if (!call)
		return;
	if (op == OP_CTX_SET)
		set_context(call, handle);
	else if (op == OP_CTX_PUSH)
		push_context(call, handle);
	else
		pop_context(call);
}

/* Tell whether the thread is inside a call that another attachment counts: a wrapper's call, or this very one. */
INLINE int is_nested(struct call *call, u64 *regs, u64 cookie)
{
	/* libcuda never calls its own probed functions, so the thread has left that call by longjmp() or an exception. */
	if (call->attachment == ATTACHMENT_OF(cookie))
		return 0;
	return regs[R_SP] <= call->sp && now_ticks() - call->started_ticks < NESTED_WITHIN_TICKS;
}

INLINE void begin_call(struct thread *self, struct call *call, u64 *regs, u64 cookie)
{
	call->op = OP_OF(cookie);
	call->sp = regs[R_SP];
	call->turn = RUNNING;
	call->started_ns = NOT_TIMED;
	call->started_ticks = now_ticks();
	call->attachment = ATTACHMENT_OF(cookie);
	call->ceiling = self->shared->meters[HOST_METER].ceiling;
	call->args[0] = regs[R_ARG1];
	call->args[1] = regs[R_ARG2];
	call->args[2] = regs[R_ARG3];
	call->args[3] = regs[R_ARG4];
	call->size = 0;
	call->kind = K_DEVICE;
	call->host_size = 0;
	call->from_pool = 0;
	call->took = 0;
}

/* Return the least that cuMemAllocPitch can take. The driver has yet to choose the pitch. */
INLINE u64 unpitched_size(u64 width, u64 height)
{
	u64 may_overflow = (width | height) >> 32;

	if (may_overflow)
		return LARGEST_SIZE;
	return width * height;
}

/* Fill in an allocating call's size and kind. Other calls keep size 0. */
INLINE void measure_call(struct thread *self, struct call *call)
{
	u64 size = call->args[1];

	switch (call->op) {
	case OP_ALLOC:
		break;
	case OP_ALLOC_PITCH:
		size = unpitched_size(call->args[2], call->args[3]);
		break;
	case OP_ALLOC_MANAGED:
		call->kind = K_MANAGED;
		break;
	case OP_ALLOC_PINNED:
		call->kind = K_PINNED;
		break;
	case OP_ALLOC_POOL:
		call->kind = kind_of_pool(self, call->args[2]);
		break;
	case OP_CREATE:
		call->kind = is_on_host(call->args[2] + LOCATION_OFFSET) ? K_PINNED : K_VMM;
		break;
	default:
		return;
	}
	size = smaller(size, LARGEST_SIZE);
	call->size = size;
	if (call->kind == K_POOL)
		call->from_pool = from_zero_to(self->process->pool_spare, size);
	call->host_size = host_size(self, call->kind, size - call->from_pool);
}

INLINE void enter_call(u64 *regs, u64 cookie)
{
	struct thread self;
	u64 op = OP_OF(cookie);

	if (op == OP_CTX_SET || op == OP_CTX_PUSH || op == OP_CTX_POP) {
		follow_context(op, regs[R_ARG1]);
		return;
	}
	if (was_sent_to_exit(regs, cookie))
		return;
	if (!find_or_add_process(&self, op))
		return;
	if (op == OP_INIT)
		return;

	struct call *call = find_or_add_call(&self);
	int has_return_probe = !(self.shared->flags & F_NO_RETURNS);

	if (!call)
		return;
	if (call->started_ns) { /* the thread's last call was not seen to return */
		if (has_return_probe && is_nested(call, regs, cookie))
			return;
		refund(&self, call);
	}
	begin_call(&self, call, regs, cookie);
	if (op == OP_MEM_INFO || op == OP_TOTAL_MEM)
		return; /* and not counted, since a job that only asks is idle */
	add(self.process->calls, 1);

	/* Take the record now. Another thread may be given the same address or handle before our return probe runs. */
	switch (op) {
	case OP_FREE:
		call->took = take_allocation(&self, call->args[0], &call->taken);
		return;
	case OP_CTX_DESTROY:
		call->took = take_context(&self, call->args[0], &call->taken);
		return;
	case OP_RELEASE:
		begin_release(&self, call);
		return;
	}

	measure_call(&self, call);
	if (!call->size || call->kind == K_MANAGED)
		return;
	gate(&self, call, regs, cookie);
	if (!has_return_probe && call->debited) {
		/* The outcome will never be known, so only the host's meter keeps the debit. */
		add(self.shared->meters[HOST_METER].debited, call->host_size);
		refund(&self, call);
	}
}

PROGRAM("uprobe.s", on_enter)
{
	use_own_stack();
	enter_call(ctx, attach_cookie(ctx));
	return 0;
}

/* Debit a held call that the daemon admits. Returns 0 if the call has gone on by itself. */
INLINE int admit_call(struct thread *self, struct call *call)
{
	if (call->debited || call->turn == RUNNING)
		return 0;
	if (!(self->shared->flags & F_NO_RETURNS))
		debit(self, find_rules(self), call);
	else if (call->turn == PARKED) /* a call that still waits is debited by the entry probe */
		add(self->shared->meters[HOST_METER].debited, call->host_size);
	return 1;
}

/* Keep a waiting thread in its probe until a time, whatever becomes of the daemon. Returns 0 if it has gone on. */
INLINE int keep_call(struct call *call, u64 until_ns)
{
	call->kept_until_ns = until_ns;
	return replace(call->turn, WAITING, KEPT) || call->turn == KEPT;
}

/* Carry out a command about the thread's call whose time is `started_ns`. Returns whether it could. */
INLINE int command_call(struct thread *self, u64 command, u64 started_ns, u64 until_ns)
{
	struct call *call = find_call(self->tid);

	if (!call || call->started_ns != started_ns)
		return 0;
	switch (command) {
	case CMD_ADMIT:
		return admit_call(self, call);
	case CMD_REFUND:
		if (call->turn == RUNNING)
			return 0;
		refund(self, call);
		break;
	case CMD_PARK:
		return replace(call->turn, WAITING, PARKED);
	case CMD_REFUSE:
		return replace(call->turn, WAITING, REFUSED);
	case CMD_KEEP:
		return keep_call(call, until_ns);
	case CMD_STOP_KEEPING:
		return replace(call->turn, KEPT, WAITING);
	case CMD_LET_GO:
		call->turn = RUNNING;
		break;
	case CMD_REFUSE_REPEATS:
		self->process->repeat_kind = call->kind;
		self->process->repeat_size = call->size;
		self->process->repeat_until_ns = until_ns;
		break;
	}
	return 1;
}

/* This is never attached. The daemon and the tracer run it for updates that must be atomic with the probes' own. */
PROGRAM("raw_tracepoint", on_command)
{
	struct thread self;
	u64 command = ctx[0];
	u64 ids = ctx[1];
	u64 first = ctx[2];
	u64 second = ctx[3];

	if (!find_thread(&self, ids))
		return 0;
	if (command == CMD_CLOSE_EXPORT)
		close_export(&self, first, second);
	else if (command == CMD_CAP_POOL)
		cap_pool_spare(&self, first);
	else if (command == CMD_LEAVE_ALONE)
		self.process->left_alone_until_ns = first;
	else
		return command_call(&self, command, first, second);
	return 1;
}
