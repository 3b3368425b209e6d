"""`fleet` through real ssh and sshd, to a real daemon over the simulated GPU."""

import json
import re
import shlex
import signal
import socket
import subprocess

import psutil
import pytest

from tests.live.lab import Lab
from tests.live.rig import DEADLINE_S, free_port, state_of, wait_for
from tests.live.terminal import Terminal
from tests.unit import statuses
from watchdogd.base.units import GIB, MIB

RENAME = r"ctypes.CDLL(None).prctl(15, b'\x1b]0;[red]x\x07')"
STATUS_ONLY = f"[ $1 = status ] && echo {shlex.quote(json.dumps(statuses.status()))} && exit"
IDLE = f"{STATUS_ONLY}; echo []"
ENDINGS = [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGPIPE]


@pytest.fixture
def lab(rig):
    return Lab(rig)


def states(reports):
    return {name: report["state"] for name, report in reports.items()}


def row(output, host):
    return re.split(r"\s{2,}", next(line for line in output.splitlines() if line.startswith(f"{host} ")))


def use_default_signals():
    """Undo what the test run may have inherited: nohup ignores SIGHUP, and a shell's `&` ignores SIGINT."""
    for number in ENDINGS:
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, ENDINGS)


class Watch:
    """A running `fleet --watch --json`."""

    def __init__(self, lab, *arguments, prefix=()):
        command = [*prefix, *lab.command("--watch", "--json", "--interval=100ms", *arguments)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        self.process = lab.rig.spawn(command, preexec_fn=use_default_signals, **pipes)

    def until(self, condition):
        def next_meets_it():
            hosts = {report["host"]: report for report in json.loads(self.process.stdout.readline())["hosts"]}
            return condition(hosts) and hosts

        return wait_for(next_meets_it)


def test_it_shows_room_the_largest_jobs_and_the_latest_incidents(rig, lab):
    rig.start()
    small = rig.worker(prefix=["setsid"])
    large = rig.worker(prefix=["setsid"])
    small.run("cuda.alloc(2 * GIB)")
    large.run("cuda.alloc(30 * GIB)\ndef greedy():\n    cuda.alloc(400 * GIB)\ncode_of(greedy)")
    incident = rig.incident("refused", large.pid, "refused")
    rig.caught_up()
    lab.host("spark1", lab.product())
    report = lab.reports("spark1", "--rows=1")["spark1"]
    margin_of_a_loading_job = 192 * MIB
    assert report["room_bytes"] == rig.status()["gate"]["headroom_bytes"] - margin_of_a_loading_job
    assert report["state"] == "ok"
    assert report["job_count"] >= 2
    assert not report["daemon"]["older_release"]
    assert [job["pid"] for job in report["jobs"]] == [large.pid] and report["jobs"][0]["gpu_bytes"] >= 30 * GIB
    assert [(found["id"], found["line"]["function"]) for found in report["incidents"]] == [(incident.id, "greedy")]
    result = lab.fleet("spark1", "spark1")
    assert (result.returncode, result.stderr) == (0, "")
    assert row(result.stdout, "spark1")[1:4] == ["ok", f"{report['room_bytes'] / GIB:.1f} GiB", "121.7 GiB"]
    assert re.search(
        rf"(?s)Largest jobs.* {large.pid} .* {small.pid} .*Latest incidents.*refused.*greedy", result.stdout
    )
    assert result.stdout.count("121.7 GiB") == 1
    assert lab.reports("spark1", "--since=2999-01-01")["spark1"]["incident_count"] == 0

    assert rig.cli("pause").returncode == 0
    assert row(lab.fleet("spark1").stdout, "spark1")[1] == "paused"
    rig.stop()
    report = lab.reports("spark1")["spark1"]
    assert report["state"] == "no_daemon" and incident.id in [found["id"] for found in report["incidents"]]


def test_a_users_limit_has_the_name_in_the_table_and_the_id_in_json(rig, lab):
    rig.start(config='[[limit]]\nuser = "*"\nsize = "8GiB"')
    worker = rig.worker()
    worker.run("cuda.alloc(3 * GIB)")
    rig.known(worker.pid)
    lab.host("spark1", lab.product())
    cells = row(lab.fleet("spark1").stdout, "spark1")
    report = lab.reports("spark1")["spark1"]
    assert cells[2] == "5.0 GiB" and cells[-1].startswith("Room is what is left of the limit on user root.")
    assert {name: value for name, value in report.items() if "limit" in name} == {"room_limit": "user 0"}


def test_on_a_discrete_gpu_room_is_the_gpus(rig, lab):
    rig.simulate(model="discrete")
    rig.start()
    rig.worker().run("cuda.alloc(30 * GIB)")
    (gpu,) = wait_for(lambda: [d for d in rig.status()["nvml"]["devices"] if (d["used_bytes"] or 0) >= 30 * GIB])
    lab.host("tower", lab.product())
    assert lab.reports("tower")["tower"]["room_bytes"] == gpu["total_bytes"] - gpu["used_bytes"]


def test_each_kind_of_failure_is_a_row_that_says_so(lab):
    lab.host("good", IDLE)
    lab.host("bare", None)
    lab.host("stopped", lab.product())
    lab.host("crashing", "echo Traceback >&2; echo 'ImportError: no msgspec' >&2; exit 1")
    lab.host("other", "echo '{\"version\": 3}'")
    lab.host("forced", IDLE, server=["ForceCommand echo This account is not available.; exit 1"])
    lab.host("flooding", "yes")
    lab.alias("off", free_port())
    expected = {
        "off": ("unreachable", "Connection refused"),
        "bare": ("not installed", "`gpu-watchdogd` was not found"),
        "good": ("ok", "0"),
        "stopped": ("no daemon", "no daemon is running"),
        "crashing": ("failed", "ImportError: no msgspec"),
        "other": ("failed", "`status --json` was not understood"),
        "forced": ("failed", "This account is not available."),
        "flooding": ("failed", "more than 16.0 MiB"),
    }
    result = lab.fleet(*expected)
    assert (result.returncode, result.stderr) == (1, "")
    assert [line.split()[0] for line in result.stdout.split("\n\n")[0].splitlines()[1:]] == list(expected)
    for host, (state, note) in expected.items():
        assert row(result.stdout, host)[1] == state and note in row(result.stdout, host)[-1]


def test_a_host_that_hangs_is_given_up_and_what_it_said_is_kept(lab):
    lab.host("stuck", "sleep 600")
    lab.host("disk", f"{STATUS_ONLY}; sleep 600")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        lab.alias("silent", silent.getsockname()[1])
        # Each run lasts its whole timeout, so only a machine too busy to log in by then gets a longer one.
        for timeout_s in (DEADLINE_S / 8, DEADLINE_S / 2, 2 * DEADLINE_S):
            reports = lab.reports("stuck", "disk", "silent", f"--timeout={timeout_s}s")
            if (reports["stuck"]["state"], reports["disk"]["state"]) == ("slow", "ok"):
                break
    assert states(reports) == {"stuck": "slow", "disk": "ok", "silent": "unreachable"}
    assert "No login within" in reports["silent"]["problem"]
    assert (reports["disk"]["room_bytes"], reports["disk"]["incident_count"]) == (5, None)
    assert "no answer came within" in reports["disk"]["incidents_problem"]


def test_hosts_are_asked_side_by_side(lab):
    for name, other in ("ab", "ba"):  # neither answers until the other has been asked
        lab.host(
            name, f": >{lab.folder}/{name}.asked; until [ -e {lab.folder}/{other}.asked ]; do sleep 0.1; done; {IDLE}"
        )
    assert states(lab.reports("a", "b")) == {"a": "ok", "b": "ok"}


def test_it_never_prompts_even_for_a_jump_host(rig, lab):
    lab.host("open", IDLE)
    port = lab.ports["open"]
    locked = lab.key("locked_key", "a passphrase")
    with (lab.folder / "user_key.pub").open("a") as authorized:
        authorized.write((lab.folder / "locked_key.pub").read_text())
    lab.alias("new", port, "UserKnownHostsFile /dev/null", "StrictHostKeyChecking ask")
    lab.alias("locked", port, f"IdentityFile {locked}")
    lab.alias("behind-new", port, "ProxyJump new")
    lab.alias("behind-open", port, "ProxyJump open")
    lab.alias("behind-off", free_port(), "ProxyJump open")
    askpass = rig.write("askpass", f"#!/bin/sh\n: >{rig.folder}/prompted")
    askpass.chmod(0o755)
    terminal = Terminal(rig)
    command = shlex.join(lab.command("new", "locked", "behind-new", "behind-open", "behind-off"))
    terminal.type(f"DISPLAY=:none SSH_ASKPASS={askpass} {command}; echo status $?\n")
    output = terminal.expect(r"(?s)HOST .*status 1")[0]
    terminal.close()
    assert "to check its key" in row(output, "new")[-1] and "to check its key" in row(output, "behind-new")[-1]
    assert "ssh-agent" in row(output, "locked")[-1] and "Connection refused" in row(output, "behind-off")[-1]
    assert row(output, "behind-open")[1] == "ok" and not (rig.folder / "prompted").exists()


def test_it_uses_the_agent_and_does_not_forward_it(rig, lab):
    address = str(lab.folder / "agent")
    rig.spawn(["ssh-agent", "-D", "-a", address], stdout=subprocess.DEVNULL)
    add = ["ssh-add", "-q", lab.folder / "user_key"]
    wait_for(lambda: subprocess.run(add, env=rig.env | {"SSH_AUTH_SOCK": address}).returncode == 0, "the agent")
    options = "IdentityFile /dev/null", "IdentityAgent SSH_AUTH_SOCK", "ForwardAgent yes"
    lab.host("spark1", f'[ -z "$SSH_AUTH_SOCK" ] || exit 9; {IDLE}', *options)
    assert states(lab.reports("spark1", env={"SSH_AUTH_SOCK": address})) == {"spark1": "ok"}


def test_it_uses_a_shared_connection_and_leaves_it_open(rig, lab):
    lab.host("spark1", IDLE, "ControlMaster auto", f"ControlPath {lab.folder}/shared")
    master = rig.spawn(["ssh", "-N", "-F", lab.config, "spark1"])
    wait_for((lab.folder / "shared").exists, "the shared connection")
    assert [states(lab.reports("spark1")) for _ in range(2)] == [{"spark1": "ok"}] * 2
    assert lab.log("spark1").count("Accepted publickey") == 1 and master.poll() is None


def test_banners_noisy_logins_and_a_config_for_interactive_use_do_no_harm(rig, lab):
    noise = r"""printf 'Welcome {"a": 1}\n\033[31m\377no newline'; echo warning >&2"""
    server = [f"Banner {rig.write('banner', 'Keep out')}", f'ForceCommand {noise}; sh -c "$SSH_ORIGINAL_COMMAND"']
    with socket.create_server(("127.0.0.1", 0)) as taken:
        forward = f"LocalForward 127.0.0.1:{taken.getsockname()[1]} 127.0.0.1:{taken.getsockname()[1]}"
        options = "RequestTTY force", "RemoteCommand tmux attach", forward, "ExitOnForwardFailure yes"
        lab.host("chatty", f"echo a warning >&2; {IDLE}", *options, server=server)
        report = lab.reports("chatty")["chatty"]
    assert (report["state"], report["room_bytes"], report["incident_count"]) == ("ok", 5, 0)


def test_the_remote_command_and_the_folders_reach_the_host(rig, lab):
    rig.start()
    home = lab.host("spark1", lab.product())
    (home / "bin/gpu-watchdogd").rename(home / "elsewhere")
    assert states(lab.reports("spark1", "--remote-command=LANG=C ~/elsewhere")) == {"spark1": "ok"}
    report = lab.reports("spark1", "--remote-command=~/elsewhere", "--runtime-dir=/it's $HOME; no")["spark1"]
    assert "no daemon is running in /it's $HOME; no." in report["problem"]


def test_a_watch_logs_in_once_follows_each_host_alone_and_reconnects(rig, lab):
    rig.start()
    lab.host("spark1", lab.product())
    lab.host("stuck", "sleep 600")
    watch = Watch(lab, "spark1", "stuck", "--timeout=1h")
    watch.until(lambda hosts: hosts["spark1"]["state"] == "ok")
    worker = rig.worker()
    worker.run("cuda.alloc(30 * GIB)")

    def shows_the_job(hosts):
        return any(job["gpu_bytes"] >= 30 * GIB for job in hosts["spark1"]["jobs"])

    assert watch.until(shows_the_job)["stuck"]["state"] == "waiting"
    assert lab.log("spark1").count("Accepted publickey") == 1

    server = lab.servers["spark1"]
    sessions = psutil.Process(server.pid).children()
    server.kill()
    server.wait()
    for session in sessions:
        session.terminate()
    assert watch.until(lambda hosts: hosts["spark1"]["state"] == "unreachable")["spark1"]["room_bytes"] is None
    lab.boot("spark1")
    watch.until(shows_the_job)


@pytest.mark.parametrize("ending", ENDINGS, ids=lambda number: number.name)
def test_an_ended_watch_leaves_nothing_running_on_either_side(lab, ending):
    lab.host("spark1", IDLE)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        lab.alias("silent", silent.getsockname()[1])
        lab.alias("proxied", lab.ports["spark1"], "ProxyCommand sleep 600")
        watch = Watch(lab, "spark1", "silent", "proxied")
        watch.until(lambda hosts: hosts["spark1"]["state"] == "ok")
        roots = watch.process.pid, lab.servers["spark1"].pid
        started = [child.pid for root in roots for child in psutil.Process(root).children(recursive=True)]
        if ending == signal.SIGPIPE:
            watch.process.stdout.close()
        else:
            watch.process.send_signal(ending)
        assert (watch.process.wait(DEADLINE_S), watch.process.stderr.read()) == (128 + ending, b"")
        wait_for(lambda: not any(map(state_of, started)), "ssh and the host's shell to end")


def test_under_nohup_a_watch_outlives_a_hangup(lab):
    lab.host("spark1", IDLE)
    watch = Watch(lab, "spark1", prefix=["nohup"])
    watch.until(lambda hosts: hosts["spark1"]["state"] == "ok")
    watch.process.send_signal(signal.SIGHUP)
    watch.process.send_signal(signal.SIGTERM)
    assert watch.process.wait(DEADLINE_S) == 128 + signal.SIGTERM


def test_on_a_terminal_it_redraws_and_remote_text_stays_text(rig, lab):
    rig.start()
    lab.host("spark1", lab.product())
    lab.host("rude", r"printf '\033]0;owned\007' >&2; exit 1")
    terminal = Terminal(rig)
    command = shlex.join(lab.command("--watch", "--interval=100ms", "spark1", "rude"))
    terminal.type(f"TERM=xterm COLUMNS=200 LINES=24 {command}\n")
    drawn = terminal.expect(r"(?s)\A.*?121.7 GiB")[0]
    rig.worker().run(f"{RENAME}; cuda.alloc(30 * GIB)")
    drawn += terminal.expect(r"(?s)\A.*?\\x1b]0;\[red]x")[0] + terminal.expect(r"(?s)\A.*?\\x1b]0;owned")[0]
    assert "\x1b[?1049h" in drawn and "\x1b]0;" not in drawn
    terminal.type("\x03")
    terminal.expect(r"(?s)\x1b\[\?1049l.*prompt> ")
    terminal.close()
