"""What `doctor` makes of figures that the simulated GPU cannot produce."""

import pytest
from msgspec.structs import replace

from watchdogd.base.units import MIB
from watchdogd.commands.doctor.findings import Change, Figures, Sample, warn
from watchdogd.commands.doctor.verdict import verdict

SIZE = 128 * MIB
NO_CHANGE = Change(0, 0, 0, 0, 0, 0)
ON_THE_GPU = replace(NO_CHANGE, ledger_bytes=SIZE, nvml_bytes=SIZE)
ALSO_IN_RAM = replace(ON_THE_GPU, mem_available_bytes=SIZE)


def measured(written=ON_THE_GPU, freed=NO_CHANGE):
    """Return the figures of a proof whose gate worked, with these changes for the device sample."""
    samples = {"device": Sample(SIZE, written, freed)}
    return Figures(counted=True, refused=True, worked_after_refusal=True, samples=samples)


CASES = {
    "sound": (measured(), "ok", "Proven"),
    "no NVML figure": (measured(replace(ON_THE_GPU, nvml_bytes=None)), "ok", "shows in: the ledger."),
    "takes RAM": (measured(ALSO_IN_RAM), "warn", "treated as discrete"),
    "a neighbour grew": (measured(ALSO_IN_RAM, replace(NO_CHANGE, mem_available_bytes=SIZE)), "ok", "Proven"),
    "NVML differs": (measured(replace(ON_THE_GPU, nvml_bytes=2 * SIZE)), "warn", "differs from the ledger"),
    "counted twice": (measured(replace(ON_THE_GPU, ledger_bytes=2 * SIZE)), "fail", "does not follow device memory"),
    "free missed": (measured(freed=replace(NO_CHANGE, ledger_bytes=SIZE)), "fail", "does not follow device memory"),
    "not refused": (replace(measured(), refused=False, worked_after_refusal=None), "fail", "past its limit"),
    "driver broken": (replace(measured(), worked_after_refusal=False, samples={}), "fail", "failed one that fits"),
}


@pytest.mark.parametrize(("figures", "status", "said"), CASES.values(), ids=CASES)
def test_the_verdict_on_a_discrete_gpu(figures, status, said):
    finding = verdict(figures, unified=False, uses_nvmap=False)
    assert finding.status == status
    assert said in finding.detail


def test_a_published_finding_has_no_home_folder():
    published = warn("Cannot probe /home/ana/lib/libcuda.so.1.", "Remove /home/ana/lib.").published()
    assert published["detail"] == "Cannot probe ~/lib/libcuda.so.1."
    assert published["remedy"] == "Remove ~/lib."
