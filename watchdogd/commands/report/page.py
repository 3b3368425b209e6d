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
from watchdogd.commands.report.gather import Evidence, PageData, moment_of, pids_of
from watchdogd.commands.report.markup import document, tag
from watchdogd.commands.report.timeline import Timeline
from watchdogd.evidence.incidents import Artefact, Incident, Line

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
    "gave_up": "Job gave up waiting",
}
_TEXTS = {"stacks.txt": "Stacks", "kernel-stack.txt": "Kernel stack", "kernel-log.txt": "Kernel log"}
_PROCESS_LABELS = {
    "name": "Name",
    "pid": "PID",
    "job": "Job",
    "title": "Title",
    "notebook": "Notebook",
    "command": "Command",
    "user": "User",
}
NO_HISTORY = "The flight recorder has no history for this time, so there is no chart."


def render(report: PageData) -> str:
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
    body = tag("body", "", tag("h1", "", title), tag("p", "quiet", _subtitle(report, zone)), _verdict(report, zone))
    body.extend(_history(report, zone))
    if report.focus:
        body.extend(_incident(report, report.focus, zone))
    else:
        body.extend(_range(report, zone))
    body.append(_footer(report))
    return document(tag("html", "", head, body, lang="en"))


def _clock(moment: float, zone: Zone, layout: str = "%Y-%m-%d %H:%M:%S") -> str:
    return datetime.datetime.fromtimestamp(moment, datetime.timezone.utc).astimezone(zone).strftime(layout)


def _unbroken(text: str) -> Element:
    """Keep a text on one line."""
    return tag("span", "whole", text)


def _title(incident: Incident) -> str:
    title = _HEADLINES.get(incident.kind, incident.kind)
    if "verdict" in incident.details:
        title += f": {incident.details['verdict']}"
    if incident.dry_run:
        title += " (dry run)"
    return title


def _subtitle(report: PageData, zone: Zone) -> str:
    with_zone = "%Y-%m-%d %H:%M:%S %Z"
    if focus := report.focus:
        parts = [f"Incident {focus.id}", _clock(moment_of(focus), zone, with_zone)]
        if focus.last_time:
            parts.append(f"{focus.count} times until {_clock(focus.last_time, zone)}")
    else:
        start = _clock(report.since, zone) if report.since > 0 else "The first record"
        parts = [f"{start} to {_clock(report.until, zone, with_zone)}"]
    if report.host_name:
        parts.append(report.host_name)
    if report.redacted:
        parts.append("redacted")
    return " · ".join(parts)


def _verdict(report: PageData, zone: Zone) -> Element:
    if focus := report.focus:
        return tag("p", f"verdict {focus.kind}", focus.story())
    counts = ", ".join(f"{count} {kind}" for kind, count in report.counts.items())
    text = f"Incidents: {counts or 'none'}. {report.withheld}".rstrip()
    timeline = report.timeline
    if timeline.stretches:
        lowest = f"{format_size(timeline.lowest_bytes)}, at {_clock(timeline.lowest_time, zone)}"
        text = f"The least memory available was {lowest}. {text}"
    return tag("p", "verdict", text)


def _table(columns: Sequence[str], rows: Iterable[Sequence[Element | str]]) -> Element:
    """Make a table. A column whose name starts with > holds numbers."""
    styles = ["number" if name.startswith(">") else "" for name in columns]

    def row(cell_tag: str, cells: Iterable[Element | str]) -> Element:
        element = tag("tr")
        for style, cell in zip(styles, cells, strict=True):
            element.append(tag(cell_tag, style, cell))
        return element

    table = tag("table", "", row("th", [name.lstrip(">") for name in columns]))
    for cells in rows:
        table.append(row("td", cells))
    return table


def _history(report: PageData, zone: Zone) -> Iterator[Element]:
    yield tag("h2", "", "RAM in use")
    if not report.timeline.stretches:
        yield tag("p", "quiet", NO_HISTORY)
        return
    yield tag("figure", "", ram_chart(report, zone))
    if report.timeline.has_device_memory:
        yield tag("h2", "", "GPU memory")
        yield tag("figure", "", gpu_chart(report, zone))
    yield _legend(report.timeline)


def _legend(timeline: Timeline) -> Element:
    legend = tag("ul", "legend")

    def add(style: str, name: str, note: str = "") -> None:
        legend.append(tag("li", "", tag("i", style), name, tag("span", "quiet", note)))

    rest_style, *job_styles, others_style = layer_styles(len(timeline.jobs))
    for style, job in zip(job_styles, timeline.jobs, strict=True):
        note = f" PID {job.pid}, peak {format_size(job.peak_host_bytes)}"
        if timeline.has_device_memory:
            note += f", GPU {format_size(job.peak_gpu_bytes)}"
        if job.is_focus:
            note += " (this incident)"
        add(style, job.title or job.name, note)
    if any(point.host_bytes[-1] or point.gpu_bytes[-1] for point in timeline.points):
        add(others_style, "Other jobs")
    add(rest_style, "Not in any job")
    return legend


def _events(report: PageData, events: Iterable[Incident], zone: Zone) -> Element:
    def row(event: Incident) -> list[Element | str]:
        return [
            tag("span", f"badge {event.kind}", event.id, id=f"incident-{event.id}"),
            _unbroken(_clock(moment_of(event), zone, "%b %d %H:%M:%S")),
            _unbroken(event.label),
            "This incident." if report.focus and event.id == report.focus.id else event.story(),
        ]

    return _table(("ID", "Time", "Kind", "What happened"), map(row, events))


def _left_out(report: PageData) -> Iterator[Element]:
    count = sum(report.counts.values()) - len(report.events)
    if count > 0:
        yield tag("p", "quiet", f"{count} earlier ones are left out.")


def _incident(report: PageData, focus: Incident, zone: Zone) -> Iterator[Element]:
    """Show one incident: its evidence, then its job's other incidents, and the rest in a closed section."""
    yield from _evidence(report.evidence[0], "h2")
    pids = pids_of(focus)
    own = {event.id: event for event in report.events if event.id == focus.id or pids & pids_of(event)}
    if len(own) > 1:
        yield tag("h2", "", "Events of this job")
        yield _events(report, own.values(), zone)
    if others := [event for event in report.events if event.id not in own]:
        label = tag("summary", "", f"Other events at that time: {len(others)}")
        yield tag("details", "", label, *_left_out(report), _events(report, others, zone))


def _range(report: PageData, zone: Zone) -> Iterator[Element]:
    """Show a time range: its incidents, its worst moment, and the evidence of the latest few."""
    if report.events:
        yield tag("h2", "", "Events")
        yield from _left_out(report)
        yield _events(report, report.events, zone)
    if report.timeline.stretches:
        yield tag("h2", "", "RAM when least was available")
        yield tag("div", "columns", _breakdown(report.timeline.lowest_parts))
    if report.evidence:
        yield tag("h2", "", "Evidence of the latest incidents")
    for evidence in report.evidence:
        incident = evidence.incident
        label = f"Incident {incident.id}: {_title(incident)}, {_clock(moment_of(incident), zone)}"
        yield tag("details", "", tag("summary", "", label), *_evidence(evidence, "h3"))


def _breakdown(parts: dict[str, int]) -> Element:
    return _table(("RAM", ">Size", ">Share"), breakdown_rows(parts))


def _evidence(evidence: Evidence, heading: str) -> Iterator[Element]:
    """Show all that was stored with an incident, under headings of the given tag."""
    incident = evidence.incident
    watch = evidence.watch
    if watch and watch.sites:
        key = "Each frame is as wide as the bytes kept below it, and a leak is red."
        yield tag(heading, "", "Allocations that stayed alive")
        yield tag("p", "quiet", f"{watch.verdict()} {key}")
        yield flame_graph(watch)
    if evidence.sites:
        yield tag(heading, "", "Call sites that hold most")
        yield _call_sites(evidence.sites)
    for name, text in evidence.texts.items():
        yield tag(heading, "", _TEXTS.get(name, name))
        if name == "stacks.txt" and "stack_pid" in incident.details:
            yield tag("p", "quiet", f"The last that was taken before the end, of PID {incident.details['stack_pid']}.")
        yield tag("pre", "", text.strip("\n"))
    tables = []
    if incident.process:
        rows = [(_unbroken(label), value) for label, value in _process_facts(incident)]
        tables.append(_table(("Process", ""), rows))
    if parts := incident.host.get("breakdown"):
        tables.append(_breakdown(parts))
    if tables:
        yield tag(heading, "", "At that moment")
        yield tag("div", "columns", *tables)
    if holders := incident.details.get("holders"):
        yield tag(heading, "", "Who held most")
        yield _table(("Job", "User", ">GPU memory", ">RAM"), holder_rows(holders))
    if incident.artefacts:
        yield tag(heading, "", "Stored with the incident")
        yield _table(("Artefact", "State", ""), map(_artefact_row, incident.artefacts))


def _call_sites(sites: Sequence[Line]) -> Element:
    largest = max(site.bytes or 0 for site in sites) or 1
    rows: list[Sequence[Element | str]] = []
    for site in sites:
        size = site.bytes or 0
        bar = tag("span", "bar", tag("span", style=f"width:{size / largest:.1%}"))
        place = tag("span", "", str(site), tag("code", "", site.source))
        rows.append((format_size(size), bar, place))
    return _table((">Holds", "", "Call site"), rows)


def _process_facts(incident: Incident) -> list[tuple[str, str]]:
    """List what an incident says of its process, as labels and values. A stored incident may lack any of them."""
    process = incident.process
    facts = [(label, str(process[name])) for name, label in _PROCESS_LABELS.items() if process.get(name) is not None]
    facts += place_facts(process)
    torch = process.get("torch") or {}
    sizes = {
        "GPU memory": process.get("gpu_bytes"),
        "RAM": process.get("host_bytes"),
        "torch's tensors": torch.get("tensors_bytes"),
        "torch's cache": torch.get("cache_bytes"),
        "Outside torch": torch.get("outside_bytes"),
    }
    facts += [(label, format_size(size)) for label, size in sizes.items() if size is not None]
    return facts


def _artefact_row(artefact: Artefact) -> tuple[Element, Element, str]:
    note = artefact.reason
    if not note and artefact.bytes:
        note = format_size(artefact.bytes)
    return _unbroken(artefact.name), _unbroken(artefact.state), note


def _footer(report: PageData) -> Element:
    if report.redacted:
        note = "Redacted: names, paths, command lines and source lines are removed or replaced by numbered stand-ins."
    else:
        note = "It may hold user names, paths, command lines and source lines. Use --redact before you publish it."
    return tag("footer", "quiet", f"Written by {NAME} {__version__}. {note}")
