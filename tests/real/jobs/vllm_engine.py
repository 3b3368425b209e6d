"""vLLM's offline engine, whose core is a process of its own. The argument is its memory settings, as JSON."""

import json
import os
import sys

import torch
from vllm import LLM, SamplingParams


def wait_at_fifo(module, inputs):
    """Wait in the first forward pass, which is the one that vLLM profiles, until the test has closed the FIFO."""
    hook.remove()
    with open(os.environ["PROFILING_FIFO"]) as fifo:
        fifo.read()


# The core's process imports this file too.
if "PROFILING_FIFO" in os.environ:
    hook = torch.nn.modules.module.register_module_forward_pre_hook(wait_at_fifo)

if __name__ == "__main__":
    llm = LLM(os.environ["MODEL"], enforce_eager=True, max_model_len=128, max_num_seqs=2, **json.loads(sys.argv[1]))
    print(json.dumps({"pid": os.getpid()}), flush=True)
    for prompt in sys.stdin:
        (reply,) = llm.generate(prompt, SamplingParams(max_tokens=4, temperature=0, ignore_eos=True))
        print(json.dumps({"new_tokens": len(reply.outputs[0].token_ids)}), flush=True)
