"""Resolves GPU names, as CUDA_VISIBLE_DEVICES and --gpus write them, against a list of GPUs from the caller."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

VARIABLE = "CUDA_VISIBLE_DEVICES"
# The names of GPUs with unified memory. N1X reports a small device total, so the name counts for more than the total.
# JMJWOA is what some GB10 and N1X firmware says.
UNIFIED_NAME = re.compile(r"\b(GB10|GB20B|N1X|JMJWOA|Tegra|Xavier|Orin|Thor|nvgpu)\b", re.IGNORECASE)

_INDEX = re.compile(r"[0-9]{1,9}")
_UUID = re.compile(r"(GPU|MIG)-[0-9a-f][0-9a-f-]*", re.IGNORECASE)
# Drivers before 470 name a MIG device by its GPU, GPU instance and compute instance.
_MIG_PATH = re.compile(r"MIG-(GPU-[0-9a-f][0-9a-f-]*)/([0-9]{1,9})/([0-9]{1,9})", re.IGNORECASE)


class Mig(NamedTuple):
    """A MIG device, which is one partition of a GPU."""

    uuid: str
    gpu_instance: int
    compute_instance: int


class Gpu(NamedTuple):
    number: int  # NVML's index, which is in PCI order
    uuid: str
    name: str = ""
    migs: tuple[Mig, ...] = ()


class Choice(NamedTuple):
    """A whole GPU, or one MIG device of it."""

    gpu: Gpu
    mig: Mig | None = None

    @property
    def uuid(self) -> str:
        return self.mig.uuid if self.mig else self.gpu.uuid


class BadDevice(ValueError):
    """A name that does not identify exactly one device."""


def split(text: str) -> list[str]:
    """Split a list into names, without checking them. Empty text names no GPU, and a trailing comma is harmless."""
    names = [name.strip() for name in text.split(",")]
    if not names[-1]:
        names.pop()
    return names


def parse(text: str) -> list[int | str]:
    """Parse a list into indices, as numbers, and UUIDs and MIG names, as text. Raise BadDevice for anything else."""
    return [_parse_name(name) for name in split(text)]


def _parse_name(name: str) -> int | str:
    if _INDEX.fullmatch(name):
        return int(name)
    if _UUID.fullmatch(name) or _MIG_PATH.fullmatch(name):
        return name
    raise BadDevice(f"{name!r} is not an index, a GPU- UUID or a MIG- name")


def find(name: int | str, gpus: Sequence[Gpu]) -> Choice:
    """Find the one device that a parsed name means. A UUID may be cut short as long as it stays unique."""
    found = _find_all(name, gpus)
    if len(found) > 1:
        raise BadDevice(f"{name!r} is the start of {len(found)} UUIDs")
    if not found:
        known = ", ".join(f"GPU {gpu.number}" for gpu in gpus) or "no GPU"
        raise BadDevice(f"{name!r} names no device here (this host has {known})")
    return found[0]


def _find_all(name: int | str, gpus: Sequence[Gpu]) -> list[Choice]:
    if isinstance(name, int):
        return [Choice(gpu) for gpu in gpus if gpu.number == name]

    mig_path = _MIG_PATH.fullmatch(name)
    if mig_path:
        parent = find(mig_path[1], gpus).gpu
        instances = (int(mig_path[2]), int(mig_path[3]))
        return [Choice(parent, mig) for mig in parent.migs if (mig.gpu_instance, mig.compute_instance) == instances]

    devices = []
    for gpu in gpus:
        devices.append(Choice(gpu))
        devices += [Choice(gpu, mig) for mig in gpu.migs]
    return [device for device in devices if device.uuid.lower().startswith(name.lower())]


def resolve(text: str, gpus: Sequence[Gpu], indices_are_nvml: bool = True) -> list[Choice]:
    """Find the devices in a list, in order and without repeats. Raise BadDevice rather than guess at or skip one."""
    names = parse(text)
    if not indices_are_nvml and any(isinstance(name, int) for name in names):
        raise BadDevice(
            "CUDA numbers GPUs of different models fastest first, so an index is ambiguous; "
            "use UUIDs, or set CUDA_DEVICE_ORDER=PCI_BUS_ID"
        )
    devices = [find(name, gpus) for name in names]
    return list(dict.fromkeys(devices))


def cuda_order_is_nvml(gpus: Sequence[Gpu], environ: Mapping[str, str]) -> bool:
    """Check whether an index in CUDA_VISIBLE_DEVICES means the same GPU as it does to NVML."""
    models = {gpu.name for gpu in gpus}
    return environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID" or len(models) <= 1


def from_environment(gpus: Sequence[Gpu], environ: Mapping[str, str]) -> list[Choice] | None:
    """Find the devices that CUDA_VISIBLE_DEVICES selects, or return None if it is unset. If empty, it selects none."""
    text = environ.get(VARIABLE)
    if text is None:
        return None
    return resolve(text, gpus, cuda_order_is_nvml(gpus, environ))
