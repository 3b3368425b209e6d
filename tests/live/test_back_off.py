"""A program that backs off and succeeds pages nobody, and one that fails still does. The GPU is simulated."""

import time

import pytest

from tests.live.altered import replace
from tests.live.rig import wait_for
from watchdogd.daemon.gate import back_off
from watchdogd.daemon.incidents.collect import stacks

# As JAX does.
SHRINK = """
    size = 128 * GIB
    while code_of(cuda.alloc, size):
        size = size * 9 // 10
        time.sleep(0.3)
"""
# As a batch-size finder does over torch, which asks twice. Each try gets some of its memory first.
START_AGAIN = """
    def step(batch):
        activations = cuda.alloc(batch * GIB // 8)
        try:
            gradients = code_of(cuda.alloc, batch * GIB) and code_of(cuda.alloc, batch * GIB)
        finally:
            cuda.free(activations)
        return not gradients

    batch = 400
    while not step(batch):
        batch //= 2
"""


@pytest.fixture
def hooked(rig):
    """A daemon with a 60 GiB limit, and a file that its hook makes."""
    hooked = rig.folder / "hooked"
    config = f'hook.command = ["/bin/touch", "{hooked}"]'
    rig.start("--process-limit=60G", config=config, prefix=rig.with_figures(back_off, RUNS_ON_FOR_S=3))
    return hooked


@pytest.mark.parametrize(("search", "ending"), [(SHRINK, "os._exit(0)"), (START_AGAIN, "")], ids=["exits", "runs on"])
def test_a_search_that_succeeds_leaves_one_quiet_record(rig, hooked, search, ending):
    worker = rig.worker()
    worker.run(search)
    if ending:
        worker.start(ending)
    incident = rig.incident("refused", worker.pid, "backed off")
    assert incident.details["backed_off"] and rig.status()["incident_counts"] == {}
    summary = rig.cli("summary").stdout
    assert "backed off" in summary and "should have run on" not in summary
    rig.stop()
    assert len(rig.incidents()) == 1 and " refused: " not in rig.log and not hooked.exists()


def take_long_over_the_second_stack():
    def python_stacks(*arguments):
        time.sleep(next(delays_s, 0))
        return real_python_stacks(*arguments)

    delays_s = iter([0, 2.5])  # longer than a program is given for its next try
    real_python_stacks = replace(stacks, "python_stacks", python_stacks)


ONE_THREAD = "[code_of(cuda.alloc, size * GIB) for size in (90, 80, 50)]; os._exit(0)"
# The first thread cannot go on while the second is held, as under a profiler that stops them together.
TWO_THREADS = """
    def search(meanwhile):
        code_of(cuda.alloc, 90 * GIB)
        meanwhile()
        cuda.alloc(GIB)

    second = threading.Thread(target=search, args=[lambda: None])
    search(lambda: second.start() or second.join())
    os._exit(0)
"""


@pytest.mark.parametrize("search", [ONE_THREAD, TWO_THREADS], ids=["one thread", "two threads"])
def test_the_time_for_which_the_daemon_holds_a_search_does_not_count_against_it(rig, search):
    slow = rig.altered(take_long_over_the_second_stack)
    rig.start("--process-limit=60G", config="gate.stack_deadline = '30s'", prefix=slow)
    rig.worker().start(search)
    rig.incident("refused", action="backed off")
    assert rig.status()["incident_counts"] == {}


@pytest.mark.parametrize(
    "failure",
    [
        "[code_of(cuda.alloc, size * GIB) for size in (90, 80, 70)]",
        "code_of(cuda.alloc, 90 * GIB); cuda.alloc(GIB); os._exit(1)",
        "code_of(cuda.alloc, 90 * GIB); cuda.alloc(GIB); time.sleep(4); os._exit(1)",
        "code_of(cuda.alloc, 90 * GIB); cuda.alloc(GIB); time.sleep(4); ctypes.CDLL(None).prctl(4, 0); os.abort()",
        "while code_of(cuda.alloc, 90 * GIB): time.sleep(0.1)",
    ],
    ids=["gives up", "fails after a checkpoint", "fails after a long one", "aborts", "never asks for less"],
)
def test_a_program_that_does_not_get_over_its_refusal_is_reported_once(rig, hooked, failure):
    worker = rig.worker()
    worker.start(failure)
    wait_for(hooked.exists, "the hook")
    assert rig.incident("refused", worker.pid, "was refused") and len(rig.incidents()) == 1
    assert rig.status()["incident_counts"] == {"refused": 1}
    wait_for(lambda: " refused: " in rig.log, "the alert")


def test_a_program_that_backs_off_and_then_runs_out_elsewhere_is_reported_at_the_later_line(rig, hooked):
    worker = rig.worker()
    worker.start("""
        def try_algorithms():
            cuda.lib.cuMemAlloc_v2(ctypes.byref(ctypes.c_uint64()), 90 * GIB)
            cuda.alloc(50 * GIB)

        def backward():
            os._exit(cuda.lib.cuMemAlloc_v2(ctypes.byref(ctypes.c_uint64()), 20 * GIB))

        try_algorithms()
        backward()
    """)
    wait_for(hooked.exists, "the hook")
    rig.stop()
    later, first = rig.incidents()
    assert first.details["backed_off"] and "backed_off" not in later.details
    assert (first.line.function, later.line.function) == ("try_algorithms", "backward")
    assert rig.log.count(" refused: ") == 1
