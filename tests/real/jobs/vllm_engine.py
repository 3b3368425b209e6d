"""vLLM's offline engine, whose core is a process of its own. The argument is its memory settings, as JSON."""

import json
import logging
import os
import sys

import torch
from vllm import LLM, SamplingParams


def wait_at_fifo():
    with open("pause") as fifo:
        fifo.read()


def wait_while_loading(record):
    """Wait at the last message before the weights are read."""
    if "Available RAM" in record.getMessage():
        wait_at_fifo()
    return True


def wait_while_profiling(module, inputs):
    """Wait in the first forward pass, which is the one that vLLM profiles."""
    hook.remove()
    wait_at_fifo()


# The core's process imports this file too. A pause lasts until the test has opened the FIFO and closed it.
if os.environ.get("PAUSE_WHILE") == "loading":
    logging.getLogger("vllm.model_executor.model_loader.weight_utils").addFilter(wait_while_loading)
elif os.environ.get("PAUSE_WHILE") == "profiling":
    hook = torch.nn.modules.module.register_module_forward_pre_hook(wait_while_profiling)

if __name__ == "__main__":
    llm = LLM(os.environ["MODEL"], enforce_eager=True, max_model_len=128, max_num_seqs=2, **json.loads(sys.argv[1]))
    print(json.dumps({"pid": os.getpid()}), flush=True)
    for prompt in sys.stdin:
        (reply,) = llm.generate(prompt, SamplingParams(max_tokens=4, temperature=0, ignore_eos=True))
        print(json.dumps({"new_tokens": len(reply.outputs[0].token_ids)}), flush=True)
