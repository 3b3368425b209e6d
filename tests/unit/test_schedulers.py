"""Slurm's jobs and Kubernetes's pods, from the cgroups that they make."""

from dataclasses import replace

import pytest

from tests.unit.test_limits import left, process, settings
from watchdogd.base.units import GIB
from watchdogd.commands.render import place_facts, place_of
from watchdogd.daemon.gate import limits
from watchdogd.daemon.view.reports import identity_of
from watchdogd.evidence.incidents import Incident
from watchdogd.host.selectors import is_protected
from watchdogd.host.sensors.cgroups import Placement, parse_placement, pod_name

V2 = "0::/system.slice/slurmstepd.scope/job_{}/step_{}/user/task_0\n"
NAMED_NODE = "0::/system.slice/spark1_slurmstepd.scope/job_{}/step_{}/user/task_0\n"
V1 = "6:freezer:/slurm/uid_1000/job_{}/step_{}\n4:memory:/\n1:name=systemd:/system.slice/slurmd.service\n0::/\n"
UID = "1cc28c65-8265-11e8-925f-080027ee32dc"
STATIC_UID = "3d" * 16
ID = "c" * 64


def placed(text):
    one = process(held=GIB)
    one.placement = parse_placement(text.encode())
    return one


@pytest.mark.parametrize(
    ("text", "job"),
    [
        (V2.format(42, "batch"), "42"),
        (NAMED_NODE.format(42, 0), "42"),
        (V1.format(42, 0), "42"),
        ("4:memory:/slurm_spark1/uid_0/job_42/step_extern/task_0\n", "42"),
        ("0::/system.slice/slurmstepd.scope/sEKNKTV3WPV500/step_0/user/task_0\n", "sEKNKTV3WPV500"),
        ("0::/system.slice/slurmstepd.scope/system\n", None),
        ("0::/system.slice/batch.service/job_42\n", None),
        ("0::/user.slice/user-7.slice/user@7.service/app.slice/slurmstepd.scope/job_42\n", None),
    ],
)
def test_a_cgroup_gives_the_slurm_job(text, job):
    assert parse_placement(text.encode()).slurm_job == job


@pytest.mark.parametrize(
    ("layout", "unit", "cgroup"),
    [
        (V2, "slurmstepd.scope", "/system.slice/slurmstepd.scope"),
        (NAMED_NODE, "*slurmstepd.scope", "/system.slice/spark1_slurmstepd.scope"),
        (V1, "slurmd", "/system.slice/slurmd.service"),
    ],
)
def test_each_slurm_job_has_its_own_limit_and_a_slice_or_cgroup_limits_them_together(layout, unit, cgroup):
    config = settings(f"""
        limit = [
            {{unit = "{unit}", size = "10G"}}, {{cgroup = "{cgroup}", size = "20G"}},
            {{unit = "system.slice", size = "30G"}},
        ]
        protect.units = ["{unit}"]
    """)
    steps = [placed(layout.format(job, step)) for job, step in ((1, 0), (1, "batch"), (2, 0))]
    assert left(limits.groups(steps, config.limits, 0).values()) == {
        "Slurm job 1": 8,
        "Slurm job 2": 9,
        f"cgroup {cgroup}": 17,
        "unit system.slice": 27,
    }
    assert all(is_protected(step, config.protected) for step in steps)


@pytest.mark.parametrize(
    ("cgroup", "name"),
    [
        (f"/kubepods/burstable/pod{UID}/{ID}", "ml/trainer-0"),
        (f"/kubepods.slice/kubepods-pod{UID.replace('-', '_')}.slice/cri-containerd-{ID}.scope", "ml/trainer-0"),
        (f"/../../kubepods-burstable-pod{STATIC_UID}.slice/crio-{ID}.scope", "kube-system/etcd-spark1"),
        (f"/kubepods/pod{'0' * 32}/{ID}", None),
        (f"/docker/{ID}", None),
    ],
)
def test_a_pod_is_named_by_the_kubelets_folder(tmp_path, cgroup, name):
    for folder in (f"ml_trainer-0_{UID}", f"kube-system_etcd-spark1_{STATIC_UID}"):
        (tmp_path / folder).mkdir()
    assert pod_name(cgroup, tmp_path) == name
    assert pod_name(cgroup, tmp_path / "absent") is None


@pytest.mark.parametrize(
    ("names", "place", "fact"),
    [
        ({"slurm_job": "42"}, "Slurm job 42", ("Slurm job", "42")),
        ({"pod": "ml/trainer-0", "container_name": "k8s_main_trainer-0"}, "pod ml/trainer-0", ("Pod", "ml/trainer-0")),
    ],
)
def test_titles_tables_and_stories_say_where_a_job_runs(names, place, fact):
    one = process()
    one.placement = replace(Placement(f"/a.scope/{ID}"), **names)
    entry = identity_of(one) | {"user": "ana"}
    assert entry["title"] == f"python in {place}"
    assert place_of(entry) == place
    assert place_facts(entry)[0] == fact
    incident = Incident(id="1", kind="refused", pid=1, uid=0, time=0, summary="python asked.", process=entry)
    assert incident.story() == f"refused memory to python in {place} (PID 1, user ana) | why: python asked."
