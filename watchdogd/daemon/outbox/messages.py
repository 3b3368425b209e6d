"""What an alert says on a phone, alone or combined with others."""

import os
import re
import time
from collections import Counter
from collections.abc import Mapping, Sequence

import msgspec

from watchdogd import NAME
from watchdogd.base.text import printable
from watchdogd.config.alert_kinds import KINDS, SEVERITIES
from watchdogd.evidence.stored import Time
from watchdogd.evidence.wording import layout

CLEAR = "clear"
# Those that can be followed by an all-clear.
OF_MEMORY = ("warning", "refused", "failed", "stopped", "killed", "shortage")
# Together they stay under Discord's 2,000 characters, the tightest limit of the usual services.
_STORY_BYTES = 700
_NAME_BYTES = 48
_MOST_LINES = 4


class Alert(msgspec.Struct, frozen=True):
    kind: str
    priority: int  # syslog's, so the lowest is the most severe
    time: Time
    headline: str
    story: str
    advice: str = ""
    incident: str = ""


class Message(msgspec.Struct):
    title: str
    body: str
    priority: int
    good_news: bool = False


def _as_text(value: object, most_bytes: int, keep: str = "") -> str:
    """Clip text that a job chose. A zero-width space keeps a chat from reading it as a mention or a link."""
    whole = re.sub(r"@|:(?=//)", "\\g<0>\u200b", printable(str(value), keep))
    kept = whole.encode()[:most_bytes].decode(errors="ignore")
    return whole if kept == whole else f"{kept}…"


def _plain_name(name: object) -> str:
    """Replace whatever could be markup in a name, since Apprise does not escape a title for every service."""
    return _as_text(re.sub(r"[^\w .,:/=+()-]|(?<![^\W_])_", "?", str(name or "")), _NAME_BYTES)


def alert_of(kind: str, story: str, fields: Mapping[str, object]) -> Alert:
    """Fit an alert's text to a phone, and give it a title and advice."""
    is_dry_run = bool(fields.get("dry_run"))
    headline = f"{kind} (dry run)" if is_dry_run else kind
    if job := _whose_job(fields):
        headline += f", {job}"
    text = _as_text(story, _STORY_BYTES, keep="\n")
    if len(story.encode(errors="replace")) > _STORY_BYTES and fields.get("line"):
        text += f"\nline: {_as_text(fields['line'], 3 * _NAME_BYTES)}"
    incident = str(fields.get("incident") or "")
    advice = layout.advice_for_phone(kind, is_dry_run, incident)
    return Alert(kind, KINDS[kind].priority, time.time(), headline, text, advice, incident)


def _whose_job(fields: Mapping[str, object]) -> str:
    user = _plain_name(fields.get("user"))
    job = _plain_name(fields.get("title") or fields.get("name"))
    if not user or not job:
        return job
    return f"user {user}'s {job}" if user.isdecimal() else f"{user}'s {job}"


def all_clear(story: str) -> Alert:
    return Alert(CLEAR, SEVERITIES["info"], time.time(), "the danger has passed", story)


def combine(alerts: Sequence[Alert], dropped: int = 0) -> Message:
    """Make one message of alerts, given oldest first: the latest of the most severe in full, and a list of the rest.

    `dropped` counts those that the queue had no room for.
    """
    newest_first = alerts[::-1]
    main, *others = sorted(newest_first, key=lambda alert: alert.priority)
    others = [alert for alert in others if alert.kind != CLEAR]
    moment = time.strftime("At %Y-%m-%d %H:%M:%S %Z.", time.localtime(main.time))
    lines = [main.story, main.advice, moment, *_list_briefly(others, dropped)]

    of_memory = [alert for alert in alerts if alert.kind in (CLEAR, *OF_MEMORY)]
    if main.kind != CLEAR and of_memory and of_memory[-1].kind == CLEAR:
        lines.append(f"The danger has passed. {of_memory[-1].story}")

    title = f"{os.uname().nodename}: {main.headline}"
    if others or dropped:
        title += f" (+{len(others) + dropped})"
    body = "\n".join(line for line in lines if line)
    return Message(title, body, main.priority, good_news=main.kind == CLEAR)


def _list_briefly(alerts: Sequence[Alert], dropped: int) -> list[str]:
    """Give a line to each of the first few headlines, and count the rest."""
    lines = []
    unlisted = len(alerts) + dropped
    counts = Counter(alert.headline for alert in alerts)
    for headline, count in list(counts.items())[:_MOST_LINES]:
        latest = next(alert for alert in alerts if alert.headline == headline)
        line = f"Also: {headline}"
        if count > 1:
            line += f", {count} times"
        if latest.incident:
            line += f" (incident {latest.incident})"
        lines.append(f"{line}.")
        unlisted -= count
    if unlisted:
        lines.append(f"And {unlisted} more: see `sudo {NAME} incidents`.")
    return lines
