"""Trains a language model, and times its steps. Each line of input is `SECONDS TOOL LEAK`."""

import contextlib
import os
import tempfile
import time

import torch
from talk import pause
from transformers import AutoModelForCausalLM

LEAKED_BYTES = 1 << 18  # by each step
WORDS = [f"word {number}" for number in range(4000)]
LEAKS = {
    "nothing": lambda: None,
    "tensors": lambda: torch.empty(LEAKED_BYTES, dtype=torch.uint8, device="cuda"),
    "bytes": lambda: b"x" * LEAKED_BYTES,
}


@contextlib.contextmanager
def history():
    torch.cuda.memory._record_memory_history("all", "alloc", "python", 100_000)
    yield
    torch.cuda.memory._record_memory_history(None)


@contextlib.contextmanager
def memray():
    from memray import Tracker

    with tempfile.TemporaryDirectory() as folder, Tracker(f"{folder}/capture"):
        yield


def yardstick_s():
    """Time a fixed piece of work that meets no probe. It tells how fast the machine is at this moment."""
    began_s = time.thread_time()
    for word in WORDS:
        word.upper().center(20).split("1")
    return time.thread_time() - began_s


def train(seconds, leak):
    """Return the CPU time of the steps and of a yardstick after each. A probe's time is in the first."""
    end = time.monotonic() + seconds
    totals = {"steps": 0, "steps_s": 0, "yardsticks_s": 0}
    while time.monotonic() < end:
        began_s = time.process_time()
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        kept.append(leak())
        torch.cuda.synchronize()
        totals["steps_s"] += time.process_time() - began_s
        totals["yardsticks_s"] += yardstick_s()
        totals["steps"] += 1
    return totals


TOOLS = {"none": contextlib.nullcontext, "history": history, "memray": memray}
model = AutoModelForCausalLM.from_pretrained(os.environ["MODEL"], attn_implementation="eager").cuda().train()
optimizer = torch.optim.AdamW(model.parameters())
tokens = torch.zeros(2, 64, dtype=torch.long, device="cuda")
kept = []
request = "2 none nothing"
while request:
    seconds, tool, leak = request.split()
    with TOOLS[tool]():
        totals = train(float(seconds), LEAKS[leak])
    request = pause(**totals)
