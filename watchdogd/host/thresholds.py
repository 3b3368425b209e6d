"""The levels of available memory at which the daemon acts, worked out from the config and the host's size."""

from dataclasses import dataclass

from watchdogd.base.units import GIB, format_duration, format_size
from watchdogd.config import Config


def usual_reserve_bytes(total_bytes: int) -> int:
    """Return the default reserve: 1 GiB, or 2.5 % of RAM on a host too small to spare that."""
    return min(GIB, total_bytes // 40)


def noise_bytes(total_bytes: int) -> int:
    """Return the smallest change that counts as growth: a sixteenth of the default reserve, so 64 MiB at most."""
    return usual_reserve_bytes(total_bytes) // 16


@dataclass(frozen=True)
class Thresholds:
    """As available memory falls, the daemon first warns, then refuses calls at the reserve, and stops at the floor."""

    total_bytes: int
    unified: bool  # whether GPU memory is RAM
    reserve_bytes: int  # what GPU allocations must leave available
    floor_bytes: int  # below this, growth that the gate cannot see gets a job stopped
    warn_bytes: int
    warn_horizon_s: float  # warn only if the reserve would be reached within this time
    # A quarter of the default reserve at most: a change that matters to the host, and how early a job may be refused.
    margin_bytes: int
    noise_bytes: int  # the unit of what is too small to matter. Rules that must be quick use a part of it.
    process_limit_bytes: int  # 0 for no limit
    may_stop: bool

    @classmethod
    def of(cls, config: Config, total_bytes: int, unified: bool) -> "Thresholds":
        usual_reserve = usual_reserve_bytes(total_bytes)
        reserve = usual_reserve
        if config.reserve:
            reserve = config.reserve.of(total_bytes)
        process_limit = 0
        if config.process_limit:
            process_limit = config.process_limit.of(total_bytes)
        may_stop = config.stop
        if may_stop is None:
            may_stop = unified  # with a discrete GPU, the kernel's OOM killer works
        return cls(
            total_bytes=total_bytes,
            unified=unified,
            reserve_bytes=reserve,
            floor_bytes=reserve // 2,
            warn_bytes=reserve + config.warn_margin.of(total_bytes),
            warn_horizon_s=config.warn_horizon_s,
            margin_bytes=min(reserve, usual_reserve) // 4,
            noise_bytes=noise_bytes(total_bytes),
            process_limit_bytes=process_limit,
            may_stop=may_stop,
        )

    @property
    def critical_bytes(self) -> float:
        """Half of the floor. Below it there is room for one more reaction, so no other job may grow."""
        return self.floor_bytes / 2

    @property
    def no_time_bytes(self) -> float:
        """A quarter of the floor. Below it there is no time to wait for better evidence."""
        return self.floor_bytes / 4

    @property
    def least_blamed_bytes(self) -> int:
        """The least growth for which a job is blamed: 256 MiB on a DGX Spark."""
        return self.margin_bytes

    def describe(self) -> str:
        """Word the thresholds as the line that the daemon prints at start."""
        model = "unified" if self.unified else "discrete"
        line = (
            f"{format_size(self.total_bytes)} of RAM, {model} GPU memory: "
            f"warn below {format_size(self.warn_bytes)} available when the reserve is within "
            f"{format_duration(self.warn_horizon_s)}, reserve {format_size(self.reserve_bytes)}, "
            f"stop floor {format_size(self.floor_bytes)}"
        )
        if self.process_limit_bytes:
            line += f", process limit {format_size(self.process_limit_bytes)}"
        return line
