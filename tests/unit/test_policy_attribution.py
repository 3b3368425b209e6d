"""The breakdown of RAM, the estimate of touched managed pages, and the series that growth is read from."""

from hypothesis import given
from hypothesis import strategies as st

from tests.unit.policy_host import SPARK_BYTES, new_process
from watchdogd.base.proc import Usage
from watchdogd.base.units import GIB, MIB
from watchdogd.daemon.view.managed import confirm, estimate
from watchdogd.host.attribution import breakdown, to_blame
from watchdogd.host.model import Job, Touched
from watchdogd.host.sensors.smaps import Reading, Resident
from watchdogd.host.series import Series
from watchdogd.kernel.layout import Account

FIELDS = [
    *("MemFree", "AnonPages", "Active(anon)", "Inactive(anon)", "SwapCached", "Shmem", "Cached", "Buffers"),
    *("KReclaimable", "SUnreclaim", "PageTables", "Hugetlb", "GPUReclaim", "NvMapMemFree", "NvMapMemUsed", "Zram"),
]
sizes = st.integers(0, 64 * GIB)


def gpu_process(other=0, resident=0, **account):
    process = new_process("worker", gpu=True)
    process.gpu.account = Account(**account)
    process.gpu.other_bytes = other
    process.gpu.touched = Touched(resident)
    process.job = Job(process, [process])
    return process


@given(
    total=st.integers(1, 256 * GIB),
    fields=st.dictionaries(st.sampled_from(FIELDS), sizes),
    processes=st.lists(st.builds(gpu_process, sizes, sizes, device=sizes, pinned=sizes, vmm=sizes), max_size=3),
    unified=st.booleans(),
    idle=st.none() | sizes,
)
def test_the_breakdown_sums_to_memtotal_even_from_figures_that_disagree(total, fields, processes, unified, idle):
    parts = breakdown(fields | {"MemTotal": total}, processes, unified, idle)
    assert sum(parts.values()) == total
    assert min(parts.values()) >= 0


def test_what_a_job_left_in_the_driver_shows_as_its_pool():
    info = {"MemTotal": SPARK_BYTES, "MemFree": SPARK_BYTES - 100 * GIB, "AnonPages": 2 * GIB}
    parts = breakdown(info, [gpu_process(device=30 * GIB)], True, idle_unnamed=4 * GIB)
    assert (parts["gpu_device"], parts["driver_pool"], parts["unexplained"]) == (30 * GIB, 64 * GIB, 4 * GIB)


def test_a_discrete_devices_memory_is_not_in_the_breakdown():
    parts = breakdown({"MemTotal": 32 * GIB, "MemFree": 30 * GIB}, [gpu_process(device=80 * GIB, pinned=GIB)], False)
    assert (parts["gpu_device"], parts["gpu_pinned"], parts["unexplained"]) == (0, GIB, GIB)


def test_pages_in_the_swap_cache_are_anonymous():
    info = {"MemTotal": 8 * GIB, "AnonPages": 5 * GIB, "SwapCached": 2 * GIB, "Inactive(anon)": 6 * GIB}
    assert breakdown(info, [], True)["anonymous"] == 6 * GIB


def test_a_jetsons_own_figures_name_its_pool_and_what_no_process_holds():
    info = {"MemTotal": 8 * GIB, "MemFree": GIB, "NvMapMemFree": 2 * GIB, "NvMapMemUsed": 4 * GIB}
    parts = breakdown(info, [gpu_process(device=3 * GIB)], True)
    assert [parts[name] // GIB for name in ("gpu_device", "gpu_other", "driver_pool", "unexplained")] == [3, 1, 2, 1]


def test_memory_that_nobody_holds_is_blamed_only_if_it_made_the_difference():
    def blamed(tmpfs, short, held):
        return list(to_blame({"tmpfs": tmpfs, "huge_pages": MIB}, short, held, SPARK_BYTES, GIB))

    assert blamed(40 * GIB, 30 * GIB, 0) == blamed(40 * GIB, MIB, 75 * GIB) == ["tmpfs"]
    assert blamed(40 * GIB, 300 * GIB, 0) == blamed(2 * GIB, MIB, 110 * GIB) == []


def touched(processes, files=(), **after):
    """Estimate each process's touched pages, once its RssFile has risen by `files` and meminfo has become `after`."""
    before = {"MemTotal": SPARK_BYTES, "MemFree": 50 * GIB}
    baseline, _ = estimate(1000, None, processes, before, True)
    for process, size in zip(processes, files, strict=False):
        process.usage = Usage(file=size)
        process.gpu.touched = process.gpu.touched._replace(other_files=0)
    _, touched = estimate(1001, baseline, processes, before | after, True)
    return [touched.get(process, process.gpu.touched).total for process in processes]


def test_touched_pages_go_to_whose_resident_files_rose_with_them():
    assert touched([gpu_process(managed=8 * GIB) for _ in "ab"], (GIB, 2 * GIB), MemFree=47 * GIB) == [GIB, 2 * GIB]


def test_a_mapped_file_is_not_taken_for_touched_pages():
    assert touched([gpu_process(managed=8 * GIB)], [3 * GIB], MemFree=47 * GIB, Cached=3 * GIB) == [0]


def test_smaps_corrects_the_figure_but_not_for_pages_touched_while_it_was_read():
    gpu = gpu_process(resident=5 * GIB, managed=8 * GIB).gpu
    still = Reading(Usage(file=6 * GIB), Resident(managed=4 * GIB), Usage(file=6 * GIB))
    busy = still._replace(before=Usage(file=5 * GIB))
    assert confirm(gpu, 6 * GIB, still) == Touched(4 * GIB, 0, 4 * GIB, 2 * GIB)
    assert confirm(gpu, 6 * GIB, busy) == Touched(5 * GIB, 0, 4 * GIB, GIB)


def test_unexplained_growth_goes_to_the_only_job_with_untouched_managed_pages():
    assert touched([gpu_process(managed=8 * GIB), gpu_process(device=GIB)], MemFree=47 * GIB) == [3 * GIB, 0]
    assert touched([gpu_process(managed=GIB)], MemFree=47 * GIB) == [GIB]


def test_unexplained_growth_goes_to_nobody_when_it_could_be_anothers_or_zrams():
    assert touched([gpu_process(managed=8 * GIB), gpu_process(managed=8 * GIB)], MemFree=47 * GIB) == [0, 0]
    assert touched([gpu_process(managed=8 * GIB)], MemFree=49 * GIB, Zram=GIB) == [0]


def test_a_series_stays_small_and_within_a_fifth_of_the_truth():
    series = Series()
    steps = 50_000
    for step in range(steps + 1):
        series.record(step / 10, step * MIB)
    assert len(series.times) <= 384
    for age in (1, 10, 100, 1000, 10_000):
        assert age * MIB <= series.change_since((steps - age) / 10) <= 1.2 * age * MIB
