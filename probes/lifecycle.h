// SPDX-License-Identifier: MIT OR GPL-2.0-only
/* The tracepoint programs, which follow each process through fork, exec, signals and exit. */

#define SWEEP_MEMBERS_EVERY 4096 /* an eighth of the map */

/* The kernel's CLONE_THREAD, SIGTERM, SIGCHLD, CLD_EXITED, CLD_DUMPED, SI_KERNEL and TRACE_SIGNAL_IGNORED */
#define CLONES_A_THREAD 0x10000
#define TERM_SIGNAL 15
#define CHILD_SIGNAL 17
#define CHILD_EXITED 1
#define CHILD_DUMPED 3 /* CLD_KILLED lies between these two */
#define FROM_KERNEL 0x80
#define SIGNAL_IGNORED 1

/* Read a field of a tracepoint's record. kernel/ledger.py checks these offsets before it attaches a program. */
#define RECORD_FIELD(type, record, offset) (*(type *)((char *)(record) + (offset)))
#define FORK_PID_OFFSET 8
#define FORK_FLAGS_OFFSET 32
#define SIGNAL_NUMBER_OFFSET 8
#define SIGNAL_CODE_OFFSET 16
#define SIGNAL_TARGET_OFFSET 36
#define SIGNAL_RESULT_OFFSET 44

/* Give a new child its parent's scope and budget. */
INLINE void inherit_membership(struct member *parent, u32 child)
{
	struct shared *shared = find_shared();
	struct member copy = { .scope = parent->scope & ~SCOPE_ROOT, .budget = parent->budget };

	if (parent->scope == SCOPE_ROOT)
		copy.scope = ROOTS_CHILD;
	if (!shared)
		return;

	u64 added = add(shared->members_added, 1) + 1;
	long error = map_put(MAP(members), &child, &copy, PUT_ANY);

	if (error)
		add(shared->members_lost, 1);
	/* Only the daemon removes the members that have ended. Wake it before a fork storm can fill the map. */
	if (error || added % SWEEP_MEMBERS_EVERY == 0)
		wake_daemon(EV_MEMBERS, child);
}

PROGRAM("tracepoint", on_fork)
{
	u32 child = RECORD_FIELD(u32, ctx, FORK_PID_OFFSET);
	u32 parent = own_pid();

	if (RECORD_FIELD(u64, ctx, FORK_FLAGS_OFFSET) & CLONES_A_THREAD)
		return 0;

	struct member *member = map_find(MAP(members), &parent);

	/* Whatever is stored under this PID belongs to an earlier process. */
	map_remove(MAP(processes), &child);
	map_remove(MAP(rules), &child);
	if (member)
		inherit_membership(member, child);
	else
		map_remove(MAP(members), &child);
	return 0;
}

/* Record the running thread as the sender of a signal to a GPU process. The first SIGKILL is never overwritten. */
INLINE void note_killer(u32 target, u32 signal, u32 code)
{
	struct process *process = map_find(MAP(processes), &target);

	if (!process || process->killed_signal == KILL_SIGNAL)
		return;
	process->killed_signal = signal;
	process->killed_ns = now_ns();
	process->killer_pid = code == FROM_KERNEL ? 0 : own_pid();
	thread_name(process->killer_name, sizeof(process->killer_name));
}

/*
 * Credit a process that has ended, so that its limits have room at once for the next job. The host gets no credit:
 * a forked child may still pin the pages, and /proc/meminfo tells when they are back.
 *
 * The last thread sends the parent SIGCHLD, after the memory has gone and before wait() can return. But a traced
 * thread sends one too when it exits alone. So the process keeps its own count, from which the daemon's next pass
 * charges its groups again if it lives on.
 */
INLINE void note_exit(void)
{
	struct thread self;

	if (!find_thread(&self, pid_and_tid()) || self.process->exit_stage != LEADER_EXITED)
		return;
	credit_groups(&self, self.process->counted);
	self.process->exit_stage = EXIT_CREDITED;
	wake_daemon(EV_WAKE, self.pid);
}

PROGRAM("tracepoint", on_signal)
{
	u32 signal = RECORD_FIELD(u32, ctx, SIGNAL_NUMBER_OFFSET);
	u32 code = RECORD_FIELD(u32, ctx, SIGNAL_CODE_OFFSET);
	u32 target = RECORD_FIELD(u32, ctx, SIGNAL_TARGET_OFFSET);
	u32 result = RECORD_FIELD(u32, ctx, SIGNAL_RESULT_OFFSET);

	if (signal == KILL_SIGNAL || signal == TERM_SIGNAL) {
		/* A container's first process can ignore even SIGKILL. */
		if (result != SIGNAL_IGNORED)
			note_killer(target, signal, code);
	} else if (signal == CHILD_SIGNAL && code >= CHILD_EXITED && code <= CHILD_DUMPED) {
		note_exit();
	}
	return 0;
}

PROGRAM("raw_tracepoint", on_exec)
{
	struct thread self;
	int used_cuda = find_thread(&self, pid_and_tid());
	u32 pid = self.pid;
	u32 former_tid = ctx[1]; /* the thread's id before the exec made it the leader */

	if (used_cuda) {
		/* An exec by another thread ends the leader, which under a debugger has looked like the process's exit. */
		if (self.process->exit_stage != EXIT_CREDITED)
			credit_groups(&self, self.process->counted);
		self.process->counted = 0;
		map_remove(MAP(processes), &pid);
		map_remove(MAP(calls), &former_tid);
		wake_daemon(EV_PROCESS, pid);
	}
	map_remove(MAP(rules), &pid);
	/* Ask for the new program's limits now, long before it can reach the driver. */
	if (self.shared && (self.shared->flags & F_NEEDS_RULES) && in_scope(self.shared, pid)) {
		struct place place = own_place();

		ask_for_terms(&place, pid);
	}
	return 0;
}

/* This runs for each thread. The daemon learns of a whole process's end from its pidfd. */
PROGRAM("raw_tracepoint", on_thread_exit)
{
	struct thread self;
	int used_cuda = find_thread(&self, pid_and_tid());
	u32 tid = self.tid;
	struct call *call = map_find(MAP(calls), &tid);

	if (used_cuda && call && call->owner == self.process->id)
		refund(&self, call);
	if (used_cuda && self.tid == self.pid)
		self.process->exit_stage = LEADER_EXITED;
	if (call)
		map_remove(MAP(calls), &tid);
	return 0;
}
