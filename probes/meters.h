// SPDX-License-Identifier: MIT OR GPL-2.0-only
/* The meters, which count the bytes that calls take and give back against the host and against each limit. */

INLINE struct meter *group_meter(struct actor *who, struct rules *rules, int slot)
{
	u64 index = rules->meters[slot] & (METERS - 1);

	return index ? &who->shared->meters[index] : 0;
}

/* 1 if the meter is past its ceiling. A sign bit, not a branch, which keeps the verifier's work small. */
INLINE u64 past(struct meter *meter, u64 debited)
{
	return (meter->ceiling - (debited - meter->credited)) >> 63;
}

INLINE u64 host_size(struct actor *who, u64 kind, u64 size)
{
	if (kind == K_MANAGED)
		return 0; /* takes pages only when touched */
	return kind == K_PINNED || who->shared->flags & F_UNIFIED ? size : 0;
}

/* Debit a call if `take` is 1, or only look if it is 0. Either way, say whether it is over any limit. */
INLINE u64 judge(struct actor *who, struct rules *rules, struct call *call, const int take)
{
	struct shared *shared = who->shared;
	u64 size = call->size, host = call->host_size, over = 0;
	/* The process first and its groups after, the reverse of credit(): the daemon's reading relies on it. */
	u64 counted = (take ? add(who->process->counted, size) : who->process->counted) + size;

	if (shared->process_limit)
		over |= (shared->process_limit - counted - (rules ? rules->unseen : 0)) >> 63;
	if (host) {
		struct meter *meter = &shared->meters[0];
		u64 margin = rules ? rules->margin : shared->default_margin;

		if (take)
			add(shared->host_in_flight, host);
		over |= past(meter, (take ? add(meter->debited, host) : meter->debited) + host + margin);
	}
	if (!rules)
		return over;
	for (int slot = 0; slot < METERS_PER_PROCESS; slot++) {
		struct meter *meter = group_meter(who, rules, slot);

		if (!meter)
			break;
		over |= past(meter, (take ? add(meter->debited, size) : meter->debited) + size);
	}
	return over;
}

INLINE void credit(struct actor *who, u64 size, u64 host)
{
	struct rules *rules = find_rules(who);

	add(who->shared->meters[0].credited, host);
	for (int slot = 0; rules && slot < METERS_PER_PROCESS; slot++) {
		struct meter *meter = group_meter(who, rules, slot);

		if (!meter)
			break;
		add(meter->credited, size);
	}
	add(who->process->counted, -size);
}

INLINE u64 debit(struct actor *who, struct rules *rules, struct call *call)
{
	u64 over = judge(who, rules, call, 1);

	call->debited = 1;
	add(who->process->in_flight, call->size);
	if (call->from_pool)
		add(who->process->pool_spare, -call->from_pool);
	return over;
}

/* The call is no longer in flight. If it allocated nothing, it gets its debit back. */
INLINE void land(struct actor *who, struct call *call, int allocated)
{
	if (!call->debited)
		return;
	call->debited = 0;
	if (!allocated) {
		credit(who, call->size, call->host_size);
		add(who->process->pool_spare, call->from_pool);
	}
	add(who->process->in_flight, -call->size);
	add(who->shared->host_in_flight, -call->host_size);
}

/* The process has ended or run another program. Its limits have the room at once, for the job that comes next. */
INLINE void credit_everything(struct actor *who)
{
	/* Not the host: a forked child may still pin the pages, and /proc/meminfo tells when they are back. */
	credit(who, who->process->counted, 0);
}
