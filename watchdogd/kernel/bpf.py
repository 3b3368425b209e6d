"""The bpf() system call: maps, ring buffers, programs and links.

Each call packs the leading fields of `union bpf_attr`. The constants and the fields are those of <linux/bpf.h>.
"""

import contextlib
import ctypes
import errno
import mmap
import os
import struct
from collections.abc import Iterator, Sequence

from watchdogd.base.libc import map_forever, syscall
from watchdogd.kernel.ordering import Ordering

# Map types, and a flag for a map
HASH = 1
ARRAY = 2
LRU_HASH = 9
RING = 27
MMAPABLE = 1 << 10

# Program types, and a flag for a program
KPROBE = 2  # uprobes too
TRACEPOINT = 5
PERF_EVENT = 7
RAW_TRACEPOINT = 17
SLEEPABLE = 1 << 4

ATTACH_PERF_EVENT = 41
ATTACH_UPROBE_MULTI = 48

INSTRUCTION_BYTES = 8
RETURN_ZERO = struct.pack("2Q", 0xB7, 0x95)  # r0 = 0; exit

# Commands
_MAP_CREATE = 0
_LOOKUP = 1
_UPDATE = 2
_DELETE = 3
_PROG_LOAD = 5
_PROG_RUN = 10
_RAW_TRACEPOINT_OPEN = 17
_BTF_LOAD = 18
_LOOKUP_BATCH = 24
_LINK_CREATE = 28

_BATCH = struct.Struct("4Q2I2Q")  # in_batch, out_batch, keys, values, count, map_fd, elem_flags, flags
_BATCH_COUNT = struct.Struct("32xI")
_RUN = struct.Struct("I36xI4xQ24x")  # prog_fd, ctx_size_in, ctx_in
_RUN_RESULT = struct.Struct("4xI")

_RECORD_HEADER_BYTES = 8  # records are also aligned to this
_RECORD_LENGTH_MASK = 0xFFFFFFFF
_RECORD_BUSY = 1 << 31

_LICENCE = b"Dual MIT/GPL"
_LOG_STATISTICS = 4  # at this level the log has the verifier's complaint and little else
_LOG_BYTES = 1 << 16
_COMPLAINT_LINES = 3

_BTF_MAGIC = 0xEB9F
_BTF_VERSION = 1
_BTF_HEADER = struct.Struct("HBB5I")
_BTF_TYPE = struct.Struct("3I")  # the name's offset, the kind, and the id of the type that it refers to
_BTF_KIND_FUNCTION = 12 << 24
_BTF_KIND_PROTOTYPE = 13 << 24
_PROTOTYPE_TYPE_ID = 1
_FUNCTION_TYPE_ID = 2
_FUNCTION_INFO = struct.Struct("2I")  # the first instruction, and the type's id


def _bpf(command: int, attributes: bytes) -> int:
    return syscall("bpf", command, attributes, len(attributes))


def address(data: bytes) -> int:
    """Return the address of `data`, which is valid for as long as the caller keeps `data` alive."""
    return ctypes.c_void_p.from_buffer(ctypes.c_char_p(data)).value or 0


class Map:
    """A BPF map, with keys and values as bytes. The caller closes `fd`."""

    def __init__(self, fd: int, key_size: int, value_size: int) -> None:
        self.fd = fd
        self.key_size = key_size
        self.value_size = value_size

    @classmethod
    def create(cls, name: str, kind: int, key_size: int, value_size: int, count: int, flags: int = 0) -> "Map":
        attributes = struct.pack("5I8x16s", kind, key_size, value_size, count, flags, name.encode())
        return cls(_bpf(_MAP_CREATE, attributes), key_size, value_size)

    def get(self, key: bytes) -> bytes | None:
        value = ctypes.create_string_buffer(self.value_size)
        if self._access(_LOOKUP, key, ctypes.addressof(value)):
            return value.raw
        return None

    def put(self, key: bytes, value: bytes) -> bool:
        """Store a value. Return False if the map is full."""
        try:
            return self._access(_UPDATE, key, address(value))
        except OSError as error:
            if error.errno != errno.E2BIG:
                raise
            return False

    def remove(self, key: bytes) -> None:
        """Remove a key, if it is there."""
        self._access(_DELETE, key, 0)

    def items(self, batch: int = 128) -> Iterator[tuple[bytes, bytes]]:
        """Yield every key and value, reading up to `batch` of them in each system call."""
        keys = ctypes.create_string_buffer(self.key_size * batch)
        values = ctypes.create_string_buffer(self.value_size * batch)
        cursor = ctypes.c_uint64()
        outputs = (ctypes.addressof(cursor), ctypes.addressof(keys), ctypes.addressof(values))
        resume_from = 0
        has_more = True
        while has_more:
            attributes = ctypes.create_string_buffer(_BATCH.pack(resume_from, *outputs, batch, self.fd, 0, 0))
            try:
                syscall("bpf", _LOOKUP_BATCH, attributes, _BATCH.size)
            except FileNotFoundError:  # the last batch, which may still have items
                has_more = False
            resume_from = ctypes.addressof(cursor)
            (count,) = _BATCH_COUNT.unpack_from(attributes)
            yield from zip(_split(keys, self.key_size, count), _split(values, self.value_size, count), strict=True)

    def _access(self, command: int, key: bytes, value_address: int) -> bool:
        """Run a command on one element. Return False if there is no such key."""
        try:
            _bpf(command, struct.pack("IQQ8x", self.fd, address(key), value_address))  # map_fd, key, value, flags
        except FileNotFoundError:
            return False
        return True


def _split(buffer: "ctypes.Array[ctypes.c_char]", size: int, count: int) -> list[bytes]:
    data = ctypes.string_at(buffer, size * count)
    return [data[start : start + size] for start in range(0, len(data), size)]


class Ring:
    """The reading end of a BPF ring buffer."""

    def __init__(self, fd: int, size: int) -> None:
        self.fd = fd
        self._size = size
        self._ordering = Ordering()
        # One page has our position and the next has the kernel's. The data follows twice, so that no record wraps.
        self._consumer = map_forever(fd, 0, mmap.PAGESIZE, mmap.PROT_READ | mmap.PROT_WRITE)
        self._producer = map_forever(fd, mmap.PAGESIZE, mmap.PAGESIZE + 2 * size, mmap.PROT_READ)
        self._data = self._producer + mmap.PAGESIZE

    def drain(self) -> list[bytes]:
        """Take the finished records. Each is read only after its header, and its room is given back only after that."""
        records = []
        position = self._ordering.load_acquire(self._consumer)
        end = self._ordering.load_acquire(self._producer)
        while position < end:
            header = self._data + position % self._size
            length = self._ordering.load_acquire(header) & _RECORD_LENGTH_MASK
            if length & _RECORD_BUSY:
                break
            records.append(ctypes.string_at(header + _RECORD_HEADER_BYTES, length))
            padding = -length % _RECORD_HEADER_BYTES
            position += _RECORD_HEADER_BYTES + length + padding
        self._ordering.store_release(self._consumer, position)
        return records


def _load_function_type() -> int:
    """Load BTF that has only `static void step(void)`. The kernel wants a type for each of a program's functions."""
    names = b"\0step\0"
    prototype = _BTF_TYPE.pack(0, _BTF_KIND_PROTOTYPE, 0)
    function = _BTF_TYPE.pack(names.index(b"step"), _BTF_KIND_FUNCTION, _PROTOTYPE_TYPE_ID)
    types = prototype + function
    # After its own size, the header has the offset and the length of the types, and then those of the names.
    header = _BTF_HEADER.pack(_BTF_MAGIC, _BTF_VERSION, 0, _BTF_HEADER.size, 0, len(types), len(types), len(names))
    data = header + types + names
    return _bpf(_BTF_LOAD, struct.pack("Q8xI", address(data), len(data)))


def load_program(
    name: str, kind: int, code: bytes, attach_type: int = 0, flags: int = 0, callbacks: Sequence[int] = ()
) -> int:
    """Load a program, and return its descriptor. `callbacks` are the instructions at which its callbacks begin."""
    log = ctypes.create_string_buffer(_LOG_BYTES)
    attributes = struct.pack("IIQQ", kind, len(code) // INSTRUCTION_BYTES, address(code), address(_LICENCE))
    attributes += struct.pack("IIQ", _LOG_STATISTICS, len(log), ctypes.addressof(log))
    attributes += struct.pack("4xI16s4xI", flags, name.encode(), attach_type)
    with contextlib.ExitStack() as stack:
        if callbacks:
            types = _load_function_type()
            stack.callback(os.close, types)
            starts = (0, *callbacks)
            functions = b"".join(_FUNCTION_INFO.pack(start, _FUNCTION_TYPE_ID) for start in starts)
            attributes += struct.pack("IIQI", types, _FUNCTION_INFO.size, address(functions), len(starts))
        try:
            return _bpf(_PROG_LOAD, attributes)
        except OSError as error:
            message = f"{name}: {error.strerror} {_verifier_complaint(log.value)}"
            raise OSError(error.errno, message.strip()) from None


def _verifier_complaint(log: bytes) -> str:
    before_statistics, _, _ = log.decode(errors="replace").partition("verification time")
    lines = before_statistics.split("\n")
    return " ".join(lines[-_COMPLAINT_LINES:])


def run_program(program: int, *words: int) -> int:
    """Run a raw tracepoint program once with these arguments, and return its result."""
    context = struct.pack(f"{len(words)}Q", *words)
    attributes = ctypes.create_string_buffer(_RUN.pack(program, len(context), address(context)))
    syscall("bpf", _PROG_RUN, attributes, _RUN.size)
    (result,) = _RUN_RESULT.unpack_from(attributes)
    return int(result)


def attach_raw_tracepoint(program: int, name: bytes) -> int:
    return _bpf(_RAW_TRACEPOINT_OPEN, struct.pack("QI4x", address(name), program))


def attach_perf_event(program: int, event: int, cookie: int = 0) -> int:
    """Attach a program and return the link. This closes `event`, since the link keeps it alive."""
    try:
        return _bpf(_LINK_CREATE, struct.pack("3I4xQ", program, event, ATTACH_PERF_EVENT, cookie))
    finally:
        os.close(event)


def attach_uprobes(program: int, path: bytes, points: Sequence[tuple[int, int]], returns: bool, pid: int) -> int:
    """Attach a program at many (offset, cookie) points of a file, and return one link. This needs Linux 6.6."""
    offsets = b"".join(struct.pack("Q", offset) for offset, _ in points)
    cookies = b"".join(struct.pack("Q", cookie) for _, cookie in points)
    attributes = struct.pack("I4xI4x", program, ATTACH_UPROBE_MULTI)
    attributes += struct.pack("QQ8xQ", address(path), address(offsets), address(cookies))
    attributes += struct.pack("3I4x", len(points), returns, pid)
    return _bpf(_LINK_CREATE, attributes)
