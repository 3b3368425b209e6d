"""What a check says."""

import re
from typing import Literal

import msgspec

from watchdogd.commands.doctor.figures import Figures

Outcome = Literal["ok", "warn", "fail", "skip"]
_HOME = re.compile(r"/home/[^/\s]+")


class Finding(msgspec.Struct, frozen=True):
    status: Outcome
    detail: str
    remedy: str | None = None
    figures: Figures | None = None
    # What stands in their place in a report that may be published, where they could name jobs, users or servers.
    public_detail: str | None = None
    public_remedy: str | None = None

    def published(self) -> dict[str, str | None]:
        """Give the finding as `--json` does, with nothing private."""
        detail = self.public_detail or self.detail
        remedy = self.public_remedy or self.remedy
        return {
            "status": self.status,
            "detail": _HOME.sub("~", detail),
            "remedy": remedy and _HOME.sub("~", remedy),
        }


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
