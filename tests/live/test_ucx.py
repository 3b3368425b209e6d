"""Real UCX and comfy-aimdo rewrite libcuda's exports, before and after the probes attach. No GPU is used.

The library is NVIDIA's own, or one built on it whose allocators are no stubs.
"""

import json
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import pytest

from tests.live.patchers import AIMDO, UCX
from tests.live.rig import DEADLINE_S, NO_EVIDENCE, wait_for
from tests.live.test_doctor import leave_out_trials
from tests.live.test_real_libcuda import LIBRARY, NOT_INITIALISED, OUT_OF_MEMORY
from watchdogd.kernel.placement.symbols import PATCHED_BY_AIMDO, PATCHED_BY_UCX

JOB = """
    from tests.live.patchers import Patchers
    cuda = Cuda({libcuda!r})
    patchers = Patchers({libcuda!r})

    def has_breakpoint():
        return ctypes.string_at(cuda.lib.cuMemAlloc_v2, 4).startswith((b"\\xcc", b"\\xa0\\x00\\x20\\xd4"))
"""
IN_A_CHILD = """
    def is_a_child_gated():
        if not (child := os.fork()):
            deadline = time.monotonic() + {deadline_s}
            while code_of(cuda.alloc, 400 * GIB) != 2 and time.monotonic() < deadline:
                time.sleep(0.02)
            os._exit(code_of(cuda.alloc, 400 * GIB))
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 2
    is_a_child_gated()
"""
# Changes a byte that is never run, as a patcher that we have no name for would change several.
PATCH_BY_HAND = """
    with open("/proc/self/mem", "r+b", buffering=0) as memory:
        memory.seek(ctypes.cast(cuda.lib.cuMemMap, ctypes.c_void_p).value + 4)
        memory.write(b"\\x00")
"""
AS_WITH_NO_DAEMON = {"ucx": [0, sorted(PATCHED_BY_UCX)], "aimdo": [0, sorted(PATCHED_BY_AIMDO)]}
SMALL_AND_HUGE = "[code_of(call, size) for call in (cuda.alloc, cuda.alloc_async) for size in (MIB, 400 * GIB)]"
GATED = [NOT_INITIALISED, OUT_OF_MEMORY] * 2
UNGATED = [NOT_INITIALISED] * 4

pytestmark = [
    pytest.mark.optional,
    pytest.mark.skipif(
        not (LIBRARY and UCX.exists() and AIMDO.exists()), reason="`make test` could not fetch libcuda, UCX or aimdo"
    ),
]


def make_libcuda(folder, shape):
    """Copy NVIDIA's library, or build one of the shapes in no_stubs.S in front of it."""
    path = folder / "libcuda.so.1"
    if shape == "NVIDIA":
        return str(shutil.copyfile(LIBRARY, path))
    nvidias = folder / "libnvidias.so"
    compiler = ["gcc", "-shared", "-fPIC"]
    subprocess.run([*compiler, "-xc", "/dev/null", "-o", nvidias], check=True)  # the real one is named libcuda inside
    sources = [Path(__file__).with_name(name) for name in ("no_stubs.S", "no_stubs.c")]
    linking = ["-Wl,-soname,libcuda.so.1,--no-as-needed", nvidias]
    subprocess.run([*compiler, f"-D{shape}", *sources, *linking, "-o", path], check=True)
    nvidias.unlink()
    nvidias.symlink_to(LIBRARY)
    return str(path)


def start_job(rig, libcuda):
    # With the registration cache required, UCX fails where it would otherwise go on slower, in silence.
    env = {"LD_LIBRARY_PATH": f"{rig.folder}:{UCX}", "UCX_MODULE_DIR": str(UCX / "ucx"), "UCX_RCACHE_ENABLE": "y"}
    job = rig.worker(gpu=False, env=env | {"UCX_LOG_FILE": "stderr"})
    job.run(JOB.format(libcuda=libcuda))
    return job


def start_patcher(rig, libcuda, name):
    job = start_job(rig, libcuda)
    assert job.run(f"patchers.start_{name}()") == AS_WITH_NO_DAEMON[name]
    return job


def await_ungated(rig, jobs):
    expected = f"Not gated: PID {', '.join(map(str, sorted(job.pid for job in jobs)))}."
    wait_for(lambda: rig.status()["missing"].get("functions", "").startswith(expected), expected)
    return expected


@pytest.mark.parametrize("shape", ["NVIDIA", "LATE_FRAME"])
def test_ucx_and_aimdo_each_keeps_its_hooks_and_the_gate_still_refuses(rig, shape):
    libcuda = make_libcuda(rig.folder, shape)
    jobs = [start_patcher(rig, libcuda, name) for name in AS_WITH_NO_DAEMON]
    assert [job.run(SMALL_AND_HUGE) for job in jobs] == [UNGATED] * 2
    rig.start(f"--libcuda={libcuda}", config=NO_EVIDENCE)
    jobs += [start_patcher(rig, libcuda, name) for name in AS_WITH_NO_DAEMON]
    both = start_patcher(rig, libcuda, "ucx")
    jobs.append(both)
    assert both.run("patchers.start_aimdo()")[0] == 0
    for job in jobs:
        assert job.run(SMALL_AND_HUGE) == GATED
        assert rig.process(job.pid)["calls"]["calls"] == 4
    assert "functions" not in rig.status()["missing"]
    rig.stop()
    assert [job.run(SMALL_AND_HUGE) for job in jobs] == [UNGATED] * 5


def test_with_no_stubs_patchers_are_left_whole_and_named_and_all_others_are_gated(rig):
    libcuda = make_libcuda(rig.folder, "EARLY_FRAME")
    patchers = [start_patcher(rig, libcuda, name) for name in AS_WITH_NO_DAEMON]
    unknown = start_job(rig, libcuda)
    patchers.append(unknown)
    unknown.run(PATCH_BY_HAND)
    earlier = start_job(rig, libcuda)
    rig.start(f"--libcuda={libcuda}", config=NO_EVIDENCE)
    for name, expected in AS_WITH_NO_DAEMON.items():
        job = start_job(rig, libcuda)
        patchers.append(job)
        wait_for(lambda job=job: job.run(SMALL_AND_HUGE) == GATED, "the gate")
        job.run(f"patchers.load_{name}()")
        wait_for(lambda job=job: not job.run("has_breakpoint()"), "the probes to go")
        assert job.run(f"patchers.start_{name}()") == expected

    assert earlier.run(SMALL_AND_HUGE) == GATED
    assert earlier.run(IN_A_CHILD.format(deadline_s=DEADLINE_S / 2))
    for job in patchers:
        assert job.run(SMALL_AND_HUGE) == UNGATED
        assert job.run("code_of(cuda.create, 400 * GIB)") == OUT_OF_MEMORY
    # Its frees are not seen, so it would only ever grow.
    assert unknown.run("code_of(cuda.get, 'cuMemHostAlloc', 400 * GIB, 0)") == NOT_INITIALISED
    expected = await_ungated(rig, patchers)
    leave_out_trials(rig)
    for command in ("status", "doctor"):
        said = " ".join(rig.cli(command).stdout.split())
        assert expected in said and "cuMemAlloc_v2" in said and "probes.spare_ucx" in said, said

    patchers.remove(unknown)
    unknown.process.kill()
    await_ungated(rig, patchers)
    rig.stop()
    assert [job.run(SMALL_AND_HUGE) for job in (earlier, *patchers)] == [UNGATED] * 5


def test_probes_on_the_exports_themselves_do_break_ucx(rig):
    libcuda = make_libcuda(rig.folder, "EARLY_FRAME")
    rig.start(f"--libcuda={libcuda}", config="probes.spare_ucx = false")
    job = start_job(rig, libcuda)
    assert job.run("patchers.start_ucx()")[0] != 0
    assert job.run(SMALL_AND_HUGE) == GATED


def test_a_32_bit_libcuda_is_passed_over_and_a_stray_file_hides_no_other_finding(rig):
    folders = [rig.folder / name for name in ("i386", "stray", "no_stubs")]
    for folder in folders:
        folder.mkdir()
    # The start of an ELF header for i386, since the guests have no compiler for it.
    (folders[0] / "libcuda.so.1").write_bytes(struct.pack("<7s9xHH", b"\x7fELF\1\1\1", 3, 3).ljust(4096, b"\0"))
    (folders[1] / "libcuda.so.1").write_text("not a library" * 9)
    make_libcuda(folders[2], "EARLY_FRAME")
    search = {"LD_LIBRARY_PATH": ":".join(map(str, folders))}

    doctor = rig.spawn(
        [sys.executable, "-m", "watchdogd", "doctor", *rig.folders, "--json"], search, stdout=subprocess.PIPE
    )
    checks = json.load(doctor.stdout)["checks"]
    detail = next(check["detail"] for check in checks if check["name"] == "libraries")
    assert "i386" not in detail
    assert f"Cannot probe {folders[1]}" in detail
    assert f"In {folders[2]}/libcuda.so.1, a process that loads UCX" in detail
    rig.start(env=search)
    rig.logged(f"Cannot probe {folders[1]}")
    rig.stop()
    assert "i386" not in rig.log
