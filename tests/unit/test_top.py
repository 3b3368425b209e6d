"""`top`'s frames and job list, over a made-up status."""

import pytest
from rich.cells import cell_len

from tests.unit import statuses
from watchdogd.base.units import GIB
from watchdogd.commands.top.jobs import JobList
from watchdogd.commands.top.view import Messages, frame
from watchdogd.evidence.incidents import Incident
from watchdogd.evidence.samples import PARTS

HOSTILE = "\x1b]0;owned\x07\x1b[2J\u202e[red]\n漢字漢字漢字漢字漢字"


def job(pid, name, gib, growth=0, left_s=None, members=None):
    own = {"pid": pid, "name": name, "title": name, "gpu_bytes": gib * GIB, "host_bytes": gib * GIB}
    return statuses.job(
        **own, user=name, growth_bytes_per_s=growth, seconds_to_exhaustion=left_s, members=members or [own]
    )


def status(*jobs, model="unified", devices=0):
    host = {"total_bytes": 110 * GIB, "available_bytes": 20 * GIB, "reserve_bytes": GIB, "warn_bytes": 7 * GIB}
    host |= {"memory_model": model, "stall_share": 0.3, "breakdown": dict.fromkeys(PARTS, 10 * GIB)}
    gpus = [statuses.device(index=index, name="H100", total_bytes=80 * GIB, used_bytes=GIB) for index in range(devices)]
    return statuses.status(host, devices=gpus, jobs=list(jobs), missing={"psi": "Boot with psi=1."})


def screen(state, jobs=None, incidents=(), size=(80, 24), **messages):
    """Draw a frame, and return its lines as plain text."""
    jobs = jobs or JobList("ram")
    jobs.update(state)
    lines = []
    for spans in frame(state, jobs, incidents, size, Messages(**messages)):
        lines.append("".join(span.text for span in spans))
    return lines


@pytest.mark.parametrize(("used_gib", "leads"), [(79, True), (40, False)])
def test_the_first_line_is_of_the_memory_that_is_scarce(used_gib, leads):
    state = status(job(7, "train", used_gib) | {"gpus": [{"index": 3}]}, model="discrete", devices=8)
    state["nvml"]["devices"][3] |= {"used_bytes": used_gib * GIB, "growing_job": 7, "seconds_to_exhaustion": 4}
    lines = screen(state, size=(100, 30))
    assert lines[0].startswith("GPU 3 (H100) has 1.0 GiB of 80.0 GiB free. Job 7 fills it" if leads else "20.0 GiB of")
    assert sum(" of 80.0 GiB used" in line for line in lines) == 8
    (row,) = (line.split() for line in lines if line.startswith(">"))
    assert (row[7], row[-2:]) == ("3", ["4", "s"])


def test_80_columns_hold_the_largest_figures_and_every_part_of_ram():
    lines = screen(status(job(4194304, "VLLM::EngineCore", 1000, -1000 << 20, 7000)))
    row = "> 4194304 + VLLM::EngineCore VLLM::E~ 1000.0 GiB 1000.0 GiB -1000.0 MiB/s 117 min"
    assert row.replace(" ", "") in [line.replace(" ", "") for line in lines]
    assert len(set(lines[1].strip("[]"))) == len(PARTS) == "".join(lines[2:6]).count("10.0 GiB")


@pytest.mark.parametrize("size", [(80, 24), (200, 60), (40, 12), (20, 5), (1, 1)])
def test_hostile_text_stays_text_and_within_the_screen(size):
    state = status(*(job(pid, HOSTILE, pid, left_s=5) for pid in range(1, 50)), model="discrete", devices=8)
    incident = Incident(id="1", kind="refused", pid=1, uid=0, time=0, summary=HOSTILE * 9)
    lines = screen(state, incidents=[incident] * 8, size=size, problem=HOSTILE, notice=HOSTILE)
    assert len(lines) == size[1]
    assert all(line.isprintable() and cell_len(line) <= size[0] for line in lines)
    assert size[1] < 5 or any(line.startswith(">") for line in lines)


@pytest.mark.parametrize(
    ("order", "pids"), [("ram", [2, 3, 1]), ("growth", [1, 3, 2]), ("left", [3, 1, 2]), ("name", [3, 2, 1])]
)
def test_jobs_are_sorted_by_the_marked_column(order, pids):
    jobs = JobList(order)
    lines = screen(status(job(1, "c", 1, 9 * GIB, 60), job(2, "B", 9), job(3, "a", 5, GIB, 10)), jobs)
    assert [row.pid for row in jobs.rows] == pids
    assert any(f"[{order.upper()}]" in line for line in lines)


def test_the_cursor_follows_its_job_and_a_snapshot_goes_to_the_largest_process():
    members = [job(5, "torchrun", 0), job(6, "rank0", 2), job(7, "rank1", 3)]
    jobs = JobList("ram")
    jobs.update(status(job(1, "a", 9), job(5, "torchrun", 5, members=members)))
    jobs.move(1)
    jobs.toggle()
    jobs.update(status(job(1, "a", 1), job(5, "torchrun", 5, members=members)))
    assert [row.pid for row in jobs.rows] == [5, 7, 6, 5, 1] and jobs.snapshot_target() == 7
    jobs.move(2)
    assert jobs.snapshot_target() == 6
    jobs.update(status())
    assert jobs.snapshot_target() is None


def test_an_idle_job_stands_out_from_a_busy_one_and_a_wide_screen_has_their_ages():
    times = {"age_s": 3 * 86400, "idle_s": 0}
    state = status(job(1, "kernel", 60) | times | {"idle_s": 5 * 3600}, job(2, "train", 50) | times)
    for width in (80, 120):
        idle, busy = (line for line in screen(state, size=(width, 24)) if " + " in line)
        assert "idle 5 h" in idle and "flat" in busy and (" 3 d " in busy) == (width > 80)


def test_a_long_list_scrolls_to_the_cursor():
    jobs = JobList("pid")
    state = status(*(job(pid, f"job{pid}", 1) for pid in range(1, 101)))
    jobs.update(state)
    jobs.move(1000)
    lines = screen(state, jobs)
    assert any(line.startswith(">    100 + job100") for line in lines) and lines[-1].endswith("-100/100")


def test_problems_are_told_in_words_and_take_two_lines_at_most():
    state = status()
    state["missing"] = {"oom": "The OOM killer could end it. Run it as the service.", "psi": "Stalls go unseen."}
    shown = " ".join(" ".join(screen(state)).split())
    assert "could end it. Run it as the service. Stalls go unseen. See `gpu-watchdogd status`." in shown
    state["missing"] |= {str(number): "Much is lost." for number in range(30)}
    _, last = (line for line in screen(state) if "Much is" in line)
    assert last.endswith("... See `gpu-watchdogd status`.")


@pytest.mark.parametrize(("withheld", "shown"), [("", "None."), ("Run as root.", "Run as root.")])
def test_no_incidents_are_none_unless_some_are_withheld(withheld, shown):
    assert screen(status(), withheld=withheld)[-3:-1] == ["RECENT INCIDENTS", shown]


def test_a_protected_job_is_marked():
    state = status(job(7, "serve", 2), job(8, "train", 1))
    assert not any("protected" in line for line in screen(state))
    for pid, protected in ((7, True), (8, False)):
        state["processes"].append(statuses.process(pid=pid, job=pid, protected=protected))
    text = "\n".join(screen(state))
    assert "NAME *protected" in text
    assert "+*serve" in text
    assert "+ train" in text
