// SPDX-License-Identifier: MIT OR GPL-2.0-only
/*
 * The gate. An allocation that fits every meter is debited and goes on to the driver at once. Any other is held:
 * its thread waits in the entry probe while the call's `turn` is WAITING. The tracer ends the wait with PARKED, once it
 * has seized the thread to hold it for the daemon's verdict, with REFUSED, or with RUNNING, which lets the call go on.
 * While the tracer writes to the thread's memory, the turn is KEPT, and only the tracer's death ends that wait.
 * The gate fails open. If the daemon's lease runs out, or the tracer cannot be told, the call goes on.
 */

#define LONGEST_WAIT_NS 150000000000ULL /* the config caps the daemon's own deadlines well below this */
/* The least time between two holds of a process in observe mode. The daemon lengthens it after a long hold. */
#define OBSERVE_EVERY_NS 100000000ULL

INLINE struct hold describe_call(struct thread *self, struct call *call, u64 *regs, u32 type)
{
	return (struct hold){
		.type = type,
		.pid = self->pid,
		.tid = self->tid,
		.kind = call->kind,
		.time_ns = time_of(call),
		.size = call->size,
		.host_size = call->host_size,
		.ip = regs[R_IP],
		.sp = call->sp,
		.caller = CALLER(regs),
		.counted = self->process->counted,
	};
}

/* Tell whether the caller's variable for the new address is known to hold 0 already. */
INLINE int result_is_zero(struct call *call)
{
	u64 result;
	long error = read_user(&result, sizeof(result), call->args[0]);

	return !error && result == 0;
}

struct wait {
	struct shared *shared;
	struct process *process;
	struct call *call;
};

INLINE int wait_is_over(struct wait *wait)
{
	struct call *call = wait->call;
	u64 now = now_ns();
	u64 turn = read_once(call->turn);

	/* A thread in a probe takes no signal, so the probe itself looks out for SIGKILL. */
	if (read_once(wait->process->killed_signal) == KILL_SIGNAL)
		return 1;
	/*
	 * Only the tracer's death ends this early, so that no write lands after the thread has moved on.
	 * If the page is slow to fault in, the thread uses a CPU for all that time.
	 */
	if (turn == KEPT)
		return now > read_once(call->kept_until_ns);
	if (turn != WAITING)
		return 1;
	if (now <= read_once(wait->shared->lease_until_ns) && now - call->started_ns <= LONGEST_WAIT_NS)
		return 0;
	/* Give up atomically, so that the tracer never takes a thread that has gone on for one that waits. */
	return replace(call->turn, WAITING, RUNNING);
}

STEP(wait_a_moment)(u32 index, struct wait *wait)
{
	if (wait_is_over(wait))
		return STOP_LOOP;
	yield_cpu(wait->call->sp);
	return CONTINUE_LOOP;
}

/* Run the inner loop again each time that it reaches the kernel's limit, which takes only a few seconds. */
STEP(wait_a_while)(u32 index, struct wait *wait)
{
	if (REPEAT(wait_a_moment, wait) < MAX_LOOPS)
		return STOP_LOOP;
	return CONTINUE_LOOP;
}

/* Report a call to the tracer, and keep its thread in the probe until the tracer says otherwise. Returns its turn. */
INLINE u64 wait_for_tracer(struct thread *self, struct call *call, struct hold *hold)
{
	struct wait wait = { self->shared, self->process, call };

	call->turn = WAITING; /* before the event, since the tracer may answer at once */
	if (ring_put(MAP(hold_events), hold, sizeof(*hold), RING_WAKE) == 0)
		REPEAT(wait_a_while, &wait);
	if (replace(call->turn, WAITING, RUNNING))
		return RUNNING;
	return call->turn;
}

/* Keep the thread until the tracer has seized it or has a verdict for it. Returns the call's turn. */
INLINE u64 hold_thread(struct thread *self, struct call *call, u64 *regs, u64 cookie)
{
	struct hold hold = describe_call(self, call, regs, EV_HELD);

	hold.result_pointer = result_is_zero(call) ? 0 : call->args[0];
	hold.exit = exit_address(regs, cookie);
	hold.probe_can_refuse = probe_can_refuse(cookie);
	return wait_for_tracer(self, call, &hold);
}

/* Tell whether the daemon has just refused the same request for good, so that the probe may refuse it unasked. */
INLINE int is_repeat(struct process *process, struct call *call)
{
	if (call->started_ns >= process->repeat_until_ns)
		return 0;
	/* Memory that the thread has freed since may have gone where only the daemon can find it. */
	if (call->freed)
		return 0;
	if (call->kind != process->repeat_kind || call->size != process->repeat_size)
		return 0;
	/* A refusal must leave the caller's pointer zero, and under lockdown a probe may not write it. */
	return result_is_zero(call);
}

/* Hold or refuse a call that does not fit by the daemon's last figures. Returns the call's turn. */
INLINE u64 hold_or_refuse(struct thread *self, struct call *call, u64 *regs, u64 cookie)
{
	struct process *process = self->process;

	if (self->shared->flags & F_REPORT_ONLY) {
		if (call->started_ns < process->left_alone_until_ns)
			return RUNNING;
		process->left_alone_until_ns = call->started_ns + OBSERVE_EVERY_NS;
	} else if (probe_can_refuse(cookie) && is_repeat(process, call)) {
		add(process->refused, 1);
		add(self->shared->refused, 1);
		return REFUSED;
	} else {
		add(process->held, 1);
	}
	return hold_thread(self, call, regs, cookie);
}

/* Record a large call that goes on to the driver. Wake the daemon once `wake_after` more bytes have been debited. */
INLINE void report_call(struct thread *self, struct call *call, u64 *regs)
{
	if (call->size >= self->shared->large_bytes) {
		struct hold event = describe_call(self, call, regs, EV_LARGE);

		ring_put(MAP(events), &event, sizeof(event), RING_QUIET);
	}

	/* Only the call that takes the count past zero wakes the daemon. Read as unsigned, a negative count is huge. */
	u64 before = add(self->shared->wake_after, -call->host_size);

	if (before < call->host_size)
		wake_daemon(EV_WAKE, self->pid);
}

/* Debit the call if it fits the host and every limit. Returns whether it does. */
INLINE int debit_if_it_fits(struct thread *self, struct call *call)
{
	struct rules *rules = find_rules(self);

	if (self->shared->flags & F_NEEDS_RULES) {
		rules = rules_for_own_place(self, call, rules);
		if (!rules)
			return 0;
	}
	/* Look before debiting, or one absurd request would make other threads' checks fail meanwhile. */
	if (is_over_a_limit(self, rules, call, LOOK_ONLY))
		return 0;

	u64 went_over = debit(self, rules, call);

	if (went_over) {
		refund(self, call); /* another thread took the room first */
		return 0;
	}
	return 1;
}

/* Debit an allocation, or keep its thread from the driver before the call takes a page. */
INLINE void gate(struct thread *self, struct call *call, u64 *regs, u64 cookie)
{
	if (!debit_if_it_fits(self, call)) {
		u64 turn = RUNNING;

		if (may_wait(self, call)) /* only while the daemon's lease lasts */
			turn = hold_or_refuse(self, call, regs, cookie);
		if (turn == PARKED)
			return; /* it stops for the tracer one instruction on, and the daemon debits it if it is admitted */
		if (turn == REFUSED && probe_can_refuse(cookie)) {
			refuse_in_probe(regs, cookie);
			return;
		}
		if (!call->debited)
			debit(self, find_rules(self), call);
	}
	report_call(self, call, regs);
}
