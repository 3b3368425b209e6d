"""The manual's pages for a server, a container and a CI runner, followed with the commands that they print.

The GPU is simulated, files/vllm.py stands in for vLLM and namespaces for Docker, and sizes are divided by 256.
"""

import re
import shlex
import shutil
import sys

import pytest

from tests.vm.harness import host
from tests.vm.harness.guest import Guest
from tests.vm.installed import installed_image
from tests.vm.scene import AS_WORKER, GPU_ENV, OURS, Stage, wait_for

MIB = 1 << 20
SERVER, CONTAINER, RUNNER = "A model server", "A container", "A CI runner"
VENV = "/path/to/server/venv"
USER_ENV = f"env -i PATH=/usr/local/bin:/usr/bin:{VENV}/bin HOME=/home/worker {GPU_ENV}"
ENGINES = "pgrep -r R,S,D,T -x VLLM::EngineCor"
POOLS = "/sys/module/gpusim/parameters/pools"
# It borrows the guest's pip and setproctitle, and cannot import our packages.
MAKE_SERVER = f"""set -e
/usr/bin/python3 -m venv --without-pip --system-site-packages {VENV}
cp -r /opt/venv/lib/python3*/site-packages/setproctitle {VENV}/lib/python3*/site-packages
cp /mnt/share/*.whl /opt/wheelhouse
cd {VENV}/bin
{{ echo '#!{VENV}/bin/python'; tail -n +2 /usr/bin/pip3; }} > pip
{{ echo '#!{VENV}/bin/python'; cat /opt/project/tests/vm/files/vllm.py; }} > vllm
chmod +x pip vllm
chown -R worker: {VENV}
"""


def scaled(name):
    text = (host.ROOT / "docs" / name).read_text()
    return re.sub(r"\b(\d+)G\b", lambda size: f"{int(size[1]) * 4}M", text)


def recipe(name):
    return next(part for part in scaled("jobs.md").split("\n## ") if part.startswith(name))


def block(name, words):
    """The first of the recipe's code blocks that has these words."""
    return next(text for text in re.findall(r"```\w+\n(.*?)```", recipe(name), re.DOTALL) if words in text)


def as_typed(line):
    """By an ordinary user in a checkout. The guest has no sudo."""
    user = "" if line.startswith("sudo ") else AS_WORKER
    return f"cd /opt/project; exec {USER_ENV} {user} {line.removeprefix('sudo ').strip()}"


def follow(guest, commands, pid=None):
    return [guest.run(as_typed(line.replace(" PID", f" {pid}")), 600).stdout for line in commands.splitlines()]


def engines(guest):
    return [int(pid) for pid in guest.run(ENGINES, check=False).stdout.split()]


def entry(stage, pid):
    return next((process for process in stage.status()["processes"] if process["pid"] == pid), {})


def check_it(stage, size):
    """The recipes' last step. Returns what each command printed."""
    (engine,) = engines(stage.guest)
    wait_for(lambda: entry(stage, engine).get("shim"), "the engine's shim")
    printed = follow(stage.guest, block(SERVER, "snapshot PID"), engine)
    assert re.search(rf"^ *{engine} +VLLM::EngineCore\b.* worker +\d+ +{size}", printed[0], re.MULTILINE), printed[0]
    assert " in run_engine\n" in printed[2], printed[2]
    return printed


def docker_run(guest, volume, command):
    """The command is PID 1, has no privileges, and sees nothing of the host's /run but the volume."""
    source, target, mode = volume.split(":")
    inside = (
        f"mount --bind {source} /mnt; mount -t tmpfs tmpfs /run; mkdir {target}; mount --bind -o {mode} /mnt {target};"
        f" umount /mnt; findmnt -no OPTIONS {target}; {as_typed(command)}"
    )
    container = guest.start(f"exec unshare --pid --fork --mount-proc --net --uts bash -ec {shlex.quote(inside)}")
    container.expect("^ro,")
    return container


def docker_stop(guest, container):
    guest.run(f"pkill -TERM -P {container.pid}")
    assert container.wait() == 0 and not engines(guest), container


def set_up(guest):
    def download(folder):
        host.run(sys.executable, "-m", "pip", "download", "--quiet", "--dest", folder, "hatchling")

    for wheel in host.cached("shim-build", ["hatchling"], download).glob("*.whl"):
        shutil.copy(wheel, guest.share)
    stage = Stage(guest)
    guest.run(MAKE_SERVER)
    follow(guest, block(SERVER, "pip install"))
    return stage


@pytest.fixture(scope="module")
def stage(tmp_path_factory):
    with Guest(installed_image(), tmp_path_factory.mktemp("guest")) as guest:
        yield set_up(guest)


def test_a_server_from_a_shell_and_as_a_service(stage):
    guest, units = stage.guest, "/etc/systemd/system"
    by_hand = guest.start(as_typed(block(SERVER, "-- vllm serve")))
    assert by_hand.expect(r"more gives (\d+)")[1] == "2"
    guest.run(f"kill -9 $(ps -o ppid= $({ENGINES}))")
    assert by_hand.wait() == -9 and not engines(guest), by_hand

    unit = block(SERVER, "[Service]").replace("User=serve", f"User=worker\nEnvironment={GPU_ENV}")
    (guest.share / "my-server.service").write_text(unit)
    guest.run(f"cp /mnt/share/my-server.service {units}")
    follow(guest, block(SERVER, "daemon-reload"))
    try:
        wait_for(lambda: "more gives" in guest.run("journalctl -u my-server").stdout, "the service to load")
        status, _, _, journal = check_it(stage, "160.0 MiB")
        assert "160.0 MiB of 192.0 MiB used" in status
        assert "more gives 2" in journal and "not enforced" not in journal, journal
    finally:
        guest.run("systemctl stop my-server")
    assert guest.run("systemctl show -P Result my-server").stdout == "success\n" and not engines(guest)


def test_a_container_with_the_shim(stage):
    volume, model = re.search(r" -v (\S+) my-server (.+)", block(CONTAINER, "docker run")).groups()
    container = docker_run(stage.guest, volume, f"vllm serve {model}")
    assert container.expect(r"more gives (\d+)")[1] == "0"
    check_it(stage, "192.0 MiB")
    docker_stop(stage.guest, container)


def test_compose_with_exec_as_pid_1_across_a_restart_of_the_daemon(stage):
    compose = scaled("container/compose.yaml")
    command = " ".join(re.findall(r"(?:entrypoint|command): \[(.*)\]", compose)).replace(",", "")
    container = docker_run(stage.guest, re.search(r"volumes:\s+- (\S+)", compose)[1], command)
    assert container.expect(r"more gives (\d+)")[1] == "2"
    stage.guest.run(f"systemctl restart {OURS}", 300)
    wait_for(lambda: any(limit["used_bytes"] for limit in stage.status()["gate"]["limits"]), "the limit to return")
    assert "96.0 MiB of 128.0 MiB used" in check_it(stage, "96.0 MiB")[0]
    docker_stop(stage.guest, container)


def test_the_cap_on_a_users_slice_covers_ordinary_ram_and_not_the_gpus(stage):
    guest = stage.guest
    user_slice = f"user-{guest.run('id -u worker').stdout.strip()}.slice"
    command = re.search(r"`sudo (systemctl set-property .*?)`", scaled("configuration.md"))[1]
    guest.run(command.replace("user-1000.slice", user_slice))
    in_slice = f"systemd-run --quiet --scope --slice={user_slice} {AS_WORKER}"
    try:
        with stage.scene() as scene:
            assert scene.start("hoarder 16", in_slice).outcome() == "done"
            assert scene.start("server 128", in_slice).outcome() == "done"
            assert scene.start("hoarder 128", in_slice).outcome() == "killed"
    finally:
        guest.run(f"systemctl revert {user_slice}")


def cancelled_job(guest):
    """Its suite starts a new server whenever one ends."""
    loop = "import os\nwhile True:\n    os.system('vllm serve MODEL')\n"
    (guest.share / "run_suite.py").write_text(loop)
    guest.run("install -m 644 /mnt/share/run_suite.py /home/worker")
    suite = guest.start(as_typed("python3 /home/worker/run_suite.py"))
    suite.expect("^loaded")
    return suite


def test_a_ci_runner_with_no_daemon_and_no_root(stage):
    guest = stage.guest
    stage.use("none")
    suite = cancelled_job(guest)
    (engine,) = engines(guest)
    preview = guest.run(as_typed(block(RUNNER, "--dry-run")), check=False)
    assert re.search(rf"{engine} +VLLM::EngineCore\b.* worker +holder +192.0 MiB +would be ended", preview.stdout), (
        preview
    )
    assert (suite.status, engines(guest)) == (None, [engine])
    (report,) = follow(guest, block(RUNNER, "run:").partition("run: ")[2])
    assert report.endswith("Clean.\n") and re.search(rf"{suite.pid} .* orchestrator", report), report
    assert suite.wait() == -9 and not engines(guest)


def test_a_ci_runner_whose_driver_keeps_freed_pages(stage):
    guest = stage.guest
    stage.use("none")
    guest.run(f"echo 1 > {POOLS}")
    cancelled_job(guest)
    as_user = guest.run(as_typed(f"{OURS} reap --all --timeout 2s"), check=False)
    assert as_user.status == 1 and "page pools" in as_user.stdout and not engines(guest), as_user
    before = guest.meminfo()["MemAvailable"]
    as_root = guest.run(as_typed(re.search(r"`(sudo \S+ reap --all.*?)`", recipe(RUNNER))[1]))
    assert "Emptied the driver's pools" in as_root.stderr and as_root.stdout.endswith("Clean.\n"), as_root
    assert guest.meminfo()["MemAvailable"] - before > 150 * MIB
