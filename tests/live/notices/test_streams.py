"""Whether a refusal's notice is written, by where the job's stderr leads. The tests share one daemon."""

import contextlib
import os
import re
import select
import shutil
import socket
import sys
import termios
import time
import tty
from subprocess import PIPE

import psutil
import pytest

from tests.live.jobs import as_user
from tests.live.notices.scenes import (
    DIE_OF_A_REFUSAL,
    REFUSE,
    USER,
    couriers,
    end,
    finish_script,
    is_empty,
    patient,
    read_notice,
    refuse,
    settled,
)
from tests.live.rig import DEADLINE_S, Rig, wait_for, why_no_probes
from watchdogd.daemon.incidents.notices.owner import listen_for_failure
from watchdogd.evidence import incidents


@pytest.fixture(scope="module")
def shared():
    if reason := why_no_probes():
        pytest.skip(reason)
    with Rig(loader=os.environ.get("GPU_WATCHDOGD_TEST_LOADER", "auto")) as shared:
        shared.start(prefix=patient(shared, STORED_WITHIN_S=DEADLINE_S))
        yield shared
    assert "internal error" not in shared.final_log, shared.final_log


@pytest.fixture
def rig(shared):
    with SharedDaemonRig(shared) as rig:
        yield rig


class SharedDaemonRig(Rig):
    """One test's folder and jobs, under the daemon of another rig."""

    def __init__(self, shared):
        super().__init__(shared.loader)
        self._shared = shared
        self._started_at = time.time()
        self._log_start = len(shared.log)
        self.runtime = shared.runtime
        self.state = shared.state
        self.gpu = shared.gpu
        self.daemon = shared.daemon

    def __exit__(self, *_):
        """End the test's jobs, but leave the daemon and its helpers to the next test."""
        print(self.log)
        while jobs := self._jobs():
            for process in jobs:
                with contextlib.suppress(psutil.Error):
                    process.kill()
            psutil.wait_procs(jobs, timeout=DEADLINE_S)
        for courier in couriers(self):
            with contextlib.suppress(psutil.Error):
                courier.kill()
        for child in self._children:
            with contextlib.suppress(OSError), child:
                pass
        shutil.rmtree(self.folder)

    def _jobs(self):
        """List this process's new children. It is a subreaper, so their children come next."""
        return [child for child in psutil.Process().children() if child not in self._before]

    @property
    def log(self):
        """Return the daemon's lines since the test began, less any late alert about an earlier test's job."""
        lines = []
        for line in self._shared.log[self._log_start :].splitlines(keepends=True):
            found = re.search(r"evidence: \S*/(\d+).*\n", line)
            if not found or incidents.read(self.state, found[1]).time >= self._started_at:
                lines.append(line)
        return "".join(lines)


def test_a_job_that_exits_on_its_error_is_still_told_and_its_reader_sees_the_end(rig):
    job = rig.spawn([sys.executable, rig.write("job.py", DIE_OF_A_REFUSAL)], stderr=PIPE, text=True)
    assert "job.py:6 in <module>: `cuda.alloc(400 << 30)`" in job.communicate(timeout=DEADLINE_S)[1]


def test_a_failed_jobs_log_ends_with_the_notice_although_its_user_cannot_open_it(rig, log):
    os.fchmod(log.fileno(), 0o600)
    worker = rig.worker(prefix=as_user(USER), stderr=log)
    worker.run("os.write(2, b'50% done')")
    refuse(rig, worker)
    worker.run("os.write(2, b', 60% done')")
    end(worker, 3)
    settled(rig)
    first, notice, *_ = log.text().splitlines()
    assert first == "50% done, 60% done" and notice.startswith("gpu-watchdogd: refused ")


def test_the_output_of_jobs_that_succeed_is_their_own(rig, log):
    ours, theirs = socket.socketpair()
    with ours:
        with theirs:
            workers = [rig.worker(stderr=place) for place in (log, PIPE, theirs)]
        workers.append(rig.worker())
        # As fopen() does in a program that has closed its stderr.
        workers[-1].run(f"os.dup2(os.open({str(rig.folder / 'data')!r}, os.O_WRONLY | os.O_CREAT), 2)")
        for worker in workers:
            worker.run("os.write(2, b'[1, ')")
            refuse(rig, worker)
        wait_for(lambda: rig.log.count("evidence: /") == len(workers), "the alerts")
        for worker in workers:
            worker.run("os.write(2, b'2]')")
            end(worker, 0)
        assert workers[1].process.stderr.read() == ours.makefile("rb").read() == b"[1, 2]"
    settled(rig)
    assert log.text() == (rig.folder / "data").read_text() == "[1, 2]"


@pytest.mark.parametrize("status", [0, 4])
@pytest.mark.parametrize("stream", ["stderr", "stdout"])
def test_a_worker_that_fails_is_told_of_only_if_its_job_fails_too(rig, log, stream, status):
    parent = rig.worker(stderr=log)
    command = [sys.executable, str(rig.write("job.py", DIE_OF_A_REFUSAL))]
    parent.run("output = os.dup(2)")
    if stream == "stdout":
        parent.run("os.dup2(os.open(os.devnull, os.O_WRONLY), 2)")
    assert parent.run(f"subprocess.call({command}, stderr=output)") == 3
    wait_for(lambda: "evidence: /" in rig.log, "the alert")
    end(parent, status)
    settled(rig)
    assert (": refused " in log.text()) if status else log.text() == ""


def test_a_parent_that_captures_a_failed_workers_stderr_gets_the_notice_and_its_end(rig):
    command = [sys.executable, str(rig.write("job.py", DIE_OF_A_REFUSAL))]
    assert ": refused " in rig.worker().run(f"subprocess.run({command}, capture_output=True, text=True).stderr")


def test_a_job_that_closes_its_pipe_and_runs_on_gives_its_reader_the_end(rig):
    worker = rig.worker(stderr=PIPE)
    refuse(rig, worker)
    worker.run("os.close(2)")
    assert worker.process.stderr.read() == b"" and worker.alive


@pytest.mark.parametrize("reads_it", [True, False], ids=["a cell", "the server's log"])
def test_a_kernel_is_told_at_once_only_on_the_pipe_that_leads_to_its_cell(rig, reads_it):
    kernel = rig.worker("-m", "ipykernel_launcher", stderr=PIPE)
    rig.known(kernel.pid)
    if reads_it:
        kernel.run("cell, captured = os.pipe(); os.dup2(captured, 2)")
    refuse(rig, kernel)
    if reads_it:
        assert ": refused " in kernel.run("os.read(cell, 4096).decode()")
    end(kernel, 0)
    assert kernel.process.stderr.read() == b""


@pytest.mark.parametrize("fallback", ["true", "false"])
def test_a_scripts_output_is_told_of_a_failed_command_only_if_the_script_fails(rig, fallback):
    script = f"{sys.executable} {rig.write('job.py', DIE_OF_A_REFUSAL)} || {{ sleep 1; {fallback}; }}"
    output = rig.spawn(["sh", "-c", script], stderr=PIPE, text=True).communicate()[1]
    assert (": refused " in output) if fallback == "false" else output == ""


@pytest.mark.parametrize("said", ["", "failing"])
def test_a_file_that_the_next_command_has_opened_anew_holds_only_that_commands_bytes(rig, said):
    out = rig.folder / "out.json"
    failing = f"{{ printf '{said}'; exec {sys.executable} {rig.write('job.py', DIE_OF_A_REFUSAL)}; }}"
    script = f"({failing}) >{out} 2>&1 || (read _; echo 1) >{out} 2>&1"
    assert finish_script(rig, rig.spawn(["sh", "-c", script], stdin=PIPE)) == 0
    assert out.read_text() == "1\n"


def test_a_file_that_the_next_command_has_filled_just_as_far_holds_only_that_commands_bytes(rig):
    out = rig.folder / "out"
    failing = f"(echo loading; exec {sys.executable} {rig.write('job.py', DIE_OF_A_REFUSAL)})"
    script = f"{failing} >{out} 2>&1 || (echo loading; read _; echo done) >{out} 2>&1"
    assert finish_script(rig, rig.spawn(["bash", "-c", script], stdin=PIPE)) == 0
    assert out.read_text() == "loading\ndone\n"


@pytest.mark.parametrize("status", [0, 3])
@pytest.mark.parametrize("parent", ["dash", "bash", "python"])
def test_a_commands_own_log_goes_by_its_status_and_not_its_parents(rig, parent, status):
    job = rig.write("job.py", DIE_OF_A_REFUSAL.replace("os._exit(3)", f"os._exit({status})"))
    if parent == "python":
        call = f"subprocess.call([sys.executable, '{job}'], stderr=open('out', 'w'))"
        command = [sys.executable, "-c", f"import subprocess, sys; input() if {call} else sys.exit(1)"]
    else:
        command = [parent, "-c", f"{sys.executable} {job} >out 2>&1 && exit 1; read _"]
    parents_status = finish_script(rig, rig.spawn(command, cwd=rig.folder, stdin=PIPE))
    assert parents_status == (0 if status else 1)
    assert (": refused " in (rig.folder / "out").read_text()) == bool(status)


def test_a_log_that_a_fallback_has_gone_on_writing_is_left_to_it(rig):
    failing = f"{sys.executable} {rig.write('job.py', DIE_OF_A_REFUSAL)}"
    script = f"{{ {failing} || {{ sleep 1; echo 1; }}; }} >out 2>&1; sleep 1"
    assert rig.spawn(["bash", "-c", script], cwd=rig.folder).wait() == 0
    settled(rig)
    assert (rig.folder / "out").read_text() == "1\n"


def test_a_failed_trials_own_log_is_told_while_its_sweep_goes_on(rig):
    sweep = rig.worker(gpu=False)
    job = rig.write("job.py", DIE_OF_A_REFUSAL)
    trial_log = rig.folder / "trial.log"
    assert (
        sweep.run(f"""
        with open('{trial_log}', 'w') as log:
            status = subprocess.call([sys.executable, '{job}'], stderr=log)
        status
    """)
        == 3
    )
    wait_for(lambda: ": refused " in trial_log.read_text(), "the notice")


@pytest.mark.parametrize("pair", ["terminal"], indirect=True)
def test_a_terminals_notice_waits_for_the_shims_dump_and_names_its_incident(rig, pair):
    worker = rig.worker(stderr=pair[1])
    worker.run("import worker_shim; worker_shim.arm()")
    wait_for(lambda: rig.process(worker.pid).get("shim"), "the shim")
    assert f"show {refuse(rig, worker).id} " in read_notice(pair[0])


@pytest.mark.parametrize("ending, failed", [("exit 0", False), ("exit 3", True), ("kill -KILL $$", True)])
def test_a_failure_is_heard_of_after_its_parent_has_collected_it(rig, ending, failed):
    job, neighbour = (rig.spawn(["sh", "-c", f"read _; {last}"], stdin=PIPE) for last in (ending, "exit 1"))
    with listen_for_failure(job.pid) as failure:
        neighbour.communicate()
        job.communicate()
        assert bool(select.select([failure], [], [], DEADLINE_S if failed else 0.2)[0]) == failed


@pytest.mark.parametrize(
    "source",
    [
        "os.lseek(2, 0, os.SEEK_SET)",
        "os.dup2(os.dup(2), 2, inheritable=False)",
        "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (4, 4))",
        "os.dup2(os.open('/proc/self/fd/2', os.O_RDONLY), 2)",
        "os.dup2(os.open(os.devnull, os.O_WRONLY), 2)",
        "os.close(2)",
    ],
    ids=["mid-file", "a file of its own", "at its size limit", "read-only", "null", "closed"],
)
def test_a_file_that_is_no_open_log_is_left_as_it_is(rig, log, source):
    worker = rig.worker(stderr=log)
    worker.run(f"os.write(2, b'data'); {source}")
    refuse(rig, worker)
    end(worker, 3)
    settled(rig)
    assert log.text() == "data"


def test_a_control_file_is_not_written(rig):
    worker = rig.worker()
    worker.run("os.dup2(os.open('/proc/self/comm', os.O_WRONLY | os.O_APPEND), 2)")
    name = psutil.Process(worker.pid).name()
    refuse(rig, worker)
    settled(rig)
    assert psutil.Process(worker.pid).name() == name


@pytest.mark.parametrize(
    "prefix",
    [as_user(USER), pytest.param([*as_user(USER), "unshare", "--map-root-user"], marks=pytest.mark.optional), []],
)
def test_the_write_has_no_privilege_that_would_keep_a_setuid_bit(rig, log, prefix):
    if prefix and rig.spawn([*prefix, sys.executable, "-c", "import watchdogd"]).wait():
        pytest.skip("that user cannot run this Python")
    os.fchmod(log.fileno(), 0o4755)
    worker = rig.worker(prefix=prefix, stderr=log)
    refuse(rig, worker)
    end(worker, 3)
    settled(rig)
    assert "refused" in log.text() and os.fstat(log.fileno()).st_mode & 0o7777 == 0o755


@pytest.mark.parametrize("pair", ["pipe"], indirect=True)
def test_a_full_pipe_holds_up_nobody_and_is_written_as_the_user_once_it_has_room(rig, pair):
    worker = rig.worker(prefix=as_user(USER), stderr=pair[1])
    size = worker.run("import fcntl; os.write(2, b'x' * fcntl.fcntl(2, fcntl.F_GETPIPE_SZ))")
    refuse(rig, worker)
    (courier,) = couriers(rig)
    end(worker, 3)
    wait_for(lambda: set(courier.uids()) == set(courier.gids()) == {USER})
    assert rig.worker().run(REFUSE) == 2
    written, _, notice = read_notice(pair[0]).partition("\n")
    assert written == "x" * size and "x" * 8 not in notice


@pytest.mark.parametrize("pair", ["terminal"], indirect=True)
@pytest.mark.parametrize("state", ["raw", "curses", "stopped"])
def test_a_terminal_that_is_drawn_on_or_stopped_is_waited_for(rig, pair, state):
    (ours, theirs) = pair
    modes = termios.tcgetattr(pair[1])
    worker = rig.worker(stderr=theirs, env={"TERM": "xterm"})
    if state == "curses":
        worker.run("import curses; out = os.dup(1); os.dup2(2, 1); curses.initscr(); os.dup2(out, 1)")
    elif state == "raw":
        tty.setraw(theirs)
    else:
        termios.tcflow(theirs, termios.TCOOFF)
    refuse(rig, worker)
    assert couriers(rig) and (is_empty(ours) or b"gpu-watchdogd" not in os.read(ours, 65536))
    termios.tcsetattr(theirs, termios.TCSANOW, modes)
    termios.tcflow(theirs, termios.TCOON)
    assert "refused" in read_notice(ours)


@pytest.mark.parametrize("pair", ["terminal"], indirect=True)
@pytest.mark.parametrize("tostop", [False, True])
def test_a_background_job_is_told_unless_its_terminal_forbids_background_output(rig, pair, tostop):
    mode = "tostop" if tostop else "-tostop"
    script = f"stty {mode}; set -m; {sys.executable} {rig.write('job.py', DIE_OF_A_REFUSAL)} & read _"
    rig.spawn(["setsid", "--ctty", "bash", "-c", script], stdin=pair[1], stdout=pair[1], stderr=pair[1])
    if tostop:
        settled(rig)
        assert is_empty(pair[0]) or b"refused" not in os.read(pair[0], 65536)
    else:
        assert "refused" in read_notice(pair[0])  # a terminal may pass it on in pieces


@pytest.mark.parametrize("pair", ["journal"], indirect=True)
def test_a_journal_takes_the_job_for_the_sender(rig, pair):
    with socket.socket(fileno=os.dup(pair[0])) as journal:
        journal.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        worker = rig.worker(prefix=as_user(USER), stderr=pair[1])
        refuse(rig, worker)
        ((_, _, credentials),) = journal.recvmsg(4096, 64)[1]
    assert list(memoryview(credentials).cast("I")) == [worker.pid, USER, USER]


@pytest.mark.parametrize("pair", ["socket"], indirect=True)
def test_a_socket_that_is_also_the_jobs_input_is_left_to_its_protocol(rig, pair):
    rig.spawn([sys.executable, rig.write("job.py", DIE_OF_A_REFUSAL)], stdin=pair[1], stderr=pair[1])
    settled(rig)
    assert is_empty(pair[0])


def test_a_name_cannot_put_control_characters_on_the_terminal(rig, log):
    worker = rig.worker(stderr=log)
    worker.run("ctypes.CDLL(None).prctl(15, b'\\x1b[2J\\nx')")
    worker.run("exec(compile('cuda.create = cuda.alloc', '\\x1b]0;t\\x07', 'exec'))")
    refuse(rig, worker)
    end(worker, 3)
    settled(rig)
    assert "refused" in log.text() and log.text().replace("\n", "").isprintable()
    assert all(line.startswith("gpu-watchdogd: ") for line in log.text().strip().split("\n"))


def test_a_job_that_fails_after_many_refusals_is_told_of_the_last(rig, log):
    worker = rig.worker(stderr=log)
    for gibibytes in range(400, 405):
        refuse(rig, worker, gibibytes)
    wait_for(lambda: rig.log.count("evidence: /") == 5 and len(couriers(rig)) == 1, "the earlier couriers to go")
    end(worker, 3)
    settled(rig)
    assert log.text().count(": refused ") == 1 and "asked for 404.0 GiB" in log.text()
