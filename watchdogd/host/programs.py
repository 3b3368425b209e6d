"""What a command line runs, in the words that its user knows it by. Only parts with a known meaning are taken."""

import re
from collections.abc import Sequence
from typing import NamedTuple

# They hold the device under PID 1 by design. Each pattern also fits the first 15 characters of its name.
SYSTEM_PROGRAMS = re.compile(
    r"X|Xorg(\.bin)?|Xwayland|gnome-shell|kwin_(x11|wayland\w*)|mutter(-[\w-]+)?|gdm3?|gdm-[\w-]+|systemd"
    r"|sshd(-session)?|nvidia-persiste(nced)?|nvidia-cuda-mps(-control|-server)?|nvidia-powerd|nv-hostengine"
    r"|nv-fabricmanager?"
)
PYTHON = re.compile(r"(python|pypy)[\d.]*t?")
KERNEL = "ipykernel"
_MAX_CHARS = 64
_PYTHON_OPTION = re.compile(r"-[a-bd-ln-zA-VYZ]*(?:([cmWX])(.*))?")
_RAY = re.compile(r"ray::[\w:<>-]+")  # what follows is the method that it is in just now
_POOL_WORKER = "joblib.externals.loky."
_SERVER = re.compile(r"(vllm|sglang|llama[-_](server|cli|cpp)|trtllm-serve|text-generation-launcher)(?![a-z\d_])")
_MODEL_OPTIONS = ("--served-model-name", "--alias", "--model", "--model-path", "--model-id", "--hf-repo", "-hf", "-m")
_HUB_CACHE = re.compile(r"/models--([^/]+?)--([^/]+)/snapshots/\w+/?$")
_MODEL = re.compile(r"\w[\w.+:-]*(/\w[\w.+:-]*)?")


class Program(NamedTuple):
    name: str = ""  # a script, a module or a Ray actor
    model: str = ""  # that it serves


def program_of(argv: Sequence[str]) -> Program:
    if not argv:
        return Program()
    if actor := _RAY.match(argv[0]):
        return Program(actor[0][:_MAX_CHARS])
    name, arguments = _last_part(argv[0]), argv[1:]
    if interpreted := PYTHON.fullmatch(name):
        name, arguments = _run_by_python(arguments)
    if not name.endswith(".py") and (server := _SERVER.match(name)) and (model := _model_in(server[0], arguments)):
        return Program(server[0], model[:_MAX_CHARS])
    if not interpreted or name.startswith(_POOL_WORKER):
        return Program()
    return Program(KERNEL if name.startswith(KERNEL) else name[:_MAX_CHARS])


def _last_part(path: str) -> str:
    return path.removesuffix("/__main__.py").rstrip("/").rpartition("/")[2]


def _run_by_python(arguments: Sequence[str]) -> tuple[str, Sequence[str]]:
    """The script or module, and its own arguments. Nothing for -c or for a program on stdin."""
    left = list(arguments)
    while left and (word := left.pop(0)) != "-":
        if not word.startswith("-"):
            return _last_part(word), left
        if (option := _PYTHON_OPTION.fullmatch(word)) and option[1]:
            value = option[2] or (left.pop(0) if left else "")
            if option[1] in "cm":
                return value * (option[1] == "m"), left
        elif not option and word != "--":
            break
    return "", ()


def _model_in(server: str, arguments: Sequence[str]) -> str:
    words = [part for word in arguments for part in (word.split("=", 1) if word.startswith("-") else [word])]
    after = dict(zip((word.replace("_", "-") for word in words), words[1:], strict=False))
    given = [after[option] for option in _MODEL_OPTIONS if option in after]
    positional = words[1:2] if words[:1] == ["serve"] else words[:1] if server == "trtllm-serve" else []
    for model in (*given, *positional):
        if cached := _HUB_CACHE.search(model):
            model = f"{cached[1]}/{cached[2]}"
        elif model.count("/") > 1 or model.startswith(("/", ".")):
            model = _last_part(model.partition("?")[0])
        if _MODEL.fullmatch(model):
            return model
    return ""
