"""The summary, the channel's framing, and the check that spares a stuck allocator."""

import json
import os
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.shim_support.daemon_end import Dump, read_artefact
from tests.shim_support.kernel_stall import sleep_uninterruptibly, stall_gate
from tests.shim_support.worker import wait_for
from worker_shim import channel
from worker_shim.summary import MAX_SUMMARY_BYTES, summarise
from worker_shim.threads import worker_is_in_kernel

STDLIB = os.path.dirname(os.__file__)
TORCH = f"{STDLIB}/site-packages/torch"


def block(size, *paths, state="active_allocated", line=1, name="f"):
    frames = [{"filename": path, "line": line, "name": name} for path in paths]
    return {"size": size, "state": state, "frames": frames}


def summary_of(*blocks):
    segment = {"total_size": sum(each["size"] for each in blocks), "blocks": blocks}
    return summarise({"segments": [segment]}, TORCH)


@pytest.mark.parametrize("site", ["/app/train.py", f"{TORCH}vision/ops.py", "/usr/bin/serve", "<stdin>"])
def test_site_is_the_innermost_frame_outside_torch_and_the_standard_library(site):
    inner = ["??", "Allocator.cpp", f"{TORCH}/nn/linear.py", f"{STDLIB}/copy.py", "<frozen runpy>"]
    (found,) = json.loads(summary_of(block(5, *inner, site, "/app/main.py")))["sites"]
    assert found["file"] == site
    assert [frame["file"] for frame in found["frames"]] == [site, "/app/main.py"]


def test_only_live_blocks_count_and_only_the_top_twenty_sites_are_listed():
    live = [block(size, "/app/a.py", line=size) for size in range(1, 31)]
    others = [block(900, "/app/b.py", state="inactive"), block(7), block(2, f"{TORCH}/optim.py")]
    summary = json.loads(summary_of(*live, *others))
    assert [site["bytes"] for site in summary["sites"]] == list(range(30, 10, -1))
    assert (summary["allocated"], summary["reserved"], summary["unattributed_bytes"]) == (474, 1374, 9)


def test_summary_fits_its_limit_and_is_valid_unicode_whatever_the_names():
    paths = ["/" + "🦀" * 4000 + "\udcff.py"] * 100
    encoded = summary_of(*(block(1, *paths, line=line, name="🦀" * 999) for line in range(1, 40)))
    sites = json.loads(encoded)["sites"]
    assert len(encoded) <= MAX_SUMMARY_BYTES
    assert len(sites) == 20
    assert sites[0]["file"].encode().endswith(b"\\udcff.py")


def test_large_artefact_crosses_the_channel_in_bounded_chunks():
    data = os.urandom(5 << 19)
    dump = Dump(0)
    ours, theirs = socket.socketpair()
    with ours, theirs, ours.makefile("rb") as reader, ThreadPoolExecutor(1) as pool:
        reading = pool.submit(read_artefact, reader, "big", dump)
        sender = channel.Channel(theirs.fileno())
        with sender.artefact("big") as out:
            out.write(b"")
            out.write(data)
        sender.close()
        reading.result()
    assert dump.files["big"] == data


def test_sending_gives_up_on_a_daemon_that_does_not_read(monkeypatch):
    monkeypatch.setattr(channel, "SEND_BUDGET_S", 0.05)
    ours, theirs = socket.socketpair()
    with ours, theirs:
        sender = channel.Channel(theirs.fileno())
        with pytest.raises(TimeoutError), sender.artefact("big") as out:
            out.write(bytes(32 << 20))
        sender.close()


def test_a_thread_in_uninterruptible_sleep_is_noticed(tmp_path):
    with ThreadPoolExecutor(1) as pool:
        with stall_gate(tmp_path) as fifo:
            sleeping = pool.submit(sleep_uninterruptibly, fifo)
            wait_for(worker_is_in_kernel)
        sleeping.result()
        wait_for(lambda: not worker_is_in_kernel())


def test_a_thread_that_is_busy_in_the_kernel_is_noticed():
    noticed = threading.Event()

    def draw_random_bytes():
        buffer = bytearray(32 << 20)
        with open("/dev/urandom", "rb", 0) as source:
            while not noticed.is_set():
                source.readinto(buffer)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(draw_random_bytes)
        try:
            assert wait_for(worker_is_in_kernel)
        finally:
            noticed.set()
