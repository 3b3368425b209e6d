"""The GPUs that `reap` is to clean, and which processes belong to them."""

import os
from dataclasses import dataclass

from watchdogd.base.errors import WatchdogError
from watchdogd.base.text import printable
from watchdogd.commands.reap.survey import Survey
from watchdogd.host.jobs import subtree
from watchdogd.host.model import Process
from watchdogd.host.sensors import nvml
from worker_shim import visible


def _parts(device: nvml.Device) -> set[str]:
    """The UUIDs of its MIG devices, or its own."""
    return {instance.uuid for instance in device.instances} or {device.uuid}


def _parts_of(choices: list[visible.Choice]) -> set[str]:
    whole = ({mig.uuid for mig in choice.gpu.migs} or {choice.uuid} for choice in choices if not choice.mig)
    return {choice.uuid for choice in choices if choice.mig}.union(*whole)


@dataclass(frozen=True)
class Targets:
    choices: list[visible.Choice]
    named: bool
    everything: bool

    def includes(self, process: Process, survey: Survey) -> bool:
        """Whether it is on a target, or at least not known to be elsewhere. The best evidence decides."""
        if self.everything:
            return True
        ours = _parts_of(self.choices)
        for relative in (process, *_launchers_above(process, survey)):
            parts = _listed_on(relative, survey) or _listed_below(relative, survey) or _visible_to(relative, survey)
            if parts is not None:
                return bool(parts & ours)
        # Open files come last, since asking NVML anything opens every GPU's.
        opened = survey.opened(process)
        pinned = [device for device in opened if any(device.uuid in held for held in survey.ghosts.values())]
        parts = {part for device in pinned or opened for part in _parts(device)}
        return parts <= ours


def choose(flag: str | None, survey: Survey) -> Targets:
    source, text = ("--gpus", flag) if flag is not None else (visible.VARIABLE, os.environ.get(visible.VARIABLE))
    gpus = nvml.catalogue(survey.reading.devices)
    if text is None:
        return Targets([visible.Choice(gpu) for gpu in gpus], named=False, everything=True)
    if survey.reading.absent and survey.board.tegra and visible.split(text) == ["0"]:
        return Targets([], named=True, everything=True)  # the board's only GPU
    if survey.reading.error and visible.split(text):
        raise WatchdogError(f"cannot resolve {source} without NVML: {survey.reading.error}", "Check nvidia-smi.")
    try:
        choices = visible.resolve(text, gpus, flag is not None or visible.cuda_order_is_nvml(gpus, os.environ))
    except visible.BadDevice as error:
        raise WatchdogError(f"{source}: {printable(str(error))}", "`nvidia-smi -L` lists the names.") from None
    everything = bool(choices) and _parts_of(choices) == _parts_of([visible.Choice(gpu) for gpu in gpus])
    return Targets(choices, named=True, everything=everything)


def _launchers_above(process: Process, survey: Survey) -> list[Process]:
    found: list[Process] = []
    for ancestor in process.ancestors():
        if survey.roles.hosts_jobs(ancestor):
            break
        if survey.roles.starts_workers(ancestor) or not found:
            found.append(ancestor)
    # The nearest parent gives its environment to a titled child, but only a launcher's other children are kin.
    return [above for above in found if survey.roles.starts_workers(above) or not _listed_below(above, survey)]


def _listed_on(process: Process, survey: Survey) -> set[str]:
    found: set[str] = set()
    for device in survey.reading.devices if process.gpu else ():
        if process.pid in device.processes:
            found |= {part.uuid for part in device.instances if process.pid in part.processes} or _parts(device)
    return found


def _listed_below(process: Process, survey: Survey) -> set[str]:
    return {part for member in subtree(process, survey.roles) for part in _listed_on(member, survey)}


def _visible_to(process: Process, survey: Survey) -> set[str] | None:
    text = process.details.visible_devices if process.details else None
    if text is None:
        return None
    try:
        return _parts_of(visible.resolve(text, nvml.catalogue(survey.reading.devices)))
    except visible.BadDevice:
        return set()
