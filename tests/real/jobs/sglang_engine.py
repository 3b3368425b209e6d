"""SGLang's offline engine, whose scheduler is a process of its own. The argument is its memory settings, as JSON."""

import json
import os
import sys

import sglang

if __name__ == "__main__":
    engine = sglang.Engine(
        model_path=os.environ["MODEL"],
        attention_backend="torch_native",
        sampling_backend="pytorch",
        disable_cuda_graph=True,
        context_length=128,
        **json.loads(sys.argv[1]),
    )
    fraction = engine.get_server_info()["mem_fraction_static"]
    print(json.dumps({"pid": os.getpid(), "fraction": fraction}), flush=True)
    for prompt in sys.stdin:
        reply = engine.generate(prompt, {"max_new_tokens": 4, "temperature": 0, "ignore_eos": True})
        print(json.dumps({"new_tokens": reply["meta_info"]["completion_tokens"]}), flush=True)
    engine.shutdown()
