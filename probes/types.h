// SPDX-License-Identifier: MIT OR GPL-2.0-only
/* The layout of the maps. watchdogd/kernel/layout.py mirrors it, and a test compares the two. */

enum kind { K_DEVICE, K_MANAGED, K_PINNED, K_POOL, K_VMM, KINDS };

/* The attach cookie: which of libcuda's functions fired. */
enum op {
	OP_INIT,
	OP_ALLOC,
	OP_ALLOC_PITCH,
	OP_ALLOC_MANAGED,
	OP_ALLOC_PINNED,
	OP_ALLOC_POOL,
	OP_CREATE,
	OP_FREE,
	OP_POOL_TRIM,
	OP_POOL_DESTROY,
	OP_POOL_SET,
	OP_MAP,
	OP_UNMAP,
	OP_RELEASE,
	OP_RETAIN,
	OP_EXPORT,
	OP_IMPORT,
	OP_ARRAY,
	OP_GRAPH,
	OP_CTX_CREATE,
	OP_CTX_DESTROY,
	OP_CTX_SET,
	OP_CTX_PUSH,
	OP_CTX_POP,
	OP_PRIMARY_RETAIN,
	OP_PRIMARY_RELEASE,
	OP_PRIMARY_RESET,
	OP_POOL_CREATE,
	OP_POOL_GET,
	OP_MEM_INFO,
	OP_TOTAL_MEM,
};

enum flag {
	F_SCOPED = 1, /* act only on the members that are IN_SCOPE */
	F_REPORT_ONLY = 2, /* observe mode */
	F_NO_RETURNS = 4, /* return probes are unsafe on this kernel, and are not attached */
	F_UNIFIED = 8, /* device memory comes out of the host's RAM */
	F_NEEDS_RULES = 16, /* some limit depends on a process's cgroup or user */
};

/* layout.py says what each event and command means. */
enum event_type { EV_PROCESS, EV_WAKE, EV_LARGE, EV_HELD, EV_PLACE, EV_GRANTED, EV_MEMBERS, EV_FAILED, EV_ANSWERED };
enum command {
	CMD_ADMIT,
	CMD_CLOSE_EXPORT,
	CMD_CAP_POOL,
	CMD_PARK,
	CMD_REFUSE,
	CMD_LET_GO,
	CMD_REFUSE_REPEATS,
	CMD_LEAVE_ALONE,
	CMD_REFUND,
	CMD_KEEP,
	CMD_STOP_KEEPING,
};

/* Where a call stands with the gate. */
enum turn {
	RUNNING,
	WAITING, /* in a probe */
	PARKED, /* it will stop for a tracer after the function's first instruction */
	REFUSED, /* the entry probe is to make it fail */
	KEPT, /* in a probe, while the tracer writes to its memory */
};

/* How far a process has come with its exit. */
enum exit_stage { NOT_EXITING, LEADER_EXITED, EXIT_CREDITED };

/* A member's place under --only-under. The higher bits are a mark of the daemon's, which forks inherit. */
enum scope { OUT_OF_SCOPE, IN_SCOPE, SCOPE_ROOT, ROOTS_CHILD };

/* The tables that share the `entries` map. */
enum table { T_ALLOCATION, T_HANDLE, T_BLOCK, T_MAPPING, T_CONTEXT, T_PRIMARY, T_POOL };

enum {
	HOST_METER = 0, /* counts the host's RAM. The other meters are limits on groups. */
	METERS = 1024,
	METERS_PER_TERMS = 3,
	METERS_PER_PROCESS = 2 * METERS_PER_TERMS, /* those of its budget, and those of its place */
	CONTEXT_DEPTH = 8, /* a deeper stack of current contexts wraps round */
	BLANK_WORDS = 64, /* enough for a `struct process` or a `struct call` */
	SLOT_BITS = 12, /* 4,096 slots, in 256 KiB */
};

/* Both totals only rise, so the daemon can read them before and after a measurement to bound what changed meanwhile. */
struct meter {
	u64 debited;
	u64 credited;
	u64 ceiling; /* set by the daemon: debited - credited may rise to this */
};

/* Settings and totals for the whole host. The daemon maps this into its own memory. */
struct shared {
	u64 flags;
	u64 lease_until_ns; /* calls may be held until then. The daemon keeps renewing it. */
	u64 process_limit; /* in bytes, or 0 for none */
	u64 default_margin; /* for a process that has no rules yet */
	u64 large_bytes; /* a call of this size is reported as EV_LARGE */
	s64 wake_after; /* host bytes still to be debited before the daemon is woken */
	s64 host_in_flight; /* host bytes of the calls that are debited and have not returned */
	u64 host_spare; /* what pools and ZFS's cache could add to the room on the host's meter */
	u64 next_id;
	u64 lost; /* updates that a full map or a long walk dropped */
	struct meter meters[METERS];
	u64 refused; /* by the probe alone */
	u64 attachments; /* the daemon's count, which numbers them */
	u64 members_added;
	u64 members_lost; /* children that a full map left out of their parent's scope and budget */
	u64 blank[BLANK_WORDS]; /* zeroes for a new record, for which a program's 512 bytes of stack have no room */
};

/* Where a process runs, as far as limits care. The daemon keeps meters ready for each, and for each budget. */
struct place {
	u64 cgroup; /* 0 for a budget */
	u64 owner; /* the uid, or the budget */
};

struct key {
	u64 owner; /* the process's id */
	u64 table;
	u64 id; /* an address, a handle, a block's id or a device's number */
};

/* A row of one of the tables. */
struct entry {
	union {
		struct { u64 size, kind, context, epoch; } allocation;
		struct { u64 block; s64 references; } handle;
		struct { u64 size, kind; s64 users; } block;
		struct { u64 size, block; } mapping;
		struct { s64 bytes[K_POOL]; u64 epoch; } context;
		struct { u64 context; s64 references; } primary;
		struct { u64 kind; } pool; /* only of host and managed pools */
	};
};

/* One process's account. layout.py calls it Account. */
struct process {
	u64 id; /* new with each exec, so that entries left behind are never mistaken for live ones */
	s64 bytes[KINDS];
	s64 counted; /* what limits count: all but managed bytes, calls in flight included */
	s64 in_flight;
	s64 pool_spare; /* freed async bytes that a release threshold keeps in its pools */
	s64 pool_keep; /* the release threshold that it last set */
	s64 pool_peak;
	u64 seen_whole; /* its first call was cuInit, so nothing that it holds predates the probes */
	u64 unknown_frees; /* of memory that was not on record */
	s64 contexts;
	u64 calls;
	u64 failed;
	u64 arrays;
	u64 graph_nodes;
	u64 held;
	u64 lost;
	u64 left_alone_until_ns; /* in observe mode, no call is held before then */
	u64 refused; /* by the probe alone */
	/* The daemon has just refused a call of this kind and size for good. The probe may refuse repeats by itself. */
	u64 repeat_kind;
	u64 repeat_size;
	u64 repeat_until_ns;
	u64 next_failure_report_ns; /* the rate limit of EV_FAILED */
	struct place place; /* as of its first call, or if a limit depends on it its last allocating one */
	u64 exit_stage;
	/* The last SIGTERM, or the first SIGKILL, that was sent to it. The PID is 0 for the kernel. */
	u64 killed_signal;
	u64 killed_ns;
	u64 killer_pid;
	u64 killer_name[2];
	/* Most processes have one context. To keep its record here saves a look-up in each allocation and free. */
	u64 first_context_tag; /* 0 before there is one, and then see context_tag() */
	struct entry first_context;
};

/* The limits that apply to one process. */
struct rules {
	u64 id; /* the process's */
	u64 unseen; /* bytes that no probed call has taken */
	u64 margin; /* host bytes that must be left after a call of this process */
	u64 older; /* whether the process started before the daemon */
	u64 total; /* the most that it may be told a GPU has, or 0 until the daemon has said */
	u64 sees_driver; /* whether the driver's answers are left as they are */
	struct place place; /* for which the meters were chosen */
	u32 meters[METERS_PER_PROCESS]; /* indices into shared.meters. 0 ends the list. */
};

/* The meters that apply to a place or a budget. */
struct terms {
	u32 ready; /* 0 while the daemon has only been asked */
	u32 meters[METERS_PER_TERMS];
};

/* An `exec --limit`, by its PID. No probe reads it: it is here to outlast the daemon. */
struct budget {
	s64 start;
	s64 user;
	s64 limit;
	s64 outer;
};

/* What a process inherits from its parent. */
struct member {
	u32 scope;
	u32 budget;
};

/* Room for one allocation, in one cache line. See allocations.h. */
struct slot {
	u64 version;
	u64 owner; /* the process's id */
	u64 pid;
	u64 address;
	struct entry entry;
};

/* A thread's latest call. The record lasts as long as the thread, which spares each call two map updates. */
struct call {
	u64 owner; /* the process's id */
	u64 op;
	u64 sp;
	u64 started_ns; /* see time_of(). 0 once it has returned */
	u64 turn;
	u64 started_ticks;
	u64 attachment; /* whose probe saw it begin */
	u64 args[4];
	u64 size;
	u64 kind;
	u64 host_size; /* the part of size that is new to the host's RAM */
	u64 from_pool; /* the part of size that a pool's spare memory covers */
	u64 debited; /* whether the meters count it as in flight */
	u64 ceiling; /* the host's, as the call began */
	u64 took; /* whether `taken` holds an entry that the entry probe removed */
	struct entry taken;
	u64 depth; /* of the thread's stack of current contexts */
	u64 contexts[CONTEXT_DEPTH];
	u64 unmapped_bytes; /* of the cuMemCreate calls in a row that nothing has mapped yet */
	u64 piece; /* the size of the last of them */
	u64 refused_ns; /* the time of the call that last ran out of memory, until a request succeeds */
	u64 freed; /* whether the thread has freed anything since then */
	u64 kept_until_ns; /* while it is KEPT, the tracer keeps renewing this */
};

/* A call that the gate holds. Events reuse the layout, and the second name in each union is EV_ANSWERED's. */
struct hold {
	u32 type;
	u32 pid;
	u32 tid;
	u32 kind;
	u64 time_ns;
	union { u64 size, driver_free; };
	union { u64 host_size, driver_total; };
	u64 ip;
	u64 sp;
	u64 caller;
	u64 counted; /* the process's bytes before the call */
	union { u64 result_pointer, free_pointer; }; /* the caller's pointer, unless that is known to be zero */
	union { u64 exit, total_pointer; }; /* the address of a `ret` in libcuda */
	u64 probe_can_refuse; /* whether the probe can make it fail */
};
