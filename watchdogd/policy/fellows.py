"""The helpers that go with those caught growing."""

from collections.abc import Callable, Sequence

from watchdogd.model import Job, Process


def with_fellows(
    job: Job, chosen: Sequence[Process], since: float, noise_bytes: int, may_signal: Callable[[Process], bool]
) -> list[Process]:
    """Adds the job's other helpers that have grown lately, and puts whoever grew most first.

    The last stretch of a fall may last a few time slices, in which most of 16 compilers never ran.
    Left running, they would take the host back to the floor, and that would cost the server its life.
    """
    if not chosen:
        return []
    core = {process for member in job.members if member.gpu for process in (member, *member.ancestors())}
    taken = set(chosen)
    return [
        member
        for member in job.growers(since)
        if member in taken
        or (member not in core and member.growth and member.growth.since(since) >= noise_bytes and may_signal(member))
    ]
