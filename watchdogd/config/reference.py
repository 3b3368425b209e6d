"""Writes out the settings, as a commented config file and as the manual's table."""

import json
import textwrap

from watchdogd.config.settings import FORMAT_VERSION, SETTINGS, TABLE_ARRAYS, Setting

_COMMENT_WIDTH = 100


def commented_config() -> str:
    """Return a config file that shows and explains every setting, and changes none."""
    lines = [
        "# Each setting is shown with its default. Remove the # to change it.",
        f"version = {FORMAT_VERSION}",
    ]
    current_section = ""
    for setting in SETTINGS.values():
        section, _, name = setting.key.rpartition(".")
        lines.append("")
        if section and section != current_section:
            lines.append(f"[{section}]")
            current_section = section
        lines += textwrap.wrap(setting.help, _COMMENT_WIDTH, initial_indent="# ", subsequent_indent="# ")
        lines.append(textwrap.indent(_example(setting, name), "#"))
    return "\n".join(lines) + "\n"


def _example(setting: Setting, name: str) -> str:
    if setting.key in TABLE_ARRAYS:
        return f"[[{setting.key}]]\n{TABLE_ARRAYS[setting.key]}"
    return f"{name} = {json.dumps(setting.default)}"


def markdown_table() -> str:
    rows = ["| Key | Default | Meaning |", "|---|---|---|"]
    for setting in SETTINGS.values():
        rows.append(f"| `{setting.key}` | `{json.dumps(setting.default)}` | {setting.help} |")
    return "\n".join(rows) + "\n"
