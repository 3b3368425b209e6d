"""What an alert says on a phone, alone or folded with others."""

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
_STORY_BYTES, _NAME_BYTES, _MOST_LINES = 700, 48, 4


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
    """A job chooses its names. A zero-width space keeps a chat from reading them as a mention or a link."""
    whole = re.sub(r"@|:(?=//)", "\\g<0>\u200b", printable(str(value), keep))
    kept = whole.encode()[:most_bytes].decode(errors="ignore")
    return kept + "…" * (kept != whole)


def _plain_name(name: object) -> str:
    """For a title, which Apprise does not escape for every service."""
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


def fold(alerts: Sequence[Alert], dropped: int = 0) -> Message:
    """The latest of the most severe in full, and a count of the others. `alerts` are oldest first."""
    main, *others = sorted(alerts, key=lambda alert: -alert.priority)[::-1]
    lines = [main.story, main.advice, time.strftime("At %Y-%m-%d %H:%M:%S %Z.", time.localtime(main.time))]
    others = [alert for alert in others if alert.kind != CLEAR]
    shown = list(Counter(alert.headline for alert in others).items())[:_MOST_LINES]
    for headline, count in shown:
        latest = next(alert.incident for alert in others if alert.headline == headline)
        lines.append(f"Also: {headline}{f', {count} times' * (count > 1)}{f' (incident {latest})' * bool(latest)}.")
    if rest := len(others) + dropped - sum(count for _, count in shown):
        lines.append(f"And {rest} more: see `sudo {NAME} incidents`.")
    last = next((alert for alert in reversed(alerts) if alert.kind in (CLEAR, *OF_MEMORY)), main)
    if last.kind == CLEAR != main.kind:
        lines.append(f"The danger has passed. {last.story}")
    more = f" (+{len(others) + dropped})" * bool(others or dropped)
    title = f"{os.uname().nodename}: {main.headline}{more}"
    return Message(title, "\n".join(filter(None, lines)), main.priority, main.kind == CLEAR)
