"""`summary` of a real daemon's incidents, and whether its advice works."""

import json
import sys

from tests.live.jobs import as_user
from tests.live.rig import wait_for
from watchdogd.base.units import GIB

NOBODY = 65534
# It gives up root once its modules are loaded, and so cannot read past an ACL.
AS_NOBODY = f"""
import encodings.utf_8_sig, locale, os, shutil, sys, watchdogd.commands, watchdogd.commands.summary.command
os.setgroups([]); os.setgid({NOBODY}); os.setuid({NOBODY})
sys.exit(watchdogd.commands.main(sys.argv[1:]))
"""


def summary(rig):
    return json.loads(rig.cli("summary", "--json").stdout)


def load(rig, *sizes_gib, **options):
    """Start a worker that allocates these sizes, and return it with the results of its calls."""
    worker = rig.worker(**options)
    rig.known(worker.pid)
    return worker, [worker.run(f"code_of(cuda.alloc, int({size} * GIB))") for size in sizes_gib]


def test_the_limit_that_it_advises_admits_the_job_once_the_daemon_acts(rig):
    limit = '[[limit]]\nuser = "nobody"\nsize = "{}"'
    rig.start("--dry-run", config=limit.format("8GiB"))
    assert "Nothing would have been refused, stopped or reaped." in rig.cli("summary").stdout
    load(rig, 20)
    worker, _ = load(rig, 6, 4.5, prefix=as_user(NOBODY))
    incident = rig.incident("refused", worker.pid, "would have been")
    text = rig.cli("summary").stdout
    (case,) = [each for each in summary(rig)["cases"] if each["only_reported"]]
    assert (case["user"], case["title"], case["incidents"]) == ("nobody", "puppet.py", [incident.id])
    assert "Raise the limit on user nobody from 8.0 GiB to at least 11.0 GiB." in text
    assert "WOULD HAVE BEEN" in text and "install --no-observe" in text
    worker.process.kill()
    rig.stop()
    rig.start(config=limit.format(case["advice"]["bytes"]))
    assert load(rig, 6, 4.5, 1, prefix=as_user(NOBODY))[1] == [0, 0, 2]


def test_the_reserve_that_it_advises_admits_the_call(rig):
    rig.simulate(available=20 * GIB)
    rig.start("--dry-run", "--reserve=10G")
    worker, _ = load(rig, 12)
    rig.incident("refused", worker.pid, "would have been")
    (advice,) = (case["advice"] for case in summary(rig)["cases"] if case["kind"] == "refused")
    assert advice["setting"] == "memory.reserve" and 7.5 * GIB < advice["bytes"] <= 8 * GIB
    worker.process.kill()
    worker.process.wait()
    rig.gpu.settle()
    rig.stop()
    rig.start(f"--reserve={advice['bytes']}")
    assert load(rig, 12)[1] == [0]


def test_it_says_what_is_pruned_and_what_is_another_users(rig):
    rig.start(config="incidents.max_count = 2")
    for prefix in (as_user(NOBODY), (), ()):
        rig.incident("refused", load(rig, 500, prefix=prefix)[0].pid, "was refused")
    wait_for(lambda: len(rig.incidents()) == 2)
    whole = summary(rig)
    assert (whole["pruned_at_most"], whole["unreadable"], len(whole["cases"])) == (1, 0, 2)
    text = rig.spawn([sys.executable, "-c", AS_NOBODY, "summary", *rig.folders], stdout=-1, text=True).communicate()[0]
    assert "1 incident that could not be read. Run as root" in text and "up to 1 incident no longer kept" in text
    assert [line.split()[1] for line in text.splitlines() if line.startswith("refused")] == ["nobody"]
    assert "more than the host has, so no setting would do" in text and "--no-observe" not in text
