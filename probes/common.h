// SPDX-License-Identifier: MIT OR GPL-2.0-only
/* The ledger's maps, and the functions through which its programs reach them. layout.py says what each map holds. */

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

/* Sizes are capped at this, which keeps the meters' signed arithmetic from wrapping. */
#define LARGEST_SIZE (1ULL << 52)

/* The `started_ns` of a call until time_of() has been asked. */
#define NOT_TIMED 1

/* The thread for which a program runs, with the records that nearly every function needs. */
struct thread {
	u32 pid;
	u32 tid;
	struct shared *shared;
	struct process *process;
	s64 ceiling_rise; /* how far the daemon raised the host's ceiling during the call that is now returning */
};

INLINE struct shared *find_shared(void)
{
	u32 zero = 0;

	return map_find(MAP(shared), &zero);
}

/* Fill in `self` from a value of pid_and_tid(). Returns whether the ledger knows the process. */
INLINE int find_thread(struct thread *self, u64 ids)
{
	u32 pid = ids >> 32;

	self->pid = pid;
	self->tid = ids;
	self->ceiling_rise = 0;
	self->shared = find_shared();
	self->process = map_find(MAP(processes), &pid);
	return self->shared && self->process;
}

INLINE struct call *find_call(u32 tid)
{
	return map_find(MAP(calls), &tid);
}

/* Tell whether the daemon may act on a process. With --only-under, it may act only on that root's descendants. */
INLINE int in_scope(struct shared *shared, u32 pid)
{
	if (!(shared->flags & F_SCOPED))
		return 1;

	struct member *member = map_find(MAP(members), &pid);

	return member && (member->scope & IN_SCOPE);
}

/* Find the process's rules. Those of an earlier process with the same PID do not count. */
INLINE struct rules *find_rules(struct thread *self)
{
	u32 pid = self->pid;
	struct rules *rules = map_find(MAP(rules), &pid);

	if (rules && rules->id != self->process->id)
		rules = 0;
	opaque(rules);
	return rules;
}

/* Return a number that is not 0 and has never been returned before. */
INLINE u64 new_id(struct shared *shared)
{
	return add(shared->next_id, 1) + 1;
}

/* Record that an update was dropped, so that the process's figures are no longer shown as exact. */
INLINE void note_loss(struct thread *self)
{
	add(self->shared->lost, 1);
	add(self->process->lost, 1);
}

INLINE struct entry *find_entry(struct thread *self, u64 table, u64 id)
{
	struct key key = { self->process->id, table, id };

	return map_find(MAP(entries), &key);
}

/* Store an entry. Returns 0 if the map is full. */
INLINE int put_entry(struct thread *self, u64 table, u64 id, struct entry *entry)
{
	struct key key = { self->process->id, table, id };
	long error = map_put(MAP(entries), &key, entry, PUT_ANY);

	if (error) {
		note_loss(self);
		return 0;
	}
	return 1;
}

/* Remove an entry. Returns 0 if there is none. */
INLINE int remove_entry(struct thread *self, u64 table, u64 id)
{
	struct key key = { self->process->id, table, id };

	return map_remove(MAP(entries), &key) == 0;
}

/* Remove an entry and copy it to `taken`. Returns 0 if there is none. */
INLINE int take_entry(struct thread *self, u64 table, u64 id, struct entry *taken)
{
	struct entry *entry = find_entry(self, table, id);

	if (!entry)
		return 0;
	*taken = *entry;
	return remove_entry(self, table, id);
}

/* Wake the daemon with an event that carries only a PID. */
INLINE void wake_daemon(u32 type, u32 pid)
{
	struct hold event = { .type = type, .pid = pid };

	ring_put(MAP(events), &event, sizeof(event), RING_WAKE);
}

/*
 * Return the time by which events name a call. A clock is slow to read and most calls raise no event,
 * so it is read only when a call first needs it.
 */
INLINE u64 time_of(struct call *call)
{
	if (call->started_ns == NOT_TIMED)
		call->started_ns = now_ns();
	return call->started_ns;
}

/*
 * Tell whether a call may be kept waiting. The lease runs out if the daemon dies or hangs, and then nothing waits.
 * This also times the call, so code that keeps it waiting may read `started_ns`.
 */
INLINE int may_wait(struct thread *self, struct call *call)
{
	return time_of(call) < self->shared->lease_until_ns && in_scope(self->shared, self->pid);
}

/*
 * Let other threads have this CPU. Reading a task's memory calls cond_resched(), under every preemption model.
 * That read needs the kernel's BTF. A fully preemptible kernel does without, since it takes the CPU away by itself.
 */
INLINE void yield_cpu(u64 mapped_address)
{
#ifndef PREEMPTIBLE
	char byte;

	read_task(&byte, sizeof(byte), mapped_address, current_task(), 0);
#endif
}
