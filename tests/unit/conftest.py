import contextlib

import pytest

from watchdogd.base.loop import Loop


@pytest.fixture
def loop():
    with contextlib.closing(Loop()) as loop:
        yield loop
