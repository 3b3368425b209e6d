// SPDX-License-Identifier: MIT OR GPL-2.0-only
/*
 * The programs. One, or one pair, serves all of libcuda's functions, which the attach cookie tells apart.
 * The loader puts libbpf.h or bcc.h before this file.
 */

#include "types.h"
#include "helpers.h"
#include "common.h"
#include "cookie.h"
#include "meters.h"
#include "terms.h"
#include "gate.h"
#include "allocations.h"
#include "memory.h"
#include "request.h"

#define LARGEST_SIZE (1ULL << 52) /* keeps the meters' signed arithmetic from wrapping */
#define NESTED_WITHIN_NS 10000000000ULL
#define CLONES_A_THREAD 0x10000
#define ALLOCATION_MANAGED 2
#define TERM_SIGNAL 15
#define CHILD_SIGNAL 17
#define CHILD_EXITED 1 /* killed and dumped are 2 and 3 */
#define CHILD_DUMPED 3
#define FROM_KERNEL 0x80
#define SIGNAL_IGNORED 1
#define SWEEP_MEMBERS_EVERY 4096 /* an eighth of the map */
#define HANDLE_IS_FD 1
#define RELEASE_THRESHOLD 4

INLINE int enrol(struct actor *who, u64 op)
{
	u64 ids = pid_and_tid();
	u32 pid = ids >> 32;

	if (find_actor(who, ids) && who->process->id)
		return 1;
	if (!who->shared)
		return 0;
	map_put(MAP(processes), &pid, who->shared->blank, PUT_NEW);
	if (!(who->process = map_find(MAP(processes), &pid))) {
		add(who->shared->lost, 1);
		return 0;
	}
	/* Of threads that make their first calls together, one does this. */
	if (replace(who->process->id, 0, new_id(who->shared))) {
		who->process->seen_whole = op == OP_INIT;
		who->process->place = own_place();
		give_rules(who);
		announce(EV_PROCESS, pid);
	}
	return 1;
}

INLINE struct call *own_call(struct actor *who)
{
	u32 tid = who->tid;
	struct call *call = map_find(MAP(calls), &tid);

	if (call && call->owner == who->process->id)
		return call;
	if (map_put(MAP(calls), &tid, who->shared->blank, PUT_ANY) || !(call = map_find(MAP(calls), &tid))) {
		note_loss(who);
		return 0;
	}
	call->owner = who->process->id;
	return call;
}

/* Of the CUmemLocation at this address: the host, or one of its NUMA nodes. Other types are parts of a device. */
INLINE int is_on_host(u64 location)
{
	return (u32)user_word(location) - 2 <= 2;
}

INLINE void record_pool(struct actor *who, u64 handle, u32 allocation_type, u64 location)
{
	struct entry entry = {};

	entry.pool.kind = allocation_type == ALLOCATION_MANAGED ? K_MANAGED : K_PINNED;
	if (allocation_type == ALLOCATION_MANAGED || is_on_host(location))
		put_entry(who, T_POOL, handle, &entry);
}

/* A pool that is not on record is a device's, and so is a stream in the place of a pool. */
INLINE u64 kind_of_pool(struct actor *who, u64 handle)
{
	struct entry *entry = find_entry(who, T_POOL, handle);

	return entry ? entry->pool.kind : K_POOL;
}

/* Fill in an allocating call's size and kind. Other calls keep size 0. */
INLINE void measure(struct actor *who, struct call *call)
{
	u64 size = call->args[1];

	switch (call->op) {
	case OP_ALLOC:
		break;
	case OP_ALLOC_PITCH: /* the least that it can be: the driver has yet to choose the pitch */
		size = (call->args[2] | call->args[3]) >> 32 ? LARGEST_SIZE : call->args[2] * call->args[3];
		break;
	case OP_ALLOC_MANAGED:
		call->kind = K_MANAGED;
		break;
	case OP_ALLOC_PINNED:
		call->kind = K_PINNED;
		break;
	case OP_ALLOC_POOL:
		call->kind = kind_of_pool(who, call->args[2]);
		break;
	case OP_CREATE:
		call->kind = is_on_host(call->args[2] + 8) ? K_PINNED : K_VMM;
		break;
	default:
		return;
	}
	call->size = size = size > LARGEST_SIZE ? LARGEST_SIZE : size;

	s64 spare = who->process->pool_spare;

	if (call->kind == K_POOL && spare > 0)
		call->from_pool = spare < size ? spare : size;
	call->host_size = host_size(who, call->kind, size - call->from_pool);
}

INLINE void cap_pool(struct actor *who, u64 most)
{
	s64 spare = who->process->pool_spare;

	if (spare > 0 && spare > most)
		add(who->process->pool_spare, most - spare);
}

INLINE void undo(struct actor *who, struct call *call)
{
	land(who, call, 0);
	if (call->took && call->op == OP_RELEASE)
		reference_handle(who, call->args[0], call->taken.handle.block);
	else if (call->took && call->op == OP_FREE)
		put_allocation(who, call->args[0], &call->taken);
	else if (call->took)
		put_entry(who, T_CONTEXT, call->args[0], &call->taken);
	else if (call->size)
		add(who->process->failed, 1);
}

/* Whether the thread is inside a call that another attachment's probe counts: a wrapper's, or this very one. */
INLINE int is_nested(struct call *call, u64 *regs, u64 cookie, u64 now)
{
	/* libcuda never calls its own probed functions, so the thread has left that call by longjmp() or an exception. */
	if (call->attachment == ATTACHMENT_OF(cookie))
		return 0;
	return regs[R_SP] <= call->sp && now - call->started_ns < NESTED_WITHIN_NS;
}

/* XLA sets a context for each operation on a stream, so a known thread costs one look-up. */
INLINE void follow_context(u64 op, u64 handle)
{
	struct actor who;
	u32 tid = pid_and_tid();
	struct call *call = map_find(MAP(calls), &tid);

	if (call || (enrol(&who, op) && (call = own_call(&who))))
		switch_context(call, handle, op == OP_CTX_PUSH ? 1 : op == OP_CTX_SET ? 0 : -1);
}

INLINE void enter(u64 *regs, u64 cookie)
{
	struct actor who;
	u64 op = OP_OF(cookie);

	if (op == OP_CTX_SET || op == OP_CTX_PUSH || op == OP_CTX_POP)
		return follow_context(op, regs[R_ARG1]);
	if (is_steered(regs, cookie) || !enrol(&who, op) || op == OP_INIT)
		return;

	struct call *call = own_call(&who);
	int returns = !(who.shared->flags & F_NO_RETURNS);
	u64 now = now_ns();

	if (!call)
		return;
	if (call->started_ns) {
		if (returns && is_nested(call, regs, cookie, now))
			return;
		land(&who, call, 0);
	}
	call->op = op;
	call->sp = regs[R_SP];
	call->turn = RUNNING;
	call->started_ns = now;
	call->attachment = ATTACHMENT_OF(cookie);
	call->ceiling = who.shared->meters[0].ceiling;
	call->args[0] = regs[R_ARG1];
	call->args[1] = regs[R_ARG2];
	call->args[2] = regs[R_ARG3];
	call->args[3] = regs[R_ARG4];
	call->size = call->kind = call->host_size = call->from_pool = call->took = 0;
	add(who.process->calls, 1);
	/* Taken on entry, as another thread may be given the same address or handle before our return probe runs. */
	if (op == OP_FREE) {
		call->took = take_allocation(&who, call->args[0], &call->taken);
		return;
	}
	if (op == OP_CTX_DESTROY) {
		call->took = take_entry(&who, T_CONTEXT, call->args[0], &call->taken);
		return;
	}
	if (op == OP_RELEASE)
		return begin_release(&who, call);
	measure(&who, call);
	if (!call->size || call->kind == K_MANAGED)
		return;
	gate(&who, call, regs, cookie);
	if (!returns && call->debited) {
		/* The outcome will never be known: only the host's meter keeps the debit. */
		add(who.shared->meters[0].debited, call->host_size);
		land(&who, call, 0);
	}
}

INLINE void finish_allocation(struct actor *who, struct call *call)
{
	u64 result = user_word(call->args[0]), kind = call->kind;
	u64 size = call->op == OP_ALLOC_PITCH ? user_word(call->args[1]) * call->args[3] : call->size;

	if (size > LARGEST_SIZE)
		size = call->size;
	/* Debit again where the gate failed open, or the pitch made the call larger. */
	if (kind != K_MANAGED && (!call->debited || size != call->size)) {
		land(who, call, 0);
		call->size = size;
		call->host_size = host_size(who, kind, size - call->from_pool);
		debit(who, find_rules(who), call);
	}
	if (call->op == OP_CREATE)
		land(who, call, record_block(who, result, kind, size));
	else
		land(who, call, record_allocation(who, call, result, kind, size));
}

INLINE void retain_primary(struct actor *who, u32 device, u64 handle)
{
	struct key key = { who->process->id, T_PRIMARY, device };
	struct entry fresh = {}, *primary;

	map_put(MAP(entries), &key, &fresh, PUT_NEW);
	if ((primary = map_find(MAP(entries), &key))) {
		primary->primary.context = handle;
		add(primary->primary.references, 1);
	}
	open_context(who, handle);
}

INLINE void destroy_context(struct actor *who, struct call *call)
{
	if (*current_context(call) == call->args[0])
		switch_context(call, 0, -1); /* destroying the current context pops it */
	if (call->took) {
		empty_context(who, &call->taken);
		add(who->process->contexts, -1);
	}
	empty_unknown_context(who, 0);
}

INLINE void end_primary(struct actor *who, u32 device, int release)
{
	struct entry *primary = find_entry(who, T_PRIMARY, device);
	struct rules *rules = find_rules(who);
	int counted_all = who->process->seen_whole && !(rules && rules->older);

	/* A release resets only on the last reference, which only a count from the start can tell. */
	if (release && (!primary || !counted_all || add(primary->primary.references, -1) != 1))
		return;

	u64 handle = primary ? primary->primary.context : 0;
	struct entry *context = handle ? find_entry(who, T_CONTEXT, handle) : 0;

	if (!context)
		return empty_unknown_context(who, 0);
	empty_context(who, context);
	empty_unknown_context(who, 1);
}

INLINE void finish(struct actor *who, struct call *call, u64 op)
{
	u64 first = call->args[0];

	switch (op) {
	case OP_ALLOC ... OP_CREATE:
		finish_allocation(who, call);
		break;
	case OP_FREE:
		if (call->took)
			free_allocation(who, &call->taken);
		else
			add(who->process->unknown_frees, 1);
		break;
	case OP_POOL_CREATE:
		record_pool(who, user_word(first), user_word(call->args[1]), call->args[1] + 8);
		break;
	case OP_POOL_GET:
		record_pool(who, user_word(first), call->args[2], call->args[1]);
		break;
	case OP_POOL_TRIM:
		if (kind_of_pool(who, first) == K_POOL)
			cap_pool(who, call->args[1]);
		break;
	case OP_POOL_DESTROY:
		if (!remove_entry(who, T_POOL, first))
			cap_pool(who, 0);
		break;
	case OP_POOL_SET:
		if ((u32)call->args[1] == RELEASE_THRESHOLD && kind_of_pool(who, first) == K_POOL) {
			u64 keep = user_word(call->args[2]);

			who->process->pool_keep = keep > LARGEST_SIZE ? LARGEST_SIZE : keep;
			cap_pool(who, keep);
		}
		break;
	case OP_MAP:
		record_mapping(who, first, call->args[1], call->args[3]);
		break;
	case OP_UNMAP:
		unmap_range(who, first, call->args[1]);
		break;
	case OP_RELEASE:
		if (call->took)
			drop_block(who, call->taken.handle.block);
		else
			add(who->process->unknown_frees, 1);
		break;
	case OP_RETAIN:
	case OP_IMPORT:
		retain_handle(who, user_word(first), op == OP_RETAIN);
		break;
	case OP_EXPORT:
		if ((u32)call->args[2] == HANDLE_IS_FD) {
			u32 fd = 0;

			read_user(&fd, sizeof(fd), first);
			record_export(who, fd, call->args[1]);
		}
		break;
	case OP_ARRAY:
		add(who->process->arrays, 1);
		break;
	case OP_GRAPH:
		add(who->process->graph_nodes, 1);
		break;
	case OP_CTX_CREATE:
		first = user_word(first);
		open_context(who, first);
		switch_context(call, first, 1);
		break;
	case OP_PRIMARY_RETAIN:
		retain_primary(who, call->args[1], user_word(first));
		break;
	case OP_CTX_DESTROY:
		destroy_context(who, call);
		break;
	case OP_PRIMARY_RELEASE:
	case OP_PRIMARY_RESET:
		end_primary(who, first, op == OP_PRIMARY_RELEASE);
	}
}

INLINE void leave(u64 *regs)
{
	struct actor who;

	if (!find_actor(&who, pid_and_tid()))
		return;

	u32 tid = who.tid;
	struct call *call = map_find(MAP(calls), &tid);

	if (!call || !call->started_ns || call->owner != who.process->id || regs[R_SP] != call->sp + RETURN_POPS)
		return;
	if ((u32)regs[R_RESULT] == OUT_OF_MEMORY && call->debited)
		report_failure(&who, call);
	follow_request(&who, call, regs[R_RESULT]);
	who.raised = who.shared->meters[0].ceiling - call->ceiling;
	if ((u32)regs[R_RESULT])
		undo(&who, call);
	else
		finish(&who, call, call->op);
	call->started_ns = 0;
}

PROGRAM("uprobe.s", on_enter)
{
	use_own_stack();
	enter(ctx, attach_cookie(ctx));
	return 0;
}

PROGRAM("uretprobe", on_return)
{
	use_own_stack();
	leave(ctx);
	return 0;
}

/* Give a new child its parent's scope and budget. */
INLINE void inherit(struct member *parent, u32 child)
{
	struct shared *shared = find_shared();
	struct member copy = { parent->scope == SCOPE_ROOT ? ROOTS_CHILD : parent->scope & ~SCOPE_ROOT, parent->budget };

	if (!shared)
		return;

	u64 added = add(shared->members_added, 1) + 1;
	long failed = map_put(MAP(members), &child, &copy, PUT_ANY);

	if (failed)
		add(shared->members_lost, 1);
	/* Only the daemon removes the members that have ended. A fork storm must not fill the map first. */
	if (failed || added % SWEEP_MEMBERS_EVERY == 0)
		announce(EV_MEMBERS, child);
}

/* The record's pid is at byte 8 and its clone flags at byte 32, as the loader checks. */
PROGRAM("tracepoint", on_fork)
{
	u32 child = *(u32 *)&ctx[1], parent = pid_and_tid() >> 32;

	if (ctx[4] & CLONES_A_THREAD)
		return 0;

	struct member *member = map_find(MAP(members), &parent);

	/* Whatever is stored under this number belongs to an earlier owner of it. */
	map_remove(MAP(processes), &child);
	map_remove(MAP(rules), &child);
	if (member)
		inherit(member, child);
	else
		map_remove(MAP(members), &child);
	return 0;
}

INLINE void note_killer(u32 target, u32 signal, u32 code)
{
	struct process *process = map_find(MAP(processes), &target);

	if (!process || process->killed_signal == KILL_SIGNAL)
		return;
	process->killed_signal = signal;
	process->killed_ns = now_ns();
	process->killer_pid = code == FROM_KERNEL ? 0 : pid_and_tid() >> 32;
	thread_name(process->killer_name, sizeof(process->killer_name));
}

/*
 * A process's last thread sends its parent SIGCHLD, after its memory has gone and before wait() can return.
 * A traced thread sends one too as it exits alone, and then the leader still runs.
 */
INLINE void note_exit(void)
{
	struct actor who;

	if (find_actor(&who, pid_and_tid()) && who.process->leader_exited)
		credit_everything(&who);
}

/* The record's signal is at byte 8, its code at 16, its target at 36 and its result at 44, as the loader checks. */
PROGRAM("tracepoint", on_signal)
{
	u32 *record = (u32 *)ctx, signal = record[2], code = record[4], target = record[9];
	int is_ignored = record[11] == SIGNAL_IGNORED; /* as even SIGKILL is, by a container's first process */

	if ((signal == KILL_SIGNAL || signal == TERM_SIGNAL) && !is_ignored)
		note_killer(target, signal, code);
	else if (signal == CHILD_SIGNAL && code >= CHILD_EXITED && code <= CHILD_DUMPED)
		note_exit();
	return 0;
}

/* The second argument is the id that the thread had before it became the leader. */
PROGRAM("raw_tracepoint", on_exec)
{
	struct actor who;
	int used_cuda = find_actor(&who, pid_and_tid());
	u32 pid = who.pid, former_tid = ctx[1];

	if (used_cuda) {
		credit_everything(&who);
		map_remove(MAP(processes), &pid);
		map_remove(MAP(calls), &former_tid);
		announce(EV_PROCESS, pid);
	}
	map_remove(MAP(rules), &pid);
	/* Now, long before the program can reach the driver. */
	if (who.shared && who.shared->flags & F_NEEDS_RULES && in_scope(who.shared, pid)) {
		struct place place = own_place();

		ask_for_terms(&place, pid);
	}
	return 0;
}

/* Fires for each thread. The daemon learns of a whole process's end from its pidfd. */
PROGRAM("raw_tracepoint", on_thread_exit)
{
	struct actor who;
	int used_cuda = find_actor(&who, pid_and_tid());
	u32 tid = who.tid;
	struct call *call = map_find(MAP(calls), &tid);

	if (used_cuda && call && call->owner == who.process->id)
		land(&who, call, 0);
	if (used_cuda && who.tid == who.pid)
		who.process->leader_exited = 1;
	if (call)
		map_remove(MAP(calls), &tid);
	return 0;
}

/* Carry out a command that is about the thread's call of that time. Returns whether it could. */
INLINE int command_call(struct actor *who, u64 command, u64 started_ns, u64 until_ns)
{
	u32 tid = who->tid;
	struct call *call = map_find(MAP(calls), &tid);

	if (!call || call->started_ns != started_ns)
		return 0;
	switch (command) {
	case CMD_PARK:
		return replace(call->turn, WAITING, PARKED);
	case CMD_REFUSE:
		return replace(call->turn, WAITING, REFUSED);
	case CMD_LET_GO:
		call->turn = RUNNING;
		break;
	case CMD_REFUSE_REPEATS:
		who->process->hopeless_kind = call->kind;
		who->process->hopeless_size = call->size;
		who->process->hopeless_until_ns = until_ns;
		break;
	case CMD_ADMIT:
		if (call->debited || call->turn == RUNNING)
			return 0;
		if (!(who->shared->flags & F_NO_RETURNS))
			debit(who, find_rules(who), call);
		else if (call->turn == PARKED)
			add(who->shared->meters[0].debited, call->host_size);
	}
	return 1;
}

/* Never attached. The daemon and the tracer run it for updates that must be atomic with the probes' own. */
PROGRAM("raw_tracepoint", on_command)
{
	struct actor who;
	u64 command = ctx[0];

	if (!find_actor(&who, ctx[1]))
		return 0;
	if (command == CMD_CLOSE_EXPORT)
		close_export(&who, ctx[2], ctx[3]);
	else if (command == CMD_CAP_POOL)
		cap_pool(&who, ctx[2]);
	else if (command == CMD_LEAVE_ALONE)
		who.process->left_alone_until_ns = ctx[2];
	else
		return command_call(&who, command, ctx[2], ctx[3]);
	return 1;
}
