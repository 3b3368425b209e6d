"""Random driver calls, beside a plain model of what each should leave allocated. Runs inside a worker."""

import queue
import random
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from tests.cuda import CudaError

MIB = 1 << 20


@dataclass(eq=False)
class Block:
    kind: str
    size: int
    handle: int
    references: int = 1
    mappings: int = 0


class Player:
    """One thread's calls. It owns what it allocates, but shares addresses and handles with the others."""

    def __init__(self, cuda, seed, contexts=True):
        self.cuda = cuda
        self.random = random.Random(seed)
        self.allocations = {}  # address: (kind, size, context)
        self.blocks = []
        self.ranges = []  # (address, [block])
        self.stack = []
        self.moves = [self.allocate] * 5 + [self.free] * 4 + [self.create] * 2 + [self.release] * 3
        self.moves += [self.map, self.unmap, self.retain, self.fail]
        if contexts:
            self.moves += [self.push, self.destroy]

    def live(self):
        total = Counter()
        for kind, size, _ in self.allocations.values():
            total[kind] += size
        for block in self.blocks:
            if block.references or block.mappings:
                total[block.kind] += block.size
        return total

    def play(self, count):
        for _ in range(count):
            self.random.choice(self.moves)()

    def allocate(self):
        cuda = self.cuda
        size = self.random.randrange(1, 4 * MIB)
        kind = self.random.choice(["device", "pitched", "managed", "pinned", "pool"])
        if kind == "pitched":
            address, pitch = cuda.pitched(size // 64 + 1, 7)
            kind = "device"
            size = pitch * 7
        else:
            calls = {"device": cuda.alloc, "managed": cuda.managed, "pinned": cuda.pinned, "pool": cuda.alloc_async}
            address = calls[kind](size)
        context = None
        if self.stack and kind != "pool":
            context = self.stack[-1]
        self.allocations[address] = (kind, size, context)

    def free(self):
        if self.allocations:
            address = self.random.choice(list(self.allocations))
            kind = self.allocations[address][0]
            calls = {"pinned": [self.cuda.free_pinned], "pool": [self.cuda.free_async, self.cuda.free]}
            self.random.choice(calls.get(kind, [self.cuda.free]))(address)
            del self.allocations[address]

    def create(self):
        size = 2 * MIB * self.random.randint(1, 3)
        on_host = self.random.random() < 0.2
        self.blocks = [block for block in self.blocks if block.references or block.mappings]
        handle = self.cuda.create(size, None if on_host else 0)
        self.blocks.append(Block("pinned" if on_host else "vmm", size, handle))

    def release(self):
        if held := [block for block in self.blocks if block.references]:
            block = self.random.choice(held)
            self.cuda.release(block.handle)
            block.references -= 1

    def map(self):
        if held := [block for block in self.blocks if block.references]:
            blocks = self.random.choices(held, k=self.random.randint(1, 4))
            address = start = self.cuda.reserve(sum(block.size for block in blocks))
            for block in blocks:
                self.cuda.map(address, block.size, block.handle)
                block.mappings += 1
                address += block.size
            self.ranges.append((start, blocks))

    def unmap(self):
        if self.ranges:
            start, blocks = self.random.choice(self.ranges)
            self.cuda.unmap(start, sum(block.size for block in blocks))
            self.ranges.remove((start, blocks))
            for block in blocks:
                block.mappings -= 1

    def retain(self):
        if self.ranges:
            start, blocks = self.random.choice(self.ranges)
            assert self.cuda.retain(start + self.random.randrange(blocks[0].size)) == blocks[0].handle
            blocks[0].references += 1

    def fail(self):
        self.cuda.fail_next(self.random.choice([1, 999]))
        try:
            self.random.choice([self.allocate, self.free, self.create, self.release, self.unmap])()
        except CudaError as error:
            if error.code not in (1, 999):
                raise
        finally:
            self.cuda.fail_next(0)

    def push(self):
        if len(self.stack) < 3:
            self.stack.append(self.cuda.create_context())

    def destroy(self):
        if self.stack:
            context = self.stack.pop()
            self.cuda.destroy_context(context)
            self.allocations = {a: entry for a, entry in self.allocations.items() if entry[2] != context}


def together(players, count):
    """Have each player make `count` moves on a thread of its own. Return the bytes that should be live, by kind."""
    errors = []

    def run(player):
        try:
            player.play(count)
            while player.stack:  # the next thread would not inherit them
                player.cuda.get("cuCtxPopCurrent_v2")
                player.stack.pop()
        except Exception as error:
            errors.append(error)

    threads = [threading.Thread(target=run, args=(player,)) for player in players]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    if errors:
        raise errors[0]
    total = Counter()
    for player in players:
        total += player.live()
    return dict(total)


def swap_allocations(cuda, live_count, swaps):
    """Have four threads each free the oldest allocation and make another, many times. Return the live bytes."""
    live = queue.SimpleQueue()

    def allocate():
        size = random.randrange(1, 512)
        live.put((cuda.alloc(size), size))

    def swap():
        for _ in range(swaps):
            address, _ = live.get()
            cuda.free(address)
            allocate()

    for _ in range(live_count):
        allocate()
    with ThreadPoolExecutor() as pool:
        for future in [pool.submit(swap) for _ in range(4)]:
            future.result()
    return sum(live.get()[1] for _ in range(live_count))


class Glutton(Player):
    """Also makes calls that cannot fit, and counts each verdict and each move."""

    def __init__(self, cuda, seed):
        super().__init__(cuda, seed, contexts=False)
        self.moves += [self.overreach] * 2
        self.refused = self.escaped = self.made = 0

    def play(self, count):
        for _ in range(count):
            self.made += 1
            super().play(1)

    def overreach(self):
        cuda = self.cuda
        size = self.random.choice([70, 400]) << 30
        take, give = self.random.choice(
            [
                (cuda.alloc, cuda.free),
                (cuda.pinned, cuda.free_pinned),
                (cuda.alloc_async, cuda.free),
                (cuda.create, cuda.release),
                (lambda size: cuda.pitched(size >> 10, 1024)[0], cuda.free),
            ]
        )
        try:
            give(take(size))
            self.escaped += 1
        except CudaError as error:
            assert error.code == 2
            self.refused += 1
