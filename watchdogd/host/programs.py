"""Names what a command line runs, as its user would: the script, the module, the Ray actor or the served model.

The name is shown to other users, so it takes only the parts of the command line whose meaning is known.
"""

import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

# These hold the GPU under PID 1 by design. Each pattern also fits a name that the kernel has cut to 15 characters.
SYSTEM_PROGRAMS = re.compile(
    r"X|Xorg(\.bin)?|Xwayland|gnome-shell|kwin_(x11|wayland\w*)|mutter(-[\w-]+)?|gdm3?|gdm-[\w-]+|systemd"
    r"|sshd(-session)?|nvidia-persiste(nced)?|nvidia-cuda-mps(-control|-server)?|nvidia-powerd|nv-hostengine"
    r"|nv-fabricmanager?"
)
PYTHON = re.compile(r"(python|pypy)[\d.]*t?")
KERNEL = "ipykernel"  # the name of every notebook kernel
_MAX_CHARS = 64  # a name must fit in a table or an alert
# Any of Python's flags, and then perhaps one of its options that take a value: -u, -um, -mlab.train or -Wignore.
_PYTHON_OPTION = re.compile(r"-[a-bd-ln-zA-VYZ]*(?:(?P<letter>[cmWX])(?P<value>.*))?")
_RAY_ACTOR = re.compile(r"ray::[\w:<>-]+")  # the rest of its title is the method that it is in just now
_POOL_WORKER = "joblib.externals.loky."
_SERVER = re.compile(r"(vllm|sglang|llama[-_](server|cli|cpp)|trtllm-serve|text-generation-launcher)(?![a-z\d_])")
_MODEL_OPTIONS = ("--served-model-name", "--alias", "--model", "--model-path", "--model-id", "--hf-repo", "-hf", "-m")
_HUB_CACHE = re.compile(r"/models--(?P<owner>[^/]+?)--(?P<name>[^/]+)/snapshots/\w+/?$")
_MODEL = re.compile(r"\w[\w.+:-]*(/\w[\w.+:-]*)?")


class Program(NamedTuple):
    name: str = ""  # a script, a module or a Ray actor
    model: str = ""  # the one that it serves, if it is an inference server


def program_of(argv: Sequence[str]) -> Program:
    """Name what a command line runs. The name is empty if it would add nothing to the process's own."""
    if not argv:
        return Program()
    if actor := _RAY_ACTOR.match(argv[0]):
        return Program(actor[0][:_MAX_CHARS])
    name = _last_part(argv[0])
    arguments = argv[1:]
    is_python = bool(PYTHON.fullmatch(name))
    if is_python:
        name, arguments = _run_by_python(arguments)

    server = _SERVER.match(name)
    if server and not name.endswith(".py"):
        model = _served_model(server[0], arguments)
        if model:
            return Program(server[0], model[:_MAX_CHARS])
    if not is_python or name.startswith(_POOL_WORKER):
        return Program()
    if name.startswith(KERNEL):
        return Program(KERNEL)
    return Program(name[:_MAX_CHARS])


def _last_part(path: str) -> str:
    """Return the name of a file, of a folder, or of the package whose __main__.py this is."""
    path = path.removesuffix("/__main__.py").rstrip("/")
    return path.rpartition("/")[2]


def _run_by_python(arguments: Sequence[str]) -> tuple[str, Sequence[str]]:
    """Return the script or module that Python runs, and its own arguments. Code from -c or stdin has no name."""
    rest = list(arguments)
    while rest:
        word = rest.pop(0)
        if not word.startswith("-"):
            return _last_part(word), rest
        if word == "--":
            continue
        option = _PYTHON_OPTION.fullmatch(word)
        if word == "-" or not option or option["letter"] == "c":
            break
        value = option["value"]
        if option["letter"] and not value and rest:
            value = rest.pop(0)
        if option["letter"] == "m":
            return value, rest
    return "", ()


def _served_model(server: str, arguments: Sequence[str]) -> str:
    """Find the model's name in an inference server's arguments, or return an empty one."""
    words = []
    for argument in arguments:
        if argument.startswith("-"):
            words += argument.split("=", 1)
        else:
            words.append(argument)
    word_after = {word.replace("_", "-"): following for word, following in itertools.pairwise(words)}

    candidates = [word_after[option] for option in _MODEL_OPTIONS if option in word_after]
    if words[:1] == ["serve"]:
        candidates += words[1:2]
    elif server == "trtllm-serve":
        candidates += words[:1]
    for candidate in candidates:
        model = _short_model_name(candidate)
        if _MODEL.fullmatch(model):
            return model
    return ""


def _short_model_name(model: str) -> str:
    """Reduce a path or a URL to the model's name. A name such as `owner/model` stays as it is."""
    if cached := _HUB_CACHE.search(model):
        return f"{cached['owner']}/{cached['name']}"
    if model.count("/") > 1 or model.startswith(("/", ".")):
        without_query, _, _ = model.partition("?")
        return _last_part(without_query)
    return model
