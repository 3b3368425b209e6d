"""The simulated GPU: a folder that holds the stand-in libcuda and NVML, and the state that they share."""

import contextlib
import ctypes
import mmap
import os
import platform
import shutil
import struct
import threading
from pathlib import Path
from typing import Literal, get_args

Model = Literal["gb10", "discrete"]
Backing = Literal["none", "ram", "module"]
Accounting = Literal["none", "shared", "anonymous"]
OtherMemory = Literal["anonymous", "driver", "tmpfs", "huge_pages"]

BUILT = Path(__file__).resolve().parent.parent / "_built" / platform.machine()
# Locks on this empty file share 1 GiB among all simulations on the machine; see native/cuda_backing.c.
BUDGET = Path("/dev/shm/gpu-watchdogd-sim.budget")
MAX_DEVICES = 8  # As in native/common.h.
SETTLE_INTERVAL_S = 0.02  # How long a dead process's memory can still show in the simulated meminfo.
_MIRROR_FILE_BYTES = 16 << 20  # As FILE_BYTES in native/cuda_rss.c.
_MAP_LOCKED = 0x2000


def _create_shared(path: Path, content: bytes = b"") -> None:
    """Create a file that workers of any user can write to."""
    with path.open("xb") as file:
        os.fchmod(file.fileno(), 0o666)
        file.write(content)


class SimulatedGpu:
    """A simulated GPU in `folder`. A process sees it if `env` is added to its environment.

    `backing` is what stands behind host memory: nothing, real pages up to 1 GiB for the whole machine
    (later calls succeed without pages), or the test guest's kernel module.

    With `host_total`, `proc_root` holds the meminfo of a simulated host, which follows the allocations.
    `host_cache` is the part of `host_available` that is page cache, and `host_cma` the part that is free CMA,
    shown as kexec handover shows it. Such a host needs `close()`.

    Drivers differ in where the kernel counts their memory. `accounting` puts device memory in RssShmem, or its first
    256 MiB in RssAnon. With `pinned_shared`, pinned memory is shared memory that NVML leaves out. With
    `managed_mapped`, touched managed pages are in RssFile, for which `folder` must be on a disk.

    `context_overhead` is what each context takes without any allocator call. Sizes are in bytes.
    """

    def __init__(
        self,
        folder: Path,
        *,
        model: Model = "gb10",
        backing: Backing = "none",
        host_total: int | None = None,
        host_available: int | None = None,
        host_cache: int = 0,
        host_swap: int = 0,
        host_cma: int = 0,
        devices: int = 1,
        device_total: int = 80 << 30,
        context_overhead: int = 0,
        accounting: Accounting = "none",
        pinned_shared: bool = False,
        managed_mapped: bool = False,
    ) -> None:
        total = host_total or 0
        available = total if host_available is None else host_available
        if not host_cache <= available <= total:
            raise ValueError("a simulated host needs host_cache <= host_available <= host_total")
        if not 1 <= devices <= MAX_DEVICES:
            raise ValueError(f"devices must be from 1 to {MAX_DEVICES}, not {devices}")

        self.folder = folder.resolve()
        self.dev_root = self.folder / "dev"
        self.proc_root = self.folder / "proc" if total else Path("/proc")
        self.libcuda = self.folder / "lib" / "libcuda.so.1"
        self.libnvml = self.folder / "lib" / "libnvidia-ml.so.1"
        self.uuids = [f"GPU-51a00000-0000-4000-8000-{index:012x}" for index in range(devices)]
        self.env = {"GPU_WATCHDOGD_SIM_DIR": str(self.folder), "LD_LIBRARY_PATH": str(self.libcuda.parent)}

        self._create_folders()
        self._copy_libraries()
        self._create_device_files(devices)
        # The fields of `struct config` in native/common.h, in its order.
        config = [
            get_args(Model).index(model),
            get_args(Backing).index(backing),
            devices,
            device_total,
            context_overhead,
            total,
            available,
            host_cache,
            host_swap,
            host_cma,
            get_args(Accounting).index(accounting),
            pinned_shared,
            managed_mapped,
        ]
        _create_shared(self.folder / "state", struct.pack(f"{len(config)}Q", *config))
        if backing == "ram":
            with contextlib.suppress(FileExistsError):
                _create_shared(BUDGET)
        self._managed_pages = self._lock_managed_pages() if managed_mapped and backing != "module" else None
        self._host = _Host(self.folder) if total else None

    def _create_folders(self) -> None:
        for folder in (self.folder, self.dev_root, self.folder / "lib", self.folder / "proc"):
            folder.mkdir(parents=True, exist_ok=True)
            folder.chmod(0o755)

    def _copy_libraries(self) -> None:
        # Uprobes belong to an inode, so a private copy keeps simulations out of each other's probes.
        for library in (self.libcuda, self.libnvml):
            shutil.copyfile(BUILT / library.name, library)
            library.chmod(0o755)

    def _create_device_files(self, devices: int) -> None:
        _create_shared(self.dev_root / "nvidiactl")
        _create_shared(self.dev_root / "nvidia-uvm")
        for index in range(devices):
            _create_shared(self.dev_root / f"nvidia{index}")

    def _lock_managed_pages(self) -> mmap.mmap:
        """Keep in RAM the file that jobs map as their managed pages. A kernel may evict a file, but not a driver's."""
        other_name = self.folder / "managed-pages"  # so that this process does not seem to have a GPU open
        os.link(self.dev_root / "nvidia-uvm", other_name)
        with other_name.open("r+b") as file:
            file.truncate(_MIRROR_FILE_BYTES)
            # Read it in as single pages. Compaction may split a larger folio, which unmaps it even if it is locked.
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
            file.read()
            return mmap.mmap(file.fileno(), 0, mmap.MAP_SHARED | _MAP_LOCKED, mmap.PROT_READ)

    def __enter__(self) -> "SimulatedGpu":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.unhang()
        if self._managed_pages is not None:
            self._managed_pages.close()
        if self._host:
            self._host.close()
            self._host = None

    def hang(self) -> None:
        """Make every NVML call block until `unhang`."""
        (self.folder / "hang").touch()

    def unhang(self) -> None:
        (self.folder / "hang").unlink(missing_ok=True)

    def settle(self) -> None:
        """Return dead processes' memory to the simulated host now, without waiting for SETTLE_INTERVAL_S."""
        self._simulated_host().settle()

    def take(self, size: int, kind: OtherMemory = "anonymous") -> None:
        """Use up host memory outside any allocation. No meminfo field names "driver" memory."""
        self._simulated_host().change(kind, size)

    def give(self, size: int, kind: OtherMemory = "anonymous") -> None:
        """Undo `take`."""
        self._simulated_host().change(kind, -size)

    def most_taken_bytes(self) -> int:
        """Return the furthest that the host's available memory has been below where it started, however briefly."""
        return self._simulated_host().most_taken_bytes()

    def _simulated_host(self) -> "_Host":
        if self._host is None:
            raise ValueError("there is no simulated host: it needs host_total, and ends with close()")
        return self._host


class _Host:
    """The simulated host's kernel. It keeps meminfo up to date, which a killed worker cannot do for itself."""

    def __init__(self, folder: Path) -> None:
        _create_shared(folder / "proc" / "meminfo")
        self._lib = ctypes.CDLL(str(BUILT / "libnvidia-ml.so.1"), use_errno=True)
        self._lib.simHostOpen.restype = ctypes.c_void_p
        self._lib.simHostMostTaken.restype = ctypes.c_uint64
        self._handle = ctypes.c_void_p(self._lib.simHostOpen(os.fsencode(folder)))
        if not self._handle:
            raise OSError(ctypes.get_errno(), "cannot open the simulated GPU", str(folder))
        self._taken_bytes = dict.fromkeys(get_args(OtherMemory), 0)
        self._lock = threading.Lock()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._keep_settled, name="simulated-host", daemon=True)
        self._thread.start()

    def _keep_settled(self) -> None:
        while not self._closing.wait(SETTLE_INTERVAL_S):
            self.settle()

    def settle(self) -> None:
        with self._lock:
            self._lib.simHostSettle(self._handle)

    def most_taken_bytes(self) -> int:
        return int(self._lib.simHostMostTaken(self._handle))

    def change(self, kind: OtherMemory, change_bytes: int) -> None:
        """Add to the memory of one kind that is in use outside any allocation, or subtract from it."""
        self.settle()  # a kernel never shows a change without the deaths that came before it
        with self._lock:
            taken_bytes = self._taken_bytes[kind] + change_bytes
            if taken_bytes < 0:
                raise ValueError(f"only {self._taken_bytes[kind]} bytes of {kind} memory were taken")
            self._taken_bytes[kind] = taken_bytes
            kind_index = get_args(OtherMemory).index(kind)
            self._lib.simHostSetOther(self._handle, kind_index, ctypes.c_uint64(taken_bytes))

    def close(self) -> None:
        self._closing.set()
        self._thread.join()
        self._lib.simHostClose(self._handle)
