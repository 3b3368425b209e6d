"""What a check says."""

from typing import Literal

import msgspec

Outcome = Literal["ok", "warn", "fail", "skip"]


class Finding(msgspec.Struct, frozen=True):
    status: Outcome
    detail: str
    remedy: str | None = None


def ok(detail: str) -> Finding:
    return Finding("ok", detail)


def warn(detail: str, remedy: str) -> Finding:
    """The daemon can protect this host, though less well."""
    return Finding("warn", detail, remedy)


def fail(detail: str, remedy: str) -> Finding:
    """The ledger, the gate or the daemon itself cannot work."""
    return Finding("fail", detail, remedy)


def skip(detail: str, remedy: str) -> Finding:
    """It cannot be told, or does not apply."""
    return Finding("skip", detail, remedy)
