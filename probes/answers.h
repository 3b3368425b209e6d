// SPDX-License-Identifier: MIT OR GPL-2.0-only
/*
 * The return probe of cuMemGetInfo and cuDeviceTotalMem, with which a job asks how much memory it can have.
 *
 * The driver knows nothing of the reserve or of limits. Under lockdown a probe may not write to the job, so the thread
 * is held here, before it can read the answer, while the tracer writes the daemon's figures over the driver's.
 */

/* An answer that is too low by no more than this part of the room is left as it is. */
#define NEAR_ENOUGH_PARTS 64

/* Estimate the largest call that the gate would admit. It errs low, by the margin of a job that grows. */
INLINE u64 estimate_room(struct thread *self, struct rules *rules)
{
	struct shared *shared = self->shared;
	u64 room = LARGEST_SIZE;

	if (shared->flags & F_UNIFIED) {
		s64 on_host = room_on(&shared->meters[HOST_METER]) + shared->host_spare;

		room = from_zero_to(on_host - rules->margin - shared->default_margin, room);
	}
	if (shared->process_limit)
		room = from_zero_to(shared->process_limit - self->process->counted - rules->unseen, room);
	for (int position = 0; position < METERS_PER_PROCESS; position++) {
		struct meter *meter = group_meter(self, rules, position);

		if (!meter)
			break;
		room = from_zero_to(room_on(meter), room);
	}
	return room;
}

/* Tell whether the driver's answer may stand. One that offers more than the gate would admit never may. */
INLINE int is_near_enough(struct thread *self, struct hold *answer)
{
	struct rules *rules = find_rules(self);

	if (!rules || !rules->total)
		return 0;
	if (rules->sees_driver)
		return 1;
	if (answer->driver_total > rules->total)
		return 0;
	if (!answer->free_pointer)
		return 1;

	u64 room = estimate_room(self, rules);

	if (answer->driver_free > room)
		return 0;
	/* Of a discrete GPU, the driver knows best what is free. */
	if (!(self->shared->flags & F_UNIFIED))
		return 1;
	return room - answer->driver_free <= room / NEAR_ENOUGH_PARTS;
}

INLINE void correct_answer(struct thread *self, struct call *call)
{
	struct hold answer = { .type = EV_ANSWERED, .pid = self->pid, .tid = self->tid, .time_ns = call->started_ns };

	if (call->op == OP_MEM_INFO) {
		answer.free_pointer = call->args[0];
		answer.total_pointer = call->args[1];
	} else {
		answer.total_pointer = call->args[0];
	}
	answer.driver_free = user_word(answer.free_pointer);
	answer.driver_total = user_word(answer.total_pointer);
	if (!is_near_enough(self, &answer))
		wait_for_tracer(self, call, &answer);
}

PROGRAM("uretprobe.s", on_answer)
{
	use_own_stack();

	struct thread self;
	struct call *call = find_returning_call(&self, ctx);

	if (!call)
		return 0;

	u32 result = ctx[R_RESULT];

	if (!result && !(self.shared->flags & F_REPORT_ONLY) && may_wait(&self, call))
		correct_answer(&self, call);
	call->started_ns = 0;
	return 0;
}
