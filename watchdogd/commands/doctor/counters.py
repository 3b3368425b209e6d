"""Reads every counter in which a worker's GPU memory could show."""

from typing import NamedTuple

from watchdogd.base import proc
from watchdogd.commands.doctor.facts import Facts
from watchdogd.commands.doctor.figures import Change
from watchdogd.demo.stage import Stage, Unexpected
from watchdogd.host.sensors import nvmap, nvml
from watchdogd.host.sensors.host import Host


class Counters(NamedTuple):
    ledger_bytes: int
    listed_bytes: int | None
    available_bytes: int
    usage: proc.Usage

    def since(self, before: "Counters") -> Change:
        listed = None
        if self.listed_bytes is not None and before.listed_bytes is not None:
            listed = self.listed_bytes - before.listed_bytes
        return Change(
            ledger_bytes=self.ledger_bytes - before.ledger_bytes,
            nvml_bytes=listed,
            mem_available_bytes=before.available_bytes - self.available_bytes,
            rss_anon_bytes=self.usage.anonymous - before.usage.anonymous,
            rss_shmem_bytes=self.usage.shared - before.usage.shared,
            rss_file_bytes=self.usage.file - before.usage.file,
        )


def ledger_bytes(stage: Stage, pid: int) -> int:
    """Add up what the probes have counted. The rest of a process's figure comes from NVML."""
    status = stage.wait("the private daemon to answer", stage.status)
    kinds: dict[str, int] = next((entry["kinds"] for entry in status["processes"] if entry["pid"] == pid), {})
    return sum(size for kind, size in kinds.items() if kind != "other")


def listed_bytes(facts: Facts, pid: int) -> int | None:
    """Ask the driver afresh what the process holds."""
    if facts.by_nvmap:
        return nvmap.read(facts.sys).sizes.get(pid)
    figures = [device.processes.get(pid) for device in nvml.read_once(facts.deadline_s).devices]
    return next((figure for figure in figures if figure is not None), None)


def read_counters(facts: Facts, stage: Stage, pid: int) -> Counters:
    available = Host(facts.config.proc_root).meminfo()["MemAvailable"]  # first, since asking NVML takes memory
    if not (usage := proc.usage(pid)):
        raise Unexpected("the worker to be running")
    return Counters(ledger_bytes(stage, pid), listed_bytes(facts, pid), available, usage)
