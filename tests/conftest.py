import gc
import os
import signal
import sys
import zlib

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=150)
settings.load_profile("seeded")
# A script's `make test &` starts with Ctrl-C ignored, which every program under test would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)
# Without cached bytecode, each of the thousands of processes that the tests start would compile the product again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False


def pytest_collection_modifyitems(config, items):
    """Mix the files of a parallel run, so that the unit tests use the CPU while live ones wait."""
    if hasattr(config, "workerinput"):
        items.sort(key=lambda item: zlib.crc32(item.path.name.encode()))


def pytest_collection_finish():
    """Keep the modules and the collected tests, which all stay, out of each later round of garbage collection."""
    gc.freeze()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """With GPU_WATCHDOGD_NO_SKIPS set, a skip is a failure, unless the test is marked as optional."""
    report = yield
    if report.skipped and os.environ.get("GPU_WATCHDOGD_NO_SKIPS") and not item.get_closest_marker("optional"):
        report.outcome = "failed"
        report.longrepr = f"skips are not allowed here: {report.longrepr[2]}"
    return report
