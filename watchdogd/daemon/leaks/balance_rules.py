"""Compares what the lines keep with what a process was measured to gain. Only growth that is real can be a leak."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from watchdogd.daemon.leaks.floor_rules import Account, FloorTrend
from watchdogd.daemon.leaks.layer_rules import LEVELS, Layer
from watchdogd.daemon.leaks.rules import Finding
from watchdogd.evidence.leaks import NOISE_BYTES, SETTLED_AFTER_S, Memory

_EXPLAINED_SHARE = 2 / 3  # pools grow in steps and samples have errors, so the two sides never match exactly
_MOST_TIMES_MEASURED = 4  # a line that seems to keep more than this is replacing older memory
_SETTLED_BYTES_PER_S = NOISE_BYTES / SETTLED_AFTER_S


class Measured(NamedTuple):
    """How one kind of a process's memory has grown."""

    trend: FloorTrend = FloorTrend()
    grown_bytes: int = 0  # in the whole watch
    is_settled: bool = True  # whatever it took before, it now gains less than the noise in SETTLED_AFTER_S
    creep: FloorTrend = FloorTrend()  # growth that goes on, but is so far too little to count


class Evidence(NamedTuple):
    """What one layer has seen of a process."""

    findings: Sequence[Finding] = ()
    is_current: bool = True  # False if the probes have been taken out since
    handed_out: Measured = Measured()  # by a pool, to all lines. It can fill for a long time before it grows.

    @property
    def has_leak(self) -> bool:
        return any(finding.bytes_per_s for finding in self.findings)


class Books(NamedTuple):
    """One kind of one process's memory: its growth, and the lines that explain it."""

    memory: Memory
    measured: Measured
    lines: list[tuple[Layer, Finding]]
    explained_at: dict[Layer, bool]  # whether the growth is explained by the layers above each

    @property
    def leaks(self) -> list[Finding]:
        return [finding for _, finding in self.lines if finding.bytes_per_s]

    @property
    def is_explained(self) -> bool:
        return _explains(sum(leak.bytes_per_s for leak in self.leaks), self.measured)

    @property
    def unexplained_bytes(self) -> int:
        if not self.leaks:
            return self.measured.grown_bytes
        if self.is_explained:
            return 0
        share = sum(leak.bytes_per_s for leak in self.leaks) / self.measured.trend.bytes_per_s
        return int(self.measured.grown_bytes * (1 - share))


def measure(accounts: Iterable[Account], now: float) -> Measured:
    """Combine several measures of the same memory. Each can miss growth, so the one that shows most counts."""
    trends = []
    grown_bytes = 0
    lately_bytes = 0
    for account in accounts:
        trends.append(account.floor.trend(now))
        grown_bytes = max(grown_bytes, account.grown_bytes(0, now))
        lately_bytes = max(lately_bytes, account.grown_bytes(now - SETTLED_AFTER_S, now))
    trend = max(trends, key=_rank, default=FloorTrend())
    if grown_bytes < NOISE_BYTES and not (trend.is_steady and trend.is_rising):
        creep = max((each for each in trends if each.is_creeping), default=FloorTrend())
        return Measured(is_settled=creep.bytes_per_s < _SETTLED_BYTES_PER_S, creep=creep)
    is_between_steps = trend.is_steady and trend.bytes_per_s >= _SETTLED_BYTES_PER_S
    return Measured(trend, grown_bytes, lately_bytes < NOISE_BYTES and not is_between_steps)


def balance(memory: Memory, measured: Measured, evidence: Mapping[Layer, Evidence]) -> Books:
    """Go down the levels of allocators for one kind of memory, until the lines that leak explain its growth."""
    measured = _with_filling_pools(measured, [evidence[layer] for layer in LEVELS[memory][0] if layer in evidence])
    lines: dict[object, tuple[Layer, Finding]] = {}
    explained_at = {}
    above_bytes_per_s = 0.0
    for level in LEVELS[memory]:
        is_explained = _explains(above_bytes_per_s, measured)
        is_highest_with_lines = not lines  # its lines are listed even if they do not leak
        for layer in level:
            explained_at[layer] = is_explained
            seen = evidence.get(layer, Evidence())
            for finding in seen.findings:
                if is_explained or not _is_borne_out(finding, seen, measured):
                    finding = finding._replace(bytes_per_s=0)
                if finding.site in lines:
                    # The same bytes pass through each layer, so a lower one counts only if it has seen far more.
                    _, earlier = lines[finding.site]
                    is_news = finding.bytes_per_s * _EXPLAINED_SHARE > earlier.bytes_per_s
                else:
                    is_news = is_highest_with_lines or finding.bytes_per_s > 0
                if is_news:
                    lines[finding.site] = (layer, finding)
        # What a pool hands out explains the growth below it, even where no line is named for it.
        named_per_s = sum(finding.bytes_per_s for _, finding in lines.values())
        handed_out_per_s = sum(evidence[layer].handed_out.trend.bytes_per_s for layer in level if layer in evidence)
        above_bytes_per_s = max(above_bytes_per_s, named_per_s, handed_out_per_s)
    return Books(memory, measured, list(lines.values()), explained_at)


def _with_filling_pools(measured: Measured, pools: Iterable[Evidence]) -> Measured:
    """Take what a pool hands out for the process's growth if that is more, since a pool fills before it grows."""
    filling = [pool.handed_out for pool in pools if pool.handed_out.trend.is_rising]
    return max([measured, *filling], key=lambda growth: _rank(growth.trend))


def _rank(trend: FloorTrend) -> tuple[bool, float]:
    return trend.is_steady and trend.is_rising, trend.bytes_per_s


def _explains(bytes_per_s: float, measured: Measured) -> bool:
    return bytes_per_s >= measured.trend.bytes_per_s * _EXPLAINED_SHARE


def _is_borne_out(finding: Finding, seen: Evidence, measured: Measured) -> bool:
    if not seen.is_current and not measured.trend.is_steady:
        return False  # it may have stopped since
    return finding.bytes_per_s <= measured.trend.bytes_per_s * _MOST_TIMES_MEASURED
