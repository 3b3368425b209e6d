"""What `install` and the package say of the proof. They run it only on a GPU that no job is using."""

from watchdogd import NAME
from watchdogd.base.errors import WatchdogError
from watchdogd.commands.doctor import record
from watchdogd.commands.doctor.checks import examine_driver
from watchdogd.commands.doctor.facts import gather
from watchdogd.commands.doctor.proof import prove_if_idle
from watchdogd.config import Config

_DEADLINE_S = 15.0
_PROVEN = "The gate has been proven on this host's kernel and driver."
_NOT_PROVEN = "The gate has not been proven on this host."
_DOCTOR = f"`sudo {NAME} doctor`"


def proof_after_install(config: Config) -> str:
    """Prove the gate if that can disturb nobody, and say how things stand. The install has succeeded either way."""
    try:
        facts = gather(config, None, _DEADLINE_S)
        finding = examine_driver(facts, prove_if_idle)
    except (WatchdogError, OSError) as error:
        return f"{_NOT_PROVEN} The test did not start: {error}. Run {_DOCTOR}."
    if not record.is_proven(facts):
        return f"{_NOT_PROVEN} {finding.detail} Run {_DOCTOR}."
    if finding.status in ("ok", "skip"):
        return _PROVEN
    return f"{_PROVEN} {_DOCTOR} has something to look at."
