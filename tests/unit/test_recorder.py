"""The recorder's files: their framing, their bound, and reading them back."""

import csv
import io
import json
import os
import random
import shutil
import struct
import tracemalloc
import zlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.unit.recorded import BOOTS, EPOCH, sample
from watchdogd.base.units import GIB, KIB, MIB
from watchdogd.base.users import user_name
from watchdogd.commands import main
from watchdogd.commands.render import clock
from watchdogd.daemon.blackbox.recorder import WEEK_S, Recorder
from watchdogd.evidence import history, samples
from watchdogd.evidence.samples import Call

SERIES = st.lists(
    st.builds(sample, st.integers(0, 10**6), st.integers(0, 60 * GIB), st.just([(7, "x", GIB, 0)])), max_size=6
)


def disk_use(state):
    return sum(path.stat().st_blocks * 512 for path in history.history_dir(state).iterdir())


def busy_sample(uptime_s, rng, processes):
    """Every figure differs from record to record, which is the worst for compression."""
    sizes = [rng.randrange(GIB) for _ in range(processes)]
    jobs = [(20000 + 37 * n, f"VLLM::Worker_TP{n}", size, rng.randrange(GIB)) for n, size in enumerate(sizes)]
    result = sample(uptime_s, rng.randrange(GIB), jobs, stall_share=rng.random(), temperature_c=61.3)
    result.parts = tuple(rng.randrange(10 * GIB) for _ in result.parts)
    result.calls = [Call(uptime_s - rng.random(), 20000, rng.randrange(GIB), GIB, rng.randrange(GIB), False)]
    return result


def record_calm(state, max_bytes, span_s, processes):
    recorder = Recorder(state, BOOTS[0], max_bytes)
    rng = random.Random(1)
    now = 0.0
    while now < span_s:
        recorder.write([busy_sample(now, rng, processes)], sync=False)
        now += recorder.calm_every_s + 0.001
    recorder.close()
    return recorder


@given(SERIES, st.data())
def test_a_torn_record_costs_only_itself(series, data):
    records = list(map(samples.encode, [*series, sample(1)]))
    torn = data.draw(st.integers(0, len(series)))
    records[torn] = records[torn][: data.draw(st.integers(0, len(records[torn]) - 1))]
    content = b"".join(records) + bytes(data.draw(st.sampled_from([0, 4096])))
    expected = [s for index, s in enumerate([*series, sample(1)]) if index != torn]
    found = list(samples.decode(content))
    # Zeros after the tear may happen to be the bytes that were lost.
    assert found in (expected, [*series, sample(1)])
    assert samples.decode_last(content) == (found[-1] if found else None)


@given(SERIES.filter(len), st.data())
def test_a_corrupt_record_costs_only_itself(series, data):
    records = [bytearray(samples.encode(s)) for s in series]
    hit = data.draw(st.integers(0, len(series) - 1))
    records[hit][data.draw(st.integers(0, len(records[hit]) - 1))] ^= data.draw(st.integers(1, 255))
    assert list(samples.decode(b"".join(records))) == series[:hit] + series[hit + 1 :]


@given(st.binary(max_size=200), st.booleans())
def test_garbage_with_a_good_checksum_is_skipped(body, deflated):
    body = zlib.compress(body)[2:-4] if deflated else body
    garbage = b"\xffGW\n" + struct.pack("<II", len(body), zlib.crc32(body)) + body
    content = garbage + samples.encode(sample(1)) + garbage
    assert list(samples.decode(content)) == [sample(1)] == [samples.decode_last(content)]


def test_a_week_of_eight_busy_processes_fits_in_the_default_size(tmp_path):
    recorder = record_calm(tmp_path, 100 * MIB, WEEK_S, processes=8)
    print(f"A week takes {disk_use(tmp_path) / MIB:.1f} MiB.")
    assert recorder.calm_every_s == 10
    assert disk_use(tmp_path) < 80 * MIB
    assert next(history.read(tmp_path)).uptime_s == 0

    tracemalloc.start()
    count = sum(1 for _ in history.read(tmp_path, EPOCH + WEEK_S / 2, EPOCH + WEEK_S / 2 + 6 * 3600))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == pytest.approx(6 * 360, abs=1)
    assert peak < 4 * MIB


def test_with_many_processes_records_are_fewer_so_that_a_week_fits(tmp_path):
    recorder = record_calm(tmp_path, 100 * MIB, 3600, processes=100)
    assert 10 < recorder.calm_every_s < 60
    assert disk_use(tmp_path) * WEEK_S / 3600 < 80 * MIB


def test_long_danger_stays_in_bounds_and_leaves_the_slow_series(tmp_path):
    recorder = Recorder(tmp_path, BOOTS[0], 512 * KIB)
    for step in range(10000):
        recorder.write([sample(step / 5, danger=True)], sync=False)
    times = [s.uptime_s for s in history.read(tmp_path)]
    assert disk_use(tmp_path) <= 512 * KIB
    assert times == sorted(set(times))
    assert times[0] == 0
    assert len(times) < 2000
    assert times[-300:] == [step / 5 for step in range(9700, 10000)]


def test_the_oldest_go_first_across_boots(tmp_path):
    for boot_id in BOOTS:
        recorder = Recorder(tmp_path, boot_id, 128 * KIB)
        recorder.write([sample(60 * step) for step in range(700)], sync=True)
    assert disk_use(tmp_path) <= 128 * KIB
    assert [boot.id for boot in history.boots(tmp_path)] == BOOTS[1:]


def test_restarts_share_a_file_and_a_torn_tail_hides_nothing_after_it(tmp_path):
    for uptime_s in range(20):
        Recorder(tmp_path, BOOTS[0], MIB).write([sample(uptime_s, event="start")], sync=True)
        (path,) = history.history_dir(tmp_path).iterdir()
        with path.open("ab") as file:
            file.write(samples.encode(sample(99))[:-3])
    assert [s.uptime_s for s in history.read(tmp_path)] == list(range(20))


def test_a_clock_jump_loses_nothing_and_keeps_the_order(tmp_path):
    offsets = [0, 0, -86400, -86400, 86400, 86400, 0]
    series = [sample(60 * step, time=EPOCH + 60 * step + offset) for step, offset in enumerate(offsets)]
    Recorder(tmp_path, BOOTS[0], MIB).write(series, sync=True)
    assert list(history.read(tmp_path)) == series
    assert list(history.read(tmp_path, EPOCH, EPOCH + 3600)) == [*series[:2], series[-1]]
    assert list(history.read_end(tmp_path, history.boots(tmp_path)[0], 130)) == series[-3:]


def test_recording_goes_on_after_its_folder_is_deleted(tmp_path):
    recorder = Recorder(tmp_path, BOOTS[0], MIB)
    recorder.write([sample(0)], sync=True)
    shutil.rmtree(history.history_dir(tmp_path))
    recorder.write([sample(60)], sync=True)
    assert list(history.read(tmp_path)) == [sample(60)]


@pytest.fixture
def printed(tmp_path, capsys):
    def printed(*words):
        assert main(["history", f"--state-dir={tmp_path}", f"--config={os.devnull}", "--since=2020-01-01", *words]) == 0
        return capsys.readouterr()

    return printed


def test_history_keeps_names_as_text(tmp_path, printed):
    names = ["=cmd|'/c calc'!A1", "\x1b[2Jred", 'a,"b"\nc', " @sum(1)"]
    Recorder(tmp_path, BOOTS[0], MIB).write([sample(0, jobs=[(n + 5, s, GIB, 0) for n, s in enumerate(names)])], True)
    cells = [row["name"] for row in csv.DictReader(io.StringIO(printed("--csv").out))]
    assert cells == ["'=cmd|'/c calc'!A1", "\\x1b[2Jred", 'a,"b"\\nc', "' @sum(1)"]
    assert f"\\x1b[2Jred (6, {user_name(1000)}) 1.0 GiB" in printed().out
    (record,) = json.loads(printed("--json", "--pid=7").out)
    assert [(p["name"], p["gpu_bytes"]) for p in record["processes"]] == [(names[2], GIB)]


def test_history_says_when_there_is_nothing_or_another_format(tmp_path, printed):
    assert json.loads(printed("--json").out) == []
    history.history_dir(tmp_path).mkdir()
    (history.history_dir(tmp_path) / f"000001-{BOOTS[0]}-slow-000000.v2").write_bytes(samples.encode(sample(0)))
    out, err = printed()
    assert not out
    assert "another format" in err
    assert "No records" in err


def half_an_hour(folder):
    """A dip of the host's at 700 s, a peak of PID 7's at 701 s, and a restart."""
    series = [sample(t, jobs=[(7, "train", GIB, 0)]) for t in range(1800)]
    series[700] = sample(700, 2 * GIB, [(8, "spike", 58 * GIB, 0), (7, "train", GIB, 0)])
    series[701] = sample(701, jobs=[(7, "train", 3 * GIB, 0)])
    series[702].event = "start"
    Recorder(folder, BOOTS[0], 100 * MIB).write(series, True)


def test_a_long_history_is_a_short_table_that_keeps_its_worst_moment_and_sums_up(tmp_path, printed):
    half_an_hour(tmp_path)
    (_, *rows), summary = (part.splitlines() for part in printed().out.split("\n\n"))
    assert 30 <= len(rows) <= 60
    assert rows == sorted(rows)
    assert [sum(text in row for row in rows) for text in ("spike (8, ", "daemon started")] == [1, 1]
    assert summary == [
        f"1,800 records, from {clock(EPOCH)} to {clock(EPOCH + 1799)}.",
        f"Least available: 2.0 GiB, at {clock(EPOCH + 700)}.",
        f"Largest job: spike (8, {user_name(1000)}) with 58.0 GiB, at {clock(EPOCH + 700)}.",
        "Each row is the worst record of 60 s. --step 0 prints them all.",
    ]


def test_the_rows_of_one_process_keep_its_own_peak(tmp_path, printed):
    half_an_hour(tmp_path)
    assert f"train (7, {user_name(1000)}) 3.0 GiB" in printed("--pid=7").out


def test_a_step_is_obeyed_and_scripts_get_every_record_without_one(tmp_path, printed):
    half_an_hour(tmp_path)
    assert printed("--step=0").out.count("train (7, ") == len(json.loads(printed("--json").out)) == 1800
    assert len(printed("--csv").out.splitlines()) == 1802
    worst = [(r["available_bytes"] // GIB, r["event"]) for r in json.loads(printed("--json", "--step=10m").out)]
    assert worst == [(60, ""), (2, ""), (60, "start"), (60, ""), (60, "")]
