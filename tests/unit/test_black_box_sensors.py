"""Thermal zones, the hardware watchdog and the journal's lines, from files that stand in for sysfs."""

import json

from hypothesis import given
from hypothesis import strategies as st

from watchdogd.host.sensors import kernel_log, thermal, watchdog


def fill(folder, **files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / name).write_text(f"{content}\n")


def test_the_hottest_zone_comes_with_its_own_critical_point(tmp_path):
    zones = tmp_path / "class/thermal"
    trips = {"trip_point_0_type": "passive", "trip_point_0_temp": 60000, "trip_point_1_type": "critical"}
    fill(zones / "thermal_zone0", temp=71250, trip_point_1_temp=104800, **trips)
    fill(zones / "thermal_zone1", temp=50000, trip_point_1_temp=-273250, **trips)
    fill(zones / "thermal_zone2", temp=2147483647)
    fill(zones / "thermal_zone3")
    hottest = thermal.Zones(tmp_path).hottest()
    assert (hottest, hottest.hot) == ((71.2, 104.8), False)
    assert thermal.Zones(tmp_path / "absent").hottest() is None


def test_the_armed_watchdog_is_chosen_and_a_late_feeder_is_seen(tmp_path):
    devices = tmp_path / "class/watchdog"
    assert watchdog.find(tmp_path) is None
    fill(devices / "watchdog0", state="inactive", timeout=2, timeleft=0, identity="spare")
    assert not watchdog.find(tmp_path).reset_is_near
    fill(devices / "watchdog1", state="active", timeout=10, timeleft=5, identity="SBSA", bootstatus=32)
    found = watchdog.find(tmp_path)
    assert (found.name, found.timeout_s, found.caused_boot, found.reset_is_near) == ("SBSA", 10, True, False)
    fill(devices / "watchdog1", timeleft=3)
    assert watchdog.find(tmp_path).reset_is_near


@given(st.integers(0, 59), st.integers(1, 59), st.text())
def test_systemds_time_spans(minutes, seconds, other):
    assert watchdog.parse_span(f"{minutes}min {seconds}s 500ms") == 60 * minutes + seconds + 0.5
    assert watchdog.parse_span("0") is watchdog.parse_span("infinity") is None
    assert (watchdog.parse_span(other) or 1) > 0


@given(st.binary() | st.integers().map(lambda number: b"%d\n" % number))
def test_any_temperature_is_plausible_or_nothing(data):
    assert 0 <= (thermal.parse_celsius(data) or 0) <= 200


def test_a_flood_of_one_kind_of_line_hides_no_other():
    lines = ["NVRM: Xid (PCI:000f:01:00): 79, GPU has fallen off the bus", "Out of memory: Killed process 9 (a)", "usb"]
    lines += ["NVRM: nvCheckOkFailedNoLog: Out of memory [NV_ERR_NO_MEMORY] from _memdescAllocInternal"] * 500
    kept, counts = kernel_log.parse_lines("".join(f"[   12.000001] kernel: {line}\n" for line in lines).encode())
    assert counts == {"xid": 1, "oom": 1, "no_memory": 500}
    assert len(kept) == 42 and "Xid" in kept[0] and "Killed" in kept[1]


@given(st.binary())
def test_kernel_lines_stay_text(name):
    kept, _ = kernel_log.parse_lines(b"[ 1.5] kernel: Out of memory: Killed process 9 (" + name + b")\n")
    assert kept and all(line.isprintable() for line in kept)


@given(st.binary().filter(lambda noise: b"TIMESTAMP" not in noise))
def test_only_journalds_own_last_word_is_a_shutdown(noise):
    def ending(*entries):
        lines = [json.dumps({"__MONOTONIC_TIMESTAMP": f"{s}000000", **fields}).encode() for s, fields in entries]
        return kernel_log.parse_ending(b"\n".join([noise, *lines, noise]))

    stop = {"MESSAGE_ID": "d93fb3c9c24d451a97cea615ce59c00b", "_TRANSPORT": "driver"}
    assert ending() == (None, False)
    assert ending((5, {}), (6, stop)) == (6, True)
    assert ending((5, stop), (6, {"MESSAGE_ID": [1, 2]})) == (6, False)
    assert ending((5, stop | {"_TRANSPORT": "journal"})) == (5, False)
