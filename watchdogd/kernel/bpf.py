"""The bpf() system call: maps, ring buffers, programs and links. Both loaders share it."""

import contextlib
import ctypes
import errno
import mmap
import os
import struct
from collections.abc import Iterator, Sequence

from watchdogd import ARCH_DIR
from watchdogd.base.libc import map_forever, syscall

HASH, ARRAY, LRU_HASH, RING = 1, 2, 9, 27
MMAPABLE = 1 << 10
KPROBE, TRACEPOINT, RAW_TRACEPOINT = 2, 5, 17
ATTACH_PERF_EVENT, ATTACH_UPROBE_MULTI = 41, 48
SLEEPABLE = 1 << 4

_MAP_CREATE, _LOOKUP, _UPDATE, _DELETE, _NEXT_KEY, _PROG_LOAD = range(6)
_PROG_RUN, _RAW_TRACEPOINT_OPEN, _BTF_LOAD, _LOOKUP_BATCH, _LINK_CREATE = 10, 17, 18, 24, 28
_LOG_STATISTICS = 4
_FUNCTION_INFO = struct.Struct("2I")
_FUNCTION_TYPE_ID = 2


def _bpf(command: int, attributes: bytes) -> int:
    return syscall("bpf", command, attributes, len(attributes))


def address(data: bytes) -> int:
    """Where the kernel can read `data`, for as long as the caller keeps it alive."""
    return ctypes.c_void_p.from_buffer(ctypes.c_char_p(data)).value or 0


class Map:
    def __init__(self, fd: int, key_size: int, value_size: int) -> None:
        self.fd = fd
        self.key_size = key_size
        self.value_size = value_size

    @classmethod
    def create(cls, name: str, kind: int, key_size: int, value_size: int, count: int, flags: int = 0) -> "Map":
        attributes = struct.pack("7I16s", kind, key_size, value_size, count, flags, 0, 0, name.encode())
        return cls(_bpf(_MAP_CREATE, attributes), key_size, value_size)

    def _element(self, command: int, key: bytes, value: int) -> bool:
        try:
            _bpf(command, struct.pack("IQQQ", self.fd, address(key), value, 0))
        except FileNotFoundError:
            return False
        return True

    def get(self, key: bytes) -> bytes | None:
        value = ctypes.create_string_buffer(self.value_size)
        return value.raw if self._element(_LOOKUP, key, ctypes.addressof(value)) else None

    def put(self, key: bytes, value: bytes) -> bool:
        """False if the map is full."""
        try:
            return self._element(_UPDATE, key, address(value))
        except OSError as error:
            if error.errno != errno.E2BIG:
                raise
            return False

    def remove(self, key: bytes) -> None:
        self._element(_DELETE, key, 0)

    def items(self, batch: int = 128) -> Iterator[tuple[bytes, bytes]]:
        key_size, value_size = self.key_size, self.value_size
        keys = ctypes.create_string_buffer(key_size * batch)
        values = ctypes.create_string_buffer(value_size * batch)
        cursor = ctypes.c_uint64()
        places = [ctypes.addressof(place) for place in (cursor, keys, values)]
        resume, more = 0, True
        while more:
            attributes = ctypes.create_string_buffer(struct.pack("4Q2I2Q", resume, *places, batch, self.fd, 0, 0))
            try:
                syscall("bpf", _LOOKUP_BATCH, attributes, len(attributes) - 1)
            except FileNotFoundError:
                more = False
            resume = places[0]
            count = struct.unpack_from("I", attributes, 32)[0]
            all_keys = struct.iter_unpack(f"{key_size}s", ctypes.string_at(keys, count * key_size))
            all_values = struct.iter_unpack(f"{value_size}s", ctypes.string_at(values, count * value_size))
            yield from ((key, value) for (key,), (value,) in zip(all_keys, all_values, strict=True))


class Ring:
    """The reading end of a ring buffer. A record is read only after its header, and given back only after that."""

    def __init__(self, fd: int, size: int) -> None:
        self.fd, self._mask = fd, size - 1
        ordering = ctypes.PyDLL(f"{ARCH_DIR}/ordering.so")
        self._acquire, self._release = ordering.load_acquire, ordering.store_release
        self._acquire.argtypes, self._acquire.restype = [ctypes.c_void_p], ctypes.c_uint64
        self._release.argtypes = [ctypes.c_void_p, ctypes.c_uint64]
        self._consumer = map_forever(fd, 0, mmap.PAGESIZE, mmap.PROT_READ | mmap.PROT_WRITE)
        self._producer = map_forever(fd, mmap.PAGESIZE, mmap.PAGESIZE + 2 * size, mmap.PROT_READ)

    def drain(self) -> list[bytes]:
        records = []
        position, end = self._acquire(self._consumer), self._acquire(self._producer)
        while position < end:
            header = self._producer + mmap.PAGESIZE + (position & self._mask)
            length = self._acquire(header) & 0xFFFFFFFF
            if length >> 31:  # still being written
                break
            records.append(ctypes.string_at(header + 8, length))
            position += (length + 15) & ~7
        self._release(self._consumer, position)
        return records


def _load_function_type() -> int:
    """Load BTF that has only `static void step(void)`. The kernel wants a type for each of a program's functions."""
    function_prototype = struct.pack("3I", 0, 13 << 24, 0)
    function = struct.pack("3I", 1, 12 << 24, 1)
    types = function_prototype + function
    names = b"\0step\0"
    header = struct.pack("HBB5I", 0xEB9F, 1, 0, 24, 0, len(types), len(types), len(names))
    data = header + types + names
    return _bpf(_BTF_LOAD, struct.pack("Q8xI", address(data), len(data)))


def load_program(
    name: str, kind: int, code: bytes, attach_type: int = 0, flags: int = 0, callbacks: Sequence[int] = ()
) -> int:
    """Load a program, and return its descriptor. `callbacks` are the instructions at which its callbacks begin."""
    licence = b"Dual MIT/GPL"
    log = ctypes.create_string_buffer(1 << 16)  # at this level, the verifier's complaint and little else
    attributes = struct.pack("IIQQ", kind, len(code) // 8, address(code), address(licence))
    attributes += struct.pack("IIQ", _LOG_STATISTICS, len(log), ctypes.addressof(log))
    attributes += struct.pack("4xI16s4xI", flags, name.encode(), attach_type)
    with contextlib.ExitStack() as stack:
        if callbacks:
            types = _load_function_type()
            stack.callback(os.close, types)
            functions = b"".join(_FUNCTION_INFO.pack(start, _FUNCTION_TYPE_ID) for start in (0, *callbacks))
            attributes += struct.pack("IIQI", types, _FUNCTION_INFO.size, address(functions), 1 + len(callbacks))
        try:
            return _bpf(_PROG_LOAD, attributes)
        except OSError as error:
            complaint = log.value.decode(errors="replace").partition("verification time")[0].split("\n")[-3:]
            raise OSError(error.errno, " ".join([f"{name}: {error.strerror}", *complaint]).strip()) from None


def run_program(program: int, *words: int) -> int:
    context = struct.pack(f"{len(words)}Q", *words)
    attributes = ctypes.create_string_buffer(struct.pack("I36xI4xQ24x", program, len(context), address(context)))
    syscall("bpf", _PROG_RUN, attributes, len(attributes) - 1)
    return int(struct.unpack_from("4xI", attributes)[0])


def attach_raw_tracepoint(program: int, name: bytes) -> int:
    return _bpf(_RAW_TRACEPOINT_OPEN, struct.pack("QI4x", address(name), program))


def attach_perf_event(program: int, event: int, cookie: int = 0) -> int:
    """Takes over `event`: the link keeps it alive."""
    try:
        return _bpf(_LINK_CREATE, struct.pack("4IQ", program, event, ATTACH_PERF_EVENT, 0, cookie))
    finally:
        os.close(event)


def attach_uprobes(program: int, path: bytes, points: Sequence[tuple[int, int]], returns: bool, pid: int) -> int:
    """One link for many (offset, cookie) points. Needs kernel 6.6."""
    offsets, cookies = (struct.pack(f"{len(points)}Q", *column) for column in zip(*points, strict=True))
    fields = (address(path), address(offsets), 0, address(cookies), len(points), returns, pid)
    return _bpf(_LINK_CREATE, struct.pack("4I4Q3I4x", program, 0, ATTACH_UPROBE_MULTI, 0, *fields))
