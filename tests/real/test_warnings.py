"""Real torch jobs that grow towards a wall. They are unmodified, have no shim, and nobody asks for a watch."""

import pytest

from tests.live.rig import wait_for
from tests.live.test_victims import follows, rss
from tests.live.test_warnings import alert, stored_leaks
from tests.real.bench import line_of
from watchdogd.base.units import GIB, MIB


def start_growing(bench, kind, step_mib):
    job = bench.job("growing.py", kind, step_mib)
    pid = job.said()["pid"]
    job.process.stdin.write(b"go\n")
    return job, pid


def assert_leads_with(bench, kind, comment):
    file, line = line_of("growing.py", comment)
    _, first_row, *_ = alert(bench, kind).split(" | ")
    assert first_row.startswith(f"leak: {file}:{line} ")


def test_a_leak_under_a_users_limit_is_warned_about_and_its_refusal_leads_with_it(bench):
    bench.start_with_room(64 * GIB, config="[[limit]]\nuser = '*'\nsize = '8GiB'")
    job, pid = start_growing(bench, "gpu", 24)
    assert job.process.wait() == 1
    assert "torch.OutOfMemoryError" in job.errors
    assert_leads_with(bench, "warning", "# on the GPU")
    assert_leads_with(bench, "refused", "# on the GPU")
    assert bench.incident("warning", pid).details["limit_bytes"] == 8 * GIB


def test_a_leak_that_takes_all_the_room_in_seconds_still_gets_its_line(bench):
    bench.start_with_room(32 * GIB)
    job, _ = start_growing(bench, "gpu", 256)
    assert job.process.wait() == 1
    assert_leads_with(bench, "warning", "# on the GPU")
    assert_leads_with(bench, "refused", "# on the GPU")


def test_the_stop_of_a_leak_in_ordinary_ram_leads_with_its_line(bench):
    if bench.on_gpu:
        pytest.skip("this scene needs a simulated host")
    bench.simulate_host(8 * GIB, 16 * GIB)
    bench.start()
    job = bench.job("growing.py", "host", 3)
    pid = job.said()["pid"]
    host = bench.status()["host"]
    bench.gpu.take(host["available_bytes"] - host["floor_bytes"] - 900 * MIB)
    with follows(bench, rss(pid)):
        job.process.stdin.write(b"go\n")
        job.process.wait()
    assert_leads_with(bench, "stopped", "# in RAM")


def test_a_cache_that_has_filled_raises_nothing_and_is_not_blamed_for_a_later_refusal(bench):
    bench.start_with_room(8 * GIB)
    job, pid = start_growing(bench, "cache", 100)
    job.said()
    wait_for(lambda: not bench.process(pid)["growth_bytes_per_s"] > MIB, "its growth to read as over")
    wait_for(lambda: not stored_leaks(bench), "whatever a watch found to be forgotten")
    assert not bench.incidents()
    assert job.finish() == 1
    refusal = bench.refusal(pid)
    assert (refusal.line.file, refusal.line.line) == line_of("growing.py", "# far too large")
    assert "leak" not in refusal.story()
