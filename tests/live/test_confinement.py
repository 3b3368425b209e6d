"""Whose code the probes change: under --only-under nobody else's, and never that of a libcuda to be skipped."""

import shutil
import threading
import time

import pytest

from tests.live.altered import replace
from tests.live.rig import wait_for
from watchdogd.base import proc
from watchdogd.base.units import MIB
from watchdogd.daemon.libraries import libraries

# Patched code is a private copy of the file's page, and a probe that was hit leaves a mapping for good.
IS_TOUCHED = """
    def is_touched():
        cuda.free(cuda.alloc(MIB))
        mappings = open("/proc/self/smaps").read().split("VmFlags")
        code = [text for text in mappings if " r-xp " in text and "libcuda.so" in text]
        copied = [text.split("Anonymous:")[1].split()[0] for text in code]
        return copied != ["0"] or any("[uprobes]" in text for text in mappings)
"""
FORK_AND_ASK = """
    def child(sizes, results):
        cuda.init()
        for size in iter(sizes.get, None):
            results.put(code_of(cuda.alloc, size))
    import multiprocessing
    context = multiprocessing.get_context("fork")
    sizes, results = context.SimpleQueue(), context.SimpleQueue()
    context.Process(target=child, args=(sizes, results), daemon=True).start()
"""


def outsider_of(rig):
    worker = rig.worker()
    worker.run(IS_TOUCHED)
    return worker


class Insider:
    """A worker whose parent is the root of the daemon's scope."""

    def __init__(self, rig):
        self.worker = rig.worker(prefix=["sh", "-c", '"$@"; true', "sh"], gpu=False)
        self.root = self.worker.process.pid

    def await_gate(self):
        self.worker.run("cuda = Cuda(); cuda.init()")
        wait_for(lambda: self.worker.run("code_of(lambda: cuda.free(cuda.alloc(400 * GIB)))") == 2, "the gate")


def as_the_systems(rig):
    """Make a prefix with which the daemon takes the simulated libcuda for the one that the host has installed."""
    folder = str(rig.simulate().libcuda.parent)
    return rig.with_figures(libraries, HOST_FOLDERS=[folder])


@pytest.mark.parametrize("named", [False, True])
def test_the_hosts_libcuda_is_probed_only_in_the_scopes_own_processes(rig, named):
    prefix = as_the_systems(rig)
    earlier = outsider_of(rig)
    insider = Insider(rig)
    flags = [f"--libcuda={rig.gpu.libcuda}"] if named else []
    rig.start(*flags, only_under=insider.root, prefix=prefix)
    insider.await_gate()
    later = outsider_of(rig)
    assert [worker.run("is_touched()") for worker in (earlier, later)] == [False, False]
    insider.worker.run(IS_TOUCHED)
    assert insider.worker.run("is_touched()")


def test_a_forked_child_and_its_threads_are_probed_too(rig):
    prefix = as_the_systems(rig)
    insider = Insider(rig)
    rig.start(only_under=insider.root, prefix=prefix)
    insider.await_gate()
    in_thread = "__import__('concurrent.futures').futures.ThreadPoolExecutor().submit(code_of, cuda.alloc, 400 * GIB)"
    assert insider.worker.run(f"{in_thread}.result()") == 2
    insider.worker.run(FORK_AND_ASK.replace("cuda.alloc, size", "lambda: cuda.free(cuda.alloc(size))"))
    wait_for(lambda: insider.worker.run("sizes.put(400 * GIB), results.get()")[1] == 2, "the child's gate")


def read_slowly(slow_pid, delay_s):
    def live_thread(pid):
        if pid == slow_pid and threading.current_thread().name == "libraries":
            time.sleep(delay_s)
        return real_live_thread(pid)

    real_live_thread = replace(proc, "live_thread", live_thread)


@pytest.mark.parametrize("delay_s", [0, 1.5], ids=["read at once", "slow to read"])
def test_a_named_copy_that_others_already_use_is_not_probed_in_them(rig, delay_s):
    outsider = outsider_of(rig)
    insider = Insider(rig)
    prefix = rig.altered(read_slowly, outsider.pid, delay_s)
    rig.start(f"--libcuda={rig.gpu.libcuda}", only_under=insider.root, prefix=prefix)
    insider.await_gate()
    assert not outsider.run("is_touched()")


def test_a_private_copy_that_an_outsider_loads_later_is_given_up_with_no_gap_for_the_scope(rig):
    insider = Insider(rig)
    rig.start(only_under=insider.root)
    insider.await_gate()
    insider.worker.run(FORK_AND_ASK)
    assert insider.worker.run("sizes.put(400 * GIB), results.get()")[1] == 2
    outsider = rig.worker()

    def calls_seen():
        outsider.run("cuda.free(cuda.alloc(MIB))")
        return rig.process(outsider.pid).get("calls", {}).get("calls")

    wait_for(lambda: calls_seen() == calls_seen(), "the outsider's probes to go")
    assert insider.worker.run("code_of(cuda.alloc, 400 * GIB)") == 2
    assert insider.worker.run("sizes.put(400 * GIB), results.get()")[1] == 2


def test_a_driver_installed_off_the_usual_paths_is_not_probed_in_others_either(rig):
    library = rig.simulate().libcuda
    library.symlink_to(library.rename(library.with_name("libcuda.so.580.95.05")))
    insider = Insider(rig)
    rig.start(only_under=insider.root)
    insider.await_gate()
    assert not outsider_of(rig).run("is_touched()")


def test_a_skipped_copy_is_never_probed_while_the_usual_one_is(rig):
    folder = rig.folder / "unprobed"
    folder.mkdir()
    copy = shutil.copy(rig.simulate().libcuda, folder)
    rig.start(config=f"probes.skip_libcuda = [{copy!r}]")
    exempt = rig.worker(env={"LD_LIBRARY_PATH": str(folder)})
    usual = rig.worker()
    exempt.run("cuda.alloc(64 * MIB)")
    wait_for(lambda: rig.process(exempt.pid).get("gpu_bytes") == 64 * MIB, "NVML's figure")
    for worker in (exempt, usual):
        worker.run(IS_TOUCHED)
    assert [worker.run("is_touched()") for worker in (exempt, usual)] == [False, True]
