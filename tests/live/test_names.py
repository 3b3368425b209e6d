"""Jobs are shown by what they run and whose they are, and nobody learns more than `ps` would tell them."""

import csv
import json
import pwd
import shlex
import sys

from tests.live.altered import replace
from tests.live.jobs import as_user
from tests.live.rig import PUPPET, Worker, wait_for
from tests.live.terminal import Terminal
from tests.live.test_doctor import doctor, leave_out_trials
from tests.live.test_outputs import fetch, free_port
from watchdogd.daemon.api.status import for_user
from watchdogd.daemon.incidents.collect import stacks
from watchdogd.daemon.sockets.server import CONTAINED_ROOT
from watchdogd.evidence import history
from watchdogd.host.sensors import details

NOBODY = pwd.getpwnam("nobody").pw_uid
SERVE = f"import runpy; runpy.run_path({str(PUPPET)!r}, run_name='__main__')"
NO_PY_SPY = "/none/py-spy"


def use_py_spy_at(path):
    replace(stacks, "py_spy_path", lambda: path)


def hide_processes():
    """In the daemon, act as if /proc were mounted with hidepid."""
    original = details.proc_is_public
    for module in list(sys.modules.values()):  # those that are already imported have their own name for it
        if getattr(module, "__dict__", {}).get("proc_is_public") is original:
            replace(module, "proc_is_public", lambda: False)


def run_as(rig, script, *arguments, prefix=(), **options):
    worker = Worker(rig, [*prefix, sys.executable, rig.write(script, SERVE), *arguments], **options)
    worker.run("cuda.alloc(8 * MIB)")
    rig.known(worker.pid)
    return worker


def kernel(rig):
    env = {"JPY_SESSION_NAME": "/home/ana/merger.ipynb"}
    return run_as(rig, "ipykernel_launcher.py", prefix=as_user(NOBODY), env=env)


def refuse(rig, worker):
    assert worker.run("code_of(cuda.alloc, 500 * GIB)") == 2
    wait_for(lambda: "refused: " in rig.log, "the alert")
    return rig.incident("refused", worker.pid, "was refused")


def recorded(rig, worker):
    """Wait for a sample with the worker's title. One from before its details were read has only its name."""
    title = rig.known(worker.pid)["public_title"]

    def has_title():
        return any((p.pid, p.title) == (worker.pid, title) for s in history.read(rig.state) for p in s.processes)

    wait_for(has_title, "a sample with its title")


def status_of(rig, uid):
    words = [*as_user(uid), sys.executable, "-m", "watchdogd", "status", *rig.folders, "--json"]
    return rig.spawn(words, stdout=-1, text=True).communicate()[0]


def titles(status, pid):
    return {entry["title"] for kind in ("jobs", "processes") for entry in status[kind] if entry["pid"] == pid}


def test_every_view_has_the_script_and_the_user_and_no_secret(rig):
    hooked = rig.folder / "hooked"
    port = free_port()
    rig.start(config=f"hook.command = ['/usr/bin/tee', '{hooked}']\n[metrics]\nenabled = true\nport = {port}")
    secrets = ("--api-key", "SECRET", "--token=SECRET", "HF_TOKEN=SECRET", "https://me:SECRET@host/data")
    worker = run_as(rig, "train.py", *secrets, prefix=as_user(NOBODY), env={"HF_TOKEN": "SECRET"})
    assert refuse(rig, worker).summary.startswith(f"train.py (PID {worker.pid})")
    recorded(rig, worker)
    commands = ("status", "status --json", "incidents", "show", "history", "history --csv", "report -o -")
    views = {command: rig.cli(*command.split()).stdout for command in commands}
    views |= {"alert": rig.log, "hook": wait_for(lambda: hooked.exists() and hooked.read_text())}
    views["metrics"] = fetch(port, "/metrics")
    assert 'job_gpu_bytes{program="python' in views["metrics"] and views["report -o -"].count("call(*arguments)") == 1
    assert [name for name, text in views.items() if "train.py" not in text or "nobody" not in text] == []
    assert [name for name, text in views.items() if "SECRET" in text] == []
    entry = rig.process(worker.pid)
    assert entry["name"].startswith("python") and "--api-key *** --token=***" in entry["command"]
    public = rig.cli("report", "--redact", "-o", "-").stdout
    assert "<svg" in public and "train.py" not in public and "nobody" not in public


def test_workers_take_the_name_of_their_program_and_a_job_that_of_its_gpu_process(rig):
    rig.start()
    start = "import subprocess, sys; subprocess.run([sys.executable, {}])"
    rename = "open('/proc/self/comm', 'w').write('VLLM::Engine')"
    server = rig.write("vllm", start.format(f"'-c', {SERVE!r}"))
    worker = Worker(rig, [sys.executable, rig.write("wrap.py", start.format(f"'{server}', 'serve', 'org/model'"))])
    wait_for(lambda: rig.process(worker.pid).get("title") == "vllm org/model", "the server's name")
    worker.run(rename)
    wait_for(lambda: rig.process(worker.pid)["title"] == "VLLM::Engine org/model", "the engine's name")
    assert titles(rig.status(), worker.process.pid) == {"vllm org/model"}


def test_totals_and_filters_by_user(rig):
    rig.start()
    mine = run_as(rig, "mine.py")
    theirs = [run_as(rig, "theirs.py", prefix=as_user(NOBODY)) for _ in range(2)]
    sizes = [rig.process(worker.pid)["gpu_bytes"] for worker in (*theirs, mine)]
    users = rig.status()["users"]
    assert [(user["user"], user["gpu_bytes"]) for user in users[:2]] == [("nobody", sum(sizes[:2])), ("root", sizes[2])]
    assert users[0]["jobs"] == 2
    for worker in (mine, theirs[1]):
        assert rig.cli("snapshot", worker.pid).returncode == 0
        recorded(rig, worker)
    for command in ("status", "status --json", "incidents", "history", "history --json"):
        for user, shown, hidden in (("nobody", "theirs.py", "mine.py"), (0, "mine.py", "theirs.py")):
            text = rig.cli(*command.split(), "--user", user).stdout
            assert shown in text and hidden not in text, command
    rows = csv.DictReader(rig.cli("history", "--csv", "--user=root").stdout.splitlines())
    users_by_pid = {row["pid"]: row["user"] for row in rows if row["pid"]}  # root may have other jobs on this machine
    assert str(mine.pid) in users_by_pid and set(users_by_pid.values()) == {"root"}
    wrong = rig.cli("status", "--user=no-such-user")
    assert wrong.returncode == 2 and "there is no user 'no-such-user'" in wrong.stderr


def test_top_has_titles_and_totals_and_can_show_one_user(rig):
    rig.start()
    run_as(rig, "mine.py")
    run_as(rig, "theirs.py", prefix=as_user(NOBODY))
    terminal = Terminal(rig)
    top = shlex.join([sys.executable, "-m", "watchdogd", "top", *rig.folders])

    def drawn(*flags):
        terminal.type(f"TERM=xterm LINES=50 COLUMNS=120 NO_COLOR=1 {top} {shlex.join(flags)}; echo status $?\n")
        screen = terminal.expect(r"(?s).*q quit")[0]
        terminal.type("q")
        terminal.expect("status 0")
        return screen

    everyone = drawn()
    one = drawn("--user=nobody")
    terminal.close()
    assert "mine.py" in everyone and "theirs.py" in everyone and "nobody 8.0 MiB / " in everyone
    assert "theirs.py" in one and "mine.py" not in one


def test_a_user_s_limit_is_shown_by_name_and_keeps_its_uid_in_json(rig):
    rig.start(config="[[limit]]\nuser = '*'\nsize = '1GiB'")
    incident = refuse(rig, run_as(rig, "train.py", prefix=as_user(NOBODY)))
    assert "and user nobody has" in incident.summary and "Limit on user nobody:" in rig.cli("status").stdout
    assert incident.details["limit"] == rig.status()["gate"]["limits"][0]["name"] == f"user {NOBODY}"


def test_a_secret_that_the_length_cap_cuts_in_two_is_not_shown(rig):
    rig.start()
    worker = run_as(rig, "train.py", "a" * 1500, f"https://me:{'SECRET' * 200}@host")
    assert rig.process(worker.pid)["command"].endswith("a ...")


def test_only_its_owner_and_root_learn_a_notebook_s_name(rig):
    rig.start()
    worker = kernel(rig)
    recorded(rig, worker)
    own = status_of(rig, NOBODY)
    other = status_of(rig, 54321)
    assert titles(json.loads(own), worker.pid) == {"merger.ipynb"}
    assert "merger" not in other and titles(json.loads(other), worker.pid) == {"ipykernel"}
    assert "ipykernel" not in json.dumps(for_user(rig.status(), CONTAINED_ROOT))
    assert "merger.ipynb" in rig.cli("history").stdout and "merger" not in repr(list(history.read(rig.state)))
    incident = refuse(rig, worker)
    assert "merger" not in incident.summary and f"merger.ipynb (PID {worker.pid}, user nobody)" in rig.log
    assert "merger.ipynb of nobody" in rig.cli("report", "-o", "-").stdout


def test_a_host_that_hides_processes_keeps_scripts_from_other_users(rig):
    rig.start(prefix=rig.altered(hide_processes))
    recorded(rig, run_as(rig, "train.py", prefix=as_user(NOBODY)))
    assert "train.py" in status_of(rig, NOBODY)
    assert "train.py" not in status_of(rig, 54321) + repr(list(history.read(rig.state)))


def test_doctor_and_the_incident_say_that_py_spy_is_missing(rig):
    rig.start(prefix=rig.altered(use_py_spy_at, NO_PY_SPY))
    incident = refuse(rig, rig.worker())
    assert "no Python stack: py-spy is not at /none/py-spy" in incident.story() in rig.log
    assert ("stacks.txt", "truncated") in [(artefact.name, artefact.state) for artefact in incident.artefacts]
    leave_out_trials(rig)
    check = doctor(rig)["stacks"]
    assert check["status"] == "warn" and "/none/py-spy" in check["detail"] and "pip install" in check["detail"]


def test_the_incident_says_why_py_spy_failed(rig):
    broken = rig.write("py-spy", "#!/bin/sh\necho 'Unsupported version of Python' >&2; exit 1")
    broken.chmod(0o755)
    rig.start(prefix=rig.altered(use_py_spy_at, str(broken)))
    assert "no Python stack: py-spy: Unsupported version of Python" in refuse(rig, rig.worker()).story()


def test_a_call_is_refused_at_the_deadline_although_py_spy_hangs(rig):
    hanging = rig.write("py-spy", "#!/bin/sh\nwhile :; do :; done")
    hanging.chmod(0o755)
    rig.start(config="gate.stack_deadline = '1s'", prefix=rig.altered(use_py_spy_at, str(hanging)))
    story = refuse(rig, rig.worker()).story()
    assert "no Python stack: " in story and "The call was refused" in story
    assert "watchdogd.daemon" not in story


def test_doctor_and_the_incident_say_that_dumping_is_off(rig):
    rig.start(config="dump.enabled = false")
    assert "no Python stack: dumping is switched off" in refuse(rig, rig.worker()).story()
    leave_out_trials(rig)
    assert "Dumping is switched off" in doctor(rig)["stacks"]["detail"]


def test_with_no_py_spy_the_shim_names_the_line(rig):
    rig.start(prefix=rig.altered(use_py_spy_at, NO_PY_SPY))
    worker = rig.worker()
    worker.run("import worker_shim; worker_shim.arm()")
    wait_for(lambda: rig.process(worker.pid).get("shim"), "the shim")
    assert rig.cli("snapshot", worker.pid).returncode == 0
    assert rig.incident("snapshot", worker.pid).line.source == "for line in sys.stdin:"
    assert "no Python stack" not in rig.logged(" snapshot: ")
