"""How long a warning waits for its watch."""

import asyncio
import time
from unittest.mock import Mock

from watchdogd.daemon.incidents.open_incidents import OpenIncident
from watchdogd.daemon.view.forecast import Forecast
from watchdogd.daemon.warn.rules import Past
from watchdogd.daemon.warn.watcher import Watcher
from watchdogd.host.steady_growth import SteadyGrowth


def test_a_warning_waits_by_the_latest_forecast():
    past = Past()

    def forecast(seconds_left):
        growth = SteadyGrowth(duration_s=1, grown_bytes=1, bytes_per_s=1, step_bytes=1, last_rise_at=0)
        past.follow(time.monotonic(), 0, [Forecast(None, seconds_left, 0, growth, 0)])

    async def play():
        sent = asyncio.Event()
        incidents = Mock(conclude=lambda *_: sent.set())
        watcher = Watcher(Mock(config=Mock(warn_watch_s=3600)), Mock(), incidents, Mock())
        forecast(3600)
        watcher.conclude_warning(OpenIncident(Mock(), None), past)
        await asyncio.sleep(0.2)
        assert not sent.is_set()
        forecast(0)
        await sent.wait()

    asyncio.run(play())
