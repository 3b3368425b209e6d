"""A report as one HTML page, with no script and nothing to fetch."""

import datetime
from collections.abc import Iterable, Iterator, Sequence
from importlib import resources
from xml.etree.ElementTree import Element

from watchdogd import NAME, __version__
from watchdogd.base.units import format_size
from watchdogd.commands.render import breakdown_rows, holder_rows, place_facts
from watchdogd.commands.report.chart import Zone, gpu_chart, layer_styles, ram_chart
from watchdogd.commands.report.flames import flame_graph
from watchdogd.commands.report.gather import Evidence, Report, moment_of, pids_of
from watchdogd.commands.report.markup import document, tag
from watchdogd.evidence.incidents import Incident

_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_HEADLINES = {
    "snapshot": "Snapshot",
    "warning": "Memory warning",
    "refused": "Allocation refused",
    "failed": "Out of GPU memory",
    "stopped": "Job stopped",
    "shortage": "Shortage with no clear cause",
    "killed": "Job killed by another program",
    "orphan": "Orphaned worker",
    "postmortem": "Post-mortem",
}
_TEXTS = {"stacks.txt": "Stacks", "kernel-stack.txt": "Kernel stack", "kernel-log.txt": "Kernel log"}
NO_HISTORY = "The flight recorder has no history for this time, so there is no chart."


def render(report: Report) -> str:
    zone = datetime.timezone.utc if report.redacted else None  # a time zone says where the host is
    title = _title(report.focus) if report.focus else "Memory report"
    head = tag(
        "head",
        "",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", "", f"{title} - {NAME}"),
        tag("style", "", resources.files(__package__).joinpath("style.css").read_text()),
    )
    body = [
        tag("h1", "", title),
        tag("p", "quiet", _subtitle(report, zone)),
        _verdict(report, zone),
        *_history(report, zone),
        *(_incident(report, report.focus, zone) if report.focus else _range(report, zone)),
        _footer(report),
    ]
    return document(tag("html", "", head, tag("body", "", *body), lang="en"))


def _clock(moment: float, zone: Zone, layout: str = "%Y-%m-%d %H:%M:%S") -> str:
    return datetime.datetime.fromtimestamp(moment, datetime.timezone.utc).astimezone(zone).strftime(layout)


def _title(incident: Incident) -> str:
    verdict = f": {incident.details['verdict']}" if "verdict" in incident.details else ""
    return _HEADLINES.get(incident.kind, incident.kind) + verdict + " (dry run)" * incident.dry_run


def _subtitle(report: Report, zone: Zone) -> str:
    with_zone = "%Y-%m-%d %H:%M:%S %Z"
    if focus := report.focus:
        parts = [f"Incident {focus.id}", _clock(moment_of(focus), zone, with_zone)]
        parts += [f"{focus.count} times until {_clock(focus.last_time, zone)}"] if focus.last_time else []
    else:
        start = _clock(report.since, zone) if report.since > 0 else "The first record"
        parts = [f"{start} to {_clock(report.until, zone, with_zone)}"]
    return " · ".join(filter(None, [*parts, report.host_name, "redacted" * report.redacted]))


def _verdict(report: Report, zone: Zone) -> Element:
    if focus := report.focus:
        return tag("p", f"verdict {focus.kind}", focus.story())
    counts = ", ".join(f"{count} {kind}" for kind, count in report.counts.items())
    text = f"Incidents: {counts or 'none'}. {report.withheld}".rstrip()
    if (timeline := report.timeline).runs:
        lowest = f"{format_size(timeline.lowest_bytes)}, at {_clock(timeline.lowest_time, zone)}"
        text = f"The least memory available was {lowest}. {text}"
    return tag("p", "verdict", text)


def _table(columns: Sequence[str], rows: Iterable[Sequence[Element | str]]) -> Element:
    """A column whose name starts with > holds numbers."""
    styles = ["number" * name.startswith(">") for name in columns]

    def row(kind: str, cells: Iterable[Element | str]) -> Element:
        return tag("tr", "", *(tag(kind, style, cell) for style, cell in zip(styles, cells, strict=True)))

    return tag("table", "", row("th", (name.lstrip(">") for name in columns)), *(row("td", cells) for cells in rows))


def _history(report: Report, zone: Zone) -> Iterator[Element]:
    timeline = report.timeline
    yield tag("h2", "", "RAM in use")
    if not timeline.runs:
        yield tag("p", "quiet", NO_HISTORY)
        return
    yield tag("figure", "", ram_chart(report, zone))
    if timeline.has_device_memory:
        yield tag("h2", "", "GPU memory")
        yield tag("figure", "", gpu_chart(report, zone))
    rest, *styles, others = layer_styles(len(timeline.jobs))
    keys = []
    for style, job in zip(styles, timeline.jobs, strict=True):
        peak = f"peak {format_size(job.peak_host_bytes)}"
        peak += f", GPU {format_size(job.peak_gpu_bytes)}" * timeline.has_device_memory
        keys.append((style, job.title or job.name, f" PID {job.pid}, {peak}" + " (this incident)" * job.is_focus))
    if any(point.host_bytes[-1] or point.gpu_bytes[-1] for run in timeline.runs for point in run):
        keys.append((others, "Other jobs", ""))
    keys.append((rest, "Not in any job", ""))
    items = (tag("li", "", tag("i", style), name, tag("span", "quiet", note)) for style, name, note in keys)
    yield tag("ul", "legend", *items)


def _events(report: Report, events: Iterable[Incident], zone: Zone) -> Element:
    def row(event: Incident) -> list[Element | str]:
        return [
            tag("span", f"badge {event.kind}", event.id, id=f"incident-{event.id}"),
            tag("span", "whole", _clock(moment_of(event), zone, "%b %d %H:%M:%S")),
            tag("span", "whole", event.label),
            "This incident." if report.focus and event.id == report.focus.id else event.story(),
        ]

    return _table(("ID", "Time", "Kind", "What happened"), map(row, events))


def _left_out(report: Report) -> Iterator[Element]:
    if (count := sum(report.counts.values()) - len(report.events)) > 0:
        yield tag("p", "quiet", f"{count} earlier ones are left out.")


def _incident(report: Report, focus: Incident, zone: Zone) -> Iterator[Element]:
    """Its own evidence first, then its job's other incidents. The rest are folded away."""
    yield from _evidence(report.evidence[0], "h2")
    pids = pids_of(focus)
    own = {event.id: event for event in report.events if event.id == focus.id or pids & pids_of(event)}
    if len(own) > 1:
        yield tag("h2", "", "Events of this job")
        yield _events(report, own.values(), zone)
    if others := [event for event in report.events if event.id not in own]:
        label = tag("summary", "", f"Other events at that time: {len(others)}")
        yield tag("details", "", label, *_left_out(report), _events(report, others, zone))


def _range(report: Report, zone: Zone) -> Iterator[Element]:
    if report.events:
        yield tag("h2", "", "Events")
        yield from _left_out(report)
        yield _events(report, report.events, zone)
    if report.timeline.runs:
        yield tag("h2", "", "RAM when least was available")
        yield tag("div", "columns", _breakdown(report.timeline.lowest_parts))
    if report.evidence:
        yield tag("h2", "", "Evidence of the latest incidents")
    for evidence in report.evidence:
        incident = evidence.incident
        label = f"Incident {incident.id}: {_title(incident)}, {_clock(moment_of(incident), zone)}"
        yield tag("details", "", tag("summary", "", label), *_evidence(evidence, "h3"))


def _bar(share: float) -> Element:
    return tag("span", "bar", tag("span", style=f"width:{share:.1%}"))


def _breakdown(parts: dict[str, int]) -> Element:
    return _table(("RAM", ">Size", ">Share"), breakdown_rows(parts))


def _facts(incident: Incident) -> list[tuple[str, str]]:
    process = incident.process
    names = {"name": "Name", "pid": "PID", "job": "Job"} | {
        n: n.title() for n in ("title", "notebook", "command", "user")
    }
    facts = [(label, str(process[name])) for name, label in names.items() if process.get(name) is not None]
    sizes = {"GPU memory": process.get("gpu_bytes"), "RAM": process.get("host_bytes")}
    torch = process.get("torch") or {}
    for part, label in (("tensors", "torch's tensors"), ("cache", "torch's cache"), ("outside", "Outside torch")):
        sizes[label] = torch.get(f"{part}_bytes")
    facts += place_facts(process)
    return facts + [(label, format_size(size)) for label, size in sizes.items() if size is not None]


def _evidence(evidence: Evidence, heading: str) -> Iterator[Element]:
    incident = evidence.incident
    if (watch := evidence.watch) and watch.sites:
        yield tag(heading, "", "Allocations that stayed alive")
        yield tag(
            "p", "quiet", f"{watch.verdict()} Each frame is as wide as the bytes kept below it, and a leak is red."
        )
        yield flame_graph(watch)
    if sites := evidence.sites:
        most = max(site.bytes or 0 for site in sites) or 1
        rows = (
            (format_size(s.bytes or 0), _bar((s.bytes or 0) / most), tag("span", "", str(s), tag("code", "", s.source)))
            for s in sites
        )
        yield tag(heading, "", "Call sites that hold most")
        yield _table((">Holds", "", "Call site"), rows)
    for name, text in evidence.texts.items():
        yield tag(heading, "", _TEXTS.get(name, name))
        if name == "stacks.txt" and "stack_pid" in incident.details:
            yield tag("p", "quiet", f"The last that was taken before the end, of PID {incident.details['stack_pid']}.")
        yield tag("pre", "", text.strip("\n"))
    tables = [_table(("Process", ""), [(tag("span", "whole", k), v) for k, v in _facts(incident)])] * bool(
        incident.process
    )
    tables += [_breakdown(parts)] if (parts := incident.host.get("breakdown")) else []
    if tables:
        yield tag(heading, "", "At that moment")
        yield tag("div", "columns", *tables)
    if holders := incident.details.get("holders"):
        yield tag(heading, "", "Who held most")
        yield _table(("Job", "User", ">GPU memory", ">RAM"), holder_rows(holders))
    if incident.artefacts:
        yield tag(heading, "", "Stored with the incident")
        stored = (
            (
                tag("span", "whole", a.name),
                tag("span", "whole", a.state),
                a.reason or format_size(a.bytes) * bool(a.bytes),
            )
            for a in incident.artefacts
        )
        yield _table(("Artefact", "State", ""), stored)


def _footer(report: Report) -> Element:
    if report.redacted:
        note = "Redacted: names, paths, command lines and source lines are removed or replaced by numbered stand-ins."
    else:
        note = "It may hold user names, paths, command lines and source lines. Use --redact before you publish it."
    return tag("footer", "quiet", f"Written by {NAME} {__version__}. {note}")
