"""`report`, from made-up incidents and history in the real formats."""

import os
import socket
import stat
from html.parser import HTMLParser

import msgspec
import pytest

from tests.unit.recorded import BOOTS, EPOCH, sample
from watchdogd.base.units import GIB
from watchdogd.base.users import user_name
from watchdogd.commands import main
from watchdogd.commands.report.public import Aliases
from watchdogd.commands.report.timeline import MOST_COLUMNS, reduce
from watchdogd.daemon.blackbox.recorder import Recorder
from watchdogd.evidence import postmortem, samples
from watchdogd.evidence.incidents import Artefact, Incident, Line

HOSTILE = "</pre></title></svg><script>alert(1)</script><img src=x onerror=alert(1)>\"'&amp;\x1b[2J\u202e"
STACKS = """\
Allocating thread 0x00007f00 [SECRET-thread] (most recent call first):
  File "/home/SECRET/.venv/lib/python3.12/site-packages/torch/nn/modules/linear.py", line 125 in forward
  File "/home/SECRET/.venv/lib/python3.12/site-packages/SECRET/model.py", line 8 in SECRET
  File "/home/SECRET/train.py", line 7 in SECRET_step
    key = "SECRET"
  File "/home/SECRET/lib/python3.12/threading.py", line 1010 in Thread.run
  File "/opt/lib/python3.12/SECRET.py", line 1 in <module>
  #0 cuMemAlloc_v2+0x10 (/home/SECRET/libcuda.so.580.95)
  #1 SECRET_kernel+0x2 (/srv/SECRET/libSECRET.so)
[<0>] os_alloc_pages+0x1f/0x90 [nvidia]
[   12.500000] NVRM: Xid (PCI:000f:01:00): 31, pid=7, name=SECRET, Ch 00000008
[   13.000000] oom-kill:cpuset=docker-SECRET.scope,task=SECRET,uid=54321
"""


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.source = source
        self.text = ""
        self.tags = []
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def count(self, style):
        return sum(style in attributes.get("class", "").split() for _, attributes in self.tags)


@pytest.fixture
def state(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for variable in ("SUDO_UID", "SUDO_GID"):
        monkeypatch.delenv(variable, raising=False)
    (tmp_path / "config.toml").touch()
    return tmp_path / "state"


def run(state, *words):
    return main(["report", f"--config={state.parent}/config.toml", f"--state-dir={state}", *words])


def report(state, *words):
    assert run(state, "-o", "out.html", *words) == 0
    return Page((state.parent / "out.html").read_text())


def record(state, series):
    recorder = Recorder(state, BOOTS[0], 100 << 20)
    recorder.write(list(series), sync=False)
    recorder.close()


def leak(name):
    return [sample(t, (100 - t) * GIB, [(7, name, t * GIB, 0), (8, "vllm", 9 * GIB, 0)]) for t in range(1, 100)]


def store(state, number, kind, text, files=None, uptime_s=90, pid=7, **details):
    """Store an incident with `text` wherever a process or a user has a say."""
    line = Line(f"/home/{text}/train.py", 7, text, f"name = '{text}'", 3 * GIB)
    files = {"summary.json": msgspec.json.encode({"sites": [line]}), "stacks.txt": text.encode()} | (files or {})
    names = dict.fromkeys(
        ("name", "command", "user", "unit", "container", "pod", "slurm_job", "cgroup", "added_later"), text
    )
    incident = Incident(
        id=str(number),
        kind=kind,
        pid=pid,
        uid=54321,
        time=EPOCH + uptime_s,
        summary=f"{text} (PID 7) did it, in container {text}.",
        action=f"{text} (PID 7) is unkillable." if kind == "stopped" else "Nothing has been stopped.",
        line=line,
        process=names | {"pid": pid, "job": pid, "uid": 54321, "gpu_bytes": 90 * GIB},
        host={"available_bytes": GIB, "breakdown": sample(0).breakdown, "name": text},
        details={"limit": text, "reason": text, "candidates": [{"name": text}], **details},
        artefacts=[*(Artefact(name, "present", 1) for name in files), Artefact("snapshot.pickle", "missing", 0, text)],
    )
    folder = state / "incidents" / incident.id
    folder.mkdir(parents=True)
    for name, data in (files | {"incident.json": msgspec.json.encode(incident)}).items():
        (folder / name).write_bytes(data)


def test_an_incident_has_its_chart_events_verdict_stacks_and_call_sites(state):
    record(state, leak("trainer"))
    store(state, 1, "warning", "early", uptime_s=50)
    store(state, 2, "refused", "trainer", {"stacks.txt": STACKS.encode()})
    page = report(state)
    assert "Incident 2" in page.text and "trainer (PID 7) did it" in page.text and STACKS.strip() in page.text
    assert "3.0 GiB/home/trainer/train.py:7 in trainername = 'trainer'" in page.text
    for name, rest in (("trainer", "PID 7, peak 99.0 GiB"), ("vllm", "PID 8, peak 9.0 GiB")):
        assert f"{name} of {user_name(1000)} {rest}" in page.text
    assert (page.count("pin"), page.count("job1"), page.count("job2")) == (2, 2, 0)
    assert "GPU memory over time" not in page.source


@pytest.mark.parametrize("words", [(), ("--since=2000-01-01",)])
def test_hostile_text_stays_text_and_nothing_is_fetched(state, words):
    record(state, leak(HOSTILE))
    store(state, 1, "warning", HOSTILE)
    store(state, 2, "stopped", HOSTILE)
    page = report(state, *words, "--until=2100-01-01")
    assert page.text.count("<script>alert(1)</script>") > 10 and page.source.replace("\n", "").isprintable()
    assert not {"script", "img", "link", "iframe"} & {tag for tag, _ in page.tags}
    for _, attributes in page.tags:
        assert not {"src", "onerror"} & attributes.keys() and attributes.get("href", "#").startswith("#")
    assert "url(" not in page.source and "://" not in page.source


@pytest.mark.parametrize(
    "words", [["1"], ["2"], ["3"], ["4"], ["5"], ["6"], ["--since=2000-01-01", "--until=2100-01-01"]]
)
def test_redacting_leaves_no_secret_anywhere(state, monkeypatch, words):
    monkeypatch.setattr(socket, "gethostname", lambda: "SECRET-host")
    record(state, leak("SECRET --token=SECRET"))
    for number, kind in enumerate(("snapshot", "warning", "refused", "stopped", "orphan", "postmortem"), 1):
        store(state, number, kind, "SECRET) (SECRET", {"stacks.txt": STACKS.encode()}, size_bytes=400 * GIB)
    assert "SECRET-host" in report(state, *words).text
    page = report(state, "--redact", *words)
    assert not [secret for secret in ("SECRET", "54321", "/home", "train.py") if secret in page.source]
    for kept in (
        'File "torch/nn/modules/linear.py", line 125 in forward',
        'File "python3.12/threading.py", line 1010 in Thread.run',
        "cuMemAlloc_v2+0x10 (libcuda.so.580.95)",
        "os_alloc_pages+0x1f/0x90 [nvidia]",
        "[   12.500000] xid 31",
        "(PID 7) held 90.0 GiB of GPU memory. It asked for 400.0 GiB",
        "Nothing has been stopped.",
        "vllm PID 8",
    ):
        assert kept in page.text


def test_a_forks_models_are_not_public():
    frame = '  File "/models/v/site-packages/vllm/{}.py", line 1 in {}.forward'
    text = Aliases().text(f"{frame.format('models/acme', 'Acme')}\n{frame.format('engine', 'Engine')}")
    assert text == '  File "file-1", line 1 in function-1\n  File "vllm/engine.py", line 1 in Engine.forward'


def test_a_post_mortem_is_drawn_from_its_own_copy(state):
    files = {postmortem.LAST_MINUTES: b"".join(map(samples.encode, leak("trainer")))}
    store(state, 1, "postmortem", "trainer", files, uptime_s=86400, verdict="exhausted", ended=EPOCH + 99)
    page = report(state, "1")
    assert "Post-mortem: exhausted" in page.text and "peak 99.0 GiB" in page.text and page.count("pin") == 1


def test_with_no_history_it_says_so(state, capsys):
    assert "no history" in report(state).text and "no incident" in capsys.readouterr().err
    store(state, 1, "refused", "trainer")
    page = report(state)
    assert "no history" in page.text and "did it" in page.text and "no history" in capsys.readouterr().err


def test_a_discrete_gpu_gets_its_own_chart(state):
    series = [sample(t, jobs=[(7, "trainer", 40 * GIB, 0)]) for t in range(3)]
    for one in series:
        one.parts = sample(0).parts
        one.jobs[0].host_bytes = GIB
    record(state, series)
    page = report(state, "--until=2100-01-01")
    assert "GPU memory over time" in page.source and "peak 1.0 GiB, GPU 40.0 GiB" in page.text


def test_a_week_is_reduced_but_keeps_a_spike_and_a_gap():
    def week():
        for t in range(0, 7 * 86400, 60):
            if not 86400 < t < 2 * 86400:
                size = 90 * GIB if t == 300_000 else GIB + t
                yield sample(t, 100 * GIB - size, [(t // 3600 + 1, "job", size, 0)])

    timeline = reduce(week())
    points = timeline.points
    assert len(timeline.stretches) == 2 and MOST_COLUMNS // 2 <= len(points) <= MOST_COLUMNS
    assert max(sum(point.host_bytes) for point in points) == 90 * GIB
    assert (timeline.lowest_time, timeline.lowest_bytes) == (EPOCH + 300_000, 10 * GIB)


def test_a_steady_server_and_the_focus_keep_their_bands_among_many_larger_jobs():
    def jobs(t):
        return [(1000 + t // 10, "train", 50 * GIB, 0), (1, "server", 20 * GIB, 0), (2, "small", 1, 0), (3, "x", 1, 0)]

    pids = [band.pid for band in reduce((sample(t, jobs=jobs(t)) for t in range(200)), focus={2}).jobs]
    assert set(pids[:2]) == {1, 2} and 3 not in pids


@pytest.mark.parametrize(
    ("details", "action"),
    [
        ({"returned_bytes": 3 * GIB, "unkillable": [7]}, "It has ended, and 3.0 GiB of RAM came back."),
        ({"returned_bytes": 0, "returned_gpu_bytes": GIB}, "1.0 GiB of GPU memory and 0 B of RAM came back."),
        ({"unkillable": [7]}, "It was still there after SIGKILL."),
        ({}, "No end of it is recorded."),
    ],
)
def test_a_redacted_report_says_what_was_done_from_the_figures_alone(state, details, action):
    store(state, 1, "orphan", "SECRET", **details)
    text = report(state, "--redact").text
    assert action in text
    assert "Nothing has been stopped" not in text  # the stored sentence, which could as well hold a name


def test_a_report_is_private_unless_redacted_and_follows_no_link(state, capsys):
    store(state, 1, "refused", "trainer")
    old = state.parent / "gpu-watchdogd-1.html"
    old.touch(0o666)
    assert run(state) == run(state, "--redact") == 0
    modes = [stat.S_IMODE(os.stat(name).st_mode) for name in capsys.readouterr().out.split()]
    assert modes == [0o600, 0o644] and "trainer" in old.read_text()
    (state.parent / "link").symlink_to("config.toml")
    assert run(state, "-o", "link") == 1 and (state.parent / "config.toml").read_text() == ""


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["../1"], "there is no incident '../1'"),
        (["--since=1h", "--until=2h"], "--since is not before --until"),
        (["--until=99999w"], "--until is outside the years"),
        (["-o", "nowhere/a.html"], "cannot write nowhere/a.html: No such file"),
    ],
)
def test_bad_input_names_its_cause(state, capsys, words, cause):
    assert run(state, *words) == 1
    assert cause in capsys.readouterr().err.splitlines()[-1]


def crowd(state, root):
    """PID 7 leaks in the job `root`, among ten larger jobs."""
    large = [(pid, "large", 8 * GIB, 0) for pid in range(100, 110)]
    series = [sample(t, 20 * GIB, [(7, "leaker", t * GIB // 50, 0), *large]) for t in range(1, 100)]
    for one in series:
        one.jobs[0].pid = one.processes[0].job = root
    record(state, series)


@pytest.mark.parametrize("root", [7, 6], ids=["the root that the incident has", "another root"])
@pytest.mark.parametrize("words", [["1"], ["2"], ["--until=2100-01-01"]], ids=["its own", "another's", "a range"])
def test_a_job_with_an_incident_has_a_band_among_larger_jobs(state, root, words):
    crowd(state, root)
    store(state, 1, "warning", "leaker")
    store(state, 2, "snapshot", "large", pid=109)
    text = report(state, *words).text
    assert f"leaker of {user_name(1000)} PID {root}, peak 2.0 GiB" in text
    assert ("peak 2.0 GiB (this incident)" in text) == (words == ["1"])


def test_a_shortages_suspect_has_a_band(state):
    crowd(state, 7)
    store(state, 1, "shortage", "host", pid=None, candidates=[{"job": 7, "name": "leaker"}])
    assert "PID 7, peak 2.0 GiB (this incident)" in report(state).text


def test_an_incidents_evidence_comes_first_and_other_jobs_events_are_folded_away(state):
    store(state, 1, "warning", "early")
    for number in range(2, 25):
        store(state, number, "refused", "bystander", pid=100 + number)
    store(state, 25, "stopped", "leaker")
    page = report(state)
    order = ["Call sites that hold most", "Events of this job", "early (PID", "at that time: 23", "bystander"]
    assert sorted(order, key=page.text.index) == order and "bystander" not in page.source.partition("<details>")[0]


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_under_sudo_the_file_has_the_users_own_group(state, monkeypatch):
    monkeypatch.setenv("SUDO_UID", "1234")
    monkeypatch.setenv("SUDO_GID", "5678")
    report(state)
    info = os.stat("out.html")
    assert (info.st_uid, info.st_gid) == (1234, 5678)
