"""Trains a language model, and times its steps. Each line of input is `SECONDS TOOL LEAK`."""

import contextlib
import os
import tempfile
import time

import torch
from talk import pause
from transformers import AutoModelForCausalLM

LEAKED_BYTES = 1 << 18  # by each step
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


def train(seconds, leak):
    """Return the number of steps and their CPU time. A probe's time is in that, and other programs' is not."""
    end = time.monotonic() + seconds
    began_s = time.process_time()
    steps = 0
    while time.monotonic() < end:
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        kept.append(leak())
        steps += 1
    torch.cuda.synchronize()
    return {"steps": steps, "cpu_s": time.process_time() - began_s}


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
