"""Prints what becomes of a UCX job when probes are put on the very exports that it has patched."""

from tests.live.rig import Rig
from tests.live.test_ucx import make_libcuda, start_job

FIRST_BYTES = "ctypes.string_at(cuda.lib.cuMemAlloc_v2, 16).hex()"

with Rig() as rig:
    libcuda = make_libcuda(rig.folder, "EARLY_FRAME")
    job = start_job(rig, libcuda)
    job.run("patchers.start_ucx()")
    patch = job.run(FIRST_BYTES)
    rig.start(f"--libcuda={libcuda}", config="probes.spare_ucx = false")
    try:
        step = "attach"
        code = job.run("code_of(cuda.alloc, 400 * GIB)")
        step = "detach"
        rig.stop()
        job.run("code_of(cuda.alloc, MIB)")
        whole = job.run(FIRST_BYTES) == patch
        print("outcome", "spoilt the patch" if not whole else "gated" if code == 2 else "passed the gate")
    except AssertionError:
        print("outcome", f"crashed after {step}" if job.process.wait() < 0 else "error")
