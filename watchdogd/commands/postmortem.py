"""`postmortem`: print what was recorded before the host went down."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from watchdogd.base.errors import WatchdogError
from watchdogd.base.text import printable
from watchdogd.base.units import format_duration, format_size
from watchdogd.base.users import user_name
from watchdogd.commands import history
from watchdogd.commands.incidents import as_json, readable
from watchdogd.commands.options import add_json
from watchdogd.commands.render import breakdown_rows, clock, print_json, print_table, title_of
from watchdogd.commands.show import find
from watchdogd.commands.summary import period
from watchdogd.config import Config
from watchdogd.daemon.incidents.collect.shim_dump import STACKS
from watchdogd.evidence import incidents
from watchdogd.evidence.artefacts import text_artefacts
from watchdogd.evidence.incidents import Incident
from watchdogd.evidence.postmortem import KERNEL_LOG, last_minutes
from watchdogd.evidence.samples import Call, Sample
from watchdogd.evidence.wording import layout

_SECONDS_BEFORE_THE_END = (600, 300, 120, 60, 30, 15, 10, 5, 3, 2, 1, 0)  # the samples that are printed
_MOST_CALLS = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("id", metavar="ID", nargs="?", help="Default: the latest.")
    add_json(parser)


def run(arguments: argparse.Namespace, config: Config) -> None:
    incident = _find(config.state_dir, arguments.id)
    folder = incidents.incidents_dir(config.state_dir) / incident.id
    series = last_minutes(folder)
    if arguments.json:
        samples = [history.as_json(sample) for sample in series]
        print_json(as_json(config.state_dir, incident) | {"samples": samples})
        return
    verdict = printable(incident.details.get("verdict", "unknown"))
    print(f"Post-mortem {incident.id}, verdict: {verdict}\n\n{layout.for_terminal(incident)}\n")
    if series:
        history.print_series(_highlights(series))
        print()
        _print_calls(series)
    _print_growers(incident)
    print_table(("RAM", ">SIZE", ">SHARE"), breakdown_rows(incident.host.get("breakdown", {})))
    _print_texts(folder, incident)
    print(f"\nEvidence: {folder}")


def _find(state_dir: Path, wanted: str | None) -> Incident:
    if wanted is not None:
        incident = find(state_dir, wanted)
        if incident.kind != "postmortem":
            raise WatchdogError(f"incident {wanted} is not a post-mortem", f"`gpu-watchdogd show {wanted}` prints it.")
        return incident
    for incident in readable(state_dir):
        if incident.kind == "postmortem":
            return incident
    raise WatchdogError(f"no post-mortem in {state_dir}", incidents.withheld(state_dir) or _why_none(state_dir))


def _why_none(state_dir: Path) -> str:
    stored = period.read(state_dir, since=0)
    if stored.unreadable or stored.pruned_at_most:
        return "Some incidents are damaged or no longer kept, so there may have been one."
    return "No unclean end has been recorded there."


def _highlights(series: Sequence[Sample]) -> list[Sample]:
    """Choose a few samples, ever closer together towards the end, and the one with the least memory available."""
    lowest = min(reversed(series), key=lambda sample: sample.available_bytes)
    times = {lowest.uptime_s}
    for age_s in _SECONDS_BEFORE_THE_END:
        times.add(_nearest(series, series[-1].uptime_s - age_s).uptime_s)
    return [sample for sample in series if sample.uptime_s in times]


def _nearest(series: Sequence[Sample], uptime_s: float) -> Sample:
    return min(series, key=lambda sample: abs(sample.uptime_s - uptime_s))


def _print_calls(series: Sequence[Sample]) -> None:
    """Print the last allocations, and whether each had returned by the end."""
    calls: dict[tuple[float, int], Call] = {}
    for sample in series:
        for call in sample.calls:
            calls[call.uptime_s, call.pid] = call  # a later sample knows more of the same call
    last = series[-1]
    rows = []
    for key in sorted(calls)[-_MOST_CALLS:]:
        call = calls[key]
        age_s = max(0, last.uptime_s - call.uptime_s)
        state = "in flight" if call.in_flight and call in last.calls else "returned"
        rows.append((format_duration(age_s), call.pid, format_size(call.size_bytes), state))
    if rows:
        print_table((">BEFORE THE END", ">PID", ">ALLOCATION", "STATE"), rows)
        print()


def _print_growers(incident: Incident) -> None:
    rows = []
    for job in incident.details.get("growers", ()):
        sizes = [format_size(job[name]) for name in ("grown_bytes", "host_bytes", "gpu_bytes")]
        rows.append((job["pid"], title_of(job), user_name(job["uid"]), *sizes))
    if rows:
        print_table((">JOB", "NAME", "USER", ">GREW BY", ">TO", ">GPU"), rows)
        print()


def _print_texts(folder: Path, incident: Incident) -> None:
    """Print the last stack and the kernel's log, or why each is missing."""
    texts = text_artefacts(folder, incident)
    details = incident.details
    reasons = {artefact.name: printable(artefact.reason) for artefact in incident.artefacts}
    if STACKS in texts:
        when = clock(details["stack_time"]) if "stack_time" in details else "an unknown time"
        origin = printable(f"PID {details.get('stack_pid')} at {when}, incident {details.get('stack_incident')}")
        print(f"\nThe last stack ({origin}):\n{texts[STACKS].rstrip()}")
    else:
        print(f"\nNo stack: {reasons.get(STACKS) or 'its file is gone'}.")
    if KERNEL_LOG in texts:
        print(f"\nThe kernel's log:\n{texts[KERNEL_LOG].rstrip()}")
    else:
        print(f"\nNo kernel log: {reasons.get(KERNEL_LOG) or 'its file is gone'}.")
    if count := details.get("kernel_lines", {}).get("no_memory"):
        print(f"NV_ERR_NO_MEMORY lines: {count}. Healthy start-ups log them too, so they have no part in the verdict.")
