"""Telling a program that backs off from one that has run out, with a ledger that is told which call is held."""

import asyncio
import time
from types import SimpleNamespace

import pytest

from tests.unit.policy_host import new_process
from watchdogd.daemon.gate import back_off


@pytest.mark.parametrize("gets_memory", [True, False])
def test_a_thread_that_the_daemon_still_holds_is_given_its_turn_to_try_again(monkeypatch, gets_memory):
    patience_s = 0.2
    monkeypatch.setattr(back_off, "_NEXT_TRY_WITHIN_S", patience_s)
    monkeypatch.setattr(back_off, "RUNS_ON_FOR_S", patience_s)
    process = new_process("job")
    first, second = (SimpleNamespace(pid=process.pid, tid=tid, time_ns=tid, size=1) for tid in (1, 2))
    held = [second]
    back_offs = back_off.BackOffs(SimpleNamespace(is_held=held.__contains__, latest_call=lambda tid: None))

    async def scene():
        back_offs.record_refusal(process, first, is_repeat=False)
        back_offs.record_refusal(process, second, is_repeat=True)
        back_offs.record_grant(first)
        verdict = asyncio.create_task(back_offs.succeeds(process, time.monotonic()))
        await asyncio.sleep(2 * patience_s)
        assert not verdict.done()
        held.clear()
        if gets_memory:
            back_offs.record_grant(second)
        return await verdict

    assert asyncio.run(scene()) == gets_memory
