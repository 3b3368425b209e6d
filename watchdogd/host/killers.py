"""Which deaths of GPU processes are another memory killer's work."""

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
    """A user's or a launcher's kill is routine while the host has room, and so is Ray's SIGTERM to an idle worker."""
    return (killer in (KERNEL, *RIVALS) and (fatal or killer != RAY)) or (fatal and host_is_low)
