// SPDX-License-Identifier: MIT OR GPL-2.0-only
/* Follows each piece of GPU memory until it is freed: allocations, their contexts, and pools. */

/* A `ceiling_rise` that covers any free. The pages may have come back before this call, so the host gets no credit. */
#define ALREADY_IN_CEILING (1LL << 62)
/* This handle stands for every context that was made before the probes attached. */
#define UNKNOWN_CONTEXT 0
/* A `first_context_tag` that stands for no real handle. The record is not used again. */
#define FIRST_CONTEXT_GONE 1

/* From cuda.h */
#define ALLOCATION_TYPE_MANAGED 2
#define LOCATION_HOST 2
#define LOCATION_HOST_NUMA_CURRENT 4
#define LOCATION_OFFSET 8 /* in CUmemAllocationProp and CUmemPoolProps */

/* The masks in these two are for verifiers before 6.6, which forget a comparison once its register has been spilled. */
INLINE void count_bytes(struct thread *self, u64 kind, s64 change)
{
	if (kind >= KINDS)
		return;
	opaque(kind);
	add(self->process->bytes[kind & 7], change);
}

INLINE void count_in_context(struct entry *context, u64 kind, s64 change)
{
	if (kind >= K_POOL)
		return;
	opaque(kind);
	add(context->context.bytes[kind & 3], change);
}

/* Credit freed memory. A free takes time, and pages that the daemon saw come back meanwhile must not count twice. */
INLINE void credit_freed(struct thread *self, u64 size, u64 host_bytes)
{
	u64 already_seen = from_zero_to(self->ceiling_rise, host_bytes);

	self->ceiling_rise -= already_seen;
	credit(self, size, host_bytes - already_seen);
}

/* Take freed memory off the process's figures and its meters. */
INLINE void count_free(struct thread *self, u64 kind, u64 size)
{
	u64 kept_in_pool = 0;

	count_bytes(self, kind, -size);
	if (kind == K_POOL) {
		/* A pool keeps memory up to its release threshold, 0 by default. The rest goes at the next synchronise. */
		s64 room = self->process->pool_keep - self->process->pool_spare;

		kept_in_pool = from_zero_to(room, size);
		add(self->process->pool_spare, kept_in_pool);
	}
	if (kind != K_MANAGED)
		credit_freed(self, size, host_size(self, kind, size - kept_in_pool));
}

/* Pools */

/* Tell whether the CUmemLocation at this address is the host or one of its NUMA nodes. Other types are on a device. */
INLINE int is_on_host(u64 location)
{
	u32 type = user_word(location);

	return type >= LOCATION_HOST && type <= LOCATION_HOST_NUMA_CURRENT;
}

/* Record a pool of managed or host memory. A device's pool needs no record. */
INLINE void record_pool(struct thread *self, u64 handle, u32 allocation_type, u64 location)
{
	struct entry entry = {};

	if (allocation_type == ALLOCATION_TYPE_MANAGED)
		entry.pool.kind = K_MANAGED;
	else if (is_on_host(location))
		entry.pool.kind = K_PINNED;
	else
		return;
	put_entry(self, T_POOL, handle, &entry);
}

/* Return the kind of a pool's memory. cuMemAllocAsync passes a stream instead, and uses the device's pool. */
INLINE u64 kind_of_pool(struct thread *self, u64 handle)
{
	struct entry *entry = find_entry(self, T_POOL, handle);

	return entry ? entry->pool.kind : K_POOL;
}

/* Lower the estimate of the freed memory that the process's pools keep to at most this. */
INLINE void cap_pool_spare(struct thread *self, u64 most)
{
	s64 spare = self->process->pool_spare;

	if (spare > 0 && spare > most)
		add(self->process->pool_spare, most - spare);
}

/* Contexts */

/* Return the `first_context_tag` that stands for a handle. It is not 0, even for UNKNOWN_CONTEXT. */
INLINE u64 context_tag(u64 handle)
{
	return ~handle;
}

INLINE struct entry *find_context(struct thread *self, u64 handle)
{
	if (read_once(self->process->first_context_tag) == context_tag(handle))
		return &self->process->first_context;
	return find_entry(self, T_CONTEXT, handle);
}

/* Make this the process's first context, unless it has had one. Returns whether this thread did so. */
INLINE int claim_first_context(struct thread *self, u64 handle, u64 epoch)
{
	struct process *process = self->process;

	/* The epoch is set before the tag, so that no thread finds the record without one. */
	__sync_val_compare_and_swap(&process->first_context.context.epoch, 0, epoch);
	return replace(process->first_context_tag, 0, context_tag(handle));
}

/* Find a context's record, or make one. */
INLINE struct entry *open_context(struct thread *self, u64 handle)
{
	struct entry *context = find_context(self, handle);

	if (context)
		return context;

	struct key key = { self->process->id, T_CONTEXT, handle };
	struct entry fresh = {};

	fresh.context.epoch = new_id(self->shared);

	int added = claim_first_context(self, handle, fresh.context.epoch);

	/* Another thread may just have made this same context the first. */
	if (!added && read_once(self->process->first_context_tag) != context_tag(handle))
		added = map_put(MAP(entries), &key, &fresh, PUT_NEW) == 0;
	if (added && handle != UNKNOWN_CONTEXT)
		add(self->process->contexts, 1);
	return find_context(self, handle);
}

/* Remove a context's record and copy it to `taken`. Returns 0 if there is none. */
INLINE int take_context(struct thread *self, u64 handle, struct entry *taken)
{
	if (replace(self->process->first_context_tag, context_tag(handle), FIRST_CONTEXT_GONE)) {
		*taken = self->process->first_context;
		return 1;
	}
	return take_entry(self, T_CONTEXT, handle, taken);
}

/* Count all of a context's allocations as freed. A new epoch marks their records as void, so none has to be visited. */
INLINE void empty_context(struct thread *self, struct entry *context)
{
	context->context.epoch = new_id(self->shared);

	s64 device = context->context.bytes[K_DEVICE];
	s64 managed = context->context.bytes[K_MANAGED];
	s64 pinned = context->context.bytes[K_PINNED];

	count_in_context(context, K_DEVICE, -device);
	count_in_context(context, K_MANAGED, -managed);
	count_in_context(context, K_PINNED, -pinned);
	count_bytes(self, K_DEVICE, -device);
	count_bytes(self, K_MANAGED, -managed);
	count_bytes(self, K_PINNED, -pinned);
	credit_freed(self, device + pinned, host_size(self, K_DEVICE, device) + pinned);
}

/*
 * After a context has ended, empty UNKNOWN_CONTEXT too, unless another context is left that could own its memory.
 * `still_counted` is 1 if the context that ended is still among the process's `contexts`.
 */
INLINE void empty_unknown_context(struct thread *self, s64 still_counted)
{
	struct entry *context = find_context(self, UNKNOWN_CONTEXT);

	self->ceiling_rise = ALREADY_IN_CEILING;
	if (context && self->process->contexts <= still_counted)
		empty_context(self, context);
}

/* Find the top of the thread's stack of current contexts. */
INLINE u64 *current_context(struct call *call)
{
	return &call->contexts[call->depth & (CONTEXT_DEPTH - 1)];
}

INLINE void set_context(struct call *call, u64 handle)
{
	*current_context(call) = handle;
}

INLINE void push_context(struct call *call, u64 handle)
{
	call->depth++;
	set_context(call, handle);
}

INLINE void pop_context(struct call *call)
{
	call->depth--;
}

INLINE void destroy_context(struct thread *self, struct call *call)
{
	if (*current_context(call) == call->args[0])
		pop_context(call); /* as the driver does, when the current context is destroyed */
	if (call->took) {
		empty_context(self, &call->taken);
		add(self->process->contexts, -1);
	}
	empty_unknown_context(self, 0);
}

INLINE void retain_primary_context(struct thread *self, u32 device, u64 handle)
{
	struct key key = { self->process->id, T_PRIMARY, device };
	struct entry fresh = {};

	map_put(MAP(entries), &key, &fresh, PUT_NEW);

	struct entry *primary = map_find(MAP(entries), &key);

	if (primary) {
		primary->primary.context = handle;
		add(primary->primary.references, 1);
	}
	open_context(self, handle);
}

/* Drop a reference to a primary context. Returns whether it is known to be the last. */
INLINE int drop_primary_reference(struct thread *self, struct entry *primary)
{
	struct rules *rules = find_rules(self);

	/* Only a count from the start of the process can tell. */
	if (!primary || !self->process->seen_whole)
		return 0;
	if (rules && rules->older)
		return 0;
	return add(primary->primary.references, -1) == 1;
}

/* Follow a reset of a device's primary context, or a release, which resets it if it drops the last reference. */
INLINE void end_primary_context(struct thread *self, u32 device, int is_release)
{
	struct entry *primary = find_entry(self, T_PRIMARY, device);
	struct entry *context = 0;

	if (is_release && !drop_primary_reference(self, primary))
		return;

	u64 handle = primary ? primary->primary.context : UNKNOWN_CONTEXT;

	if (handle != UNKNOWN_CONTEXT)
		context = find_context(self, handle);
	if (context) {
		empty_context(self, context);
		empty_unknown_context(self, 1);
	} else {
		empty_unknown_context(self, 0);
	}
}

/* Allocations */

/* Record a new allocation under the thread's current context. Returns 0 if there is no room. */
INLINE int record_allocation(struct thread *self, struct call *call, u64 address, u64 kind, u64 size)
{
	struct process *process = self->process;
	u64 handle = *current_context(call);
	struct entry entry = {};
	struct entry *context = 0;

	entry.allocation.size = size;
	entry.allocation.kind = kind;
	if (call->op != OP_ALLOC_POOL) { /* pool memory outlives its context */
		context = find_context(self, handle);
		if (!context) {
			handle = UNKNOWN_CONTEXT;
			context = open_context(self, handle);
		}
		entry.allocation.context = handle;
		entry.allocation.epoch = context ? context->context.epoch : 0;
	}
	if (!put_allocation(self, address, &entry))
		return 0;
	if (context)
		count_in_context(context, kind, size);
	count_bytes(self, kind, size);
	if (kind == K_POOL && process->bytes[K_POOL] > process->pool_peak)
		process->pool_peak = process->bytes[K_POOL];
	return 1;
}

INLINE void free_allocation(struct thread *self, struct entry *entry)
{
	u64 kind = entry->allocation.kind;
	u64 size = entry->allocation.size;

	if (entry->allocation.epoch) {
		struct entry *context = find_context(self, entry->allocation.context);

		if (!context || context->context.epoch != entry->allocation.epoch)
			return; /* it was counted as freed when its context ended */
		count_in_context(context, kind, -size);
	}
	count_free(self, kind, size);
}
