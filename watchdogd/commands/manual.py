"""The man page, made from the parser and the table of settings so that it cannot go stale."""

import json
from collections.abc import Mapping

from argparse_manpage.manpage import Manpage

from watchdogd import NAME, __version__
from watchdogd.commands import build_parser
from watchdogd.commands.options import RUNTIME_DIR_VARIABLE
from watchdogd.config import DEFAULT_PATH, Config
from watchdogd.config.settings import SETTINGS

SECTION = 8
_DESCRIPTION = (
    "Where GPU memory is host RAM, as on a DGX Spark, a CUDA allocation shows in no process's RSS and can hang the "
    "host. The daemon attributes that memory to processes. Mildest first, it warns of growth, refuses an allocation "
    "that cannot fit, reclaims caches and orphaned workers, and stops a job that takes the last of the memory.",
    "Sizes read like 512MiB, 8G or 2%, and durations like 500ms, 2s or 1h.",
)


def man_page() -> str:
    """Write the page gpu-watchdogd(8), in roff."""
    page = Manpage(build_parser(), format="single-commands-section")
    page.section = SECTION
    page.source = f"{NAME} {__version__}"
    page.manual = "System Administration"
    page.description = "keep an NVIDIA host alive when a GPU job runs away"

    defaults = {f"{setting.key} = {json.dumps(setting.default)}": setting.help for setting in SETTINGS.values()}
    about_defaults = f"{DEFAULT_PATH} is TOML, and a flag overrides it. These are the defaults."
    variables = {RUNTIME_DIR_VARIABLE: "Stands for --runtime-dir, in the shim too.", "NO_COLOR": "Switches colour off."}
    files = {
        str(DEFAULT_PATH): f"The settings. `{NAME} config --example` prints a commented one.",
        str(Config.state_dir): SETTINGS["state_dir"].help,
        str(Config.runtime_dir): SETTINGS["runtime_dir"].help,
    }
    sections = {
        "synopsis": f".nh\n.ad l\n.B {page.format_text(NAME)}\nCOMMAND [OPTION...]",
        "description": "\n.PP\n".join(map(page.format_text, _DESCRIPTION)),
        "configuration": page.format_text(about_defaults) + _definitions(page, defaults),
        "environment": _definitions(page, variables),
        "files": _definitions(page, files),
        "exit status": "0 on success, 1 on failure and 2 for a wrong command line, unless a command says more.",
        "see also": "journalctl(1), systemctl(1), nvidia-smi(1)",
    }
    for heading, text in sections.items():
        page.add_section(heading, "=", text.strip())
    return str(page)


def _definitions(page: Manpage, explanations: Mapping[str, str]) -> str:
    """Write a list of bold terms, each with its explanation, in roff."""
    roff = ""
    for term, explanation in explanations.items():
        roff += f"\n.TP\n\\fB{page.format_text(term)}\\fR\n{page.format_text(explanation)}"
    return roff
