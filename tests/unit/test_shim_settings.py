"""The shim's environment variables, and the argument of arm()."""

import os
import signal

import pytest

from worker_shim.settings import Settings, device_index

DEFAULTS = Settings("/run/gpu-watchdogd", signal.SIGUSR1, None, None, 100_000, None, 15.0)
BAD = {
    "TORCH_MEM_FRACTION": ["0", "1.5", "-1", "nan", "80%"],
    "TORCH_MEM_TRACE_DIR": ["/dev/null/trace"],
    "TORCH_MEM_TRACE_ENTRIES": ["0", "1.5", "many", "9" * 30],
    "TORCH_MEM_STATS_DIR": ["/dev/null"],
    "TORCH_MEM_STATS_INTERVAL": ["0", "-2", "inf", "nan", "15s"],
    "GPU_WATCHDOGD_SIGNAL": ["KILL", "SIGSEGV", "15", "0", "99", "RTMAX+1", "USR3"],
}


@pytest.fixture(autouse=True)
def empty_variables(monkeypatch):
    for name in [*BAD, "GPU_WATCHDOGD_RUNTIME_DIR"]:
        monkeypatch.setenv(name, "")


def test_empty_means_unset(capfd):
    assert Settings.from_environment() == DEFAULTS
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize(("name", "value"), [(name, value) for name in BAD for value in BAD[name]])
def test_bad_value_is_named_and_ignored(monkeypatch, capfd, name, value):
    monkeypatch.setenv(name, value)
    assert Settings.from_environment() == DEFAULTS
    assert f"ignoring {name}={value!r}" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("value", "signum"),
    [("SIGUSR2", 12), ("usr2", 12), ("12", 12), ("SIGRTMIN+3", signal.SIGRTMIN + 3), ("None", None)],
)
def test_a_signal_is_given_by_name_or_number(monkeypatch, value, signum):
    monkeypatch.setenv("GPU_WATCHDOGD_SIGNAL", value)
    assert Settings.from_environment().signum == signum


def test_relative_folder_is_created_and_anchored(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TORCH_MEM_STATS_DIR", "a/b")
    assert Settings.from_environment().stats_dir == str(tmp_path / "a/b")
    assert os.path.isdir("a/b")


@pytest.mark.parametrize(
    ("device", "index"),
    [(0, 0), ("1", 1), ("cuda:2", 2), ("cuda", None), (None, None), (-1, None), (True, None)],
)
def test_a_device_is_given_by_index_or_cuda_name(device, index):
    assert device_index(device) == index
