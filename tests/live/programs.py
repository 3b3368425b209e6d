"""Workers that run under a script's name, so that a rule can pick them out."""

import sys

from tests.live.rig import PUPPET, Worker


def program(rig, name, prefix=(), arguments=(), **options):
    """Start a worker as `python NAME`."""
    script = rig.folder / name
    if not script.exists():
        script.symlink_to(PUPPET)
    return Worker(rig, [*prefix, sys.executable, script, *arguments], **options)


def under_exec(rig, *flags):
    return [sys.executable, "-m", "watchdogd", "exec", *rig.folders, f"--proc-root={rig.gpu.proc_root}", *flags, "--"]


def rule(table, name, **fields):
    """Write one entry of the config, for the program of that name."""
    lines = [f"[[{table}]]", f'name = "{name}"', *(f"{key} = {value!r}" for key, value in fields.items())]
    return "\n".join(lines) + "\n"
