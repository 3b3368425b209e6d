"""`exec` as a supervisor: status, signals, the terminal, and the end of the tree."""

import contextlib
import os
import shlex
import signal
import sys

import psutil
import pytest

from tests.live.jobs import Guarded, as_user, exec_words, run_exec
from tests.live.rig import state_of, wait_for
from tests.live.terminal import Terminal

# A detached grandchild that ignores SIGTERM.
DETACH = """
    script = "trap '' TERM; setsid sleep 600 >/dev/null & echo $!"
    int(subprocess.run(["sh", "-c", script], stdout=subprocess.PIPE).stdout)
"""
INTERACTIVE = """
    import os, signal, sys
    from tests.cuda import Cuda, CudaError

    cuda = Cuda()
    cuda.init()
    # Real-time signals queue, and exec passes them on in order, so one marks the end of what came before.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGWINCH, signal.SIGRTMIN])
    print("pid", os.getpid(), ".", flush=True)
    while word := input():
        if word == "alloc":
            try:
                cuda.alloc(2 << 30)
            except CudaError as error:
                print("code", error.code, flush=True)
        elif word == "suspend":
            signal.raise_signal(signal.SIGTSTP)
        elif word == "signal":
            print("listening", flush=True)
            info = signal.sigwaitinfo([signal.SIGINT, signal.SIGWINCH, signal.SIGRTMIN])
            print("got", signal.Signals(info.si_signo).name, os.get_terminal_size().columns, ".", flush=True)
    sys.exit(7)
"""


def test_streams_descriptors_environment_and_status_pass_through(rig):
    reader, writer = os.pipe()
    script = f'cat; echo "$1 $OWN ${{LC_CTYPE-unset}}" >&{writer}; grep -E "^Sig(Blk|Ign)" /proc/self/status; exit 42'
    with open(rig.write("input", "typed")) as stdin:
        status, output, messages = run_exec(
            rig,
            "bash",
            "-c",
            script,
            "name",
            "--limit",
            stdin=stdin,
            pass_fds=[writer],
            env={"OWN": "kept"},
            prefix=["env", "-u", "LC_CTYPE", "-u", "LC_ALL", "--default-signal", "--ignore-signal=HUP", "LANG=C"],
        )
    typed, _, blocked, _, ignored = output.split()
    # Signals 32 and 33 arrive ignored below make, and no program can reset them.
    glibcs_own = 0b11 << 31
    assert status == 42
    assert typed == "typed"
    assert int(blocked, 16) == 0
    assert int(ignored, 16) & ~glibcs_own == 1 << (signal.SIGHUP - 1)
    assert os.read(reader, 100) == b"--limit kept unset\n"
    first_message, last_message = messages.splitlines()
    assert "no daemon is running" in first_message
    assert "exited with status 42" in last_message
    os.close(reader)
    os.close(writer)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL, signal.SIGPIPE])
def test_a_death_by_signal_is_passed_on_as_one(rig, number):
    assert run_exec(rig, "sh", "-c", f"kill -{number} $$", prefix=["env", "--default-signal"])[0] == -number


def test_bad_commands_get_one_line_and_the_usual_statuses(rig):
    assert run_exec(rig, "no-such-job") == (127, "", "gpu-watchdogd: cannot run no-such-job: no such program.\n")
    status, _, messages = run_exec(rig, rig.write("text", "not a program"))
    assert status == 126 and messages.endswith("Permission denied.\n")
    for words, flags, cause in (((), (), "give a command"), (["true"], ["--limit=0"], "not above 0")):
        status, _, messages = run_exec(rig, *words, flags=flags)
        assert status == 2 and cause in messages and messages.count("\n") == 1


def test_each_signal_arrives_once_whether_sent_to_the_supervisor_or_its_group(rig):
    job = Guarded(rig).started()
    job.run("wanted = [signal.SIGTERM, *range(40, 43)]; _ = signal.pthread_sigmask(signal.SIG_BLOCK, wanted)")
    for send, number in ((os.killpg, 40), (os.kill, 40), (os.killpg, 41), (os.kill, 42)):
        send(job.process.pid, number)  # real-time signals queue, so a second copy would show
    assert job.run("[signal.sigwait([n]) for n in (42, 41, 40, 40)]") == [42, 41, 40, 40]
    assert job.run("list(signal.sigpending())") == []
    job.run("os.setsid()")
    os.killpg(job.process.pid, signal.SIGTERM)
    assert job.run("signal.sigwait(wanted)") == signal.SIGTERM
    assert job.finish() == 0


@pytest.mark.parametrize("victim", ["supervisor", "group", "all that name the command", "keeper"])
def test_sigkill_ends_an_ordinary_users_whole_tree_and_nothing_else(rig, victim):
    # The shell leaves the supervisor a child that is no part of the job.
    shell = ["sh", "-c", 'setsid sleep 601 >/dev/null & exec "$@"', "sh"]
    job = Guarded(rig, prefix=[*as_user(12345), *shell]).started()
    detached = job.run(DETACH)
    supervisor = psutil.Process(job.process.pid)
    (bystander,) = [child for child in supervisor.children() if child.name() == "sleep"]
    tree = [process for process in supervisor.children(recursive=True) if process != bystander]
    assert {job.pid, detached} <= {process.pid for process in tree}
    victims = {
        "supervisor": [supervisor],
        "all that name the command": [p for p in (supervisor, *tree) if "puppet.py" in " ".join(p.cmdline())],
        "keeper": [psutil.Process(job.pid).parent()],
    }
    if victim == "group":
        os.killpg(supervisor.pid, signal.SIGKILL)
    for process in victims.get(victim, ()):
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    assert job.process.wait() == (125 if victim == "keeper" else -signal.SIGKILL)
    wait_for(lambda: not any(state_of(process.pid) for process in tree), "the tree to end")
    assert state_of(bystander.pid) == "S"


def test_what_a_job_leaves_gets_sigterm_then_sigkill_before_exec_returns(rig):
    rig.write("config.toml", 'stop.grace = "2s"')
    job = Guarded(rig).started()
    stubborn = job.run(DETACH)
    polite = f"trap ': >{rig.folder}/asked; exit' TERM; echo; sleep 600 & wait"
    job.run(f"subprocess.Popen(['sh', '-c', {polite!r}], stdout=subprocess.PIPE).stdout.readline()")
    assert job.finish() == 0
    assert not state_of(stubborn) and (rig.folder / "asked").exists()
    assert f"sleep ({stubborn})" in job.messages


def test_a_job_keeps_its_terminal_through_refusals_and_job_control(rig):
    rig.start()
    terminal = Terminal(rig)
    words = [*exec_words(rig, "--limit=1G"), sys.executable, str(rig.write("job.py", INTERACTIVE))]
    terminal.type(f"{shlex.join(words)}; echo status $?.\n")
    pid = int(terminal.expect(r"pid (\d+) \.")[1])
    supervisor = os.getpgid(pid)
    for _ in range(10):
        terminal.type("alloc\n")
        assert terminal.expect(r"code \d+|Stopped")[0] == "code 2"

    def signal_after(action):
        terminal.type("signal\n")
        terminal.expect("listening")
        action()
        return terminal.expect(r"got (\w+ \d+) \.")[1]

    resize = ["stty", "-F", psutil.Process(pid).terminal(), "cols", "99"]
    assert signal_after(lambda: rig.spawn(resize).wait()) == "SIGWINCH 99"
    assert signal_after(lambda: terminal.type("\x03")) == "SIGINT 99"
    assert signal_after(lambda: os.kill(supervisor, signal.SIGRTMIN)) == "SIGRTMIN 99"
    for stop in ("\x1a", "suspend\n"):
        terminal.type(stop)
        terminal.expect("status 148")
        assert state_of(pid) == state_of(supervisor) == "T"
        terminal.type("fg; echo status $?.\n")
        wait_for(lambda: state_of(pid) == "S")
        terminal.type("alloc\n")
        assert terminal.expect(r"code \d+|Stopped")[0] == "code 2"
    terminal.type("\n")
    terminal.expect("status 7")
    terminal.close()


def test_a_limit_covers_the_whole_tree_from_its_first_call_and_no_other_job(rig):
    rig.start()
    job = Guarded(rig, "--limit=1G", gpu=True).started()
    other = rig.worker()
    assert job.run("code_of(cuda.alloc, 2 * GIB), code_of(cuda.alloc, 600 * MIB)") == [2, 0]

    def status_of_detached_child(mib):
        script = f"from tests.cuda import Cuda; c = Cuda(); c.init(); c.alloc({mib} << 20)"
        return job.run(f"subprocess.run(['setsid', sys.executable, '-c', {script!r}]).returncode")

    assert status_of_detached_child(600) == 1
    assert status_of_detached_child(300) == 0
    assert other.run("code_of(cuda.alloc, 2 * GIB)") == 0
    assert "not enforced" not in job.messages


@pytest.mark.parametrize(
    ("flags", "config"), [(["--limit=2G"], ""), ([], "[[limit]]\nuser = '*'\nsize = '2GiB'")], ids=["exec", "config"]
)
def test_a_dry_run_judges_a_jobs_very_first_call_by_its_limit(rig, flags, config):
    rig.start("--dry-run", config=config)
    fits = Guarded(rig, *flags).started()
    over = Guarded(rig, *flags).started()
    for job, size in ((fits, "600 * MIB"), (over, "3 * GIB")):
        assert job.run(f"cuda = Cuda(); cuda.init(); code_of(cuda.alloc, {size})") == 0
        rig.known(job.pid)
    assert rig.incident("refused", over.pid, "dry run").details["limit_bytes"] == 2 << 30
    assert rig.status()["gate"]["refused"] == 1


def test_a_job_is_named_for_its_command(rig):
    rig.start()
    job = Guarded(rig, gpu=True).started()
    job.run("ctypes.CDLL(None).prctl(15, b'trainer')")

    def names_by_pid():
        return {row["pid"]: row["name"] for row in rig.status()["jobs"]}

    wait_for(lambda: names_by_pid().get(job.process.pid) == "trainer")


def test_nested_limits_come_into_force_with_a_late_daemon_and_outlast_its_restart(rig):
    job = Guarded(rig, "--limit=8G", gpu=True, prefix=exec_words(rig, "--limit=1G")).started()
    assert job.messages.count("is not enforced") == 2
    for round_ in (1, 2):
        # The inner job must ask first for the outer budget to have to take it in.
        job.process.send_signal(signal.SIGSTOP)
        rig.start()
        job.says("8.0 GiB is now enforced", round_)
        job.process.send_signal(signal.SIGCONT)
        job.says("1.0 GiB is now enforced", round_)
        assert job.run("code_of(cuda.alloc, 2 * GIB), code_of(cuda.alloc, 100 * MIB)") == [2, 0]
        rig.stop()
        job.says("is not enforced: it takes effect when a daemon starts", 2 + 2 * round_)


def test_as_a_containers_first_process_it_gets_a_limit_through_a_read_only_mount(rig):
    rig.start()
    mount = ["sh", "-c", f'mount --bind -o ro {rig.runtime} {rig.runtime} && exec "$@"', "sh"]
    job = Guarded(rig, "--limit=1G", gpu=True, prefix=["unshare", "--pid", "--fork", "--mount-proc", *mount]).started()
    assert job.run("code_of(cuda.alloc, 2 * GIB), code_of(cuda.alloc, 600 * MIB)") == [2, 0]
    (first,) = psutil.Process(job.process.pid).children()
    first.terminate()
    assert job.process.wait() == 128 + signal.SIGTERM


def test_a_script_with_no_first_line_runs_as_from_a_shell(rig):
    script = rig.write("job", 'echo "$1"; exit 3')
    script.chmod(0o755)
    assert run_exec(rig, script, "two words")[:2] == (3, "two words\n")
