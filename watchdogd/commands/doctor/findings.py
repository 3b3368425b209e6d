"""The result of a check, and the figures that the proof on the host's driver adds to its result."""

import re
from typing import Literal

import msgspec

AS_ROOT = "Run this with sudo."
_HOME_FOLDER = re.compile(r"/home/[^/\s]+")


class Change(msgspec.Struct, frozen=True):
    """How much each memory counter rose. For MemAvailable, it is how much it fell."""

    ledger_bytes: int
    nvml_bytes: int | None  # nvmap's on a Jetson. None if the driver gives no figure for the process.
    mem_available_bytes: int
    rss_anon_bytes: int
    rss_shmem_bytes: int
    rss_file_bytes: int


class Sample(msgspec.Struct, frozen=True):
    """The changes since just before one block was allocated: once it was written, and once it was freed."""

    size_bytes: int
    written: Change
    freed: Change


class Figures(msgspec.Struct):
    """What the proof measured. `doctor --json` shows these fields as they are.

    They are filled in step by step, so that a proof that fails shows how far it came.
    """

    libcuda: str | None = None  # the file's name, without its folder
    loader: str | None = None
    gate_method: str | None = None
    context_bytes: int | None = None
    counted: bool | None = None
    refused: bool | None = None
    result_past_limit: int | None = None  # CUDA's code for the call that should have been refused
    worked_after_refusal: bool | None = None
    samples: dict[str, Sample] = {}
    passed: bool | None = None  # None if the proof came to no verdict


class Finding(msgspec.Struct, frozen=True):
    """The result of one check."""

    status: Literal["ok", "warn", "fail", "skip"]
    detail: str
    remedy: str | None = None
    figures: Figures | None = None
    # `--json` is meant to be pasted into a bug, so it uses these in place of texts that name jobs, users or servers.
    public_detail: str | None = None
    public_remedy: str | None = None

    def published(self) -> dict[str, str | None]:
        """Return the finding as `--json` gives it, with nothing private."""
        detail = _HOME_FOLDER.sub("~", self.public_detail or self.detail)
        remedy = self.public_remedy or self.remedy
        if remedy:
            remedy = _HOME_FOLDER.sub("~", remedy)
        return {"status": self.status, "detail": detail, "remedy": remedy}


def ok(detail: str) -> Finding:
    return Finding("ok", detail)


def warn(detail: str, remedy: str) -> Finding:
    """Report that the daemon can protect this host, though less well than it could."""
    return Finding("warn", detail, remedy)


def fail(detail: str, remedy: str) -> Finding:
    """Report that the ledger, the gate or the daemon itself cannot work."""
    return Finding("fail", detail, remedy)


def skip(detail: str, remedy: str) -> Finding:
    """Report that a check cannot be made, or does not apply."""
    return Finding("skip", detail, remedy)


PROBES_OFF = skip("The config switches the probes off, and with them the ledger and the gate.", "Unset probes.loader.")
