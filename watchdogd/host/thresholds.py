"""The levels that the decisions turn on, worked out from the config and the host's size."""

from dataclasses import dataclass

from watchdogd.base.units import GIB, format_duration, format_size
from watchdogd.config import Config


def usual_reserve_bytes(total_bytes: int) -> int:
    return min(GIB, total_bytes // 40)


def noise_bytes(total_bytes: int) -> int:
    """A change below this is not growth."""
    return usual_reserve_bytes(total_bytes) // 16


@dataclass(frozen=True)
class Thresholds:
    total_bytes: int
    unified: bool
    reserve_bytes: int
    floor_bytes: int
    warn_bytes: int
    warn_horizon_s: float
    margin_bytes: int  # the most by which the gate refuses a job early
    noise_bytes: int
    process_limit_bytes: int
    may_stop: bool

    @classmethod
    def of(cls, config: Config, total_bytes: int, unified: bool) -> "Thresholds":
        usual = usual_reserve_bytes(total_bytes)
        reserve = config.reserve.of(total_bytes) if config.reserve else usual
        return cls(
            total_bytes=total_bytes,
            unified=unified,
            reserve_bytes=reserve,
            floor_bytes=reserve // 2,
            warn_bytes=reserve + config.warn_margin.of(total_bytes),
            warn_horizon_s=config.warn_horizon_s,
            margin_bytes=min(reserve, usual) // 4,
            noise_bytes=noise_bytes(total_bytes),
            process_limit_bytes=config.process_limit.of(total_bytes) if config.process_limit else 0,
            may_stop=unified if config.stop is None else config.stop,
        )

    def describe(self) -> str:
        limit = f", process limit {format_size(self.process_limit_bytes)}" if self.process_limit_bytes else ""
        return (
            f"{format_size(self.total_bytes)} of RAM, {'unified' if self.unified else 'discrete'} GPU memory: "
            f"warn below {format_size(self.warn_bytes)} available when the reserve is within "
            f"{format_duration(self.warn_horizon_s)}, reserve {format_size(self.reserve_bytes)}, "
            f"stop floor {format_size(self.floor_bytes)}{limit}"
        )
