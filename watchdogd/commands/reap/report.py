"""What `reap` found and did. This is its --json."""

import msgspec

from watchdogd.commands.reap.causes import Cause

ENDED, WOULD_END, SURVIVED = "ended", "would_end", "survived"


class Fate(msgspec.Struct):
    pid: int
    name: str
    user: str
    role: str
    gpu_bytes: int
    outcome: str
    signal: str | None = None  # the last that it was sent
    mps_detached: bool = False
    cause: str | None = None
    explanation: str | None = None
    remedy: str | None = None
    title: str = ""

    def survive(self, cause: Cause) -> None:
        self.outcome = SURVIVED
        self.cause, self.explanation, self.remedy = cause


class GpuResult(msgspec.Struct):
    label: str
    uuid: str | None
    total_bytes: int | None
    before_bytes: int | None
    after_bytes: int | None
    clean: bool  # under --clean-below
    cause: str | None = None
    explanation: str | None = None
    remedy: str | None = None


class Doubt(msgspec.Struct):
    pid: int
    name: str
    reason: str
    title: str = ""


class Report(msgspec.Struct):
    clean: bool
    dry_run: bool
    driver: str | None = None
    memory_model: str | None = None
    rounds: int = 0
    gpus: list[GpuResult] = []
    processes: list[Fate] = []
    doubtful: list[Doubt] = []  # they have lost their parent, and are left alone
