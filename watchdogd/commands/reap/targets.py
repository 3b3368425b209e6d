"""The GPUs that `reap` is to clean, and which processes belong to them.

A set of UUIDs here holds the smallest units: a GPU's MIG devices if it has any, and otherwise the GPU itself.
"""

import os
from dataclasses import dataclass

from watchdogd.base.errors import WatchdogError
from watchdogd.base.text import printable
from watchdogd.commands.reap.survey import Survey
from watchdogd.host.jobs import subtree
from watchdogd.host.model import Process
from watchdogd.host.sensors import nvml
from worker_shim import visible


@dataclass(frozen=True)
class Targets:
    choices: list[visible.Choice]
    named: bool  # by --gpus or CUDA_VISIBLE_DEVICES
    all_gpus: bool

    def includes(self, process: Process, survey: Survey) -> bool:
        """Tell whether a process is on a target, or at least not known to be elsewhere. The best evidence decides."""
        if self.all_gpus:
            return True
        target_uuids = _uuids_of_choices(self.choices)
        for relative in (process, *_ancestors_to_ask(process, survey)):
            uuids = _listed_on(relative, survey) or _subtree_listed_on(relative, survey)
            if uuids:
                return bool(uuids & target_uuids)
            visible_uuids = _visible_to(relative, survey)
            if visible_uuids is not None:
                return bool(visible_uuids & target_uuids)
        # Open files come last, since asking NVML anything opens the file of every GPU.
        return _opened_by(process, survey) <= target_uuids


def choose_targets(gpus_flag: str | None, survey: Survey) -> Targets:
    """Resolve --gpus, or else CUDA_VISIBLE_DEVICES. A name that cannot be resolved is an error, and never means all."""
    gpus = nvml.catalogue(survey.reading.devices)
    every_gpu = [visible.Choice(gpu) for gpu in gpus]
    if gpus_flag is not None:
        source = "--gpus"
        text = gpus_flag
    elif visible.VARIABLE in os.environ:
        source = visible.VARIABLE
        text = os.environ[visible.VARIABLE]
    else:
        return Targets(every_gpu, named=False, all_gpus=True)

    names = visible.split(text)
    # A Jetson may have no NVML, but "0" can only be its one GPU.
    if survey.reading.absent and survey.board.tegra and names == ["0"]:
        return Targets([], named=True, all_gpus=True)
    if survey.reading.error and names:
        raise WatchdogError(f"cannot resolve {source} without NVML: {survey.reading.error}", "Check nvidia-smi.")
    # --gpus takes nvidia-smi's indices. CUDA may number GPUs of different models in another order.
    indices_are_nvmls = gpus_flag is not None or visible.cuda_order_is_nvml(gpus, os.environ)
    try:
        choices = visible.resolve(text, gpus, indices_are_nvmls)
    except visible.BadDevice as error:
        raise WatchdogError(f"{source}: {printable(str(error))}", "`nvidia-smi -L` lists the names.") from None
    all_gpus = bool(choices) and _uuids_of_choices(choices) == _uuids_of_choices(every_gpu)
    return Targets(choices, named=True, all_gpus=all_gpus)


def _uuids_of_device(device: nvml.Device) -> set[str]:
    return {instance.uuid for instance in device.instances} or {device.uuid}


def _uuids_of_choices(choices: list[visible.Choice]) -> set[str]:
    uuids: set[str] = set()
    for choice in choices:
        if choice.mig or not choice.gpu.migs:
            uuids.add(choice.uuid)
        else:
            uuids.update(mig.uuid for mig in choice.gpu.migs)
    return uuids


def _ancestors_to_ask(process: Process, survey: Survey) -> list[Process]:
    """List the ancestors within the job whose GPUs say something about a process's own, nearest first."""
    found = []
    for depth, ancestor in enumerate(process.ancestors()):
        if survey.roles.hosts_jobs(ancestor):
            break
        # A child that sets its title overwrites its environment, so its parent's stands in. But unless that parent
        # is a launcher, its other children are unrelated, and their GPUs would mislead.
        is_parent = depth == 0
        if survey.roles.starts_workers(ancestor) or (is_parent and not _subtree_listed_on(ancestor, survey)):
            found.append(ancestor)
    return found


def _listed_on(process: Process, survey: Survey) -> set[str]:
    """Return the devices on which NVML lists a process."""
    uuids: set[str] = set()
    if not process.gpu:
        return uuids
    for device in survey.reading.devices:
        if process.pid in device.processes:
            mig_uuids = {instance.uuid for instance in device.instances if process.pid in instance.processes}
            uuids |= mig_uuids or _uuids_of_device(device)
    return uuids


def _subtree_listed_on(process: Process, survey: Survey) -> set[str]:
    uuids: set[str] = set()
    for member in subtree(process, survey.roles):
        uuids |= _listed_on(member, survey)
    return uuids


def _visible_to(process: Process, survey: Survey) -> set[str] | None:
    """Return the devices in a process's CUDA_VISIBLE_DEVICES, or None if that is unset or unknown."""
    if not process.details or process.details.visible_devices is None:
        return None
    try:
        choices = visible.resolve(process.details.visible_devices, nvml.catalogue(survey.reading.devices))
    except visible.BadDevice:
        return set()
    return _uuids_of_choices(choices)


def _opened_by(process: Process, survey: Survey) -> set[str]:
    """Return the devices that a process has open. If a dead PID holds memory on some of them, return only those."""
    uuids_of_dead: set[str] = set()
    for sizes in survey.unmatched.values():
        uuids_of_dead.update(sizes)
    opened = survey.opened_devices(process)
    pinned = [device for device in opened if device.uuid in uuids_of_dead]
    uuids: set[str] = set()
    for device in pinned or opened:
        uuids |= _uuids_of_device(device)
    return uuids
