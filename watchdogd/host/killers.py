"""Knows the other programs that kill processes to free memory."""

KERNEL = "the kernel's OOM killer"
RAY = "raylet"
# By their process names, with how to switch each off.
RIVALS = {
    "earlyoom": "Run `sudo systemctl disable --now earlyoom`.",
    "nohang": "Run `sudo systemctl disable --now nohang nohang-desktop`.",
    "oomd": "Run `sudo systemctl disable --now oomd`.",
    "systemd-oomd": "Run `sudo systemctl mask --now systemd-oomd`.",
    RAY: "Start Ray with RAY_memory_monitor_refresh_ms=0, which switches off its memory monitor.",
}


def is_for_memory(killer: str, fatal: bool, host_is_low: bool) -> bool:
    """Tell whether `killer` probably ended a process to free memory. `fatal` means that it sent SIGKILL."""
    if killer == RAY:
        return fatal  # Ray's SIGTERM to an idle worker is routine
    if killer == KERNEL or killer in RIVALS:
        return True
    # A kill by a user or a launcher is routine while the host has room.
    return fatal and host_is_low
