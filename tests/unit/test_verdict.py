"""What `doctor` makes of figures that the simulated GPU cannot produce."""

import pytest
from msgspec.structs import replace

from watchdogd.base.units import MIB
from watchdogd.commands.doctor.figures import Change, Figures, Sample
from watchdogd.commands.doctor.findings import warn
from watchdogd.commands.doctor.verdict import verdict

SIZE = 128 * MIB
NOTHING = Change(0, 0, 0, 0, 0, 0)
ON_A_CARD = Sample(SIZE, replace(NOTHING, ledger_bytes=SIZE, nvml_bytes=SIZE), NOTHING)
SOUND = Figures(counted=True, refused=True, worked_after_refusal=True, samples={"device": ON_A_CARD})


def with_device(written=None, freed=None):
    sample = Sample(SIZE, replace(ON_A_CARD.written, **written or {}), replace(NOTHING, **freed or {}))
    return replace(SOUND, samples={"device": sample})


@pytest.mark.parametrize(
    ("figures", "status", "said"),
    [
        (SOUND, "ok", "Proven"),
        (with_device({"nvml_bytes": None}), "ok", "shows in: the ledger."),
        (with_device({"mem_available_bytes": SIZE}), "warn", "treated as discrete"),
        (with_device({"mem_available_bytes": SIZE}, {"mem_available_bytes": SIZE}), "ok", "Proven"),  # a neighbour grew
        (with_device({"nvml_bytes": 2 * SIZE}), "warn", "differs from the ledger"),
        (with_device({"ledger_bytes": 2 * SIZE}), "fail", "does not follow device memory"),
        (with_device(freed={"ledger_bytes": SIZE}), "fail", "does not follow device memory"),
        (replace(SOUND, refused=False, worked_after_refusal=None), "fail", "past its limit"),
        (replace(SOUND, worked_after_refusal=False, samples={}), "fail", "failed one that fits"),
    ],
)
def test_the_verdict_on_a_discrete_gpu(figures, status, said):
    finding = verdict(figures, unified=False, by_nvmap=False)
    assert finding.status == status and said in finding.detail


def test_a_published_finding_has_no_home_folder():
    published = warn("Cannot probe /home/ana/lib/libcuda.so.1.", "Remove /home/ana/lib.").published()
    assert (published["detail"], published["remedy"]) == ("Cannot probe ~/lib/libcuda.so.1.", "Remove ~/lib.")
