"""Telling a program that backs off from one that has run out."""

import asyncio
import time
from types import SimpleNamespace

import pytest

from tests.unit.policy_host import new_process
from watchdogd.daemon.gate import back_off


@pytest.mark.parametrize("gets_memory", [True, False])
def test_a_thread_that_the_daemon_still_holds_is_given_its_turn_to_try_again(monkeypatch, gets_memory):
    patience_s = 0.2
    monkeypatch.setattr(back_off, "NEXT_TRY_WITHIN_S", patience_s)
    monkeypatch.setattr(back_off, "RUNS_ON_FOR_S", patience_s)
    process = new_process("job")
    first, second = (SimpleNamespace(pid=process.pid, tid=tid, time_ns=tid, size=1) for tid in (1, 2))
    back_offs = back_off.BackOffs(SimpleNamespace(latest_call=lambda tid: None))

    async def scene():
        back_offs.record_refusal(process, first)
        back_offs.record_refusal(process, second)
        with back_offs.clock_stopped(process):
            back_offs.record_grant(first)
            verdict = asyncio.create_task(back_offs.succeeds(process, time.monotonic()))
            await asyncio.sleep(2 * patience_s)
            assert not verdict.done()
        if gets_memory:
            back_offs.record_grant(second)
        return await verdict

    assert asyncio.run(scene()) == gets_memory


def test_asking_for_ever_more_is_no_progress(monkeypatch):
    monkeypatch.setattr(back_off, "NEXT_TRY_WITHIN_S", 0.2)
    process = new_process("job")
    back_offs = back_off.BackOffs(SimpleNamespace(latest_call=lambda tid: None))
    calls = (SimpleNamespace(pid=process.pid, tid=1, time_ns=size, size=size) for size in range(1, 100))

    async def scene():
        back_offs.record_refusal(process, next(calls))
        verdict = asyncio.create_task(back_offs.succeeds(process, time.monotonic()))
        for call in calls:
            back_offs.record_refusal(process, call)
            await asyncio.sleep(0.05)
            if verdict.done():
                break
        return verdict.result()

    assert asyncio.run(scene()) is False
