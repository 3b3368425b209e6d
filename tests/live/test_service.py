"""The daemon as a service: a real journald in a private mount namespace, the unit, and sd_notify."""

import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.live.rig import DEADLINE_S, UNIT, service_env, wait_for
from watchdogd.base.files import read_or_empty
from watchdogd.base.units import GIB, MIB
from watchdogd.daemon.alerts import KINDS

CATALOG = UNIT.with_suffix(".catalog")
DOCKERFILE = Path(__file__).parents[2] / "docs/container/daemon.Dockerfile"
JOURNALD = Path("/lib/systemd/systemd-journald")
# With no kernel log and no audit, it changes nothing outside its namespace.
START_JOURNALD = r"""
    for folder in /run /var/log /var/lib /usr/lib/systemd/catalog; do mount -t tmpfs none $folder; done
    mkdir -p /run/systemd/journald.conf.d
    printf '[Journal]\nStorage=volatile\nReadKMsg=no\nAudit=\nForwardToWall=no\n' >/run/systemd/journald.conf.d/z.conf
    cp "$1" /usr/lib/systemd/catalog
    journalctl --update-catalog
    SYSTEMD_LOG_TARGET=null exec "$2"
"""
# What systemd does for a service: stderr is a journal stream, and a variable says which.
AS_A_SERVICE = ["systemd-cat", "sh", "-c", 'JOURNAL_STREAM=$(stat -Lc %d:%i /proc/$$/fd/2) exec "$@"', "sh"]
# Twenty threads each take and free 230 KiB of small blocks, one after another. This prints how far the heap grew.
THREADS_THAT_FREE = """
import asyncio, ctypes
from watchdogd.base.libc import keep_heap_small
from watchdogd.base.workers import Workers

libc = ctypes.CDLL(None)
libc.malloc.restype = libc.sbrk.restype = ctypes.c_void_p

def take_and_free():
    for block in [libc.malloc(size) for size in range(16, 1025, 16) for _ in range(7)]:
        libc.free(ctypes.c_void_p(block))

async def main():
    pools = [Workers("test") for _ in range(20)]
    before = libc.sbrk(0)
    for pool in pools:
        await pool.run(take_and_free)
    print(libc.sbrk(0) - before)

keep_heap_small()
asyncio.run(main())
"""

needs_systemd = pytest.mark.skipif(not JOURNALD.exists() or os.geteuid(), reason="needs systemd's programs, and root")


def receiver(address):
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    listener.bind(address)
    listener.settimeout(DEADLINE_S)
    return listener


class Journal:
    def __init__(self, rig):
        address = str(rig.folder / "journald.notify")
        with receiver(address) as listener:
            command = ["unshare", "--mount", "--net", "sh", "-ec", START_JOURNALD, "sh", CATALOG, JOURNALD]
            journald = rig.spawn(command, env={"NOTIFY_SOCKET": address})
            while b"READY=1" not in listener.recv(4096):
                pass
        self.enter = ["nsenter", f"--target={journald.pid}", "--mount"]

    def read(self, *arguments):
        return subprocess.check_output([*self.enter, "journalctl", "--quiet", "--all", *arguments], text=True)

    def entries(self, match):
        return [json.loads(line) for line in self.read("--output=json", match).splitlines()]


@needs_systemd
def test_alerts_reach_journald_with_their_fields_and_catalog_entries(rig):
    pytest.importorskip("systemd.journal")
    journal = Journal(rig)
    rig.start(prefix=[*journal.enter, *AS_A_SERVICE])
    worker = rig.worker()
    snippet = worker.start("cuda.alloc(64 * MIB)\nrefused = code_of(lambda: cuda.alloc(400 * GIB))")
    worker.result()
    match = f"MESSAGE_ID={KINDS['refused'].message_id}"
    (alert,) = wait_for(lambda: journal.entries(match), "the alert")
    incident = rig.incident("refused", worker.pid)
    expected = {
        "SYSLOG_IDENTIFIER": "gpu-watchdogd",
        "PRIORITY": 3,
        "GPU_ALERT": "refused",
        "GPU_PID": worker.pid,
        "GPU_BYTES": 64 * MIB,
        "GPU_SIZE_BYTES": 400 * GIB,
        "GPU_INCIDENT": incident.id,
        "GPU_LINE": incident.line,
        "GPU_EVIDENCE": rig.artefact(incident, ""),
    }
    assert {name: alert.get(name) for name in expected} == {name: str(value) for name, value in expected.items()}
    assert alert["MESSAGE"].startswith(incident.story())
    assert str(snippet) in rig.artefact(incident, "stacks.txt").read_text()
    explained = journal.read("--catalog", match)
    assert f"(PID {worker.pid}) was refused" in explained
    assert f"gpu-watchdogd show {incident.id}" in explained

    rig.cli("snapshot", worker.pid, check=True)
    wait_for(lambda: f"A snapshot of GPU process {worker.pid} was" in journal.read("--catalog", "GPU_ALERT=snapshot"))
    everything = journal.read("--identifier=gpu-watchdogd")
    assert "Ready." in everything
    assert "internal error" not in everything


@needs_systemd
def test_every_kind_of_alert_has_its_own_catalog_entry(tmp_path):
    folder = tmp_path / "usr/lib/systemd/catalog"
    folder.mkdir(parents=True)
    (folder / CATALOG.name).write_bytes(CATALOG.read_bytes())
    subprocess.run(["journalctl", f"--root={tmp_path}", "--update-catalog"], check=True)
    listed = subprocess.check_output(["journalctl", f"--root={tmp_path}", "--list-catalog"], text=True)
    entries = re.findall(r"^(\w{32}) gpu-watchdogd: .+$", listed, re.MULTILINE)
    assert sorted(entries) == sorted(kind.message_id for kind in KINDS.values())


@needs_systemd
def test_the_unit_passes_systemd_analyze_verify():
    # It wants the unit's program to exist, and reports a misspelt key with status 0.
    script = """
        mount -t tmpfs none /run
        mount -t tmpfs none /usr/local/bin
        ln -s /bin/true /usr/local/bin/gpu-watchdogd
        exec systemd-analyze verify "$1"
    """
    result = subprocess.run(["unshare", "--mount", "sh", "-ec", script, "sh", UNIT], capture_output=True, text=True)
    assert result.returncode == 0 and UNIT.name not in result.stdout + result.stderr, result.stderr


def test_readiness_heartbeats_and_stopping_reach_the_notify_socket(rig):
    address = str(rig.folder / "notify")
    with receiver(address) as listener:
        rig.start(env={"NOTIFY_SOCKET": address, "WATCHDOG_USEC": "30000000"})
        heard = (message for message in iter(lambda: listener.recv(4096), None) if b"FDSTORE" not in message)
        assert set(iter(heard.__next__, b"READY=1")) <= {b"WATCHDOG=1"}
        assert next(heard) == b"WATCHDOG=1"
        rig.daemon.terminate()
        assert set(iter(heard.__next__, b"STOPPING=1")) <= {b"WATCHDOG=1"}
    assert rig.daemon.wait(DEADLINE_S) == 0


def test_under_the_unit_the_threads_reuse_what_each_other_has_freed():
    growth = subprocess.check_output([sys.executable, "-c", THREADS_THAT_FREE], env=service_env())
    assert int(growth) < MIB


def test_the_image_sets_the_variables_that_the_unit_does():
    settings = {f"ENV {name}={value}" for name, value in service_env().items()}
    assert settings and settings <= set(DOCKERFILE.read_text().splitlines())


def test_the_daemon_is_locked_in_memory_and_safe_from_the_oom_killer_or_says_not(rig):
    missing = rig.start()["missing"]
    maps = Path(f"/proc/{rig.daemon.pid}/smaps").read_text()
    private = re.findall(r"^\w+-\w+ rw-p .*?^VmFlags:(.*?)$", maps, re.MULTILINE | re.DOTALL)
    assert private
    assert all("lo" in flags.split() for flags in private)
    assert "mlock" not in missing
    # Lowering the score needs CAP_SYS_RESOURCE, which root may lack.
    assert (int(read_or_empty(f"/proc/{rig.daemon.pid}/oom_score_adj")) == -1000) != ("oom" in missing)
