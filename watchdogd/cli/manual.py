"""The man page, made from the parser and the table of settings so that it cannot go stale."""

import json
import re
from collections.abc import Iterator

from watchdogd import NAME, __version__
from watchdogd.cli import build_parser
from watchdogd.cli.options import RUNTIME_DIR_VARIABLE
from watchdogd.config import DEFAULT_PATH, Config
from watchdogd.config.settings import SETTINGS
from watchdogd.usage.grammar import Argument, Command, describe

SECTION = 8
_DESCRIPTION = (
    "Where GPU memory is host RAM, as on a DGX Spark, a CUDA allocation shows in no process's RSS and can hang the "
    "host. The daemon attributes that memory to processes. Mildest first, it warns of growth, refuses an allocation "
    "that cannot fit, reclaims caches and orphaned workers, and stops a job that takes the last of the memory.",
    "Sizes read like 512MiB, 8G or 2%, and durations like 500ms, 2s or 1h.",
)


def man_page() -> str:
    """The page gpu-watchdogd(8), in roff."""
    program, commands = describe(build_parser())
    common = [option for option in commands[0].options if all(option in other.options for other in commands)]
    lines = [f'.TH {_text(NAME.upper())} {SECTION} "" "{_text(NAME)} {__version__}"', ".nh", ".ad l"]
    lines += [".SH NAME", rf"{_text(NAME)} \- {_text(program.help[0].lower() + program.help[1:].rstrip('.'))}"]
    lines += [".SH SYNOPSIS", rf"\fB{_text(NAME)}\fR \fICOMMAND\fR [\fIOPTION\fR...]", ".br"]
    lines += [rf"\fB{_text(NAME)}\fR " + " | ".join(_term(option).split(", ")[-1] for option in program.options)]
    lines += [".SH DESCRIPTION", "\n.PP\n".join(map(_text, _DESCRIPTION))]
    lines += [".SH OPTIONS", "Every command takes these, after its name."]
    lines += [_item(_term(option), option.help) for option in common]
    lines += [".SH COMMANDS", *(line for command in commands for line in _command(command, common))]
    lines += [".SH CONFIGURATION", _text(f"{DEFAULT_PATH} is TOML, and a flag overrides it. These are the defaults.")]
    lines += [_item(rf"\fB{_text(s.key)}\fR = {_text(json.dumps(s.default))}", s.help) for s in SETTINGS.values()]
    lines += [".SH ENVIRONMENT", _item(rf"\fB{RUNTIME_DIR_VARIABLE}\fR", "Stands for --runtime-dir, in the shim too.")]
    lines += [_item(r"\fBNO_COLOR\fR", "Switches colour off."), ".SH FILES"]
    files = {DEFAULT_PATH: f"The settings. `{NAME} config --example` prints a commented one."}
    files |= {getattr(Config, name): SETTINGS[name].help for name in ("state_dir", "runtime_dir")}
    lines += [_item(rf"\fI{_text(str(path))}\fR", purpose) for path, purpose in files.items()]
    lines += [
        ".SH EXIT STATUS",
        "0 on success, 1 on failure and 2 for a wrong command line, unless a command says more.",
    ]
    lines += [".SH SEE ALSO", r"\fBjournalctl\fR(1), \fBsystemctl\fR(1), \fBnvidia\-smi\fR(1)"]
    return "\n".join(lines) + "\n"


def _text(text: str) -> str:
    """Escaped for roff, with hyphens and quotes that survive copying to a shell."""
    text = " ".join(text.split()).replace("\\", r"\e").replace("-", r"\-").replace("'", r"\(aq")
    text = re.sub(r"`([^`]*)`", r"\\fB\1\\fR", text)
    text = re.sub(r"[^\x00-\x7f]", lambda found: rf"\[u{ord(found[0]):04X}]", text)
    return r"\&" * text.startswith(".") + text


def _term(argument: Argument) -> str:
    flags = ", ".join(rf"\fB{_text(flag)}\fR" for flag in argument.flags)
    return f"{flags} " + rf"\fI{_text(argument.value)}\fR" * bool(argument.value)


def _item(term: str, explanation: str) -> str:
    return f".TP\n{term.strip()}\n{_text(explanation)}"


def _command(command: Command, common: list[Argument]) -> Iterator[str]:
    operands = (f"[{_text(a.value)}]" if a.optional else _text(a.value) for a in command.operands)
    yield " ".join([".SS", _text(command.name), *operands])
    yield _text(command.help)
    for argument in (*command.operands, *command.options):
        if argument not in common and argument.help:
            yield _item(_term(argument), argument.help)
