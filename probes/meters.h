// SPDX-License-Identifier: MIT OR GPL-2.0-only
/*
 * The meters count the bytes that calls take (debits) and give back (credits), for the host and for each limit.
 * The daemon sets each meter's ceiling. A call fits if no meter that applies to it would pass its ceiling.
 */

enum check { LOOK_ONLY, AND_DEBIT };

/* Find one of the meters of the groups that a process belongs to. Returns 0 at the end of its list. */
INLINE struct meter *group_meter(struct thread *self, struct rules *rules, int position)
{
	u64 index = rules->meters[position] & (METERS - 1);

	if (index == HOST_METER)
		return 0;
	return &self->shared->meters[index];
}

/* Return 1 if `used` is more than `limit`. This takes a sign bit and no branch, to keep the verifier's work small. */
INLINE u64 exceeds(u64 used, u64 limit)
{
	return (limit - used) >> 63;
}

INLINE u64 is_past_ceiling(struct meter *meter, u64 debited)
{
	return exceeds(debited - meter->credited, meter->ceiling);
}

INLINE s64 room_on(struct meter *meter)
{
	return meter->ceiling - meter->debited + meter->credited;
}

/* Return how many bytes of an allocation come out of the host's RAM. */
INLINE u64 host_size(struct thread *self, u64 kind, u64 size)
{
	if (kind == K_MANAGED)
		return 0; /* it takes pages only when it is touched */
	if (kind == K_PINNED || (self->shared->flags & F_UNIFIED))
		return size;
	return 0;
}

/* Return a counter's value with `amount` added. Only AND_DEBIT changes the counter. */
INLINE u64 total_with(u64 *counter, u64 amount, const enum check check)
{
	if (check == AND_DEBIT)
		return add(*counter, amount) + amount;
	return *counter + amount;
}

/* Tell whether a call takes its process, the host or any of its groups over a limit. AND_DEBIT debits it either way. */
INLINE u64 is_over_a_limit(struct thread *self, struct rules *rules, struct call *call, const enum check check)
{
	struct shared *shared = self->shared;
	u64 size = call->size;
	u64 host_bytes = call->host_size;
	u64 over = 0;

	/* Debit the process first and its groups after, the reverse of credit(). The daemon's reading relies on that. */
	u64 counted = total_with((u64 *)&self->process->counted, size, check);

	if (shared->process_limit) {
		u64 unseen = rules ? rules->unseen : 0;

		over |= exceeds(counted + unseen, shared->process_limit);
	}
	if (host_bytes) {
		struct meter *meter = &shared->meters[HOST_METER];
		u64 margin = rules ? rules->margin : shared->default_margin;

		if (check == AND_DEBIT)
			add(shared->host_in_flight, host_bytes);

		u64 debited = total_with(&meter->debited, host_bytes, check);

		over |= is_past_ceiling(meter, debited + margin);
	}
	if (!rules)
		return over;
	for (int position = 0; position < METERS_PER_PROCESS; position++) {
		struct meter *meter = group_meter(self, rules, position);

		if (!meter)
			break;

		u64 debited = total_with(&meter->debited, size, check);

		over |= is_past_ceiling(meter, debited);
	}
	return over;
}

/* Give `size` bytes back to each group that the process belongs to. */
INLINE void credit_groups(struct thread *self, u64 size)
{
	struct rules *rules = find_rules(self);

	for (int position = 0; rules && position < METERS_PER_PROCESS; position++) {
		struct meter *meter = group_meter(self, rules, position);

		if (!meter)
			break;
		add(meter->credited, size);
	}
}

/* Give `size` bytes back to the process and its groups, and `host_bytes` to the host. */
INLINE void credit(struct thread *self, u64 size, u64 host_bytes)
{
	add(self->shared->meters[HOST_METER].credited, host_bytes);
	credit_groups(self, size);
	add(self->process->counted, -size);
}

/* Debit a call, which is then in flight until settle(). Returns whether the debit went over a limit. */
INLINE u64 debit(struct thread *self, struct rules *rules, struct call *call)
{
	u64 over = is_over_a_limit(self, rules, call, AND_DEBIT);

	call->debited = 1;
	add(self->process->in_flight, call->size);
	if (call->from_pool)
		add(self->process->pool_spare, -call->from_pool);
	return over;
}

/* Stop counting a call as in flight. If it allocated nothing, refund its debit. */
INLINE void settle(struct thread *self, struct call *call, int allocated)
{
	if (!call->debited)
		return;
	call->debited = 0;
	if (!allocated) {
		credit(self, call->size, call->host_size);
		add(self->process->pool_spare, call->from_pool);
	}
	add(self->process->in_flight, -call->size);
	add(self->shared->host_in_flight, -call->host_size);
}

/* Take back a call's debit, if it has one. */
INLINE void refund(struct thread *self, struct call *call)
{
	settle(self, call, 0);
}
