"""Run a leak watch as a child, and add the source text to what it finds. It blocks."""

import msgspec

from watchdogd.base import proc
from watchdogd.base.children import ChildFailed, module_command, output_of
from watchdogd.base.errors import WatchdogError
from watchdogd.daemon.incidents.collect import sources
from watchdogd.evidence.leaks import Watch

START_WITHIN_S = 20.0  # BCC compiles the probes first
_SOURCES_WITHIN_S = 3.0


def watch(pid: int, seconds: float, loader: str = "auto", owner: int = 0, notebook: str = "") -> Watch:
    """Watch a process on behalf of `owner`, the user who will see the result. Raises WatchdogError."""
    stat = proc.stat(pid)
    file_access = sources.file_access_of(pid, owner, notebook)
    question = msgspec.json.encode((pid, seconds, loader, owner))
    command = module_command("watchdogd.daemon.leaks.watch")
    try:
        answer = output_of(command, seconds + START_WITHIN_S, question, expendable=True)
    except ChildFailed as error:
        raise WatchdogError(str(error)) from None
    result: Watch | str = msgspec.json.decode(answer, type=Watch | str)
    if isinstance(result, str):
        raise WatchdogError(result)
    if stat and proc.is_running(*stat.identity):
        check_owner(pid, owner)

    site_lines = [site.line for site in result.sites]
    lines = sources.read_from(file_access, site_lines + result.frames, _SOURCES_WITHIN_S)
    for site, line in zip(result.sites, lines, strict=False):
        site.line = line
    result.frames = lines[len(result.sites) :]
    return result


def check_owner(pid: int, owner: int) -> None:
    """Raise WatchdogError unless the process is `owner`'s. Root may watch any."""
    if owner and proc.owner(pid) != owner:
        raise WatchdogError(f"process {pid} has ended, or become another user's")
