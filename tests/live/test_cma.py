"""A simulated Spark whose kernel has set 9.3 GiB aside as CMA, and does not say so in CmaTotal."""

from tests.live.test_doctor import doctor, leave_out_trials
from watchdogd.base.units import GIB

CMA_BYTES = int(9.3 * GIB) & ~0xFFF


def test_a_call_that_only_cma_could_serve_is_refused_and_the_message_says_why(rig):
    rig.simulate(available=19 * GIB // 2, host_cma=CMA_BYTES)
    rig.start("--reserve=100M")
    worker = rig.worker()
    assert worker.run("code_of(cuda.alloc, 4 * GIB)") == 2
    assert "9.3 GiB of MemAvailable is CMA" in rig.incident("refused", worker.pid).summary
    assert rig.status()["host"]["cma_free_bytes"] == CMA_BYTES
    assert "CMA area" in rig.cli("status").stdout
    leave_out_trials(rig)
    finding = doctor(rig)["cma"]
    assert finding["status"] == "warn"
    assert "9.3 GiB" in finding["detail"]
    assert "kho=off" in finding["remedy"]


def test_a_call_that_fits_beside_the_area_is_never_held(rig):
    rig.simulate(available=40 * GIB, host_cma=CMA_BYTES)
    rig.start()
    assert rig.worker().run("code_of(cuda.alloc, 4 * GIB)") == 0
    assert (rig.status()["gate"]["held"], rig.incidents()) == (0, [])


def test_beside_a_discrete_gpu_the_area_is_ordinary_ram(rig):
    rig.simulate(available=19 * GIB // 2, host_cma=CMA_BYTES, model="discrete")
    host = rig.start()["host"]
    assert (host["available_bytes"], host["cma_free_bytes"]) == (19 * GIB // 2, 0)
    leave_out_trials(rig)
    assert doctor(rig)["cma"]["status"] == "ok"
