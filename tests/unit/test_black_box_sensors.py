"""Thermal zones, the hardware watchdog and the journal's lines, from files that stand in for sysfs."""

import json

import pytest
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
    assert hottest == thermal.Temperature(71.2, critical=104.8)
    assert not hottest.hot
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


@pytest.mark.parametrize(
    ("printed", "timeout_s"),
    [("30s", 30), ("1min 30s 500ms", 90.5), ("1h 5min", 3900), ("1.500000s", 1.5), ("250us", 0.00025)],
)
def test_systemds_timeout_is_used_where_sysfs_has_none(tmp_path, monkeypatch, printed, timeout_s):
    assert find_with_systemctl(tmp_path, monkeypatch, f"echo '{printed}'").timeout_s == pytest.approx(timeout_s)


@pytest.mark.parametrize("script", ["echo 0", "echo infinity", "echo", "echo 30s; exit 1"])
def test_there_is_no_watchdog_if_systemd_has_armed_none_or_cannot_say(tmp_path, monkeypatch, script):
    assert find_with_systemctl(tmp_path, monkeypatch, script) is None


def find_with_systemctl(folder, monkeypatch, script):
    """Find the watchdog of a host whose sysfs tells nothing of it, and whose systemctl is this shell script."""
    fill(folder / "class/watchdog/watchdog0")
    fill(folder, systemctl=f"#!/bin/sh\n{script}")
    (folder / "systemctl").chmod(0o755)
    monkeypatch.setenv("PATH", str(folder))
    return watchdog.find(folder)


@pytest.mark.parametrize(
    ("data", "celsius"), [(b"45000\n", 45), (b"71260\n", 71.3), (b"1000\n", 1), (b"199900\n", 199.9)]
)
def test_a_temperature_is_read_to_a_tenth_of_a_degree(data, celsius):
    assert thermal.parse_celsius(data) == celsius


@pytest.mark.parametrize("data", [b"0\n", b"-273200\n", b"200000\n", b"2147483647\n", b"", b"N/A\n", b"\xff\0"])
def test_what_a_missing_sensor_reports_is_no_temperature(data):
    assert thermal.parse_celsius(data) is None


def test_a_flood_of_one_kind_of_line_hides_no_other():
    lines = ["NVRM: Xid (PCI:000f:01:00): 79, GPU has fallen off the bus", "Out of memory: Killed process 9 (a)", "usb"]
    lines += ["NVRM: nvCheckOkFailedNoLog: Out of memory [NV_ERR_NO_MEMORY] from _memdescAllocInternal"] * 500
    kept, counts = kernel_log.parse_lines("".join(f"[   12.000001] kernel: {line}\n" for line in lines).encode())
    assert counts == {"xid": 1, "oom": 1, "no_memory": 500}
    assert len(kept) == 42
    assert "Xid" in kept[0]
    assert "Killed" in kept[1]


@given(st.binary())
def test_kernel_lines_stay_text(name):
    kept, _ = kernel_log.parse_lines(b"[ 1.5] kernel: Out of memory: Killed process 9 (" + name + b")\n")
    assert kept
    assert all(line.isprintable() for line in kept)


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
