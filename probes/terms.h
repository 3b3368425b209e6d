// SPDX-License-Identifier: MIT OR GPL-2.0-only
/* A process's limits, which must hold from its first call, and from the first after a change of user or cgroup. */

/* The daemon answers in a few milliseconds. If it takes longer than this, the call is held. */
#define TERMS_WITHIN_NS 20000000ULL

INLINE struct place own_place(void)
{
	return (struct place){ cgroup_id(), (u32)uid_and_gid() };
}

INLINE int is_same_place(struct place *one, struct place *other)
{
	return one->cgroup == other->cgroup && one->owner == other->owner;
}

/* Have the daemon work out a place's limits, unless it has been asked. The empty entry marks that it has. */
INLINE void ask_for_terms(struct place *place, u32 pid)
{
	struct terms none = {};

	if (map_find(MAP(terms), place) || map_put(MAP(terms), place, &none, PUT_NEW))
		return;

	struct hold event = { .type = EV_PLACE, .pid = pid, .size = place->cgroup, .host_size = place->owner };

	if (ring_put(MAP(events), &event, sizeof(event), RING_WAKE))
		map_remove(MAP(terms), place);
}

/* Add the meters of a place or a budget to the `count` that the rules have, and end the list. Returns the new count. */
INLINE u64 take_terms(struct rules *rules, u64 count, struct terms *terms)
{
	for (int slot = 0; terms && slot < METERS_PER_TERMS && terms->meters[slot]; slot++) {
		opaque(count);
		if (count < METERS_PER_PROCESS)
			rules->meters[count++] = terms->meters[slot];
	}
	opaque(count);
	if (count < METERS_PER_PROCESS)
		rules->meters[count] = 0;
	return count;
}

INLINE struct terms *terms_of_budget(u32 pid)
{
	struct member *member = map_find(MAP(members), &pid);
	struct place budget = { 0, member ? member->budget : 0 };

	return map_find(MAP(terms), &budget);
}

/* Give a new process its budget. Its place can still change before it allocates. */
INLINE void give_rules(struct actor *who)
{
	u32 pid = who->pid;
	struct rules *rules = map_find(MAP(rules), &pid);

	/* The daemon leaves rules with no id for a process that it knows from NVML alone. */
	if (!rules || rules->id) {
		struct rules fresh = { .margin = who->shared->default_margin };

		if (map_put(MAP(rules), &pid, &fresh, PUT_ANY) || !(rules = map_find(MAP(rules), &pid)))
			return;
		take_terms(rules, 0, terms_of_budget(pid));
	}
	rules->id = who->process->id;
}

struct terms_wait {
	struct place place;
	struct call *call;
};

STEP(wait_for_terms)(u32 index, struct terms_wait *wait)
{
	struct place place = wait->place;
	struct terms *terms = map_find(MAP(terms), &place);

	if (!terms || terms->ready || now_ns() - wait->call->started_ns > TERMS_WITHIN_NS)
		return 1;
	yield_cpu(wait->call->sp);
	return 0;
}

/* Return rules that were made for where the process is now, or 0 if only the daemon can say what limits it. */
INLINE struct rules *rules_for_own_place(struct actor *who, struct call *call, struct rules *rules)
{
	struct terms_wait wait = { own_place(), call };

	if (!is_same_place(&who->process->place, &wait.place))
		who->process->place = wait.place;
	if (rules && is_same_place(&rules->place, &wait.place))
		return rules;
	/* What it holds already would have to move from one limit to another. */
	if (who->process->counted || !may_wait(who, call))
		return 0;
	ask_for_terms(&wait.place, who->pid);
	if (!(who->shared->flags & F_REPORT_ONLY))
		REPEAT(wait_for_terms, &wait);
	if (!(rules = find_rules(who)))
		return 0;
	/* A sibling or the daemon may have seen to it meanwhile. */
	if (is_same_place(&rules->place, &wait.place))
		return rules;

	struct terms *terms = map_find(MAP(terms), &wait.place);

	if (!terms || !terms->ready)
		return 0;
	take_terms(rules, take_terms(rules, 0, terms_of_budget(who->pid)), terms);
	rules->place = wait.place;
	return rules;
}
