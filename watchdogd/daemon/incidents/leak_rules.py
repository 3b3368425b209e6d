"""Whether a leak that was found still holds.

It holds while its job grows on at something like the leak's pace. So a load or a cache that was filling is soon
forgotten. A job that has hit a wall cannot grow, and then its leak holds for as long as it keeps the memory.
"""

from dataclasses import dataclass

_SLOWEST_SHARE = 1 / 4  # of the leak's pace, since a job does other things between the rounds of its loop
SHORTEST_PAUSE_S = 10.0  # that ends a leak. A refusal takes a few seconds to be filed.
_PAUSE_SHARE = 1 / 4  # of the time for which it has held: an old leak may pause for an evaluation, and a load is short


@dataclass
class Progress:
    """How a job has grown since its leak was found."""

    bytes_per_s: int
    round_s: float  # long enough to show growth: the watch's length, or the time to take more than the noise
    found_at: float
    start_bytes: int  # the job's size before the watch
    held_at: float  # when the leak last held
    mark_bytes: float  # the size from which the job must grow on
    blocked_bytes: int = 0  # its size when it hit a wall
    is_given_back: bool = False  # the job is no larger than before the watch

    def follow(self, now: float, size_bytes: int, noise_bytes: int) -> None:
        self.is_given_back = size_bytes <= self.start_bytes
        expected_bytes = self.bytes_per_s * (now - self.held_at)
        if self.blocked_bytes and size_bytes > self.blocked_bytes + noise_bytes:
            self.blocked_bytes = 0
        if size_bytes > self.mark_bytes + expected_bytes * _SLOWEST_SHARE:
            # No further than the leak could have come, or a checkpoint's peak would be the size to beat.
            self.mark_bytes = min(size_bytes, self.mark_bytes + expected_bytes)
            self.held_at = now
        elif self.blocked_bytes and not self.is_given_back:
            self.held_at = now

    def holds(self, now: float) -> bool:
        allowed_s = max(SHORTEST_PAUSE_S, self.round_s)
        if not self.is_given_back:
            allowed_s = max(allowed_s, (self.held_at - self.found_at) * _PAUSE_SHARE)
        return now - self.held_at <= allowed_s
