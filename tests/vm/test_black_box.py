"""What the installed service can tell after a guest really dies. Only the GPU is simulated."""

import json
import os
import random
import time

import pytest

from tests.vm.harness import host, qemu
from tests.vm.installed import installed_image
from tests.vm.scene import OURS, WORKLOADS, Stage, wait_for

POWER_CUTS = int(os.environ.get("GPU_WATCHDOGD_TEST_POWER_CUTS", "3"))
COMMAND = f"/usr/local/bin/{OURS}"
# Like watchdog(8) with min-memory: it feeds the device until the host is short of memory.
# Its last line survives only if the service has journald sync.
FEEDER = """
    import fcntl, os, struct, time
    device = os.open("/dev/watchdog", os.O_WRONLY)
    fcntl.ioctl(device, 0xC0045706, struct.pack("i", 15))  # WDIOC_SETTIMEOUT
    print("armed")
    while int(open("/proc/meminfo").read().split()[7]) > 20 << 10:
        os.write(device, b"1")
        time.sleep(0.1)
    with open("/dev/kmsg", "w") as log:
        log.write("<3>NVRM: Xid (PCI:0000:01:00): 31, written by the test\\n")
    time.sleep(3600)
"""
CLOCK = """
    import sys, time
    for _ in sys.stdin:
        print(time.monotonic(), open("/proc/meminfo").read().split()[7])
"""


@pytest.fixture(autouse=True)
def one_turn(tmp_path, monkeypatch):
    """Holds the machine's guest lock for the whole test, so that each reboot does not queue for it again."""
    installed_image()
    with host.lock(qemu.GUEST_LOCK):
        monkeypatch.setattr(qemu, "GUEST_LOCK", tmp_path / "guest.lock")
        yield


def reboot(guest):
    """Returns once the service has looked at the boot that ended."""
    guest.boot()
    mark, files = f"/var/lib/{OURS}/history/examined", f"ls /var/lib/{OURS}/history/*.v1"
    previous = f"$({files} | cut -d- -f3 | uniq | grep -v $(tr -d - < /proc/sys/kernel/random/boot_id) | tail -1)"
    guest.run(f"until grep -qs {previous} {mark}; do sleep 1; done", 300)
    return Stage(guest, refresh=False)


def post_mortem(guest):
    return json.loads(guest.run(f"{COMMAND} postmortem --json").stdout)


def alerts(guest):
    lines = guest.run("journalctl -q --boot -o json GPU_ALERT=postmortem").stdout.splitlines()
    return list(map(json.loads, lines))


def test_with_actions_off_the_watchdog_resets_the_guest_and_the_post_mortem_names_the_culprit(boot):
    guest = boot(installed_image())
    stage = Stage(guest, config="dry_run = true")
    with stage.scene() as scene:
        guest.start_python(FEEDER).expect("^armed$")
        wait_for(lambda: stage.status()["recorder"]["dump_deadline_s"] == 6, "the deadline to fit the watchdog")
        culprit = scene.start("leak")
        assert guest.wait_until_down(180) == "watchdog"

    reboot(guest)
    print(guest.run(f"{COMMAND} postmortem").stdout)
    found = post_mortem(guest)
    assert (found["pid"], found["details"]["verdict"]) == (culprit.pid, "exhausted")
    assert (found["line"]["file"], found["line"]["function"]) == (WORKLOADS, "leak")
    assert "Xid (PCI:0000:01:00): 31" in guest.run(f"cat {found['path']}/kernel-log.txt").stdout
    (alert,) = alerts(guest)
    assert alert["GPU_PID"] == str(culprit.pid) and "ran out of memory" in alert["MESSAGE"]

    # A daemon that dies and stays dead leaves no last record, and yet the shutdown that follows is clean.
    unit = f"/run/systemd/system/{OURS}.service.d"
    guest.run(f"mkdir -p {unit}; printf '[Service]\\nRestart=no\\n' > {unit}/a.conf; systemctl daemon-reload")
    guest.run(f"systemctl kill --signal=KILL {OURS}")
    guest.power_off()
    reboot(guest)
    assert (post_mortem(guest)["id"], alerts(guest)) == (found["id"], [])


def test_a_power_cut_loses_at_most_a_second_of_the_danger(boot):
    guest, rng, losses_s = boot(installed_image()), random.Random(4), []
    stage = Stage(guest, config="dry_run = true")
    for _ in range(POWER_CUTS):
        with stage.scene() as scene:
            clock = guest.start_python(CLOCK)
            # Between the warning level, 7.5 % of RAM, and exhaustion.
            cut_below = guest.meminfo()["MemTotal"] * rng.uniform(0.015, 0.06)
            culprit = scene.start("leak")
            while True:
                asked = time.monotonic()
                clock.write("\n")
                uptime_s, available_kib = map(float, clock.expect(r"^(\S+) (\d+)$").groups())
                if available_kib * 1024 < cut_below:
                    break
                time.sleep(0.05)
            guest.cut_power()
            # An upper bound: the guest's clock was read after `asked`.
            cut_at_s = uptime_s + time.monotonic() - asked
        stage = reboot(guest)
        found = post_mortem(guest)
        losses_s.append(cut_at_s - found["samples"][-1]["uptime_s"])
        print(f"Lost {losses_s[-1]:.2f} s. {found['summary']}")
        assert found["pid"] == culprit.pid
        assert found["details"]["verdict"] in ("exhausted", "falling")
    assert max(losses_s) <= 1, losses_s
