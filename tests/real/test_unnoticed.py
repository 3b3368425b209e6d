"""Unmodified torch leaks beside a server, and gets its own error. Its shell and its profiler notice nothing."""

import json
import shlex
import subprocess
import threading
from contextlib import contextmanager

import pytest

from tests.live.terminal import Terminal
from tests.real.bench import DEADLINE_S, JOBS
from watchdogd.base.units import GIB
from watchdogd.daemon.incidents.collect.stacks import py_spy_path

LEAKS = pytest.mark.parametrize("flags", [["--leak"], []], ids=["leaking", "healthy"])


@contextmanager
def a_server_answering(bench):
    """Ask a server question after question, for as long as the block lasts."""
    bench.start_with_room(4 * GIB)
    server = bench.job("serve.py")
    server.said()
    answers = []
    done = threading.Event()

    def ask():
        while not done.wait(0.1):
            answers.append(server.ask("Is anyone there?")["new_tokens"])

    asker = threading.Thread(target=ask)
    asker.start()
    try:
        yield
    finally:
        done.set()
        asker.join()
    assert set(answers) == {8} and server.ask("And now?")["new_tokens"] == 8


def assert_only_a_leak_is_refused(bench, flags, pid, errors):
    assert ("torch.OutOfMemoryError" in errors) == bool(flags)
    if flags:
        assert bench.refusal(pid).line.file == str(JOBS / "train.py")
        assert {each.kind for each in bench.incidents()} <= {"warning", "refused"}
    else:
        bench.assert_no_incident()


@LEAKS
def test_a_job_stays_in_the_foreground_of_an_interactive_bash(bench, flags):
    with a_server_answering(bench):
        command, env = bench.command("train.py", *flags)
        terminal = Terminal(bench, env)
        terminal.type(f"{shlex.join(map(str, command))}; echo status $?.\n")
        pid = int(terminal.expect(r'{"pid": (\d+)', DEADLINE_S)[1])
        terminal.type("go\n" if flags else "go\ngo\n")
        output = terminal.expect(r"(?s).*status (\d+)\.", DEADLINE_S)
        terminal.close()
    assert "Stopped" not in output[0] and int(output[1]) == len(flags)
    assert_only_a_leak_is_refused(bench, flags, pid, output[0])


@LEAKS
def test_py_spy_records_a_job_to_its_end(bench, flags):
    profile = bench.folder / "profile.json"
    with a_server_answering(bench):
        trainer = bench.job("train.py", *flags)
        pid = trainer.said()["pid"]
        record = [py_spy_path(), "record", "--idle", "--format=speedscope", f"--output={profile}", f"--pid={pid}"]
        profiler = bench.spawn(record, stdout=subprocess.PIPE, text=True)
        assert "Sampling process" in profiler.stdout.readline()
        assert trainer.finish() == len(flags)
        assert "Stopped sampling because process exited" in profiler.stdout.read() and profiler.wait() == 0
    assert "train" in {frame["name"] for frame in json.loads(profile.read_text())["shared"]["frames"]}
    assert_only_a_leak_is_refused(bench, flags, pid, trainer.errors)
