"""A running guest."""

import dataclasses
import shlex
import shutil
import textwrap
from pathlib import Path
from typing import Literal

from tests.vm.harness import project
from tests.vm.harness.channel import Channel, GuestDown, GuestError, GuestTimeout, Process
from tests.vm.harness.qemu import Ending, Image, Qemu, create_overlay

BOOT_TIMEOUT_S = 300
BOOT_TRIES = 3

Health = Literal["responsive", "stalled", "hung", "down"]


class Guest:
    """Boots on entering the context, and loses power on leaving it. The image is never written to.

    `folder` gets the guest's disks, its serial `console` log, and `share`, which the guest sees as
    /mnt/share. Commands run in bash as root, with /opt/venv/bin first on PATH; `worker` is an ordinary user.
    """

    def __init__(
        self,
        image: Image,
        folder: Path,
        *,
        memory_mib: int = 1024,
        swap_mib: int = 0,
        cpus: int = 2,
        kernel_arguments: tuple[str, ...] = (),
        lockdown: Literal["integrity", "confidentiality"] | None = None,
    ) -> None:
        self.arch = image.arch.name
        self.share = folder / "share"
        self.console = folder / "console.log"
        self.image = dataclasses.replace(image, disk=folder / "disk.qcow2")
        self._swap = folder / "swap.raw" if swap_mib else None
        self._options = {"memory_mib": memory_mib, "cpus": cpus, "kernel_arguments": kernel_arguments}
        self._lockdown = lockdown
        self._qemu: Qemu | None = None

        self.share.mkdir(parents=True, exist_ok=True)
        create_overlay(image.disk, self.image.disk)
        if self._swap:
            with self._swap.open("wb") as file:
                file.truncate(swap_mib << 20)

    def __enter__(self) -> "Guest":
        try:
            self.boot()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self._qemu:
            self._qemu.close()
        for disk in filter(None, (self.image.disk, self._swap)):
            disk.unlink(missing_ok=True)

    def boot(self) -> None:
        """Starts from the disk as it was left. A guest that is still running loses power first."""
        for _ in range(BOOT_TRIES):
            if self._try_to_boot():
                break
        else:
            raise GuestError(f"QEMU ran stale kernel code in each of {BOOT_TRIES} boots: see {self.console}")
        if self._swap:
            self.run("mkswap /dev/vdb && swapon /dev/vdb")
        if self._lockdown:
            # Not a kernel argument, which would also keep out our unsigned module.
            self.run(f"echo {self._lockdown} > /sys/kernel/security/lockdown")

    def _try_to_boot(self) -> bool:
        """Boot the guest. Return False if QEMU ran stale kernel code before the kernel had loaded any module.

        QEMU before 8.1 can run an old copy of code that the guest has just patched, which ends in an `int3` oops.
        """
        if self._qemu:
            self._qemu.close()
        earlier_bytes = self.console.stat().st_size if self.console.exists() else 0
        self._qemu = Qemu(self.image, share=self.share, console=self.console, swap=self._swap, **self._options)
        self._channel = Channel(self._qemu.port)
        try:
            self._channel.boot.wait(BOOT_TIMEOUT_S)
        except GuestError as error:
            console = self.console.read_bytes()[earlier_bytes:].decode(errors="replace")
            has_no_modules = any(line.endswith("Modules linked in:") for line in console.splitlines())
            if "int3: 0000" in console and has_no_modules:
                return False
            error.args = (f"the guest did not boot:\n{console[-4000:]}",)
            raise
        return True

    def start(self, command: str) -> Process:
        return self._channel.start(command)

    def start_python(self, code: str) -> Process:
        return self.start(f"exec python -u -c {shlex.quote(textwrap.dedent(code))}")

    def run(self, command: str, timeout_s: float = 120, *, check: bool = True) -> Process:
        """Runs the command to its end. At the deadline its process group is killed."""
        process = self.start(command)
        process.close_input()
        try:
            process.wait(timeout_s)
        except GuestTimeout:
            process.kill(group=True)
            raise
        if check and process.status:
            raise GuestError(f"failed: {process}")
        return process

    def meminfo(self) -> dict[str, int]:
        """In bytes."""
        fields = (line.split() for line in self.run("cat /proc/meminfo").stdout.splitlines())
        return {name.rstrip(":"): int(value) << (10 if unit else 0) for name, value, *unit in fields}

    def load_project(self) -> None:
        """Copies the working tree to /opt/project, from where `python` imports it. Nothing is installed."""
        project.pack(self.share / "project.tar")
        self.run("mkdir -p /opt/project && tar -xf /mnt/share/project.tar -C /opt/project && sync")

    def add_wheel(self) -> None:
        """Builds our wheel and offers it to the guest's pip, as a user would find it on an index."""
        wheel = Path(shutil.copy(project.wheel(), self.share))
        self.run(f"cp /mnt/share/{wheel.name} /opt/wheelhouse/")

    def health(self, timeout_s: float = 20) -> Health:
        """A stalled guest still schedules a process that is locked in memory, but cannot start a program."""
        ping, program = self._channel.ping(), self.start("cat /proc/uptime")
        try:
            return "stalled" if program.wait(timeout_s) else "responsive"
        except GuestTimeout:
            return "hung" if ping.status is None else "stalled"
        except GuestDown:
            return "down"

    def wait_until_down(self, timeout_s: float) -> Ending | None:
        """Why the guest went down, or None if it has not. A panic counts as a reset."""
        return self._qemu.wait(timeout_s)

    def cut_power(self) -> None:
        self._qemu.kill()

    def power_off(self) -> None:
        self.start("systemctl poweroff")
        if (ending := self.wait_until_down(120)) != "poweroff":
            raise GuestError(f"the guest did not power off, and its ending is {ending}")
