"""How a warning is worded."""

import pytest

from tests.unit.test_limits import process
from watchdogd.base.units import GIB
from watchdogd.daemon.view.forecast import Forecast
from watchdogd.daemon.warn.causes import of_growth
from watchdogd.evidence.wording import sentences
from watchdogd.host.model import Job


@pytest.mark.parametrize(
    ("others_gib", "text"),
    [
        (0, "holds 2.0 GiB of GPU memory and is growing by 1.0 GiB/s."),
        (30, "holds 2.0 GiB of GPU memory. Its job holds 32.0 GiB and is growing by 1.0 GiB/s."),
    ],
)
def test_a_process_is_said_to_hold_only_its_own_memory(others_gib, text):
    actor = process(held=2 * GIB)
    other = process(held=others_gib * GIB)
    cause = of_growth(Job(other, [other, actor]), actor, Forecast(4, 4 * GIB, GIB, 5, 6 * GIB), 6 * GIB)
    assert text in sentences.summary(cause)
