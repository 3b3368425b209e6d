"""What a job's owner is told, wherever the job's stderr leads. The GPU is simulated, and all else is real."""

import contextlib
import os
import select
import signal
import socket
import sys
import termios
import tty
from subprocess import PIPE

import psutil
import pytest

from tests.live.jobs import Guarded, as_user, run_exec
from tests.live.rig import DEADLINE_S, wait_for
from tests.live.test_guard import AVAILABLE, GROW, TOTAL, grow_to_the_floor, grower, start
from tests.live.trees import caught_up
from watchdogd.base.units import GIB, MIB
from watchdogd.daemon.incidents.notices.owner import listen_for_failure
from watchdogd.protocol.control import Request, ask

USER = 12345
REFUSE = "code_of(cuda.alloc, 400 * GIB)"
PATIENT = "from watchdogd.daemon.incidents.notices import notices; notices.WAIT_S = 2.5"  # for a busy machine
DIE_OF_A_REFUSAL = """
    import os
    from tests.cuda import Cuda
    cuda = Cuda()
    cuda.init()
    try:
        cuda.alloc(400 << 30)
    finally:
        os._exit(3)
"""


def refuse(rig, worker, gibibytes=400):
    """Twice, as torch asks, which makes it final at once."""
    assert worker.run(f"[code_of(cuda.alloc, {gibibytes} * GIB) for _ in range(2)]") == [2, 2]
    return rig.incident("refused", worker.pid)


def end(worker, status):
    worker.start(f"os._exit({status})")
    assert worker.process.wait(DEADLINE_S) == status


def couriers(rig):
    found = []
    for child in psutil.Process(rig.daemon.pid).children():
        with contextlib.suppress(psutil.Error):
            found += [child] * ("watchdogd.daemon.incidents.notices.courier" in child.cmdline())
    return found


def settled(rig, alerts=1):
    """Whatever was to be written has been."""
    wait_for(lambda: rig.log.count("evidence: /") >= alerts and rig.status() and not couriers(rig), "the couriers")


def read_notice(fd):
    text = b""
    while b"  next:  " not in text or not text.endswith(b"\n"):
        assert select.select([fd], [], [], DEADLINE_S)[0], text
        text += os.read(fd, 65536)
    return text.decode()


def is_empty(fd):
    return not select.select([fd], [], [], 0)[0]


@pytest.fixture
def log(rig):
    with open(rig.folder / "job.log", "w+b", buffering=0) as file:
        file.text = (rig.folder / "job.log").read_text
        yield file


def journal_ends(rig):
    (folder := rig.folder / "systemd/journal").mkdir(parents=True)
    with socket.create_server(str(folder / "stdout"), family=socket.AF_UNIX) as server:
        theirs = socket.socket(socket.AF_UNIX)
        theirs.connect(server.getsockname())
        return server.accept()[0].detach(), theirs.detach()


@pytest.fixture
def pair(request, rig):
    """Our end, and the job's."""
    ends = {
        "pipe": os.pipe,
        "terminal": os.openpty,
        "socket": lambda: [end.detach() for end in socket.socketpair()],
        "journal": lambda: journal_ends(rig),
    }
    yield (made := ends[request.param]())
    for fd in made:
        os.close(fd)


@pytest.mark.parametrize(
    "pair, at_once", [("pipe", False), ("socket", False), ("terminal", True), ("journal", True)], indirect=["pair"]
)
def test_a_refusal_gives_its_limit_its_line_and_a_command_that_works(rig, pair, at_once):
    rig.start("--process-limit=1GiB", prefix=rig.patched(PATIENT))
    worker = rig.worker(prefix=as_user(USER), stderr=pair[1])
    incident = refuse(rig, worker, 2)
    if not at_once:
        end(worker, 3)
    notice = read_notice(pair[0])
    assert "asked for 2.0 GiB" in notice and "1.0 GiB limit" in notice and str(incident.line) in notice
    assert "`call(*arguments)`" in notice
    assert all(line.startswith("gpu-watchdogd: ") for line in notice.strip().splitlines())
    shown = rig.spawn(
        [*as_user(USER), sys.executable, "-m", "watchdogd", *notice.split("next:")[1].split()[1:]], stdout=PIPE
    )
    assert f"Incident {incident.id}: refused".encode() in shown.communicate()[0]
    assert os.get_blocking(pair[1])


def test_a_job_that_exits_on_its_error_is_still_told_and_its_reader_sees_the_end(rig):
    rig.start(prefix=rig.patched(PATIENT))
    job = rig.spawn([sys.executable, rig.write("job.py", DIE_OF_A_REFUSAL)], stderr=PIPE, text=True)
    assert "job.py:6 in <module>: `cuda.alloc(400 << 30)`" in job.communicate(timeout=DEADLINE_S)[1]


def test_a_job_that_recovers_is_told_nothing(rig, log):
    rig.start("--process-limit=3GiB")
    worker = rig.worker(stderr=log)
    worker.run("cache = cuda.alloc(2 * GIB)")
    assert worker.run("code_of(cuda.alloc, 2 * GIB), cuda.free(cache), code_of(cuda.alloc, 2 * GIB)") == [2, None, 0]
    wait_for(lambda: rig.status()["gate"]["recovered"] and not couriers(rig))
    assert log.text() == ""


@pytest.mark.parametrize("setting", ["dry_run = true", "notices.enabled = false"])
def test_a_dry_run_and_the_setting_leave_the_job_alone(rig, log, setting):
    rig.start("--process-limit=1GiB", config=setting)
    rig.worker(stderr=log).run("[code_of(cuda.alloc, 2 * GIB) for _ in range(2)]")
    settled(rig)
    assert log.text() == ""


def test_a_failed_jobs_log_ends_with_the_notice_although_its_user_cannot_open_it(rig, log):
    rig.start()
    os.fchmod(log.fileno(), 0o600)
    worker = rig.worker(prefix=as_user(USER), stderr=log)
    worker.run("os.write(2, b'50% done')")
    refuse(rig, worker)
    worker.run("os.write(2, b', 60% done')")
    end(worker, 3), settled(rig)
    first, notice, *_ = log.text().splitlines()
    assert first == "50% done, 60% done" and notice.startswith("gpu-watchdogd: refused ")


def test_the_output_of_jobs_that_succeed_is_their_own(rig, log):
    rig.start()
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
    rig.start()
    parent = rig.worker(stderr=log)
    command = [sys.executable, str(rig.write("job.py", DIE_OF_A_REFUSAL))]
    parent.run("output = os.dup(2)")
    if stream == "stdout":
        parent.run("os.dup2(os.open(os.devnull, os.O_WRONLY), 2)")
    assert parent.run(f"subprocess.call({command}, stderr=output)") == 3
    wait_for(lambda: "evidence: /" in rig.log, "the alert")
    end(parent, status), settled(rig)
    assert (": refused " in log.text()) if status else log.text() == ""


def test_a_parent_that_captures_a_failed_workers_stderr_gets_the_notice_and_its_end(rig):
    rig.start()
    command = [sys.executable, str(rig.write("job.py", DIE_OF_A_REFUSAL))]
    assert ": refused " in rig.worker().run(f"subprocess.run({command}, capture_output=True, text=True).stderr")


def test_a_job_that_closes_its_pipe_and_runs_on_gives_its_reader_the_end(rig):
    rig.start()
    worker = rig.worker(stderr=PIPE)
    refuse(rig, worker)
    worker.run("os.close(2)")
    assert worker.process.stderr.read() == b"" and worker.alive


@pytest.mark.parametrize("reads_it", [True, False], ids=["a cell", "the server's log"])
def test_a_kernel_is_told_at_once_only_on_the_pipe_that_leads_to_its_cell(rig, reads_it):
    rig.start()
    kernel = rig.worker("-m", "ipykernel_launcher", stderr=PIPE)
    rig.known(kernel.pid)
    if reads_it:
        kernel.run("cell, captured = os.pipe(); os.dup2(captured, 2)")
    refuse(rig, kernel)
    if reads_it:
        assert ": refused " in kernel.run("os.read(cell, 4096).decode()")
    end(kernel, 0)
    assert kernel.process.stderr.read() == b""


def test_output_that_a_kernel_captures_from_a_child_that_succeeds_is_the_childs_own(rig):
    rig.start()
    kernel = rig.worker("-m", "ipykernel_launcher", gpu=False)
    job = rig.write("job.py", DIE_OF_A_REFUSAL.replace("os._exit(3)", "__import__('time').sleep(3), os._exit(0)"))
    run = f"subprocess.run([sys.executable, '{job}'], stdout=subprocess.PIPE, stderr=subprocess.STDOUT)"
    assert kernel.run(f"{run}.stdout.decode()") == ""
    assert rig.incident("refused")


@pytest.mark.parametrize("fallback", ["true", "false"])
def test_a_scripts_output_is_told_of_a_failed_command_only_if_the_script_fails(rig, fallback):
    rig.start()
    script = f"{sys.executable} {rig.write('job.py', DIE_OF_A_REFUSAL)} || {{ sleep 1; {fallback}; }}"
    output = rig.spawn(["sh", "-c", script], stderr=PIPE, text=True).communicate()[1]
    assert (": refused " in output) if fallback == "false" else output == ""


@pytest.mark.parametrize("said", ["", "failing"])
def test_a_file_that_the_next_command_has_opened_anew_holds_only_that_commands_bytes(rig, said):
    rig.start()
    out = rig.folder / "out.json"
    failing = f"{{ printf '{said}'; exec {sys.executable} {rig.write('job.py', DIE_OF_A_REFUSAL)}; }}"
    assert rig.spawn(["sh", "-c", f"({failing}) >{out} 2>&1 || (sleep 3; echo 1) >{out} 2>&1"]).wait() == 0
    settled(rig)
    assert out.read_text() == "1\n"


def test_a_file_that_the_next_command_has_filled_just_as_far_holds_only_that_commands_bytes(rig):
    rig.start()
    out = rig.folder / "out"
    failing = f"(echo loading; exec {sys.executable} {rig.write('job.py', DIE_OF_A_REFUSAL)})"
    script = f"{failing} >{out} 2>&1 || (echo loading; sleep 3; echo done) >{out} 2>&1"
    assert rig.spawn(["bash", "-c", script]).wait() == 0
    settled(rig)
    assert out.read_text() == "loading\ndone\n"


@pytest.mark.parametrize("status", [0, 3])
@pytest.mark.parametrize("parent", ["dash", "bash", "python"])
def test_a_commands_own_log_goes_by_its_status_and_not_its_parents(rig, parent, status):
    rig.start()
    job = rig.write("job.py", DIE_OF_A_REFUSAL.replace("os._exit(3)", f"os._exit({status})"))
    if parent == "python":
        call = f"subprocess.call([sys.executable, '{job}'], stderr=open('out', 'w'))"
        command = [sys.executable, "-c", f"import subprocess, sys, time; time.sleep(1) if {call} else sys.exit(1)"]
    else:
        command = [parent, "-c", f"{sys.executable} {job} >out 2>&1 && exit 1; sleep 1"]
    assert rig.spawn(command, cwd=rig.folder).wait() == (not status)
    settled(rig)
    assert (": refused " in (rig.folder / "out").read_text()) == bool(status)


@pytest.mark.parametrize("status", [0, 3])
def test_a_commands_own_log_goes_by_its_status_when_the_notice_comes_after_the_scripts_end(rig, status):
    rig.start()
    job = rig.write("job.py", DIE_OF_A_REFUSAL.replace("os._exit(3)", f"os.read(0, 1); os._exit({status})"))
    script = rig.spawn(["dash", "-c", f"{sys.executable} {job} >out 2>&1; sleep 1"], cwd=rig.folder, stdin=PIPE)
    (courier,) = wait_for(lambda: couriers(rig), "the courier")
    wait_for(lambda: any(file.path.endswith("/out") for file in courier.open_files()), "it to take the job's stderr")
    wait_for(lambda: courier.status() == psutil.STATUS_SLEEPING, "it to wait for the notice")
    rig.daemon.send_signal(signal.SIGSTOP)
    script.communicate()
    rig.daemon.send_signal(signal.SIGCONT)
    settled(rig)
    assert (": refused " in (rig.folder / "out").read_text()) == bool(status)


def test_a_log_that_a_fallback_has_gone_on_writing_is_left_to_it(rig):
    rig.start()
    failing = f"{sys.executable} {rig.write('job.py', DIE_OF_A_REFUSAL)}"
    script = f"{{ {failing} || {{ sleep 1; echo 1; }}; }} >out 2>&1; sleep 1"
    assert rig.spawn(["bash", "-c", script], cwd=rig.folder).wait() == 0
    settled(rig)
    assert (rig.folder / "out").read_text() == "1\n"


def test_a_failed_trials_own_log_is_told_while_its_sweep_goes_on(rig):
    rig.start()
    sweep, job, trial_log = rig.worker(gpu=False), rig.write("job.py", DIE_OF_A_REFUSAL), rig.folder / "trial.log"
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
    rig.start()
    worker = rig.worker(stderr=pair[1])
    worker.run("import worker_shim; worker_shim.arm()")
    wait_for(lambda: rig.process(worker.pid).get("shim"), "the shim")
    assert f"show {refuse(rig, worker).id} " in read_notice(pair[0])


@pytest.mark.parametrize("launcher_status", [0, 1])
def test_an_orphan_that_is_reaped_is_told_unless_its_launcher_succeeded(rig, log, launcher_status):
    rig.start("--orphan-grace=100ms")
    launcher = rig.worker(stderr=log)
    loader = launcher.run("""
        if not (loader := os.fork()):
            ctypes.CDLL(None).prctl(15, b"pt_data_worker")
            time.sleep(600)
        loader
    """)
    rig.known(launcher.pid), caught_up(rig)
    launcher.start(f"os._exit({launcher_status})")  # it stays a zombie, whose status any kernel shows
    rig.incident("orphan", loader, "ended"), settled(rig)
    assert ("gpu-watchdogd: found an orphan" in log.text()) if launcher_status else log.text() == ""


@pytest.mark.parametrize("guarded", [False, True], ids=["plain", "under exec"])
def test_a_job_that_outlives_the_stop_of_its_worker_and_succeeds_is_told_nothing(rig, log, guarded):
    start(rig, config="warn.enabled = false")
    job = Guarded(rig, gpu=True).started() if guarded else rig.worker(stderr=log)
    code = f"from tests.cuda import Cuda; Cuda().init(); import time; {GROW}; print(flush=True); time.sleep(600)"
    job.run(f"child = subprocess.Popen([sys.executable, '-c', {code!r}], stdout=-1); child.stdout.readline()")
    grow_to_the_floor(rig, child := job.run("child.pid"))
    assert rig.incident("stopped", child, "came back").details["ended"] == [child]
    end(job, 0), settled(rig)
    assert (job.messages if guarded else log.text()) == ""


@pytest.mark.parametrize("ending, failed", [("exit 0", False), ("exit 3", True), ("kill -KILL $$", True)])
def test_a_failure_is_heard_of_after_its_parent_has_collected_it(rig, ending, failed):
    job, neighbour = (rig.spawn(["sh", "-c", f"read _; {last}"], stdin=PIPE) for last in (ending, "exit 1"))
    with listen_for_failure(job.pid) as failure:
        neighbour.communicate(), job.communicate()
        assert bool(select.select([failure], [], [], DEADLINE_S if failed else 0.2)[0]) == failed


@pytest.mark.parametrize("pair", ["terminal"], indirect=True)
def test_an_incident_that_could_not_be_stored_is_not_named(rig, pair):
    rig.start()
    (rig.state / "incidents").write_text("in the way, as a full disk is")
    rig.worker(stderr=pair[1]).run("[code_of(cuda.alloc, 400 * GIB) for _ in range(2)]")
    messages = run_exec(rig, sys.executable, rig.write("job.py", DIE_OF_A_REFUSAL))[2]
    for text in (read_notice(pair[0]), messages):
        assert "asked for 400.0 GiB" in text and "not stored" in text and "gpu-watchdogd show" not in text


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
    rig.start()
    worker = rig.worker(stderr=log)
    worker.run(f"os.write(2, b'data'); {source}")
    refuse(rig, worker), end(worker, 3), settled(rig)
    assert log.text() == "data"


def test_a_control_file_is_not_written(rig):
    rig.start()
    worker = rig.worker()
    worker.run("os.dup2(os.open('/proc/self/comm', os.O_WRONLY | os.O_APPEND), 2)")
    name = psutil.Process(worker.pid).name()
    refuse(rig, worker), settled(rig)
    assert psutil.Process(worker.pid).name() == name


@pytest.mark.parametrize(
    "prefix",
    [as_user(USER), pytest.param([*as_user(USER), "unshare", "--map-root-user"], marks=pytest.mark.optional), []],
)
def test_the_write_has_no_privilege_that_would_keep_a_setuid_bit(rig, log, prefix):
    rig.start()
    if prefix and rig.spawn([*prefix, sys.executable, "-c", "import watchdogd"]).wait():
        pytest.skip("that user cannot run this Python")
    os.fchmod(log.fileno(), 0o4755)
    worker = rig.worker(prefix=prefix, stderr=log)
    refuse(rig, worker), end(worker, 3), settled(rig)
    assert "refused" in log.text() and os.fstat(log.fileno()).st_mode & 0o7777 == 0o755


@pytest.mark.parametrize("pair", ["pipe"], indirect=True)
def test_a_full_pipe_holds_up_nobody_and_is_written_as_the_user_once_it_has_room(rig, pair):
    rig.start()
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
    rig.start()
    (ours, theirs), modes = pair, termios.tcgetattr(pair[1])
    worker = rig.worker(stderr=theirs, env={"TERM": "xterm"})
    if state == "curses":
        worker.run("import curses; out = os.dup(1); os.dup2(2, 1); curses.initscr(); os.dup2(out, 1)")
    else:
        tty.setraw(theirs) if state == "raw" else termios.tcflow(theirs, termios.TCOOFF)
    refuse(rig, worker)
    assert couriers(rig) and (is_empty(ours) or b"gpu-watchdogd" not in os.read(ours, 65536))
    termios.tcsetattr(theirs, termios.TCSANOW, modes), termios.tcflow(theirs, termios.TCOON)
    assert "refused" in read_notice(ours)


@pytest.mark.parametrize("pair", ["terminal"], indirect=True)
@pytest.mark.parametrize("tostop", [False, True])
def test_a_background_job_is_told_unless_its_terminal_forbids_background_output(rig, pair, tostop):
    rig.start()
    script = (
        f"stty {'-' * (not tostop)}tostop; set -m; {sys.executable} {rig.write('job.py', DIE_OF_A_REFUSAL)} & read _"
    )
    rig.spawn(["setsid", "--ctty", "bash", "-c", script], stdin=pair[1], stdout=pair[1], stderr=pair[1])
    settled(rig)
    assert (not is_empty(pair[0]) and b"refused" in os.read(pair[0], 65536)) != tostop


@pytest.mark.parametrize("pair", ["journal"], indirect=True)
def test_a_journal_takes_the_job_for_the_sender(rig, pair):
    rig.start()
    with socket.socket(fileno=os.dup(pair[0])) as journal:
        journal.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        refuse(rig, worker := rig.worker(prefix=as_user(USER), stderr=pair[1]))
        ((_, _, credentials),) = journal.recvmsg(4096, 64)[1]
    assert list(memoryview(credentials).cast("I")) == [worker.pid, USER, USER]


@pytest.mark.parametrize("pair", ["socket"], indirect=True)
def test_a_socket_that_is_also_the_jobs_input_is_left_to_its_protocol(rig, pair):
    rig.start()
    rig.spawn([sys.executable, rig.write("job.py", DIE_OF_A_REFUSAL)], stdin=pair[1], stderr=pair[1])
    settled(rig)
    assert is_empty(pair[0])


def test_a_name_cannot_put_control_characters_on_the_terminal(rig, log):
    rig.start()
    worker = rig.worker(stderr=log)
    worker.run("ctypes.CDLL(None).prctl(15, b'\\x1b[2J\\nx')")
    worker.run("exec(compile('cuda.create = cuda.alloc', '\\x1b]0;t\\x07', 'exec'))")
    refuse(rig, worker), end(worker, 3), settled(rig)
    assert "refused" in log.text() and log.text().replace("\n", "").isprintable()
    assert all(line.startswith("gpu-watchdogd: ") for line in log.text().strip().split("\n"))


@pytest.mark.parametrize("pair", ["terminal"], indirect=True)
def test_a_job_that_is_refused_again_and_again_is_told_three_times(rig, pair):
    rig.start()
    worker = rig.worker(stderr=pair[1])
    for gibibytes in (400, 400, 401, 402, 403, 404):
        refuse(rig, worker, gibibytes)
    wait_for(lambda: len(rig.incidents()) == 5), settled(rig, 5)
    assert os.read(pair[0], 65536).count(b": refused ") == 3


def test_a_job_that_fails_after_many_refusals_is_told_of_the_last(rig, log):
    rig.start()
    worker = rig.worker(stderr=log)
    for gibibytes in range(400, 405):
        refuse(rig, worker, gibibytes)
    wait_for(lambda: rig.log.count("evidence: /") == 5 and len(couriers(rig)) == 1, "the earlier couriers to go")
    end(worker, 3), settled(rig)
    assert log.text().count(": refused ") == 1 and "asked for 404.0 GiB" in log.text()


@pytest.mark.parametrize("pair", ["terminal"], indirect=True)
def test_a_leak_is_warned_of_and_its_flat_neighbour_hears_nothing(rig, pair):
    rig.simulate(available=8 * GIB)
    rig.start()
    neighbour, leaker = rig.worker(stderr=PIPE), rig.worker(stderr=pair[1])
    script = leaker.start("[(cuda.alloc(64 * MIB), time.sleep(0.02)) for _ in range(40)], time.sleep(600)")
    notice = read_notice(pair[0])
    assert ": memory warning " in notice and "at its reserve" in notice and f"{script}:1" in notice
    end(neighbour, 3)
    assert neighbour.process.stderr.read() == b""


@pytest.mark.parametrize("room, waits", [(4 * MIB, False), (GIB, True)])
def test_a_warnings_courier_leaves_a_job_that_only_just_fits_its_room(rig, log, room, waits):
    rig.simulate(available=8 * GIB)
    rig.start(config="warn.watch = '0s'")
    server = rig.worker(stderr=log)
    server.run("[(cuda.alloc(64 * MIB), time.sleep(0.02)) for _ in range(40)] and None")
    rig.incident("warning", server.pid)
    (courier,) = wait_for(lambda: couriers(rig), "the courier")
    wait_for(lambda: str(log.name) in [file.path for file in courier.open_files()], "it to take the job's stderr")
    host = rig.status()["host"]
    rig.gpu.take(host["available_bytes"] - host["reserve_bytes"] - room)
    if waits:
        end(server, 3)
    settled(rig)
    assert (": memory warning " in log.text()) == waits


def test_a_stop_with_no_grace_period_is_told_too(rig, log):
    start(rig, config="warn.enabled = false\nstop.grace = '0s'\ndump.enabled = false")
    culprit = grower(rig, stderr=log)
    grow_to_the_floor(rig, culprit.pid)
    assert culprit.process.wait(DEADLINE_S) == -signal.SIGKILL
    wait_for(lambda: "why:    The host is down to" in log.text())


def test_a_stop_is_told_before_the_signal(rig, log):
    rig.simulate(total=TOTAL, available=AVAILABLE)
    rig.start(config="warn.enabled = false", prefix=rig.patched(PATIENT))
    culprit = grower(rig, "signal.signal(signal.SIGTERM, lambda *_: os._exit(os.write(2, b'bye')))", stderr=log)
    culprit.start("time.sleep(600)")
    grow_to_the_floor(rig, culprit.pid)
    assert culprit.process.wait(DEADLINE_S) == 3
    assert "why:    The host is down to" in log.text() and log.text().endswith(f"--state-dir={rig.state}\nbye")
    assert "`time.sleep(600)`" in log.text()


@pytest.mark.parametrize("pair", ["terminal"], indirect=True)
def test_notices_that_are_waiting_do_not_crowd_out_a_stops(rig, pair, log):
    few = "from watchdogd.daemon.incidents.notices import notices; notices._COURIERS_PER_USER = 1"
    rig.simulate(total=TOTAL, available=AVAILABLE)
    rig.start(config="warn.enabled = false", prefix=rig.patched(few))
    culprit, neighbour = grower(rig, stderr=log), rig.worker(stderr=pair[1])
    tty.setraw(pair[1])
    refuse(rig, neighbour)
    couriers(rig)[0].suspend()  # as a hung disk would keep it
    grow_to_the_floor(rig, culprit.pid)
    wait_for(lambda: ": stopped " in log.text())


@pytest.mark.parametrize("pair", ["terminal"], indirect=True)
@pytest.mark.parametrize("available, count", [(36 * MIB, 0), (48 * MIB, 1), (GIB, 3)])
def test_couriers_leave_the_last_of_the_memory_alone(rig, pair, available, count):
    rig.simulate(total=TOTAL, available=GIB)
    rig.start(config="warn.enabled = false")
    workers = [rig.worker(stderr=pair[1]) for _ in range(3)]
    rig.gpu.take(rig.status()["host"]["available_bytes"] - available)
    tty.setraw(pair[1])
    for worker in workers:
        refuse(rig, worker)
        for courier in couriers(rig):
            courier.suspend()
    assert len(couriers(rig)) == count


def test_a_warning_that_a_stop_has_overtaken_is_not_told(rig, log):
    late = """
from watchdogd.base import tasks
from watchdogd.daemon.leaks.watches import Watches
from watchdogd.evidence.facts import Result
async def conclude(self, incident, grower, _):
    await tasks.until(lambda: grower.is_ending, float("inf"), 0.02)
    self._incidents.conclude(incident, Result.NOTHING_STOPPED)
Watches.conclude_warning = lambda self, *rest: tasks.spawn(conclude(self, *rest))
"""
    rig.simulate(total=TOTAL, available=AVAILABLE)
    rig.start(config="stop.grace = '60s'", prefix=rig.patched(late))
    culprit = grower(rig, "signal.signal(signal.SIGTERM, signal.SIG_IGN) and None", stderr=log)
    grow_to_the_floor(rig, culprit.pid)
    wait_for(lambda: "Nothing has been stopped" in rig.log), settled(rig)
    assert ": stopped " in log.text() and ": memory warning " not in log.text()


def test_a_job_that_is_being_stopped_gets_no_warning(rig):
    late = f"""
from watchdogd.daemon.stop.judge import Judge
def only_late(self, job, warning=Judge._warning):
    if job.root.is_ending and (decision := warning(self, job)):
        open({str(rig.folder / "due")!r}, "w").close()
        return decision
Judge._warning = only_late
"""
    rig.simulate(total=TOTAL, available=AVAILABLE)
    rig.start(config="stop.grace = '60s'", prefix=rig.patched(late))
    culprit = grower(rig, "signal.signal(signal.SIGTERM, signal.SIG_IGN) and None")
    grow_to_the_floor(rig, culprit.pid)
    wait_for((rig.folder / "due").exists, "the judge's warning")
    rig.stop()
    assert [incident.kind for incident in rig.incidents()] == ["stopped"]


@pytest.mark.parametrize("paused", [False, True])
def test_the_interrupt_of_a_cell_is_on_record_as_part_of_its_stop(rig, log, paused):
    rig.simulate(total=TOTAL, available=AVAILABLE)
    slow = "from watchdogd.daemon.ending import terminator; terminator._CELL_S = 3"
    rig.start(config="warn.enabled = false\nstop.grace = '3s'", prefix=rig.patched(slow))
    kernel = rig.worker("-m", "ipykernel_launcher", stderr=log)
    kernel.run(f"{GROW}; signal.signal(signal.SIGINT, lambda *_: os.write(2, b'interrupted')) and None")
    rig.known(kernel.pid), grow_to_the_floor(rig, kernel.pid)
    wait_for(lambda: "interrupted" in log.text())
    ask(rig.runtime, Request("pause" if paused else "resume"))
    incident = rig.incident("stopped", kernel.pid, "was asked to end" if paused else "ended on SIGTERM")
    assert not incident.dry_run and kernel.alive == paused


@pytest.mark.parametrize("grace, number", [("5s", signal.SIGTERM), ("0s", signal.SIGKILL)])
def test_exec_explains_a_stop_of_its_whole_tree_with_notices_off(rig, grace, number):
    whole = "from watchdogd.daemon.stop import stopper; stopper.victims = lambda job, *_: job.members"
    rig.simulate(total=2 * GIB, available=120 << 20)
    rig.start(config=f"notices.enabled = false\nstop.grace = '{grace}'", prefix=rig.patched(whole))
    job = Guarded(rig, gpu=True, prefix=as_user(USER)).started()
    job.run(GROW)
    grow_to_the_floor(rig, job.pid)
    assert job.process.wait(DEADLINE_S) == -number
    (line,) = job.messages.splitlines()
    assert (
        f"ended by {number.name}" in line and "is the cause" in line and f"show {rig.incident('stopped').id} " in line
    )


def test_exec_explains_an_exit_on_a_refusal_and_no_other_jobs(rig):
    rig.start()
    status, _, messages = run_exec(rig, sys.executable, rig.write("job.py", DIE_OF_A_REFUSAL), prefix=as_user(USER))
    (line,) = (line for line in messages.splitlines() if "exited with status 3" in line)
    assert status == 3 and "asked for 400.0 GiB" in line and "show 1 " in line
    assert run_exec(rig, "sh", "-c", "exit 3") == (3, "", "gpu-watchdogd: the job exited with status 3.\n")
    assert run_exec(rig, "sh", "-c", "kill -KILL $$")[2] == "gpu-watchdogd: the job was ended by SIGKILL.\n"


def test_exec_explains_a_stop_that_the_job_answers_with_status_0(rig):
    start(rig, config="notices.enabled = false")
    job = Guarded(rig, gpu=True).started()
    job.run(f"{GROW}; signal.signal(signal.SIGTERM, lambda *_: os._exit(0)) and None")
    grow_to_the_floor(rig, job.pid)
    assert job.process.wait(DEADLINE_S) == 0
    assert "exited with status 0" in job.messages and "stopped: " in job.messages


def test_exec_says_nothing_of_a_job_that_gets_over_a_refusal_and_succeeds(rig):
    rig.start(config="notices.enabled = false")
    refuse(rig, job := Guarded(rig, gpu=True).started())
    assert (job.finish(), job.messages) == (0, "")


def test_exec_says_nothing_of_an_orphan_in_a_job_that_succeeds(rig):
    rig.start("--orphan-grace=100ms", config="reap.enabled = false")
    job = Guarded(rig).started()
    job.run("""
        if not (launcher := os.fork()):
            from tests.cuda import Cuda
            Cuda().init()
            if not os.fork():
                ctypes.CDLL(None).prctl(15, b"pt_data_worker")
            time.sleep(600)
    """)
    launcher = psutil.Process(job.run("launcher"))
    wait_for(lambda: [child for child in launcher.children() if child.name() == "pt_data_worker"])
    rig.known(launcher.pid), launcher.kill()
    rig.incident("orphan", action="would have been reaped")
    assert job.finish() == 0 and "orphan" not in job.messages


def test_exec_names_another_killer(rig):
    rig.start()
    job, killer = Guarded(rig, gpu=True).started(), rig.worker(gpu=False)
    job.run("cuda.alloc(GIB)"), rig.known(job.pid)
    killer.run(f"ctypes.CDLL(None).prctl(15, b'earlyoom'), os.kill({job.pid}, signal.SIGKILL)")
    assert job.process.wait(DEADLINE_S) == -signal.SIGKILL and "was killed by earlyoom" in job.messages
