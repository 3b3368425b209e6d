// SPDX-License-Identifier: MIT OR GPL-2.0-only
/*
 * Where live allocations are stored, by process and address.
 *
 * To insert into a hash map and delete from it costs more than all else that the probes do for an allocation. So each
 * allocation first tries one slot of a small array, chosen by its address. It goes to the `entries` hash map only if
 * a live allocation has that slot. A record never moves, so any thread can free it, and no thread waits for another.
 *
 * A slot's version only rises, and its low bits give the slot's state. A thread reads the version, then the fields,
 * and then changes the version by compare-and-swap. If that succeeds, the fields did not change meanwhile.
 */

enum slot_state { SLOT_EMPTY, SLOT_FILLING, SLOT_FULL };
#define SLOT_STATE_MASK 3ULL

INLINE struct slot *find_slot(struct thread *self, u64 address)
{
	u32 index = (address + self->process->id) * GOLDEN_RATIO >> (64 - SLOT_BITS);

	return map_find(MAP(slots), &index);
}

INLINE u64 next_version(u64 version, u64 state)
{
	return (version | SLOT_STATE_MASK) + 1 + state;
}

INLINE int slot_matches(struct thread *self, struct slot *slot, u64 address)
{
	return slot->owner == self->process->id && slot->address == address;
}

/* Tell whether a full slot is out of date: its process has ended, or the driver has given out its address again. */
INLINE int is_stale(struct thread *self, struct slot *slot, u64 address)
{
	if (slot->owner == self->process->id)
		return slot->address == address;

	u32 pid = slot->pid;
	struct process *owner = map_find(MAP(processes), &pid);

	return !owner || owner->id != slot->owner;
}

INLINE int put_in_slot(struct thread *self, u64 address, struct entry *entry)
{
	struct slot *slot = find_slot(self, address);

	if (!slot)
		return 0;

	u64 version = load_acquire(&slot->version);
	u64 state = version & SLOT_STATE_MASK;
	u64 filling = next_version(version, SLOT_FILLING);

	if (state == SLOT_FILLING)
		return 0;
	if (state == SLOT_FULL && !is_stale(self, slot, address))
		return 0;
	if (!replace(slot->version, version, filling))
		return 0;
	slot->owner = self->process->id;
	slot->pid = self->pid;
	slot->address = address;
	slot->entry = *entry;
	store_release(&slot->version, next_version(filling, SLOT_FULL));
	return 1;
}

INLINE int take_from_slot(struct thread *self, u64 address, struct entry *taken)
{
	struct slot *slot = find_slot(self, address);

	if (!slot)
		return 0;

	u64 version = load_acquire(&slot->version);

	if ((version & SLOT_STATE_MASK) != SLOT_FULL || !slot_matches(self, slot, address))
		return 0;
	*taken = slot->entry;
	return replace(slot->version, version, next_version(version, SLOT_EMPTY));
}

/* Store an allocation. Returns 0 if there is no room. */
INLINE int put_allocation(struct thread *self, u64 address, struct entry *entry)
{
	return put_in_slot(self, address, entry) || put_entry(self, T_ALLOCATION, address, entry);
}

/* Remove an allocation and copy it to `taken`. Returns 0 if it is not on record. */
INLINE int take_allocation(struct thread *self, u64 address, struct entry *taken)
{
	return take_from_slot(self, address, taken) || take_entry(self, T_ALLOCATION, address, taken);
}
