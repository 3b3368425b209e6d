"""Start vLLM, SGLang and llama.cpp's server on the bench."""

import contextlib
import json
import urllib.request

from tests.live.rig import free_port, wait_for
from tests.real import standin
from tests.real.bench import DEADLINE_S, Job
from tests.real.environments import LLAMA_SERVER

# The title of the process that has the GPU.
ENGINES = {"vllm": "VLLM::EngineCore", "sglang": "sglang::scheduler"}
_VARIABLES = {
    "VLLM_LOGGING_STREAM": "ext://sys.stderr",
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",  # on the stand-in its front end touches CUDA, with or without us
    "VLLM_USE_FLASHINFER_SAMPLER": 0,  # which needs the whole CUDA toolkit
}


def start_engine(bench, engine, memory_settings, **options):
    return bench.job(f"{engine}_engine.py", json.dumps(memory_settings), environment=engine, **_VARIABLES, **options)


class LlamaServer(Job):
    def __init__(self, bench, *flags, under_exec=False):
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        command = [bench.cache / LLAMA_SERVER, "--host", "127.0.0.1", "--port", port, "--offline", "--threads", 1]
        command = bench.wrapped([*command, *flags], standin.PRELOADED_FOR_CUDA12, under_exec, host_meminfo=True)
        # A router passes on its models' logs to its output, which nobody would read.
        super().__init__(bench, ["sh", "-c", 'exec "$@" >&2', "sh", *command], {"HOME": str(bench.folder)})

    def request(self, path, body=None):
        data = None
        if body:
            data = json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data, {"Content-Type": "application/json"})
        with urllib.request.urlopen(request, timeout=DEADLINE_S) as reply:
            return json.load(reply)

    def starts(self):
        """Wait until it answers or has ended, and say whether it answers."""

        def answers():
            with contextlib.suppress(OSError):
                return self.request("/health")

        wait_for(lambda: self.process.poll() is not None or answers(), "llama.cpp to start", DEADLINE_S)
        return self.process.poll() is None
