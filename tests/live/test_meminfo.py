"""A GPU process finds its room in /proc/meminfo, under `exec` and with the shim. The GPU is simulated."""

import signal
import subprocess

import psutil
import pytest

from tests.live.programs import program, under_exec
from tests.live.rig import SPARK_BYTES
from watchdogd import MEMINFO_LIBRARY
from watchdogd.base.units import GIB, MIB

REAL_TOTAL = psutil.virtual_memory().total
READERS = """
    import psutil

    def figures(text):
        kib = {line.split(":")[0]: int(line.split()[1]) for line in text.splitlines()}
        return kib["MemAvailable"] * 1024, kib["MemTotal"] * 1024

    def by_fopen():
        libc = ctypes.CDLL(None)
        libc.fopen.restype = ctypes.c_void_p
        file = ctypes.c_void_p(libc.fopen(b"/proc/meminfo", b"r"))
        text = ctypes.create_string_buffer(8192)
        libc.fread(text, 1, 8191, file)
        libc.fclose(file)
        return figures(text.value.decode())

    def by_open():
        with open("/proc/meminfo") as file:
            return figures(file.read())

    def by_psutil():
        return psutil.virtual_memory().available, psutil.virtual_memory().total
"""


def test_under_exec_a_gpu_process_reads_its_room_and_any_other_reads_the_hosts(rig):
    rig.start()
    job = program(rig, "serve.py", under_exec(rig, "--limit=40G"))
    job.run(READERS)
    assert job.run("cuda.alloc(10 * GIB); by_fopen(), by_open(), by_psutil()") == [[30 * GIB, 40 * GIB]] * 3
    assert job.run("figures(subprocess.getoutput('cat /proc/meminfo'))")[1] == REAL_TOTAL
    assert job.run("open('/proc/meminfo').read().count('Hugepagesize')") == 1

    made = rig.folder / "made"
    job.run(f"os.umask(0); os.close(os.open('{made}', os.O_CREAT | os.O_WRONLY, 0o640))")
    assert made.stat().st_mode & 0o777 == 0o640
    assert job.run("before = os.listdir('/proc/self/fd'); by_open(), by_fopen(); os.listdir('/proc/self/fd') == before")

    rig.daemon.send_signal(signal.SIGSTOP)
    assert job.run("by_fopen()")[1] == REAL_TOTAL
    rig.stop()
    assert job.run("by_psutil()")[1] == REAL_TOTAL


def test_the_shim_corrects_psutil_and_the_published_library_the_file_itself(rig):
    rig.simulate(host_cma=4 * GIB)
    rig.start()
    room = [95 * GIB - 192 * MIB, SPARK_BYTES]
    shimmed = rig.worker()
    shimmed.run("import worker_shim; worker_shim.arm()")
    shimmed.run(READERS)
    assert shimmed.run("by_psutil()") == room
    native = rig.worker(env={"LD_PRELOAD": str(rig.state / "libmeminfo.so")})
    native.run(READERS)
    assert native.run("by_fopen()") == room


@pytest.mark.parametrize(("model", "flags"), [("discrete", []), ("gb10", ["--no-shim"])])
def test_nothing_is_preloaded_with_a_discrete_gpu_or_with_no_shim(rig, model, flags):
    rig.simulate(model=model)
    rig.start()
    command = [*under_exec(rig), *under_exec(rig, *flags), "sh", "-c", 'echo "$LD_PRELOAD"']
    output, _ = rig.spawn(command, env={"LD_PRELOAD": "libm.so.6"}, stdout=subprocess.PIPE, text=True).communicate()
    assert output == "libm.so.6\n"


def test_a_program_that_is_built_with_address_sanitizer_still_starts_under_exec(rig):
    rig.start()
    source = rig.write(
        "asan.c", '#include <stdio.h>\n#include <stdlib.h>\nint main(void) { puts(getenv("LD_PRELOAD")); }'
    )
    subprocess.run(["gcc", "-fsanitize=address", source, "-o", rig.folder / "asan"], check=True)
    job = rig.spawn([*under_exec(rig), rig.folder / "asan"], stdout=subprocess.PIPE, text=True)
    assert (job.communicate()[0], job.returncode) == (MEMINFO_LIBRARY + "\n", 0)


def test_the_refusal_of_an_engine_that_cannot_be_reached_names_the_flag_that_would_fit(rig):
    rig.start("--process-limit=40G")
    expected = {
        "vllm": "--gpu-memory-utilization 0.95",  # of the total, which it takes from the driver
        "sglang": "--mem-fraction-static 0.34",  # of the 100 GiB in MemAvailable
        "llama-server": f"--fit-target {61 * 1024}",
        "train.py": None,
    }
    for name, flag in expected.items():
        job = program(rig, name)
        job.run("cuda.alloc(10 * GIB); code_of(cuda.alloc, 80 * GIB)")
        job.process.kill()
        incident = rig.incident("refused", job.pid)
        assert incident.details.get("would_fit") == flag
        assert (f"fits: {flag}" in incident.story()) == bool(flag)
        rig.caught_up()
