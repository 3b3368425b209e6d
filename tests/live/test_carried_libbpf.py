"""The probes load by the libbpf that the product carries, on a host that has none."""

import re
import subprocess
from pathlib import Path

import pytest

from tests.live.rig import wait_for
from watchdogd import ARCH_DIR, BUILT_DIR
from watchdogd.base.units import MIB

UBUNTU_22_04_GLIBC = (2, 35)
# A prefix for a command. It covers the host's libraries with an empty file, in a mount namespace of its own.
WITHOUT_SYSTEM_LIBBPF = (
    *("unshare", "--mount", "--propagation=private", "sh", "-ec"),
    """
    for library in $(/sbin/ldconfig -p | awk '$1 == "libbpf.so.1" || $1 == "libelf.so.1" { print $NF }'); do
        mount --bind /dev/null "$library"
    done
    exec "$@"
    """,
    "sh",
)


def assert_gates_by_the_carried_libbpf(rig, status, arch_dir):
    assert status["probes"]["loader"] == "libbpf"
    mapped = set(re.findall(r"/\S*/lib(?:bpf|elf)[.-]\S*", Path(f"/proc/{status['pid']}/maps").read_text()))
    assert mapped == {f"{arch_dir}/libbpf.so.1", f"{arch_dir}/libelf.so.1"}
    worker = rig.worker()
    wait_for(lambda: rig.status()["gate"]["armed"])
    assert worker.run("code_of(cuda.alloc, 400 * GIB), code_of(cuda.alloc, 2 * MIB)") == [2, 0]
    assert rig.process(worker.pid)["kinds"]["device"] == 2 * MIB
    assert rig.incident("refused", worker.pid).line.function == "code_of"


def test_with_the_hosts_libbpf_and_libelf_hidden_a_call_is_counted_and_refused(rig):
    status = rig.start("--loader=libbpf", prefix=WITHOUT_SYSTEM_LIBBPF)
    assert_gates_by_the_carried_libbpf(rig, status, Path(ARCH_DIR).resolve())


@pytest.mark.parametrize("arch", ["x86_64", "aarch64"])
@pytest.mark.parametrize("name", ["libbpf.so.1", "libelf.so.1"])
def test_the_libraries_need_only_zlib_and_ubuntu_22_04s_glibc(arch, name):
    command = ["readelf", "--dynamic", "--version-info", Path(BUILT_DIR, arch, name)]
    listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    needed = set(re.findall(r"\(NEEDED\).*\[(?!ld-linux)(.*)\]", listing))
    assert needed - {"libelf.so.1"} == {"libc.so.6", "libz.so.1"}
    versions = [tuple(map(int, version.split("."))) for version in re.findall(r"GLIBC_(\S+?)[\s)]", listing)]
    assert max(versions) <= UBUNTU_22_04_GLIBC
