"""What a job asked for, as against the calls that reach the driver.

torch answers a refusal by freeing its cache and asking once more. With expandable segments each attempt is a
run of equal cuMemCreate pieces, none of which is mapped until it has them all.
"""

from typing import NamedTuple

TORCH_ALLOCATOR = b"libc10_cuda"
# torch asks twice for these even with nothing to free, and then no call tells its retry from a new request.
RETRIED_KINDS = ("device", "vmm")


class Ask(NamedTuple):
    call_bytes: int
    total_bytes: int  # with the pieces before this call. For a refused run, the least that was wanted


def is_retry(first: Ask, second: Ask, freed_between: bool) -> bool:
    """Whether two refusals in a row were of one request. A loop that frees nothing is asking anew."""
    return freed_between and second.call_bytes == first.call_bytes


def is_met(refused: Ask, granted: Ask) -> bool:
    """Whether the thread's next request got what had been refused. Placed elsewhere, a run may be a piece shorter."""
    return granted.call_bytes == refused.call_bytes and granted.total_bytes >= refused.total_bytes - refused.call_bytes


def errors_of_torch(refused_calls: int) -> int:
    """Return how many out-of-memory errors torch has raised for so many refused calls."""
    return (refused_calls + 1) // 2
