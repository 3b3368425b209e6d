"""Whose a process is said to be, and what it is said to hold. The GPU and the host are simulated."""

import pwd
import subprocess

import pytest

from tests.live.rig import wait_for
from watchdogd.base import proc
from watchdogd.base.files import read_or_empty
from watchdogd.base.units import MIB

NOBODY = pwd.getpwnam("nobody").pw_uid
NO_ACCOUNT = 61001
# In C, since Python starts so slowly that the daemon has read all about it by its first call.
ONE_CALL = """
    #include <stdlib.h>
    #include <unistd.h>
    int cuInit(unsigned flags);
    int cuMemAlloc_v2(unsigned long *address, size_t size);

    int main(int count, char **words)
    {
        unsigned long address;
        cuInit(0);
        if (count > 1) {
            cuMemAlloc_v2(&address, 4096);
            if (read(0, &address, 1) < 0 || setuid(atoi(words[1])))
                return 1;
        }
        return cuMemAlloc_v2(&address, 400UL << 30);
    }
"""


@pytest.fixture
def one_call(rig):
    rig.start()
    program = rig.folder / "one_call"
    subprocess.run(["cc", rig.write("one_call.c", ONE_CALL), rig.gpu.libcuda, "-o", program], check=True)
    return program


def assert_owner(rig, job, uid, words):
    assert job.wait() == 2
    incident = rig.incident("refused", job.pid, "refused")
    assert incident.process["uid"] == uid
    assert f"(PID {job.pid}, user {words})" in incident.story()
    alert = wait_for(lambda: [line for line in rig.log.splitlines() if f"(PID {job.pid}," in line])[0]
    assert f"(PID {job.pid}, user {words})" in alert


def test_a_program_that_is_refused_at_once_has_its_owner_named(rig, one_call):
    for uid, words in ((0, "root"), (NOBODY, "nobody"), (NO_ACCOUNT, NO_ACCOUNT)):
        assert_owner(rig, rig.spawn([one_call], user=uid), uid, words)


def test_a_program_that_has_just_left_root_is_its_new_users(rig, one_call):
    for uid, words in ((0, "root"), (NOBODY, "nobody"), (NO_ACCOUNT, NO_ACCOUNT)):
        job = rig.spawn([one_call, uid], stdin=subprocess.PIPE)
        assert rig.known(job.pid)["user"] == "root"
        job.stdin.close()
        assert_owner(rig, job, uid, words)


def test_a_member_of_many_groups_has_its_memory_counted(rig):
    rig.start()
    for count in (0, 800, 65536):
        worker = rig.worker()
        worker.run(f"os.setgroups(range(10**9, 10**9 + {count})); kept = b'x' * (64 * MIB); cuda.alloc(MIB)")
        assert proc.usage(worker.pid).anonymous > 64 * MIB
        assert proc.status_field(f"/proc/{worker.pid}/status", b"NSpid") == [b"%d" % worker.pid]
        wait_for(lambda pid=worker.pid: rig.process(pid).get("anonymous_bytes", 0) > 64 * MIB, "its memory")


def test_a_table_that_comes_a_page_at_a_time_is_read_to_its_end():
    with open("/proc/self/smaps", "rb") as file:
        last_line = file.readlines()[-1]
    table = read_or_empty("/proc/self/smaps")
    assert len(table) > 65536
    assert table.endswith(last_line)
