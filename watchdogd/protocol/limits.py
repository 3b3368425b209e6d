"""The names of limits. A name identifies its limit in `status` and in stored incidents, so these forms are fixed."""

PROCESS = "the process"  # gate.process_limit
JOB_PREFIX = "the job of PID "  # `exec --limit`
CGROUP_PREFIX = "memory.max of "
UNGUARANTEED = "the unguaranteed GPU memory"  # of discrete GPUs
USER_PREFIX = "user "  # followed by the uid


def limited_uid(name: str) -> int | None:
    """Return the uid that a limit applies to, or None if the limit is not a user's."""
    uid = name.removeprefix(USER_PREFIX)
    if name.startswith(USER_PREFIX) and uid.isdecimal():
        return int(uid)
    return None
