"""Names and stacks as they may be published. What is not known to be public gets a numbered stand-in."""

import re
import sys
from collections import defaultdict

from watchdogd.evidence.incidents import Line
from watchdogd.host.sensors.kernel_log import KINDS

# Programs, packages and libraries whose names say nothing of the user.
_PROGRAM = re.compile(
    r"python(3(\.\d\d?)?)?|pt_main_thread|pt_data_worker|pt_elastic|torchrun|vllm|ollama|llama-server|tritonserver"
    r"|VLLM::(EngineCore|Worker|APIServer)(_[DTPE]P\d+)*|sglang::(scheduler|detokenizer)(_[DTPE]P\d+)*|raylet"
    r"|nvcc|cicc|ptxas|cc1plus|ninja|make|bash|sh|Xorg|gnome-shell"
)
_PACKAGES = (
    "torch|torchvision|triton|vllm|sglang|flashinfer|transformers|diffusers|accelerate|deepspeed|peft|trl|datasets"
    "|safetensors|bitsandbytes|unsloth|lightning|ray|jax|jaxlib|tensorflow|cupy|numba|numpy|worker_shim|watchdogd"
)
_PACKAGE_FILE = re.compile(rf"/(?:site|dist)-packages/((?:{_PACKAGES})/[\w/]+\.py)\Z", re.ASCII)
_STANDARD_FILE = re.compile(r"/lib(?:64)?/(python3\.\d+t?/(\w+)(?:/[\w/]+)?\.py)\Z", re.ASCII)
_FROZEN = re.compile(r"<frozen (\w+)[\w.]*>", re.ASCII)
_LIBRARY = re.compile(
    r"/(lib(?:c|m|pthread|stdc\+\+|ffi|cuda|cudart|cublas|cublasLt|cudnn|nccl|c10|c10_cuda|torch|torch_cpu|torch_cuda"
    r"|torch_python|python3\.\d+)\.so[.\d]*|python3\.\d+)\Z"
)
_SYMBOL = re.compile(r"[\w.<>]+(\+0x[0-9a-f]+)?", re.ASCII)

# The lines of stacks and of the kernel's log that are understood.
_PYTHON_FRAME = re.compile(r'  File "(.*)", line (\d{1,9}),? in (.*)')
_NATIVE_FRAME = re.compile(r"  (#\d{1,4}) (\S+) \((.*)\)")
_THREAD = re.compile(
    r"((?:Allocating|Waiting|Current) thread|Thread) (0x[0-9a-f]{1,16}|\d{1,9})\b(, state [A-Za-z]\b)?.*"
)
_KERNEL_FRAME = re.compile(r"\[<[0-9a-f]+>\] [\w.]+\+0x[0-9a-f]+/0x[0-9a-f]+( \[(nvidia\w*|nvgpu|nvmap)\])?", re.ASCII)
_KERNEL_LINE = re.compile(r"(\[ *\d+\.\d+\]) (.*)")
_DRIVER_CODE = re.compile(r"\bNV_ERR_[A-Z_]+")
_XID = re.compile(r"Xid \([^)]*\): (\d+)")
REMOVED = "[removed]"


class Aliases:
    """Replaces private names. A name gets the same stand-in throughout a report, so it can still be followed."""

    def __init__(self) -> None:
        self._numbers: defaultdict[str, dict[object, int]] = defaultdict(dict)

    def _alias(self, kind: str, secret: object) -> str:
        numbers = self._numbers[kind]
        number = numbers.setdefault(secret, len(numbers) + 1)
        return f"{kind}-{number}"

    def program(self, name: str) -> str:
        return name if _PROGRAM.fullmatch(name) else self._alias("program", name)

    def line(self, line: Line) -> Line:
        file, function = self._frame(line.file, line.function)
        return Line(file, line.line, function, "", line.bytes)

    def text(self, text: str) -> str:
        """Rewrite stacks or a kernel log from the parts that are understood, and remove every other line."""
        return "\n".join(map(self._text_line, text.split("\n")))

    def _frame(self, path: str, function: str) -> tuple[str, str]:
        """Return the file and the function to show for a frame."""
        public_file = _public_file(path)
        is_public_function = public_file and _SYMBOL.fullmatch(function)
        if not is_public_function and function != "<module>":
            function = self._alias("function", (path, function))
        return public_file or self._alias("file", path), function

    def _text_line(self, line: str) -> str:
        if not line.strip(" .") or _KERNEL_FRAME.fullmatch(line):
            return line
        if found := _PYTHON_FRAME.fullmatch(line):
            path, number, function = found.groups()
            file, function = self._frame(path, function)
            return f'  File "{file}", line {number} in {function}'
        if found := _NATIVE_FRAME.fullmatch(line):
            depth, function, path = found.groups()
            file, function = self._frame(path, function)
            return f"  {depth} {function} ({file})"
        if found := _THREAD.fullmatch(line):
            role, thread_id, state = found.groups(default="")
            return f"{role} {thread_id}{state} (most recent call first):"
        if found := _KERNEL_LINE.fullmatch(line):
            return _kernel_line(found[1], line)
        return REMOVED


def _kernel_line(timestamp: str, line: str) -> str:
    """Reduce a line of the kernel's log to its time, its kind and the driver's error codes."""
    kinds = [kind for kind, pattern in KINDS.items() if pattern.search(line)]
    words = [timestamp, kinds[0] if kinds else "kernel"]
    if xid := _XID.search(line):
        words.append(xid[1])
    if code := _DRIVER_CODE.search(line):
        words.append(code[0])
    return " ".join([*words, REMOVED])


def _public_file(path: str) -> str | None:
    """Strip the install folder from a file of a well-known package, Python or the system. Any other gives None."""
    within_package = path.rpartition("-packages")[2]
    if "/models/" in within_package:
        return None  # where private forks of vLLM and transformers keep what is private
    if found := _PACKAGE_FILE.search(path) or _LIBRARY.search(path):
        return found[1]
    standard = _STANDARD_FILE.search(path)
    if standard and standard[2] in sys.stdlib_module_names:
        return standard[1]
    frozen = _FROZEN.fullmatch(path)
    if frozen and frozen[1] in sys.stdlib_module_names:
        return path
    return None
