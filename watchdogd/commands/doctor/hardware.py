"""The hardware report of `doctor --json`. Each field is chosen here, and none names a host, user, job or serial."""

import os

import msgspec

from watchdogd import __version__
from watchdogd.commands.doctor import record
from watchdogd.commands.doctor.facts import Facts
from watchdogd.commands.doctor.figures import Figures
from watchdogd.host.sensors.host import Host


def hardware_report(facts: Facts, figures: Figures | None) -> dict[str, object]:
    gate_method = figures.gate_method if figures else None
    if facts.daemon and not gate_method:
        gate_method = facts.daemon["gate"].get("method")
    proven = record.is_proven(facts)
    if figures and figures.passed is not None:
        proven = figures.passed
    return {
        "version": __version__,
        "kernel": os.uname().release,
        "architecture": os.uname().machine,
        "page_bytes": os.sysconf("SC_PAGE_SIZE"),
        "ram_bytes": Host(facts.config.proc_root).total,
        "driver": facts.nvml.driver or None,
        "gpus": [{"name": device.name, "total_bytes": device.total_bytes} for device in facts.nvml.devices],
        "memory_model": "unified" if facts.unified else "discrete",
        "gate_method": gate_method,
        "proven": proven,
        "proof": msgspec.to_builtins(figures),
    }
