"""A line's text is read as the job would read it."""

import json
import os
import sqlite3

import pytest

from tests.live.jobs import as_user
from tests.live.rig import wait_for
from watchdogd.daemon.incidents.collect.sources import file_access_of, read_from
from watchdogd.evidence.incidents import Line

USER = 54321
CELL = "abc"
CELL_FILE = "/tmp/ipykernel_7/3350977461.py"


def sources(worker, *paths, line=1, **options):
    lines = [Line(str(path), line, "f") for path in paths]
    return [found.source for found in read_from(file_access_of(worker.pid, **options), lines, 30)]


def test_lines_come_back_in_order_with_their_text(rig):
    path = rig.write("a.py", "first = 1\nif first:\n    second = '\x1b[2J'")
    worker = rig.worker(gpu=False, cwd=rig.folder)
    lines = [Line(str(path), 3, "f", bytes=7), Line("libc.so.6", 0, "read"), Line("a.py", 1, "g"), Line("a.py", 9, "h")]
    found = read_from(file_access_of(worker.pid), lines, 30)
    assert [line.source for line in found] == ["second = '\\x1b[2J'", "", "first = 1", ""]
    assert list(map(str, found)) == list(map(str, lines))
    assert found[0].bytes == 7
    assert read_from(file_access_of(worker.pid), lines, 0) == lines


@pytest.mark.parametrize("prefix", [as_user(USER), ["setpriv", "--bounding-set=-all"]], ids=["user", "confined root"])
def test_nothing_is_read_that_the_job_could_not(rig, prefix):
    public = rig.write("public.py", "public")
    private = rig.write("private.py", "private")
    os.chown(private, USER + 1, USER + 1)
    private.chmod(0o600)
    link = rig.folder / "link.py"
    link.symlink_to(private)
    assert sources(rig.worker(prefix=prefix, gpu=False), public, private, link) == ["public", "", ""]
    root = rig.worker(gpu=False)
    assert sources(root, link) == ["private"]
    assert sources(root, public, owner=USER) == [""]


def test_only_plain_files_of_code_are_read(rig):
    pipe = rig.folder / "pipe.py"
    os.mkfifo(pipe)
    ring = rig.folder / "ring.py"
    ring.symlink_to(ring)
    others = (pipe, ring, rig.folder, "/dev/zero", "/proc/self/environ", rig.write("key.pem", "key"), "\0", "")
    assert sources(rig.worker(gpu=False), *others, rig.write("tool", "#!python")) == [""] * len(others) + ["#!python"]


def test_paths_and_links_stay_inside_the_job_s_root(rig):
    root = rig.folder / "root"
    root.mkdir()
    outside = rig.write("a.py", "outside")
    worker = rig.worker(gpu=False)
    rig.write("root/a.py", "inside")
    (root / "link.py").symlink_to("/../a.py")
    worker.run(f"os.chroot({str(root)!r}); os.chdir('/')")
    assert sources(worker, "/a.py", "../a.py", "link.py", outside) == ["inside"] * 3 + [""]


def test_a_job_that_has_ended_still_has_its_lines_read(rig):
    worker = rig.worker(gpu=False)
    path = rig.write("a.py", "text")
    standpoint = file_access_of(worker.pid)
    worker.process.kill()
    worker.process.wait()
    assert read_from(standpoint, [Line(str(path), 1, "f")], 30)[0].source == "text"


def test_a_cell_is_found_in_the_history_and_in_a_notebook_that_no_server_named(rig):
    worker = rig.worker(gpu=False, cwd=rig.folder)
    line = Line(CELL_FILE, 1, "f")
    assert read_from(file_access_of(worker.pid), [line], 30) == [line]
    with sqlite3.connect(rig.folder / "history.sqlite") as history:
        history.execute("CREATE TABLE history AS SELECT 5 AS line, ? AS source_raw", [CELL])
    history.close()
    worker.run("history = open('history.sqlite')")
    assert str(read_from(file_access_of(worker.pid), [line], 30)[0]) == "In[5], line 1 in f"
    rig.write("broken.ipynb", "{")
    notebook = rig.write("a.ipynb", json.dumps({"cells": [{"source": "# Title"}, {"source": [CELL]}]}))
    (found,) = read_from(file_access_of(worker.pid), [line], 30)
    assert (str(found), found.source) == (f"{notebook}, cell 2, In[5], line 1 in f", CELL)


def test_a_refused_job_s_incident_has_the_source_with_no_shim(rig):
    rig.start()
    worker = rig.worker()
    worker.start("try: cuda.alloc(500 * GIB)\nfinally: os._exit(1)")
    wait_for(lambda: "refused: " in rig.log, "the alert")
    assert rig.incident("refused", worker.pid).line.source == "try: cuda.alloc(500 * GIB)"
