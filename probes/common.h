// SPDX-License-Identifier: MIT OR GPL-2.0-only
/* The ledger's maps, and how its programs reach them. */

DECLARE_MAP(shared)
DECLARE_MAP(processes)
DECLARE_MAP(rules)
DECLARE_MAP(terms)
DECLARE_MAP(budgets)
DECLARE_MAP(members)
DECLARE_MAP(slots)
DECLARE_MAP(entries)
DECLARE_MAP(released)
DECLARE_MAP(exports)
DECLARE_MAP(calls)
DECLARE_MAP(events)
DECLARE_MAP(hold_events)

/* The calling thread, and what is known of its process. */
struct actor {
	u32 pid;
	u32 tid;
	struct shared *shared;
	struct process *process;
	s64 raised; /* how far the host's ceiling rose during the call that is now returning */
};

INLINE struct shared *find_shared(void)
{
	u32 zero = 0;

	return map_find(MAP(shared), &zero);
}

INLINE int find_actor(struct actor *who, u64 ids)
{
	u32 pid = ids >> 32;

	who->pid = pid;
	who->tid = ids;
	who->raised = 0;
	who->shared = find_shared();
	who->process = map_find(MAP(processes), &pid);
	return who->shared && who->process;
}

INLINE int in_scope(struct shared *shared, u32 pid)
{
	if (!(shared->flags & F_SCOPED))
		return 1;

	struct member *member = map_find(MAP(members), &pid);

	return member && member->scope & IN_SCOPE;
}

INLINE struct rules *find_rules(struct actor *who)
{
	u32 pid = who->pid;
	struct rules *rules = map_find(MAP(rules), &pid);

	if (rules && rules->id != who->process->id)
		rules = 0;
	opaque(rules);
	return rules;
}

INLINE u64 new_id(struct shared *shared)
{
	return add(shared->next_id, 1) + 1;
}

INLINE void note_loss(struct actor *who)
{
	add(who->shared->lost, 1);
	add(who->process->lost, 1);
}

INLINE struct entry *find_entry(struct actor *who, u64 table, u64 id)
{
	struct key key = { who->process->id, table, id };

	return map_find(MAP(entries), &key);
}

INLINE int put_entry(struct actor *who, u64 table, u64 id, struct entry *entry)
{
	struct key key = { who->process->id, table, id };

	if (!map_put(MAP(entries), &key, entry, PUT_ANY))
		return 1;
	note_loss(who);
	return 0;
}

INLINE int remove_entry(struct actor *who, u64 table, u64 id)
{
	struct key key = { who->process->id, table, id };

	return !map_remove(MAP(entries), &key);
}

/* Remove an entry and copy it to `taken`. Returns 0 if there is none. */
INLINE int take_entry(struct actor *who, u64 table, u64 id, struct entry *taken)
{
	struct entry *entry = find_entry(who, table, id);

	if (!entry)
		return 0;
	*taken = *entry;
	return remove_entry(who, table, id);
}

INLINE void announce(u32 type, u32 pid)
{
	struct hold event = { .type = type, .pid = pid };

	ring_put(MAP(events), &event, sizeof(event), RING_WAKE);
}

/* Whether a call of this process may be kept waiting. Nothing waits for a daemon that has died or hangs. */
INLINE int may_wait(struct actor *who, struct call *call)
{
	return call->started_ns < who->shared->lease_until_ns && in_scope(who->shared, who->pid);
}

/*
 * Let other threads have this CPU. Reading a task's memory calls cond_resched(), under every preemption model.
 * It needs the kernel's BTF. A fully preemptible kernel does without, since it takes the CPU away by itself.
 */
INLINE void yield_cpu(u64 mapped_address)
{
#ifndef PREEMPTIBLE
	char byte;

	read_task(&byte, sizeof(byte), mapped_address, current_task(), 0);
#endif
}
