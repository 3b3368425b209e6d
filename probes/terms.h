// SPDX-License-Identifier: MIT OR GPL-2.0-only
/*
 * Chooses the meters that apply to a process. Its limits must hold from its first call, and from the first call after
 * a change of user or cgroup, when the daemon has not seen it yet.
 *
 * So the daemon keeps a list of meters (`struct terms`) ready for each pair of cgroup and user (`struct place`), and
 * for each budget of `exec --limit`. The probe copies the lists that apply into the process's `struct rules`.
 */

/* The daemon answers in a few milliseconds. If it takes longer than this, the call is held. */
#define TERMS_TIMEOUT_NS 20000000ULL

INLINE struct place own_place(void)
{
	return (struct place){ .cgroup = cgroup_id(), .owner = (u32)uid_and_gid() };
}

INLINE int is_same_place(struct place *one, struct place *other)
{
	return one->cgroup == other->cgroup && one->owner == other->owner;
}

/* Ask the daemon to work out a place's limits, unless it has been asked. An empty entry marks that it has. */
INLINE void ask_for_terms(struct place *place, u32 pid)
{
	struct terms empty = {};

	if (map_find(MAP(terms), place))
		return;
	if (map_put(MAP(terms), place, &empty, PUT_NEW) != 0)
		return;

	struct hold event = { .type = EV_PLACE, .pid = pid, .size = place->cgroup, .host_size = place->owner };

	if (ring_put(MAP(events), &event, sizeof(event), RING_WAKE) != 0)
		map_remove(MAP(terms), place); /* so that the next call asks again */
}

/* Append the meters of `terms` to the first `count` of the rules' meters, and end the list. Returns the new count. */
INLINE u64 append_meters(struct rules *rules, u64 count, struct terms *terms)
{
	for (int position = 0; terms && position < METERS_PER_TERMS; position++) {
		if (!terms->meters[position])
			break;
		opaque(count);
		if (count < METERS_PER_PROCESS) {
			rules->meters[count] = terms->meters[position];
			count++;
		}
	}
	opaque(count);
	if (count < METERS_PER_PROCESS)
		rules->meters[count] = 0;
	return count;
}

INLINE struct terms *find_budget_terms(u32 pid)
{
	struct member *member = map_find(MAP(members), &pid);
	struct place budget = { .cgroup = 0, .owner = member ? member->budget : 0 };

	return map_find(MAP(terms), &budget);
}

/* Give a new process rules that have only its budget's meters. Its place can still change before it allocates. */
INLINE void create_rules(struct thread *self)
{
	u32 pid = self->pid;
	struct rules *rules = map_find(MAP(rules), &pid);

	/* Rules with no id are kept. The daemon wrote them for this process, when it knew it from NVML alone. */
	if (!rules || rules->id) {
		struct rules fresh = { .margin = self->shared->default_margin };

		if (map_put(MAP(rules), &pid, &fresh, PUT_ANY) != 0)
			return;
		rules = map_find(MAP(rules), &pid);
		if (!rules)
			return;
		append_meters(rules, 0, find_budget_terms(pid));
	}
	rules->id = self->process->id;
}

struct terms_wait {
	struct place place;
	struct call *call;
};

STEP(wait_for_terms)(u32 index, struct terms_wait *wait)
{
	struct place place = wait->place;
	struct terms *terms = map_find(MAP(terms), &place);

	if (!terms || terms->ready || now_ns() - wait->call->started_ns > TERMS_TIMEOUT_NS)
		return STOP_LOOP;
	yield_cpu(wait->call->sp);
	return CONTINUE_LOOP;
}

/* Return rules that match the process's present place, or 0 if only the daemon can say which limits apply. */
INLINE struct rules *rules_for_own_place(struct thread *self, struct call *call, struct rules *rules)
{
	struct terms_wait wait = { own_place(), call };

	if (!is_same_place(&self->process->place, &wait.place))
		self->process->place = wait.place;
	if (rules && is_same_place(&rules->place, &wait.place))
		return rules;
	/* Memory that the process already holds would have to move from one meter to another. */
	if (self->process->counted)
		return 0;
	if (!may_wait(self, call))
		return 0;

	ask_for_terms(&wait.place, self->pid);
	if (!(self->shared->flags & F_REPORT_ONLY))
		REPEAT(wait_for_terms, &wait);

	rules = find_rules(self);
	if (!rules)
		return 0;
	/* Another thread or the daemon may have updated the rules meanwhile. */
	if (is_same_place(&rules->place, &wait.place))
		return rules;

	struct terms *terms = map_find(MAP(terms), &wait.place);

	if (!terms || !terms->ready)
		return 0;

	u64 count = append_meters(rules, 0, find_budget_terms(self->pid));

	append_meters(rules, count, terms);
	rules->place = wait.place;
	return rules;
}
