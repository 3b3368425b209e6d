"""The kinds of alert, and how severe each is."""

import syslog
from typing import NamedTuple

SEVERITIES = {
    "critical": syslog.LOG_CRIT,
    "error": syslog.LOG_ERR,
    "warning": syslog.LOG_WARNING,
    "notice": syslog.LOG_NOTICE,
    "info": syslog.LOG_INFO,
}


class Kind(NamedTuple):
    """How one kind of alert is marked in the journal."""

    message_id: str
    priority: int  # syslog's, where lower is more severe


# systemd/gpu-watchdogd.catalog explains each kind, under its message id.
KINDS = {
    "snapshot": Kind("5f0c1e7a9b2d4c58a3e6d41b7c90f201", syslog.LOG_INFO),
    "warning": Kind("c2a84d6e1f3b47098d5c7e20b9a4f302", syslog.LOG_WARNING),
    "refused": Kind("8e3b7f10d64a4b2c9f15a0c8e72d6403", syslog.LOG_ERR),
    "failed": Kind("6b1f04d7e2a94c35b8d07c59f3e1a411", syslog.LOG_ERR),
    "stopped": Kind("1d97c5b3a80e4f6db24e93f7051ac504", syslog.LOG_CRIT),
    "killed": Kind("d38a5c17f9e6420bb41c6a0e85d27f12", syslog.LOG_ERR),
    "orphan": Kind("a64e20f9c7154d83be0a6d3c918f7605", syslog.LOG_WARNING),
    "postmortem": Kind("73b1d8c40e2f49a5861fc5e9a03b4706", syslog.LOG_ERR),
    "unkillable": Kind("e05f9a2b6c8d41e7930b4d17f6c2a807", syslog.LOG_CRIT),
    "shortage": Kind("49c6e3d1b57a40f2a8d90e64c1b35908", syslog.LOG_ERR),
    "blind": Kind("9a4e72c0b1d84f36a5c7e08d3b6f2c14", syslog.LOG_ERR),
    "idle": Kind("f41c7b92d05e4a68b3a9e6270c8d5f13", syslog.LOG_WARNING),
    "gave_up": Kind("3e7a51c8d92b4f06a1c4b8e05d7f9215", syslog.LOG_NOTICE),
    "suspect": Kind("b7d20a5e83f14c69952e7ab0d48c1a09", syslog.LOG_NOTICE),
    "degraded": Kind("2c8f61b94d0e47a3bf7358e1a92d0b10", syslog.LOG_NOTICE),
}
