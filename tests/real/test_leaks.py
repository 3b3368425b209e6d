"""The leak watch on real torch, with each Python that it knows. The job is unmodified, and has no shim."""

import json

import pytest

from tests.real.bench import line_of
from tests.real.environments import PYTHONS, python_of
from watchdogd.base.units import GIB

LOOPS = ("losses", "running_total", "cache", "hooks", "evaluation", "traceback", "hidden_state", "concatenation")
LOOPS += ("view", "checkpoints", "gradients", "moving_average")


def leaking_lines(bench, job, request):
    pid = job.ask(request)["pid"]
    sites = json.loads(bench.cli("leaks", pid, "--for=2s", "--json", check=True).stdout)["sites"]
    return [(site["line"]["file"], site["line"]["line"]) for site in sites if site["growth_bytes_per_s"]]


@pytest.mark.parametrize("python", PYTHONS)
def test_the_allocating_line_comes_first_and_a_cured_loop_has_no_leak(bench, cache, python):
    if not python_of(cache, f"torch{python}").exists():
        pytest.skip("it needs micromamba")
    bench.start_with_room(32 * GIB)
    job = bench.job("leaks.py", environment=f"torch{python}")
    first = {name: leaking_lines(bench, job, f"{name} leaks")[:1] for name in LOOPS}
    assert first == {name: [line_of("leaks.py", f"# {name}")] for name in LOOPS}
    assert {name: leaking_lines(bench, job, f"{name} healthy") for name in LOOPS} == {name: [] for name in LOOPS}
    assert job.finish() == 0


def test_a_line_that_keeps_host_memory_comes_first_and_a_cured_loop_has_no_leak(bench):
    bench.start_with_room(32 * GIB)
    for name in ("copies_on_the_host", "arrays"):
        job = bench.job("leaks.py")  # a new one, since a leak that has been freed leaves room in the heap
        assert leaking_lines(bench, job, f"{name} leaks")[:1] == [line_of("leaks.py", f"# {name}")]
        assert leaking_lines(bench, job, f"{name} healthy") == []
        assert job.finish() == 0


def test_a_line_that_fills_jaxs_pool_is_found_although_the_pool_does_not_grow(bench):
    bench.start_with_room(32 * GIB)
    job = bench.job("jax_leaks.py", XLA_PYTHON_CLIENT_MEM_FRACTION=0.02)
    assert leaking_lines(bench, job, "leaks")[:1] == [line_of("jax_leaks.py", "# kept")]
    assert leaking_lines(bench, job, "healthy") == []
    assert job.finish() == 0


@pytest.mark.parametrize("allocator", ["expandable", "cudaMallocAsync"])
def test_the_line_is_found_under_the_other_allocators(bench, allocator):
    bench.start_with_room(32 * GIB)
    job = bench.job("leaks.py", allocator=allocator)
    assert leaking_lines(bench, job, "losses leaks")[:1] == [line_of("leaks.py", "# losses")]
    assert leaking_lines(bench, job, "losses healthy") == []


def test_a_warning_names_the_leak_of_a_job_with_no_shim_before_it_is_refused(bench):
    bench.start_with_room(2 * GIB)
    job = bench.job("leaks.py")
    pid = job.ask("checkpoints leaks")["pid"]
    warning = bench.incident("warning", pid, "Nothing has been stopped")
    assert (warning.line.file, warning.line.line) == line_of("leaks.py", "# checkpoints")
    assert "value.clone()" in warning.story() and not bench.incidents("refused")
