// SPDX-License-Identifier: MIT OR GPL-2.0-only
/* Lifetimes: allocations by address, the contexts that own them, and cuMemCreate's blocks. */

#define VMM_GRANULE (2ULL << 20)
#define LONG_AGO (1LL << 62) /* as `raised`: the pages may have come back before this call, so the host gets no credit */

/* The masks are for verifiers before 6.6, which forget a comparison once its register has been spilled. */
INLINE void count_bytes(struct actor *who, u64 kind, s64 change)
{
	if (kind >= KINDS)
		return;
	opaque(kind);
	add(who->process->bytes[kind & 7], change);
}

INLINE void count_in_context(struct entry *context, u64 kind, s64 change)
{
	if (kind >= K_POOL)
		return;
	opaque(kind);
	add(context->context.bytes[kind & 3], change);
}

/* A free takes time. Pages that the daemon may have seen come back meanwhile are in the ceiling already. */
INLINE void credit_freed(struct actor *who, u64 size, u64 host)
{
	u64 seen = who->raised <= 0 ? 0 : who->raised < host ? who->raised : host;

	who->raised -= seen;
	credit(who, size, host - seen);
}

INLINE void give_back(struct actor *who, u64 kind, u64 size)
{
	u64 kept = 0;

	count_bytes(who, kind, -size);
	if (kind == K_POOL) {
		/* Beyond its release threshold, 0 by default, a pool gives memory back at the next synchronise. */
		s64 room = who->process->pool_keep - who->process->pool_spare;

		kept = room <= 0 ? 0 : room < size ? room : size;
		add(who->process->pool_spare, kept);
	}
	if (kind != K_MANAGED)
		credit_freed(who, size, host_size(who, kind, size - kept));
}

/* Context 0 stands for every context that was made before the probes attached. */
INLINE struct entry *open_context(struct actor *who, u64 handle)
{
	struct key key = { who->process->id, T_CONTEXT, handle };
	struct entry *context = map_find(MAP(entries), &key);

	if (context)
		return context;

	struct entry fresh = {};

	fresh.context.epoch = new_id(who->shared);
	if (!map_put(MAP(entries), &key, &fresh, PUT_NEW) && handle)
		add(who->process->contexts, 1);
	return map_find(MAP(entries), &key);
}

/* A new epoch disowns the context's allocations, so that none has to be visited. */
INLINE void empty_context(struct actor *who, struct entry *context)
{
	context->context.epoch = new_id(who->shared);

	s64 device = context->context.bytes[K_DEVICE];
	s64 managed = context->context.bytes[K_MANAGED];
	s64 pinned = context->context.bytes[K_PINNED];

	count_in_context(context, K_DEVICE, -device);
	count_in_context(context, K_MANAGED, -managed);
	count_in_context(context, K_PINNED, -pinned);
	count_bytes(who, K_DEVICE, -device);
	count_bytes(who, K_MANAGED, -managed);
	count_bytes(who, K_PINNED, -pinned);
	credit_freed(who, device + pinned, host_size(who, K_DEVICE, device) + pinned);
}

/* A context has ended. Context 0's allocations went with it, if there is no other that could own them. */
INLINE void empty_unknown_context(struct actor *who, s64 still_counted)
{
	struct entry *context = find_entry(who, T_CONTEXT, 0);

	who->raised = LONG_AGO;
	if (context && who->process->contexts <= still_counted)
		empty_context(who, context);
}

INLINE u64 *current_context(struct call *call)
{
	return &call->contexts[call->depth & (CONTEXT_DEPTH - 1)];
}

/* Follow the thread's stack of current contexts: `step` is 1 for a push, 0 for a set, -1 for a pop. */
INLINE void switch_context(struct call *call, u64 handle, int step)
{
	call->depth += step;
	if (step >= 0)
		*current_context(call) = handle;
}

INLINE int record_allocation(struct actor *who, struct call *call, u64 address, u64 kind, u64 size)
{
	u64 handle = *current_context(call);
	struct entry entry = {};
	struct entry *context = 0;

	entry.allocation.size = size;
	entry.allocation.kind = kind;
	if (call->op != OP_ALLOC_POOL) { /* pool memory outlives its context */
		if (!(context = find_entry(who, T_CONTEXT, handle)))
			context = open_context(who, handle = 0);
		entry.allocation.context = handle;
		entry.allocation.epoch = context ? context->context.epoch : 0;
	}
	if (!put_allocation(who, address, &entry))
		return 0;
	if (context)
		count_in_context(context, kind, size);
	count_bytes(who, kind, size);
	if (kind == K_POOL && who->process->bytes[K_POOL] > who->process->pool_peak)
		who->process->pool_peak = who->process->bytes[K_POOL];
	return 1;
}

INLINE void free_allocation(struct actor *who, struct entry *entry)
{
	u64 kind = entry->allocation.kind, size = entry->allocation.size;

	if (entry->allocation.epoch) {
		struct entry *context = find_entry(who, T_CONTEXT, entry->allocation.context);

		if (!context || context->context.epoch != entry->allocation.epoch)
			return; /* it went with its context */
		count_in_context(context, kind, -size);
	}
	give_back(who, kind, size);
}

/*
 * A block is cuMemCreate's physical memory. Each handle reference, mapping and exported descriptor is one
 * user of it. It has an id of ours, because the driver may reuse a handle before our return probe has run.
 */
INLINE int use_block(struct actor *who, u64 id)
{
	struct entry *block = find_entry(who, T_BLOCK, id);

	if (block)
		add(block->block.users, 1);
	return block != 0;
}

INLINE void drop_block(struct actor *who, u64 id)
{
	struct entry *block = find_entry(who, T_BLOCK, id);

	if (!block || add(block->block.users, -1) != 1)
		return;

	u64 kind = block->block.kind, size = block->block.size;

	remove_entry(who, T_BLOCK, id);
	give_back(who, kind, size);
}

INLINE int put_handle(struct actor *who, u64 handle, u64 block)
{
	struct entry entry = {};

	entry.handle.block = block;
	entry.handle.references = 1;
	return put_entry(who, T_HANDLE, handle, &entry);
}

INLINE int record_block(struct actor *who, u64 handle, u64 kind, u64 size)
{
	u64 id = new_id(who->shared);
	struct entry entry = {};

	entry.block.size = size;
	entry.block.kind = kind;
	entry.block.users = 1;
	if (!put_entry(who, T_BLOCK, id, &entry))
		return 0;
	if (!put_handle(who, handle, id)) {
		remove_entry(who, T_BLOCK, id);
		return 0;
	}
	count_bytes(who, kind, size);
	return 1;
}

INLINE u64 block_of(struct actor *who, u64 handle)
{
	struct entry *entry = find_entry(who, T_HANDLE, handle);

	return entry ? entry->handle.block : 0;
}

/* Give a handle one more reference, reviving it if it had none. */
INLINE void reference_handle(struct actor *who, u64 handle, u64 block)
{
	struct entry *entry = find_entry(who, T_HANDLE, handle);

	if (entry)
		add(entry->handle.references, 1);
	else
		put_handle(who, handle, block);
}

INLINE void begin_release(struct actor *who, struct call *call)
{
	struct key key = { who->process->id, T_HANDLE, call->args[0] };
	struct entry *entry = map_find(MAP(entries), &key);

	if (!entry)
		return;
	call->took = 1;
	call->taken.handle.block = entry->handle.block;
	if (add(entry->handle.references, -1) == 1) {
		/* While it is still mapped, cuMemRetainAllocationHandle can bring the handle back. */
		map_put(MAP(released), &key, &call->taken.handle.block, PUT_ANY);
		map_remove(MAP(entries), &key);
	}
}

INLINE void retain_handle(struct actor *who, u64 handle, int may_revive)
{
	struct key key = { who->process->id, T_HANDLE, handle };
	u64 block = block_of(who, handle);

	if (!block && may_revive) {
		u64 *former = map_find(MAP(released), &key);

		block = former ? *former : 0;
	}
	if (use_block(who, block))
		reference_handle(who, handle, block);
}

INLINE void record_mapping(struct actor *who, u64 address, u64 size, u64 handle)
{
	struct entry entry = {};

	/* An imported handle has no block, but its mapping still guides the walk in unmap_range(). */
	entry.mapping.size = size;
	entry.mapping.block = block_of(who, handle);
	if (put_entry(who, T_MAPPING, address, &entry))
		use_block(who, entry.mapping.block);
}

struct walk {
	struct actor who;
	u64 next;
	u64 end;
};

STEP(unmap_next)(u32 index, struct walk *walk)
{
	if (walk->next >= walk->end)
		return 1;

	u64 address = walk->next;
	struct entry *entry = find_entry(&walk->who, T_MAPPING, address);

	if (!entry) {
		walk->next += VMM_GRANULE; /* mapped before the probes attached */
		return 0;
	}

	u64 block = entry->mapping.block;

	walk->next += entry->mapping.size;
	remove_entry(&walk->who, T_MAPPING, address);
	drop_block(&walk->who, block);
	return 0;
}

INLINE void unmap_range(struct actor *who, u64 address, u64 size)
{
	struct walk walk = { *who, address, address + size };

	REPEAT(unmap_next, &walk);
	if (walk.next < walk.end)
		note_loss(who);
}

/* No probe sees close(). The daemon watches these descriptors, and reports back with CMD_CLOSE_EXPORT. */
INLINE void close_export(struct actor *who, u64 fd, u64 only_block)
{
	struct key key = { who->process->id, 0, fd };
	u64 *found = map_find(MAP(exports), &key);
	u64 block = found ? *found : 0;

	who->raised = LONG_AGO;
	if (block && (!only_block || block == only_block) && !map_remove(MAP(exports), &key))
		drop_block(who, block);
}

INLINE void record_export(struct actor *who, u64 fd, u64 handle)
{
	struct key key = { who->process->id, 0, fd };
	u64 block = block_of(who, handle);

	close_export(who, fd, 0);
	if (block && !map_put(MAP(exports), &key, &block, PUT_ANY))
		use_block(who, block);
}
