"""Real Docker. Each container has its own copy of the simulated libcuda, in its image."""

from functools import partial

import pytest

from tests.vm.installed import installed_image
from tests.vm.scene import GPU, OURS, START_DOCKER, Stage, wait_for

MIB = 1 << 20
LIMIT = '[[limit]]\ncontainer = "lab-*"\nsize = "64MiB"\n'
# The guest has no network, and so no registry. The image takes its Python from the guest.
IMPORT_IMAGE = f"""mkdir -p /tmp/image/driver
cp {GPU}/lib/libcuda.so.1 /tmp/image/driver
cp -P /bin /lib /lib64 /tmp/image
tar -cC /tmp/image . | docker import - worker
"""
RUN = (
    "docker run --rm --interactive --name {name} --network none --device /dev/gpusim --volume /usr:/usr:ro"
    f" --volume /opt/project:/opt/project:ro --volume {GPU}:/gpu --env GPU_WATCHDOGD_SIM_DIR=/gpu"
    f" -v /run/{OURS}:/run/{OURS}:ro -v /var/lib/{OURS}/libmeminfo.so:/libmeminfo.so:ro -e LD_PRELOAD=/libmeminfo.so"
    " --env LD_LIBRARY_PATH=/driver --env PYTHONPATH=/opt/project worker python3 /opt/project/tests/vm/files/asker.py"
)


def ask(container, mib):
    container.write(f"{mib}\n")
    return int(container.expect(r"^result (\d+)$")[1])


def counted_after(stage, name, container, mib):
    assert ask(container, mib) == 0
    return sum(
        process["kinds"]["device"] for process in stage.status()["processes"] if process["container_name"] == name
    )


@pytest.mark.parametrize("kernel", [None, "7.0"])
def test_a_container_is_attributed_limited_refused_and_named(boot, kernel):
    guest = boot(installed_image(), kernel, memory_mib=1536, kernel_arguments=("apparmor=0",))  # it has no parser
    stage = Stage(guest, config=LIMIT)
    guest.run(START_DOCKER + IMPORT_IMAGE, 600)
    with stage.scene() as scene:
        containers = {name: guest.start(RUN.format(name=name)) for name in ("lab-ada", "production")}
        for container in containers.values():
            container.expect("^ready$", 300)

        for name, container in containers.items():
            before = wait_for(partial(counted_after, stage, name, container, 1), f"the probes in {name}")
            assert counted_after(stage, name, container, 32) == before + 32 * MIB
        assert any(path.endswith("/driver/libcuda.so.1") for path in stage.status()["probes"]["libraries"])

        containers["lab-ada"].write("meminfo\n")
        assert containers["lab-ada"].expect(r"^MemTotal: +(\d+) kB")[1] == str(64 * 1024)

        assert ask(containers["production"], 48) == 0 and not scene.incidents()
        assert ask(containers["lab-ada"], 48) == 2
        incident = scene.incident("refused", "CUDA_ERROR_OUT_OF_MEMORY")
        assert incident["details"]["limit"] == "container lab-ada" and incident["line"]["file"].endswith("asker.py")
        assert incident["process"]["container"] == guest.run("docker inspect -f {{.Id}} lab-ada").stdout.strip()
        assert ask(containers["production"], 400 << 10) == 2
        wait_for(lambda: " in production (PID " in scene.journal(), "the alert")
        assert guest.run("journalctl -q GPU_CONTAINER_NAME=lab-ada").stdout
        assert "container production" in guest.run(f"/usr/local/bin/{OURS} status").stdout
        for container in containers.values():
            container.close_input()
            assert container.wait() == 0
        scene.assert_unharmed()
