// SPDX-License-Identifier: MIT OR GPL-2.0-only
/* The decision to hold a call, and the hold. docs/gate.md describes the protocol. */

#define LONGEST_WAIT_NS 150000000000ULL /* the config caps the daemon's own deadlines well below this */
#define OBSERVE_EVERY_NS 100000000ULL /* the daemon lengthens this after a hold that took long */

INLINE struct hold describe(struct actor *who, struct call *call, u64 *regs, u32 type)
{
	return (struct hold){
		.type = type, .pid = who->pid, .tid = who->tid, .kind = call->kind,
		.time_ns = call->started_ns, .size = call->size, .host_size = call->host_size,
		.ip = regs[R_IP], .sp = call->sp, .caller = CALLER(regs),
		.counted = who->process->counted,
	};
}

INLINE int result_is_zero(struct call *call)
{
	u64 result;

	return !read_user(&result, sizeof(result), call->args[0]) && !result;
}

struct wait {
	struct shared *shared;
	struct process *process;
	struct call *call;
};

/* A thread in a probe takes no signal, so the probe itself looks out for SIGKILL. */
INLINE int wait_is_over(struct wait *wait)
{
	u64 now = now_ns();

	if (read_once(wait->call->turn) != WAITING || read_once(wait->process->killed_signal) == KILL_SIGNAL)
		return 1;
	return now > read_once(wait->shared->lease_until_ns) || now - wait->call->started_ns > LONGEST_WAIT_NS;
}

STEP(wait_a_moment)(u32 index, struct wait *wait)
{
	if (wait_is_over(wait))
		return 1;
	yield_cpu(wait->call->sp);
	return 0;
}

/* One loop lasts only a few seconds, so this one goes round it. */
STEP(wait_a_while)(u32 index, struct wait *wait)
{
	if (REPEAT(wait_a_moment, wait) < MOST_LOOPS)
		return 1;
	return 0;
}

/* Keep the thread in the probe until the tracer has seized it or has a verdict for it. Returns the call's turn. */
INLINE u64 hold_thread(struct actor *who, struct call *call, u64 *regs, u64 cookie)
{
	struct hold hold = describe(who, call, regs, EV_HELD);
	struct wait wait = { who->shared, who->process, call };

	hold.result_pointer = result_is_zero(call) ? 0 : call->args[0];
	hold.exit = exit_address(regs, cookie);
	hold.steerable = may_steer(cookie);
	call->turn = WAITING; /* first, since the tracer may answer at once */
	if (!ring_put(MAP(hold_events), &hold, sizeof(hold), RING_WAKE))
		REPEAT(wait_a_while, &wait);
	/* In one step, so that the tracer never takes a thread that has given up for one that waits. */
	return replace(call->turn, WAITING, RUNNING) ? RUNNING : call->turn;
}

/* Whether the daemon has just refused a call like this for good, so that the probe may refuse it unasked. */
INLINE int is_repeat(struct process *process, struct call *call)
{
	/* What a thread has freed since may have gone where only the daemon can find it. */
	if (call->started_ns >= process->hopeless_until_ns || call->freed)
		return 0;
	/* A refusal leaves the caller's pointer zero, and under lockdown a probe may not write it. */
	return call->kind == process->hopeless_kind && call->size == process->hopeless_size && result_is_zero(call);
}

/* Decide what becomes of a call that does not fit by the daemon's last figures. */
INLINE u64 take_turn(struct actor *who, struct call *call, u64 *regs, u64 cookie)
{
	struct process *process = who->process;

	if (who->shared->flags & F_REPORT_ONLY) {
		if (call->started_ns < process->left_alone_until_ns)
			return RUNNING;
		process->left_alone_until_ns = call->started_ns + OBSERVE_EVERY_NS;
	} else if (may_steer(cookie) && is_repeat(process, call)) {
		add(process->refused, 1);
		add(who->shared->refused, 1);
		return REFUSED;
	} else {
		add(process->held, 1);
	}
	return hold_thread(who, call, regs, cookie);
}

/* Tell the daemon what it needs to know of a call that goes to the driver. */
INLINE void report_call(struct actor *who, struct call *call, u64 *regs)
{
	if (call->size >= who->shared->large_bytes) {
		struct hold event = describe(who, call, regs, EV_LARGE);

		ring_put(MAP(events), &event, sizeof(event), RING_QUIET);
	}
	/* Only the call that takes the count past zero wakes the daemon. */
	u64 before = add(who->shared->wake_after, -call->host_size);

	if (before < call->host_size)
		announce(EV_WAKE, who->pid);
}

/* Debit the call if it fits the host and every limit. Returns whether it does. */
INLINE int debit_if_it_fits(struct actor *who, struct call *call)
{
	struct rules *rules = find_rules(who);

	if (who->shared->flags & F_NEEDS_RULES && !(rules = rules_for_own_place(who, call, rules)))
		return 0;
	/* Look before debiting, or one absurd request would fail its neighbours' checks meanwhile. */
	if (judge(who, rules, call, 0))
		return 0;
	if (!debit(who, rules, call))
		return 1;
	land(who, call, 0); /* another thread took the last of it first */
	return 0;
}

/* Debit an allocation, or keep its thread from the driver before the call takes a page. */
INLINE void gate(struct actor *who, struct call *call, u64 *regs, u64 cookie)
{
	if (!debit_if_it_fits(who, call)) {
		u64 turn = may_wait(who, call) ? take_turn(who, call, regs, cookie) : RUNNING;

		if (turn == PARKED)
			return; /* the daemon debits it if it admits it */
		if (turn == REFUSED && may_steer(cookie))
			return steer_out(regs, cookie);
		if (!call->debited)
			debit(who, find_rules(who), call);
	}
	report_call(who, call, regs);
}
