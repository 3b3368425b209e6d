// SPDX-License-Identifier: MIT OR GPL-2.0-only
/* One request may be many calls: a run of cuMemCreate pieces, and a second attempt after a refusal. */

#define REPORT_EVERY_NS 100000000ULL

/* The thread has what it asked for. If its last request was refused, the daemon judges whether this was the retry. */
INLINE void granted(struct actor *who, struct call *call, u64 size, u64 total)
{
	if (call->refused_ns) {
		struct hold event = {
			.type = EV_GRANTED, .pid = who->pid, .tid = who->tid,
			.time_ns = call->refused_ns, .size = size, .host_size = total,
		};

		ring_put(MAP(events), &event, sizeof(event), RING_WAKE);
	}
	call->refused_ns = 0;
}

/* The gate let the call through, and the driver had no memory for it. Ten are told at once, and then ten a second. */
INLINE void report_failure(struct actor *who, struct call *call)
{
	u64 earliest = call->started_ns - 10 * REPORT_EVERY_NS, paid = who->process->failures_paid_ns;

	if (paid > call->started_ns)
		return;
	who->process->failures_paid_ns = (paid > earliest ? paid : earliest) + REPORT_EVERY_NS;

	struct hold event = {
		.type = EV_FAILED, .pid = who->pid, .tid = who->tid, .kind = call->kind,
		.time_ns = call->started_ns, .size = call->size, .host_size = call->run,
	};

	if (in_scope(who->shared, who->pid))
		ring_put(MAP(events), &event, sizeof(event), RING_WAKE);
}

/* Called as each call returns. */
INLINE void follow_request(struct actor *who, struct call *call, u32 result)
{
	u64 run = call->run;

	if (result && result != OUT_OF_MEMORY)
		return; /* torch tries one kind of handle, and then another */
	call->run = 0;
	if (result) {
		call->refused_ns = call->started_ns;
		call->freed = 0;
	} else if (call->op == OP_CREATE) {
		call->piece = call->size;
		call->run = run + call->size;
	} else if (call->op == OP_ALLOC_MANAGED) {
		return; /* a way round the gate, and no retry */
	} else if (call->size) {
		granted(who, call, call->size, call->size);
	} else if (call->op != OP_MAP) {
		call->freed = 1; /* or near enough: the other calls are rare */
	} else if (run) {
		granted(who, call, call->piece, run);
	}
}
