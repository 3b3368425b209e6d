"""The daemon's own image, built on Debian 13 and run by real Docker with what the DaemonSet would give it."""

import json
import shutil

import yaml

from tests.vm.harness import host
from tests.vm.installed import INSTALL_TIMEOUT_S
from tests.vm.packaged import container_base, package
from tests.vm.scene import CONFIG, GPU, GPU_ENV, OURS, PLUG_IN_GPU, START_DOCKER, Stage, wait_for

RECIPE = host.ROOT / "docs/container"
BUILD = f"""set -e
docker import /mnt/share/base.tar base
docker build --network none --build-arg BASE=base -f /mnt/share/dist/daemon.Dockerfile -t {OURS} /mnt/share/dist
"""


def docker_options():
    """Translate the DaemonSet into options of `docker run`."""
    pod = yaml.safe_load((RECIPE / "daemonset.yaml").read_text())["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    sources = {volume["name"]: volume["hostPath"]["path"] for volume in pod["volumes"]}
    options = []
    if pod["hostPID"]:
        options.append("--pid host")
    if container["securityContext"]["privileged"]:
        # Kubernetes leaves a privileged container in the host's cgroup namespace.
        options.append("--privileged --cgroupns host")
    for mount in container["volumeMounts"]:
        volume = f"{sources[mount['name']]}:{mount['mountPath']}"
        if mount.get("readOnly"):
            volume += ":ro"
        options.append(f"-v {volume}")
    return " ".join(options)


def test_the_daemon_in_a_container_guards_the_jobs_of_its_host(boot):
    base = container_base()
    deb = package()
    guest = boot(memory_mib=1536, kernel_arguments=("apparmor=0",))
    shutil.copy(base, guest.share)
    (guest.share / "dist").mkdir()
    for path in (deb, RECIPE / "daemon.Dockerfile"):
        shutil.copy(path, guest.share / "dist")
    (guest.share / "config.toml").write_text(CONFIG + "gate.process_limit = '200MiB'")
    guest.load_project()
    guest.run(PLUG_IN_GPU + START_DOCKER + f"install -D /mnt/share/config.toml /etc/{OURS}/config.toml", 600)
    guest.run(BUILD, INSTALL_TIMEOUT_S)

    # In place of NVIDIA's runtime.
    driver = f"-v {GPU}:{GPU} " + " ".join(f"--env {setting}" for setting in GPU_ENV.split())
    guest.run(f"docker run --detach --name guard --network none {docker_options()} {driver} {OURS}")
    ask = f"docker exec guard {OURS} status --json"
    status = json.loads(wait_for(lambda: guest.run(ask, check=False).stdout, "the daemon", 300))
    assert status["gate"]["armed"] and status["missing"] == {}

    with Stage(guest, "none", refresh=False).scene() as scene:
        assert scene.start("server 210").outcome() == "error 2"
        incident = scene.incident("refused", "CUDA_ERROR_OUT_OF_MEMORY")
        assert incident["line"]["file"].endswith("workloads.py") and incident["process"]["user"] == "worker"
        guest.run("docker stop guard")
        assert guest.run("docker wait guard").stdout.strip() == "0"
        scene.assert_unharmed()
