"""Limits and protection, against the policy alone."""

import pytest

from watchdogd.base import proc
from watchdogd.base.files import read_or_empty
from watchdogd.base.units import GIB
from watchdogd.config import Config
from watchdogd.config.load import parse
from watchdogd.daemon.gate import limits
from watchdogd.daemon.gate.rules import Headroom, Outcome, verdict
from watchdogd.host.model import GpuUse, Process
from watchdogd.host.programs import program_of
from watchdogd.host.room import Allowance
from watchdogd.host.selectors import is_protected
from watchdogd.host.sensors.cgroups import MemoryMax, Placement
from watchdogd.host.sensors.details import Details, Executable
from watchdogd.host.sensors.subuids import Owner
from watchdogd.kernel.layout import Account

PLENTY = Headroom(100 * GIB, 100 * GIB)


def process(cgroup="/", held=0, comm="python", argv=(), uid=1000):
    stat = proc.parse_stat(read_or_empty("/proc/self/stat"))._replace(comm=comm)
    gpu = GpuUse(Account(device=held, counted=held))
    return Process(stat, details=Details(argv), placement=Placement(cgroup, cgroup), usage=proc.Usage(uid=uid), gpu=gpu)


def settings(text):
    return Config(**parse(text.encode(), "f"))


def left(groups):
    return {g.name: (g.limit_bytes - g.charged_bytes - sum(map(limits.used_bytes, g.processes))) / GIB for g in groups}


def test_gpu_memory_counts_against_the_containers_memory_max():
    cgroup = f"/system.slice/docker-{'c' * 64}.scope"
    inside = [process(f"{cgroup}/worker", 2 * GIB), process(cgroup, 3 * GIB)]
    maxes = {cgroup: MemoryMax(cgroup, 8 * GIB, GIB), "/system.slice": None}
    (group,) = limits.groups([*inside, process("/other", 50 * GIB)], (), 0, maxes).values()
    assert group.processes == inside
    assert left([group]) == {f"memory.max of {cgroup}": 2}
    allowance = group.allowance(6 * GIB)
    assert allowance == Allowance(group.name, 8 * GIB, 6 * GIB, counts_ram=True)
    outcomes = [verdict(size, size, 0, PLENTY, [allowance], True) for size in (2 * GIB, 7 * GIB)]
    assert [(v.outcome, v.allowance) for v in outcomes] == [(Outcome.ADMIT, None), (Outcome.REFUSE, allowance)]
    assert limits.groups(inside, (), 0) == {}  # the switch is off


def test_a_wildcard_gives_each_match_its_own_limit_and_the_first_rule_wins():
    rules = settings("""
        limit = [
            {unit = "batch-big", size = "40G"}, {unit = "batch-*", size = "10G"},
            {container = "cccc", size = "50%"}, {cgroup = "/ml.slice", size = "60G"}, {user = "*", size = "70G"},
        ]
    """).limits
    processes = [process(f"/ml.slice/batch-{name}.service", GIB) for name in ("big", "a", "a", "b")]
    processes.append(process(f"/docker/{'c' * 64}", GIB, uid=7))
    assert left(limits.groups(processes, rules, 16 * GIB).values()) == {
        "unit batch-big.service": 39,
        "unit batch-a.service": 8,
        "unit batch-b.service": 9,
        "container cccccccccccc": 7,
        "cgroup /ml.slice": 56,
        "user 1000": 66,
        "user 7": 69,
    }


def test_protection_by_name_user_unit_container_and_cgroup():
    protected = settings("""
        [protect]
        names = ["redis-*", "serve.py", "a-name-of-many-characters"]
        users = [33]
        units = ["vllm"]
        containers = ["cccc"]
        cgroups = ["/prod"]
    """).protected
    spared = [
        process(comm="redis-server"),
        process(argv=("/usr/bin/python3", "-u", "/srv/serve.py")),
        process(comm="a-name-of-many-", argv=("/bin/a-name-of-many-characters",)),
        process(uid=33),
        process("/system.slice/vllm.service/sub"),
        process("/prod/a/b"),
        process(f"/docker/{'c' * 64}"),
    ]
    assert all(is_protected(each, protected) for each in spared)
    others = [process("/production"), process("/system.slice/vllm2.service"), process(argv=("python", "x", "serve.py"))]
    others.append(process(f"/docker/{'d' * 64}"))
    assert not any(is_protected(each, protected) for each in others)


def test_a_container_is_picked_by_its_name_or_its_id_and_has_one_limit():
    rules = settings("""
        limit = [
            {container = "cafe", size = "1G"}, {container = "lab-*", size = "2G"}, {container = "web", size = "3G"},
            {container = "*", size = "4G"},
        ]
    """).limits
    processes = [process("/system.slice/web.service")]
    for start, name in (("cafe", "lab-a"), ("1", "lab-b"), ("2", "web-2"), ("3", None), ("4", "cafe")):
        processes.append(inside := process())
        inside.placement = Placement(f"/docker/{start.ljust(64, '0')}", container_name=name)
    assert left(limits.groups(processes, rules, 0).values()) == {
        "container cafe00000000": 1,
        "container lab-b": 2,
        "container 200000000000": 4,
        "container 300000000000": 4,
        "container 400000000000": 1,
    }


@pytest.mark.parametrize(
    ("comm", "executable", "protected"),
    [
        ("Xorg", Executable("Xorg", 0), True),
        ("renamed", Executable("nvidia-cuda-mps-server", 0), True),
        ("kwin_wayland", None, True),
        ("nvidia-persiste", None, True),
        ("gdm_train.py", None, False),
        ("gdm_train.py", Executable("python3.12", 0), False),
        ("Xorg", Executable("python3.12", 0), False),
        ("Xorg", Executable("Xorg", 1000), False),
    ],
)
def test_built_in_protection_goes_by_the_executable_and_its_owner(comm, executable, protected):
    subject = process(comm=comm)
    subject.details = Details(executable=executable)
    assert is_protected(subject, ()) == protected


def descendant(*names):
    """Make a line of processes in one process group, and return the last. A name that ends in ! leads a new group."""
    parent = None
    group = 1
    for pid, name in enumerate(names, 100):
        if name.endswith("!"):
            group = pid
        child = process(comm=name.rstrip("!"))
        child.stat = child.stat._replace(pid=pid, group=group, session=1)
        child.parent = parent
        parent = child
    return parent


@pytest.mark.parametrize(
    ("line", "protected"),
    [
        ("vllm! VLLM::EngineCor VLLM::Worker", True),
        ("vllm! sh worker", True),
        ("bash! other! VLLM::EngineCor", False),
        ("vllm! bash! train", False),
        ("sshd train", False),
        ("bash train", False),
        ("jupyter-lab kernel", False),
        ("raylet ray::Trainer", False),
    ],
)
def test_a_protected_server_protects_its_workers_but_a_starter_of_jobs_protects_none(line, protected):
    names = settings('protect.names = ["vllm", "sshd", "bash", "jupyter-lab", "raylet"]').protected
    assert is_protected(descendant(*line.split()), names) == protected


@pytest.mark.parametrize(("name", "matches"), [("ipykernel", True), ("ipykernel_launcher", True), ("jupyter*", False)])
def test_a_notebook_is_picked_by_the_name_that_status_shows(name, matches):
    argv = ("python", "-m", "ipykernel_launcher", "-f", "kernel.json")
    kernel = process(comm="python")
    kernel.details = Details(argv=argv, program=program_of(argv))
    assert is_protected(kernel, settings(f'protect.names = ["{name}"]').protected) == matches


def test_a_server_protects_its_workers_only_while_it_lives():
    engine = descendant("vllm", "VLLM::EngineCor")
    engine.parent.alive = False
    assert not is_protected(engine, settings('protect.names = ["vllm"]').protected)


def test_a_protected_user_does_not_protect_what_it_starts_as_another():
    job = descendant("sudo", "train")
    job.parent.usage = proc.Usage(uid=0)
    assert not is_protected(job, settings('protect.users = ["root"]').protected)


def test_a_users_rules_cover_their_rootless_containers():
    contained = process(held=2 * GIB, uid=200033)
    contained.subuid_owner = Owner(1000, "ana")
    other = process(held=GIB, uid=1001)
    config = settings('protect.users = [1000]\nlimit = [{user = "*", size = "8G"}]')
    groups = limits.groups([contained, process(held=GIB), other], config.limits, 0)
    assert left(groups.values()) == {"user 1000": 5, "user 1001": 7}
    assert limits.limit_title("user 1000", contained) == "user ana"
    assert is_protected(contained, config.protected)
    assert not is_protected(other, config.protected)


def test_an_exempt_user_escapes_the_wildcard_and_no_other_limit():
    rules = settings("""
        limit = [{user = 7, size = "none"}, {user = "*", size = "8G"}, {unit = "batch", size = "4G"}]
    """).limits
    processes = [process("/batch.service", GIB, uid=7), process(held=GIB)]
    assert left(limits.groups(processes, rules, 0).values()) == {"unit batch.service": 3, "user 1000": 7}


def test_an_unknown_users_name_is_no_pattern():
    rules = settings('limit = [{user = "1*", size = "1G"}]').limits
    assert limits.groups([process()], rules, 0) == {}
