"""A limit holds while processes start, end, and change their user or their cgroup."""

import math
import os
import subprocess
import time
from pathlib import Path

import pytest

from tests.live.altered import replace
from tests.live.jobs import Guarded
from tests.live.rig import NO_EVIDENCE, PUPPET, wait_for
from tests.live.test_debuggers import STRACE, needs
from watchdogd.base import tasks
from watchdogd.base.units import GIB
from watchdogd.daemon.gate.judge import CallJudge
from watchdogd.daemon.view.nvml_poller import NvmlPoller

EACH_USER = '[[limit]]\nuser = "*"\nsize = "10GiB"'
# Each job takes 8 GiB, and frees nothing. It then exits, or runs the next in its place.
IN_TURN = """
    #include <stdio.h>
    #include <stdlib.h>
    #include <sys/wait.h>
    #include <unistd.h>
    int cuInit(int), cuMemAlloc_v2(long *, long);
    int main(int count, char **words) {
        long address;
        int status, refused = 0;
        if (count > 1) {
            if (cuInit(0) || cuMemAlloc_v2(&address, 8L << 30)) return 1;
            return count > 2 && execl(words[0], words[0], "last", NULL);
        }
        for (int i = 0; i < 60; i++) {
            if (!fork()) execl(words[0], words[0], "first", i % 2 ? "and another" : NULL, NULL);
            refused += wait(&status) < 0 || status;
        }
        return refused;
    }
"""
CGROUPS = Path("/sys/fs/cgroup")


def test_jobs_that_follow_one_another_within_a_limit_are_never_held(rig):
    rig.simulate(model="discrete")
    rig.start(config=EACH_USER)
    program = rig.folder / "in_turn"
    subprocess.run(["cc", rig.write("in_turn.c", IN_TURN), rig.gpu.libcuda, "-o", program], check=True)
    assert rig.worker().run("code_of(cuda.alloc, GIB)") == 0
    assert rig.spawn([program]).wait() == 0
    assert rig.status()["gate"]["held"] == 0


def have_nvml_wait_for_files(folder):
    """Once the file `hold` exists, have one last question wait for the file `read`, and its answer for `answer`."""

    async def reach(step):
        Path(folder, f"before {step}").touch()
        await tasks.until(Path(folder, step).exists, math.inf, 0.01)

    async def ask_slowly(poller):
        if not Path(folder, "hold").exists():
            return await ask(poller)
        poller.is_due = lambda *_: False
        await reach("read")
        reading = await ask(poller)
        await reach("answer")
        Path(folder, "answered").touch()
        return reading

    ask = replace(NvmlPoller, "ask", ask_slowly)


@pytest.mark.parametrize("starts_late", [False, True], ids=["started before the question", "started after it"])
def test_what_nvml_read_before_an_exec_is_not_charged_to_the_new_program(rig, starts_late):
    rig.simulate(model="discrete")
    rig.start(config=EACH_USER, prefix=rig.altered(have_nvml_wait_for_files, str(rig.folder)))
    worker = rig.worker()
    rig.known(worker.pid)
    rig.write("hold", "")
    wait_for((rig.folder / "before read").exists)
    if starts_late:
        worker = rig.worker()
        rig.known(worker.pid)
    worker.run("cuda.alloc(8 * GIB)")
    rig.write("read", "")
    wait_for((rig.folder / "before answer").exists)
    worker.start(f"import os, sys; os.execv(sys.executable, [sys.executable, {str(PUPPET)!r}])")
    assert worker.result() == worker.pid
    rig.write("answer", "")
    wait_for((rig.folder / "answered").exists)
    assert rig.known(worker.pid)["gpu_bytes"] < GIB
    assert worker.run("code_of(cuda.alloc, 8 * GIB)") == 0


@pytest.mark.parametrize("prefix", [[], STRACE], ids=["untraced", "under strace"])
def test_a_job_whose_main_thread_has_ended_still_counts(rig, prefix):
    if prefix:
        needs("strace")
    rig.start("--process-limit=9G", config=NO_EVIDENCE + EACH_USER)
    worker = rig.worker(prefix=prefix)
    worker.run("cuda.alloc(8 * GIB)")
    worker.start("threading.Thread(target=serve, args=(globals(),)).start(); ctypes.CDLL(None).pthread_exit(0)")
    wait_for(lambda: "zombie" in Path(f"/proc/{worker.pid}/status").read_text())
    assert worker.run("code_of(cuda.alloc, GIB + 1)") == 2
    assert rig.worker().run("code_of(cuda.alloc, 8 * GIB), code_of(cuda.alloc, GIB)") == [2, 0]


@pytest.mark.parametrize("held_gib", [0, 6], ids=["holding nothing", "holding memory"])
def test_a_process_that_changes_user_has_that_users_limit_at_its_next_call(rig, held_gib):
    rig.start(config=f'{NO_EVIDENCE}[[limit]]\nuser = "root"\nsize = "50GiB"\n{EACH_USER}')
    for uid in range(61001, 61004):
        worker = rig.worker()
        worker.run(f"[cuda.alloc(GIB) for _ in range({held_gib})]")
        rig.known(worker.pid)
        over = f"code_of(cuda.alloc, {11 - held_gib} * GIB)"
        fits = f"code_of(cuda.alloc, {10 - held_gib} * GIB)"
        assert worker.run(f"os.setuid({uid}); {over}, {fits}, code_of(cuda.alloc, MIB)") == [2, 0, 2]
        assert rig.incident("refused", worker.pid).details["limit"] == f"user {uid}"
    assert rig.worker().run("code_of(cuda.alloc, 50 * GIB)") == 0


def test_a_new_users_processes_that_start_together_share_the_limit(rig):
    rig.start(config=NO_EVIDENCE + EACH_USER)
    codes = rig.worker(gpu=False).run("""
        (reader, writer), cuda = os.pipe(), Cuda()
        os.setuid(61001)
        for _ in range(16):
            if not os.fork():
                os.write(writer, bytes([code_of(cuda.alloc, 4 * GIB)]))
                time.sleep(600)
        sorted(os.read(reader, 1)[0] for _ in range(16))
    """)
    assert codes == [0] * 2 + [2] * 14


@pytest.mark.optional
@pytest.mark.skipif(not os.environ.get("GPU_WATCHDOGD_IN_GUEST"), reason="it makes a cgroup, which is for a guest")
def test_a_process_that_changes_cgroup_has_that_cgroups_limit_at_its_next_call(rig):
    (tight := CGROUPS / "tight").mkdir(exist_ok=True)
    rig.start(config='[[limit]]\ncgroup = "/tight"\nsize = "10GiB"')
    mover = rig.worker()
    stayer = rig.worker()
    mover.run("cuda.alloc(6 * GIB)")
    rig.known(mover.pid)
    move = f"os.write(os.open('{tight}/cgroup.procs', os.O_WRONLY), b'0')"
    assert mover.run(f"{move}; code_of(cuda.alloc, 5 * GIB), code_of(cuda.alloc, 4 * GIB)") == [2, 0]
    assert stayer.run("code_of(cuda.alloc, 20 * GIB)") == 0


@pytest.mark.alone
@pytest.mark.stress
def test_a_child_is_under_its_jobs_limit_after_more_forks_than_the_probes_have_room_for(rig):
    rig.start()
    storm = "#include <sys/wait.h>\n#include <unistd.h>\n"
    storm += "int main(void) { for (int i = 0; i < 40000; i++) if (vfork()) wait(0); else _exit(0); }"
    subprocess.run(["cc", rig.write("storm.c", storm), "-o", rig.folder / "storm"], check=True)
    job = Guarded(rig, "--limit=8G").started()
    job.run(f"subprocess.run('{rig.folder}/storm').returncode")
    child = "os.waitstatus_to_exitcode(os.waitpid(os.fork() or os._exit(code_of(Cuda().alloc, {} * GIB)), 0)[1])"
    assert [job.run(child.format(size)) for size in (9, 7)] == [2, 0]
    assert "members" not in rig.status()["missing"]


def wait_after_the_first_verdict(folder):
    """Keep the daemon between its verdict on a call of 6 GiB and the debit, until the test has made the file `go`."""

    async def judge_and_wait(self, process, hold, deadline):
        outcome = await judge(self, process, hold, deadline)
        if hold.size == 6 << 30:
            Path(folder, "judged").touch()
            await tasks.until(Path(folder, "go").exists, math.inf, 0.01)
        return outcome

    judge = replace(CallJudge, "judge", judge_and_wait)


@pytest.mark.parametrize(("others_gib", "code"), [(5, 2), (3, 0)])
def test_a_held_call_does_not_pass_a_limit_that_another_fills_just_after_its_verdict(rig, others_gib, code):
    config = 'gate.reclaim_deadline = "2s"\n[[limit]]\nuser = "*"\nsize = "10GiB"'
    rig.start(config=config, prefix=rig.altered(wait_after_the_first_verdict, str(rig.folder)))
    held = rig.worker()
    other = rig.worker()
    other.run("os.setuid(61001); cuda.alloc(MIB)")
    # A change of user with memory in hand has the next call held.
    held.run("cuda.alloc(MIB)")
    rig.known(held.pid)
    rig.known(other.pid)
    held.start("os.setuid(61001); code_of(cuda.alloc, 6 * GIB)")
    wait_for((rig.folder / "judged").exists, "the verdict")
    assert other.run(f"code_of(cuda.alloc, {others_gib} * GIB)") == 0
    time.sleep(2)  # past its deadline for reclaim, as after others have given way
    (rig.folder / "go").touch()
    assert held.result() == code
