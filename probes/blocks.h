// SPDX-License-Identifier: MIT OR GPL-2.0-only
/*
 * Follows the physical memory that cuMemCreate gives out, here called a block.
 *
 * Each reference to its handle, each mapping and each exported descriptor is one user of a block, which is freed when
 * the last user goes. A block has an id of ours, because the driver may reuse a handle before our return probe has run.
 */

#define VMM_GRANULE (2ULL << 20) /* the step by which an unmapped range is searched for mappings that are on record */
#define ANY_BLOCK 0

/* Add a user to a block. Returns 0 if the block is not on record. */
INLINE int use_block(struct thread *self, u64 id)
{
	struct entry *block = find_entry(self, T_BLOCK, id);

	if (!block)
		return 0;
	add(block->block.users, 1);
	return 1;
}

/* Take a user from a block, and free the block if that was the last. */
INLINE void drop_block(struct thread *self, u64 id)
{
	struct entry *block = find_entry(self, T_BLOCK, id);

	if (!block)
		return;

	s64 users_before = add(block->block.users, -1);

	if (users_before != 1)
		return;

	u64 kind = block->block.kind;
	u64 size = block->block.size;

	remove_entry(self, T_BLOCK, id);
	count_free(self, kind, size);
}

INLINE int put_handle(struct thread *self, u64 handle, u64 block)
{
	struct entry entry = {};

	entry.handle.block = block;
	entry.handle.references = 1;
	return put_entry(self, T_HANDLE, handle, &entry);
}

/* Record a new block and its handle. Returns 0 if there is no room. */
INLINE int record_block(struct thread *self, u64 handle, u64 kind, u64 size)
{
	u64 id = new_id(self->shared);
	struct entry entry = {};

	entry.block.size = size;
	entry.block.kind = kind;
	entry.block.users = 1;
	if (!put_entry(self, T_BLOCK, id, &entry))
		return 0;
	if (!put_handle(self, handle, id)) {
		remove_entry(self, T_BLOCK, id);
		return 0;
	}
	count_bytes(self, kind, size);
	return 1;
}

/* Return the id of a handle's block, or 0. */
INLINE u64 block_of(struct thread *self, u64 handle)
{
	struct entry *entry = find_entry(self, T_HANDLE, handle);

	return entry ? entry->handle.block : 0;
}

/* Give a handle one more reference. If it had none, record it again. */
INLINE void reference_handle(struct thread *self, u64 handle, u64 block)
{
	struct entry *entry = find_entry(self, T_HANDLE, handle);

	if (entry)
		add(entry->handle.references, 1);
	else
		put_handle(self, handle, block);
}

/* Take a reference from a handle, as cuMemRelease begins. The block keeps that user until the call has succeeded. */
INLINE void begin_release(struct thread *self, struct call *call)
{
	struct key key = { self->process->id, T_HANDLE, call->args[0] };
	struct entry *entry = map_find(MAP(entries), &key);

	if (!entry)
		return;
	call->took = 1;
	call->taken.handle.block = entry->handle.block;

	s64 references_before = add(entry->handle.references, -1);

	if (references_before == 1) {
		/* While the block is still mapped, cuMemRetainAllocationHandle can bring the handle back. */
		map_put(MAP(released), &key, &call->taken.handle.block, PUT_ANY);
		map_remove(MAP(entries), &key);
	}
}

/* Count a handle that the driver has given out once more. With `may_be_released`, look among released ones too. */
INLINE void retain_handle(struct thread *self, u64 handle, int may_be_released)
{
	struct key key = { self->process->id, T_HANDLE, handle };
	u64 block = block_of(self, handle);

	if (!block && may_be_released) {
		u64 *released = map_find(MAP(released), &key);

		if (released)
			block = *released;
	}
	if (use_block(self, block))
		reference_handle(self, handle, block);
}

INLINE void record_mapping(struct thread *self, u64 address, u64 size, u64 handle)
{
	struct entry entry = {};

	/* An imported handle has no block, but its mapping still guides the walk in unmap_range(). */
	entry.mapping.size = size;
	entry.mapping.block = block_of(self, handle);
	if (put_entry(self, T_MAPPING, address, &entry))
		use_block(self, entry.mapping.block);
}

struct unmap_walk {
	struct thread self;
	u64 next;
	u64 end;
};

STEP(unmap_next)(u32 index, struct unmap_walk *walk)
{
	if (walk->next >= walk->end)
		return STOP_LOOP;

	u64 address = walk->next;
	struct entry *entry = find_entry(&walk->self, T_MAPPING, address);

	if (!entry) {
		walk->next += VMM_GRANULE; /* this part was mapped before the probes attached */
		return CONTINUE_LOOP;
	}

	u64 block = entry->mapping.block;

	walk->next += entry->mapping.size;
	remove_entry(&walk->self, T_MAPPING, address);
	drop_block(&walk->self, block);
	return CONTINUE_LOOP;
}

/* Remove every mapping in a range. One cuMemUnmap may cover many calls of cuMemMap. */
INLINE void unmap_range(struct thread *self, u64 address, u64 size)
{
	struct unmap_walk walk = { *self, address, address + size };

	REPEAT(unmap_next, &walk);
	if (walk.next < walk.end)
		note_loss(self);
}

/*
 * Take an exported descriptor from its block's users, if that is `expected_block`.
 * No probe sees close(). The daemon watches these descriptors, and reports back with CMD_CLOSE_EXPORT.
 */
INLINE void close_export(struct thread *self, u64 fd, u64 expected_block)
{
	struct key key = { self->process->id, 0, fd };
	u64 *found = map_find(MAP(exports), &key);
	u64 block = found ? *found : 0;

	self->ceiling_rise = ALREADY_IN_CEILING;
	if (!block)
		return;
	if (expected_block != ANY_BLOCK && block != expected_block)
		return;
	if (map_remove(MAP(exports), &key) == 0)
		drop_block(self, block);
}

INLINE void record_export(struct thread *self, u64 fd, u64 handle)
{
	struct key key = { self->process->id, 0, fd };
	u64 block = block_of(self, handle);

	close_export(self, fd, ANY_BLOCK); /* an earlier export with this number must have been closed */
	if (!block)
		return;
	if (map_put(MAP(exports), &key, &block, PUT_ANY) == 0)
		use_block(self, block);
}
