"""What the wheel holds, and that it runs once it is installed outside the checkout."""

import os
import subprocess
import zipfile

import pytest

from tests.live.rig import why_no_probes

ELF_MACHINES = {"x86_64": 62, "aarch64": 183}
ELF_BPF = 247
ELF_MACHINE_FIELD = slice(18, 20)


def read_built(wheel, name):
    with zipfile.ZipFile(wheel) as archive:
        return archive.read(f"watchdogd/_built/{name}")


def elf_machine(content):
    return int.from_bytes(content[ELF_MACHINE_FIELD], "little")


@pytest.mark.parametrize("arch", ELF_MACHINES)
def test_the_wheel_has_each_architectures_objects_and_their_copyright_files(wheel, arch):
    assert elf_machine(read_built(wheel, f"{arch}/ledger.bpf.o")) == ELF_BPF
    for library in ("libcuda.so.1", "libnvidia-ml.so.1", "libbpf.so.1", "libelf.so.1"):
        assert elf_machine(read_built(wheel, f"{arch}/{library}")) == ELF_MACHINES[arch]
    for package in ("libbpf1", "libelf1"):
        assert b"License:" in read_built(wheel, f"{arch}/{package}.copyright")
    assert b"THIS SOFTWARE IS PROVIDED" in read_built(wheel, f"{arch}/libbpf1.copyright")  # all of the BSD licence
    assert b"GNU LESSER GENERAL PUBLIC LICENSE" in read_built(wheel, f"{arch}/libelf1.LGPL-3")
    assert b"END OF TERMS AND CONDITIONS" in read_built(wheel, f"{arch}/libelf1.GPL-3")


def test_the_probes_are_compiled_for_each_architecture_apart(wheel):
    assert read_built(wheel, "x86_64/ledger.bpf.o") != read_built(wheel, "aarch64/ledger.bpf.o")


def test_the_wheel_has_the_shim_the_probes_source_and_the_unit(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
    assert "worker_shim/__main__.py" in names
    assert "watchdogd/_built/probes/ledger.c" in names
    assert "watchdogd/_built/systemd/gpu-watchdogd.service" in names
    assert "watchdogd/_built/systemd/gpu-watchdogd.catalog" in names


def test_the_installed_demo_runs_and_removes_its_folder(installed, bare_path, tmp_path):
    if reason := why_no_probes():
        pytest.skip(reason)
    env = {"PATH": bare_path, "TMPDIR": str(tmp_path)}
    command = [installed / "bin/gpu-watchdogd", "demo"]
    result = subprocess.run(command, capture_output=True, text=True, env=env, cwd=tmp_path)
    assert (result.returncode, result.stderr) == (0, "")  # a notice there would tell its incident a second time
    output = result.stdout
    assert "The GPU is simulated" in output
    assert "history.append" in output
    assert "Nothing is left running" in output
    assert list(tmp_path.iterdir()) == []


def test_without_root_the_demo_says_what_it_needs(installed):
    program = installed / "bin/gpu-watchdogd"
    command = [program, "demo"]
    if os.geteuid() == 0:
        # A user namespace takes root away, yet leaves the interpreter readable wherever it is.
        command = ["unshare", "--map-user=65534", "--map-group=65534", *command]
    result = subprocess.run(command, capture_output=True, text=True, cwd=installed)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1
    assert "needs root" in line
    assert f"sudo {program} demo" in line
