"""GPU names, as CUDA_VISIBLE_DEVICES and --gpus write them. Pure: the caller says which GPUs there are."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

VARIABLE = "CUDA_VISIBLE_DEVICES"
# N1X reports a small device total, so the name comes first. JMJWOA is what some GB10 and N1X firmware says.
UNIFIED_NAME = re.compile(r"\b(GB10|GB20B|N1X|JMJWOA|Tegra|Xavier|Orin|Thor|nvgpu)\b", re.IGNORECASE)

_INDEX = re.compile(r"[0-9]{1,9}")
_UUID = re.compile(r"(GPU|MIG)-[0-9a-f][0-9a-f-]*", re.IGNORECASE)
# Drivers before 470 name a MIG device by its GPU, GPU instance and compute instance.
_MIG_PATH = re.compile(r"MIG-(GPU-[0-9a-f][0-9a-f-]*)/([0-9]{1,9})/([0-9]{1,9})", re.IGNORECASE)


class Mig(NamedTuple):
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
    pass


def split(text: str) -> list[str]:
    """The names in a list, unchecked. An empty list names no GPU, and a trailing comma is harmless."""
    names = [name.strip() for name in text.split(",")]
    return names if names[-1] else names[:-1]


def parse(text: str) -> list[int | str]:
    """Indices as numbers, and UUIDs and MIG names as text. Raises BadDevice for anything else."""
    return [_parse_name(name) for name in split(text)]


def _parse_name(name: str) -> int | str:
    if _INDEX.fullmatch(name):
        return int(name)
    if _UUID.fullmatch(name) or _MIG_PATH.fullmatch(name):
        return name
    raise BadDevice(f"{name!r} is not an index, a GPU- UUID or a MIG- name")


def find(name: int | str, gpus: Sequence[Gpu]) -> Choice:
    """The one device that a parsed name means. A UUID may be cut short while it stays unique."""
    if isinstance(name, int):
        found = [Choice(gpu) for gpu in gpus if gpu.number == name]
    elif path := _MIG_PATH.fullmatch(name):
        gpu, ids = find(path[1], gpus).gpu, (int(path[2]), int(path[3]))
        found = [Choice(gpu, mig) for mig in gpu.migs if (mig.gpu_instance, mig.compute_instance) == ids]
    else:
        everything = (Choice(gpu, mig) for gpu in gpus for mig in (None, *gpu.migs))
        found = [choice for choice in everything if choice.uuid.lower().startswith(name.lower())]
    if len(found) > 1:
        raise BadDevice(f"{name!r} is the start of {len(found)} UUIDs")
    if not found:
        known = ", ".join(f"GPU {gpu.number}" for gpu in gpus) or "no GPU"
        raise BadDevice(f"{name!r} names no device here (this host has {known})")
    return found[0]


def resolve(text: str, gpus: Sequence[Gpu], indices_are_nvml: bool = True) -> list[Choice]:
    """Every name's device, in order and without repeats. Raises BadDevice rather than guess at or skip one."""
    names = parse(text)
    if not indices_are_nvml and any(isinstance(name, int) for name in names):
        raise BadDevice(
            "CUDA numbers GPUs of different models fastest first, so an index is ambiguous; "
            "use UUIDs, or set CUDA_DEVICE_ORDER=PCI_BUS_ID"
        )
    return list(dict.fromkeys(find(name, gpus) for name in names))


def cuda_order_is_nvml(gpus: Sequence[Gpu], environ: Mapping[str, str]) -> bool:
    """Whether an index in CUDA_VISIBLE_DEVICES means what it means to NVML."""
    return environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID" or len({gpu.name for gpu in gpus}) <= 1


def from_environment(gpus: Sequence[Gpu], environ: Mapping[str, str]) -> list[Choice] | None:
    """What CUDA_VISIBLE_DEVICES selects, or None if it is not set. Set but empty, it selects nothing."""
    text = environ.get(VARIABLE)
    return None if text is None else resolve(text, gpus, cuda_order_is_nvml(gpus, environ))
