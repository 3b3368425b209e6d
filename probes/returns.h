// SPDX-License-Identifier: MIT OR GPL-2.0-only
/* The return probe. It records what a call did, or undoes the entry probe's work if the call failed. */

/* A process may report this many of the driver's own failures at once, and then one in each interval. */
#define FAILURE_BURST 10
#define FAILURE_INTERVAL_NS 100000000ULL

/* From cuda.h */
#define HANDLE_TYPE_FD 1
#define POOL_RELEASE_THRESHOLD 4

/* Tell the daemon that the driver had no memory for a call that the gate let through. */
INLINE void report_failure(struct thread *self, struct call *call)
{
	u64 failed_ns = time_of(call);
	u64 burst_start_ns = failed_ns - FAILURE_BURST * FAILURE_INTERVAL_NS;
	u64 allowed_ns = self->process->next_failure_report_ns;

	if (allowed_ns > failed_ns)
		return;
	if (allowed_ns < burst_start_ns)
		allowed_ns = burst_start_ns;
	self->process->next_failure_report_ns = allowed_ns + FAILURE_INTERVAL_NS;

	struct hold event = {
		.type = EV_FAILED,
		.pid = self->pid,
		.tid = self->tid,
		.kind = call->kind,
		.time_ns = failed_ns,
		.size = call->size,
		.host_size = call->unmapped_bytes,
	};

	if (in_scope(self->shared, self->pid))
		ring_put(MAP(events), &event, sizeof(event), RING_WAKE);
}

/* Report a request that succeeded, if the thread's last one was refused. The daemon judges whether it was a retry. */
INLINE void report_success(struct thread *self, struct call *call, u64 size, u64 total)
{
	if (call->refused_ns) {
		struct hold event = {
			.type = EV_GRANTED,
			.pid = self->pid,
			.tid = self->tid,
			.time_ns = call->refused_ns,
			.size = size,
			.host_size = total,
		};

		ring_put(MAP(events), &event, sizeof(event), RING_WAKE);
	}
	call->refused_ns = 0;
}

/*
 * Follow the request that a returning call is part of. One request may be many calls: a run of cuMemCreate pieces
 * that cuMemMap ends, or a second attempt after a refusal.
 */
INLINE void follow_request(struct thread *self, struct call *call, u32 result)
{
	u64 run = call->unmapped_bytes;

	if (result && result != OUT_OF_MEMORY)
		return; /* this ends no run, since torch tries one kind of handle and then another */
	call->unmapped_bytes = 0;
	if (result == OUT_OF_MEMORY) {
		call->refused_ns = time_of(call);
		call->freed = 0;
	} else if (call->op == OP_CREATE) {
		call->piece = call->size;
		call->unmapped_bytes = run + call->size;
	} else if (call->op == OP_ALLOC_MANAGED) {
		return; /* the gate never judges managed memory, so this is no successful retry */
	} else if (call->size) {
		report_success(self, call, call->size, call->size);
	} else if (call->op != OP_MAP) {
		call->freed = 1; /* nearly all the other calls are frees */
	} else if (run) {
		report_success(self, call, call->piece, run);
	}
}

/* Refund a failed call's debit, and put back the record that the entry probe took. */
INLINE void undo_call(struct thread *self, struct call *call)
{
	refund(self, call);
	if (!call->took) {
		if (call->size)
			add(self->process->failed, 1);
	} else if (call->op == OP_RELEASE) {
		reference_handle(self, call->args[0], call->taken.handle.block);
	} else if (call->op == OP_FREE) {
		put_allocation(self, call->args[0], &call->taken);
	} else {
		put_entry(self, T_CONTEXT, call->args[0], &call->taken);
	}
}

INLINE void finish_allocation(struct thread *self, struct call *call)
{
	u64 result = user_word(call->args[0]); /* an address, or cuMemCreate's handle */
	u64 kind = call->kind;
	u64 size = call->size;

	if (call->op == OP_ALLOC_PITCH) {
		u64 pitch = user_word(call->args[1]);
		u64 pitched_size = pitch * call->args[3];

		if (pitched_size <= LARGEST_SIZE)
			size = pitched_size;
	}
	/* Debit again if the gate failed open, or the pitch made the call larger. */
	if (kind != K_MANAGED && (!call->debited || size != call->size)) {
		refund(self, call);
		call->size = size;
		call->host_size = host_size(self, kind, size - call->from_pool);
		debit(self, find_rules(self), call);
	}

	int recorded;

	if (call->op == OP_CREATE)
		recorded = record_block(self, result, kind, size);
	else
		recorded = record_allocation(self, call, result, kind, size);
	settle(self, call, recorded);
}

/* cuMemPoolSetAttribute(pool, attribute, &value) */
INLINE void finish_pool_set(struct thread *self, struct call *call)
{
	u32 attribute = call->args[1];

	if (attribute != POOL_RELEASE_THRESHOLD || kind_of_pool(self, call->args[0]) != K_POOL)
		return;

	u64 threshold = user_word(call->args[2]);

	self->process->pool_keep = smaller(threshold, LARGEST_SIZE);
	cap_pool_spare(self, threshold);
}

/* cuMemExportToShareableHandle(&fd, handle, type) */
INLINE void finish_export(struct thread *self, struct call *call)
{
	u32 type = call->args[2];
	u32 fd = 0;

	if (type != HANDLE_TYPE_FD)
		return;
	read_user(&fd, sizeof(fd), call->args[0]);
	record_export(self, fd, call->args[1]);
}

/* Record what a successful call did. The comments give the arguments, as far as they matter. */
INLINE void finish_call(struct thread *self, struct call *call)
{
	u64 op = call->op;
	u64 *args = call->args;

	switch (op) {
	case OP_ALLOC ... OP_CREATE:
		finish_allocation(self, call);
		break;
	case OP_FREE:
		if (call->took)
			free_allocation(self, &call->taken);
		else
			add(self->process->unknown_frees, 1);
		break;
	case OP_POOL_CREATE: /* &pool, &properties, which begin with the type */
		record_pool(self, user_word(args[0]), user_word(args[1]), args[1] + LOCATION_OFFSET);
		break;
	case OP_POOL_GET: /* &pool, &location, type */
		record_pool(self, user_word(args[0]), args[2], args[1]);
		break;
	case OP_POOL_TRIM: /* pool, bytes to keep */
		if (kind_of_pool(self, args[0]) == K_POOL)
			cap_pool_spare(self, args[1]);
		break;
	case OP_POOL_DESTROY: /* pool. One that is not on record is a device's. */
		if (!remove_entry(self, T_POOL, args[0]))
			cap_pool_spare(self, 0);
		break;
	case OP_POOL_SET:
		finish_pool_set(self, call);
		break;
	case OP_MAP: /* address, size, offset, handle */
		record_mapping(self, args[0], args[1], args[3]);
		break;
	case OP_UNMAP: /* address, size */
		unmap_range(self, args[0], args[1]);
		break;
	case OP_RELEASE:
		if (call->took)
			drop_block(self, call->taken.handle.block);
		else
			add(self->process->unknown_frees, 1);
		break;
	case OP_RETAIN:
	case OP_IMPORT: /* &handle */
		retain_handle(self, user_word(args[0]), op == OP_RETAIN);
		break;
	case OP_EXPORT:
		finish_export(self, call);
		break;
	case OP_ARRAY:
		add(self->process->arrays, 1);
		break;
	case OP_GRAPH:
		add(self->process->graph_nodes, 1);
		break;
	case OP_CTX_CREATE: { /* &context */
		u64 context = user_word(args[0]);

		open_context(self, context);
		push_context(call, context);
		break;
	}
	case OP_CTX_DESTROY:
		destroy_context(self, call);
		break;
	case OP_PRIMARY_RETAIN: /* &context, device */
		retain_primary_context(self, args[1], user_word(args[0]));
		break;
	case OP_PRIMARY_RELEASE:
	case OP_PRIMARY_RESET: /* device */
		end_primary_context(self, args[0], op == OP_PRIMARY_RELEASE);
	}
}

/* Fill in `self`, and find the record of the call that is returning. Returns 0 if it is not the one on record. */
INLINE struct call *find_returning_call(struct thread *self, u64 *regs)
{
	if (!find_thread(self, pid_and_tid()))
		return 0;

	struct call *call = find_call(self->tid);

	if (!call || !call->started_ns || call->owner != self->process->id)
		return 0;
	if (regs[R_SP] != call->sp + RETURN_POPS)
		return 0; /* a nested call */
	return call;
}

INLINE void leave_call(u64 *regs)
{
	struct thread self;
	struct call *call = find_returning_call(&self, regs);

	if (!call)
		return;

	u32 result = regs[R_RESULT];

	/* A call that the gate refused has no debit. */
	if (result == OUT_OF_MEMORY && call->debited)
		report_failure(&self, call);
	follow_request(&self, call, result);
	self.ceiling_rise = self.shared->meters[HOST_METER].ceiling - call->ceiling;
	if (result)
		undo_call(&self, call);
	else
		finish_call(&self, call);
	call->started_ns = 0;
}

PROGRAM("uretprobe", on_return)
{
	use_own_stack();
	leave_call(ctx);
	return 0;
}
