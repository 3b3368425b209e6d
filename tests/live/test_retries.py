"""Refusals as a caching allocator meets them, played on the simulated GPU. tests/real has torch's own."""

import pytest

from tests.live.rig import wait_for
from watchdogd.base.units import GIB, MIB

CONFIG = 'gate.process_limit = "3GiB"\n'
ALLOCATOR = """
    def pieces(count):
        '''All or nothing, as expandable segments take them.'''
        handles = []
        try:
            while len(handles) < count:
                handles.append(cuda.create(20 * MIB))
        except CudaError as error:
            for handle in handles:
                cuda.release(handle)
            return error.code
        cuda.map(cuda.reserve(20 * MIB), 20 * MIB, handles[0])
        return 0

    cache = cuda.alloc(2 * GIB)
"""


@pytest.fixture
def worker(rig):
    rig.start(config=CONFIG)
    worker = rig.worker()
    worker.run(ALLOCATOR)
    return worker


@pytest.mark.parametrize("request_", ["code_of(cuda.alloc, 2 * GIB)", "pieces(100)"])
def test_a_retry_that_succeeds_is_counted_and_raises_nothing(rig, worker, request_):
    assert worker.run(f"{request_}, cuda.free(cache), {request_}") == [2, None, 0]
    wait_for(lambda: rig.status()["gate"]["recovered"] == 1, "the count")
    rig.stop()
    assert not rig.incidents()
    assert "refused" not in rig.log


def test_a_retry_that_fails_too_makes_one_incident_of_one_request(rig, worker):
    assert worker.run("pieces(1000), cuda.free(cache), pieces(1000)") == [2, None, 2]
    incident = rig.incident("refused", worker.pid, "CUDA_ERROR_OUT_OF_MEMORY")
    assert (incident.count, incident.details["call_bytes"], incident.details["size_is_exact"]) == (1, 20 * MIB, False)
    assert 3 * GIB < incident.details["size_bytes"] <= 3 * GIB + 20 * MIB
    assert "at least" in incident.summary
    assert rig.status()["gate"]["recovered"] == 0


def test_a_smaller_call_that_fits_does_not_excuse_the_refusal(rig, worker):
    assert worker.run("code_of(cuda.alloc, 2 * GIB), code_of(cuda.alloc, MIB)") == [2, 0]
    assert rig.incident("refused", worker.pid).details["size_bytes"] == 2 * GIB


def test_falling_back_to_managed_memory_does_not_excuse_the_refusal(rig, worker):
    assert worker.run("code_of(cuda.alloc, 2 * GIB), code_of(cuda.managed, 2 * GIB)") == [2, 0]
    assert rig.incident("refused", worker.pid).details["size_bytes"] == 2 * GIB


def test_a_job_that_lives_on_retries_never_raises_an_incident(rig, worker):
    for _ in range(10):  # each answer has one deadline, which 500 holds pass on a busy host
        worker.run("""
            for _ in range(50):
                assert code_of(cuda.alloc, 2 * GIB) == 2
                cuda.free(cache)
                cache = cuda.alloc(2 * GIB)
        """)
    wait_for(lambda: rig.status()["gate"]["recovered"] == 500, "the count")
    rig.stop()
    assert not rig.incidents()


def test_the_shim_gives_the_stack_that_could_not_be_read_in_time(rig):
    rig.start(config=CONFIG + 'gate.stack_deadline = "1ms"')
    worker = rig.worker()
    worker.run("import worker_shim; worker_shim.arm(); cache = cuda.alloc(GIB)")
    wait_for(lambda: rig.process(worker.pid).get("shim"))
    path = worker.start("code_of(cuda.alloc, 4 * GIB), cuda.free(cache), code_of(cuda.alloc, 4 * GIB), time.sleep(600)")
    assert str(path) in rig.artefact(rig.incident("refused", worker.pid), "stacks.txt").read_text()


def test_a_job_that_exits_on_the_error_still_has_its_line_named(rig, worker):
    path = worker.start("code_of(lambda: cuda.alloc(2 * GIB)); os._exit(1)")
    assert rig.incident("refused", worker.pid).line.file == str(path)


def test_a_refusal_that_awaits_a_retry_is_filed_when_the_daemon_stops(rig, worker):
    assert worker.run("code_of(cuda.alloc, 2 * GIB)") == 2
    rig.stop()
    assert [(incident.kind, bool(incident.action)) for incident in rig.incidents()] == [("refused", True)]
    assert "refused: " in rig.log


@pytest.mark.parametrize(("library", "errors"), [("libc10_cuda.so", 1), ("libother.so", 2)])
def test_two_calls_with_no_free_between_are_one_error_only_in_torch(rig, worker, library, errors):
    worker.run(f"""
        import mmap
        with open({str(rig.write(library, "a stand-in"))!r}) as file:
            library = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)

        def ask_twice(size):
            return [code_of(cuda.alloc, size) for _ in range(2)]
    """)
    worker.run("ask_twice(4 * GIB)")
    worker.run("for _ in range(100): ask_twice(5 * GIB)")
    expected = {4 * GIB: errors, 5 * GIB: 100 * errors}
    wait_for(lambda: {each.details["size_bytes"]: each.count for each in rig.incidents()} == expected, "the counts")
    rig.stop()
    assert {each.details["size_bytes"]: each.count for each in rig.incidents()} == expected
