"""What the proof measured on the host's own driver. `doctor --json` shows these fields as they are."""

import msgspec


class Change(msgspec.Struct, frozen=True):
    """How much each counter rose. That of MemAvailable is how much it fell."""

    ledger_bytes: int
    nvml_bytes: int | None  # nvmap's on a Jetson. None if the driver gives no figure for the process.
    mem_available_bytes: int
    rss_anon_bytes: int
    rss_shmem_bytes: int
    rss_file_bytes: int


class Sample(msgspec.Struct, frozen=True):
    """One block, measured from just before its allocation."""

    size_bytes: int
    written: Change
    freed: Change


class Figures(msgspec.Struct):
    """Filled in step by step, so that a proof that fails shows how far it came."""

    libcuda: str | None = None  # the file's name, without its folder
    loader: str | None = None
    gate_method: str | None = None
    context_bytes: int | None = None
    counted: bool | None = None
    refused: bool | None = None
    worked_after_refusal: bool | None = None
    samples: dict[str, Sample] = {}
    passed: bool | None = None  # None if it came to no verdict
