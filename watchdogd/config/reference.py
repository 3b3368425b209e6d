"""The settings as a commented config file, and as the table in the docs."""

import json
import textwrap

from watchdogd.config.settings import FORMAT_VERSION, SETTINGS

_EXAMPLES = {
    "limit": '[[limit]]\nunit = "batch-*.service"\nsize = "24GiB"',
    "priority": '[[priority]]\nunit = "vllm.service"\nlevel = "high"',
}


def commented_config() -> str:
    lines = [
        "# Each setting is shown with its default. Remove the # to change it.",
        f"version = {FORMAT_VERSION}",
    ]
    current = ""
    for setting in SETTINGS.values():
        section, _, name = setting.key.rpartition(".")
        lines.append("")
        if section and section != current:
            lines.append(f"[{section}]")
            current = section
        lines += textwrap.wrap(setting.help, 100, initial_indent="# ", subsequent_indent="# ")
        lines.append(textwrap.indent(_EXAMPLES.get(setting.key, f"{name} = {json.dumps(setting.default)}"), "#"))
    return "\n".join(lines) + "\n"


def markdown_table() -> str:
    rows = [f"| `{s.key}` | `{json.dumps(s.default)}` | {s.help} |" for s in SETTINGS.values()]
    return "\n".join(["| Key | Default | Meaning |", "|---|---|---|", *rows]) + "\n"
