"""The flight recorder's record, and its form on disk.

The files are `history/BOOT-BOOT_ID-RING-NUMBER.v1`, where RING is `slow` or `fast`. A reader merges a boot's two rings
by `uptime_s`. A record is the mark FF 47 57 0A, the body's length and CRC-32 (4 bytes each, little-endian), and the
body. The body is raw deflate of one MessagePack array, which has the fields of `Sample` in order. Its jobs, processes,
calls and GPUs are arrays likewise. After a damaged record, a reader searches for the next mark.
"""

import struct
import zlib
from collections.abc import Iterator

import msgspec

FORMAT_VERSION = 1
_GPU_PARTS = ("gpu_device", "gpu_other", "gpu_pinned", "gpu_managed")
PARTS = (*_GPU_PARTS, "driver_pool", "anonymous", "shared", "cache", "kernel", "unexplained", "free")
# 0xFF is never in UTF-8, so a process's name cannot pose as a record.
_MARK = b"\xffGW\n"
_HEADER = struct.Struct("<4sII")  # the mark, the body's length and the body's CRC-32
_MAX_BYTES = 1 << 20  # of one record, so that a damaged one cannot take much memory
# zlib's defaults would take 256 KiB of the daemon's locked memory for each record.
_WINDOW_BITS = 11
_MEMORY_LEVEL = 3


class JobSample(msgspec.Struct, array_like=True):
    pid: int
    name: str
    uid: int
    gpu_bytes: int
    host_bytes: int
    grown_bytes: int  # since this run of the daemon first saw the job
    title: str = ""  # the public one, since every user can read the history


class ProcessSample(msgspec.Struct, array_like=True):
    pid: int
    name: str
    job: int
    gpu_bytes: int
    host_bytes: int
    gpus: tuple[int, ...] = ()  # the indexes of the GPUs that it uses
    title: str = ""


class GpuSample(msgspec.Struct, array_like=True):
    """A discrete GPU."""

    index: int
    total_bytes: int | None
    used_bytes: int | None


class Call(msgspec.Struct, array_like=True):
    """A large allocation."""

    uptime_s: float
    pid: int
    size_bytes: int
    host_bytes: int
    available_bytes: int  # just before it began
    in_flight: bool


class Sample(msgspec.Struct, array_like=True):
    """The host at one moment. Records are stored as arrays, so a new field goes at the end, with a default."""

    time: float  # Unix time
    uptime_s: float  # CLOCK_MONOTONIC, which never jumps
    available_bytes: int
    swap_free_bytes: int
    reserve_bytes: int
    warn_bytes: int
    parts: tuple[int, ...]  # in the order of PARTS
    stall_share: float | None = None
    stalled: bool = False
    temperature_c: float | None = None  # of the hottest zone
    critical_c: float | None = None  # of that zone
    danger: bool = False
    acting: bool = True
    event: str = ""  # "start" or "stop" of the daemon, or "reset" when the hardware watchdog was about to
    jobs: list[JobSample] = []
    processes: list[ProcessSample] = []
    calls: list[Call] = []
    gpus: list[GpuSample] = []
    arc_bytes: int = 0  # what ZFS's cache has above its minimum

    @property
    def breakdown(self) -> dict[str, int]:
        return dict(zip(PARTS, self.parts, strict=False))

    @property
    def total_bytes(self) -> int:
        return sum(self.parts)

    @property
    def device_bytes(self) -> int:
        """GPU memory that is not RAM, which only a discrete GPU has."""
        if self.has_device_memory_in_ram:
            return 0
        held_bytes = sum(job.gpu_bytes for job in self.jobs)
        in_ram_bytes = sum(self.parts[: len(_GPU_PARTS)])
        return max(0, held_bytes - in_ram_bytes)

    @property
    def has_device_memory_in_ram(self) -> bool:
        """Whether the breakdown of RAM has a `gpu_device` part, as it does only on unified memory."""
        return not self.parts or self.parts[0] != 0

    @property
    def slack_bytes(self) -> int:
        """A score that is lowest at the worst moment, whether RAM or a discrete GPU's memory is scarce."""
        return self.available_bytes - self.device_bytes

    @property
    def available_with_swap_bytes(self) -> int:
        """Available RAM, free swap and ZFS's cache together, which pages that only move among them leave unchanged."""
        return self.available_bytes + self.swap_free_bytes + self.arc_bytes


_decoder = msgspec.msgpack.Decoder(Sample)


def encode(sample: Sample) -> bytes:
    deflate = zlib.compressobj(wbits=-_WINDOW_BITS, memLevel=_MEMORY_LEVEL)  # negative for raw deflate
    body = deflate.compress(msgspec.msgpack.encode(sample)) + deflate.flush()
    return _HEADER.pack(_MARK, len(body), zlib.crc32(body)) + body


def decode(data: bytes) -> Iterator[Sample]:
    """Yield every whole record, and skip any that is torn or corrupt."""
    start = data.find(_MARK)
    while 0 <= start <= len(data) - _HEADER.size:
        sample, end = _record_at(data, start)
        if sample:
            yield sample
        start = data.find(_MARK, end)


def decode_last(data: bytes) -> Sample | None:
    """Return the last whole record, without decoding the others."""
    if len(data) < _HEADER.size:
        return None
    latest_start = len(data) - _HEADER.size
    start = data.rfind(_MARK, 0, latest_start + len(_MARK))
    while start >= 0:
        sample, _ = _record_at(data, start)
        if sample:
            return sample
        start = data.rfind(_MARK, 0, start)
    return None


def _record_at(data: bytes, start: int) -> tuple[Sample | None, int]:
    """Decode the record at a mark. Return it, or None if it is damaged, and where to search for the next mark."""
    damaged = (None, start + 1)
    _, size, checksum = _HEADER.unpack_from(data, start)
    body_start = start + _HEADER.size
    end = body_start + size
    if size > _MAX_BYTES or end > len(data):
        return damaged
    body = data[body_start:end]
    if zlib.crc32(body) != checksum:
        return damaged
    try:
        packed = zlib.decompressobj(-zlib.MAX_WBITS).decompress(body, _MAX_BYTES)
        return _decoder.decode(packed), end
    except (zlib.error, ValueError, RecursionError):
        return damaged
