import pytest

from watchdogd.host.sensors.activity import Activity, Counters, between

START = Counters(time=0, cpu_s=0, wake_ups=0, faults=0, read_bytes=0, written_bytes=0)
ONE_SECOND = {
    "asleep": ({}, Activity.IDLE),
    "an idle gloo rank on a loaded host": ({"cpu_s": 0.015, "wake_ups": 95}, Activity.IDLE),
    "a heartbeat that reads /proc": ({"cpu_s": 0.001, "wake_ups": 1, "read_bytes": 900}, Activity.IDLE),
    "a busy loop": ({"cpu_s": 1}, Activity.SPINNING),
    "a busy loop under NUMA balancing": ({"cpu_s": 1, "faults": 10}, Activity.SPINNING),
    "a few steps between sleeps": ({"cpu_s": 0.015, "wake_ups": 5}, Activity.SPINNING),
    "very many short steps": ({"cpu_s": 0.1, "wake_ups": 5000}, Activity.SPINNING),
    "a line of a log": ({"written_bytes": 1}, Activity.LIGHT_IO),
    "work with a log": ({"cpu_s": 1, "written_bytes": 1}, Activity.WORKING),
    "light work on input": ({"cpu_s": 0.01, "wake_ups": 100, "read_bytes": 1}, Activity.LIGHT_IO),
    "work on a mapped file": ({"cpu_s": 1, "faults": 500}, Activity.WORKING),
    "too short to tell": ({"time": 0.1}, None),
}


@pytest.mark.parametrize(("change", "expected"), ONE_SECOND.values(), ids=ONE_SECOND)
def test_only_input_output_or_new_memory_makes_cpu_time_work(change, expected):
    assert between(START, START._replace(time=1)._replace(**change)) is expected
