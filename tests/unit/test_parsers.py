"""Seeded property tests for the readers of /proc files, ELF files and messages."""

import contextlib
import os
import pwd
import re
import socket
import threading
import time
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.boards import put
from watchdogd import ARCH_DIR
from watchdogd.base import proc
from watchdogd.base.files import read_or_empty
from watchdogd.base.text import decode, printable
from watchdogd.daemon.incidents.collect import shim_dump
from watchdogd.daemon.incidents.collect.stacks import guilty_line
from watchdogd.daemon.libraries import libraries
from watchdogd.daemon.sockets import shims
from watchdogd.evidence.artefacts import parse_sites
from watchdogd.host.sensors import cgroups, host, subuids
from watchdogd.kernel import elf
from watchdogd.kernel.placement.symbols import SYMBOLS

OWN_STAT = read_or_empty("/proc/self/stat")
OWN_STATUS = read_or_empty("/proc/self/status")
NAMES = st.binary(max_size=15) | st.sampled_from([b") Z 1 (", b"a\nb) ", b"\xe2\x82", b"x) R 0 0 0"])
ID = "ab" * 32


@given(NAMES)
def test_a_name_cannot_disturb_the_other_fields_of_stat(name):
    stat = proc.parse_stat(b"7 (" + name + b") " + OWN_STAT.rpartition(b") ")[2])
    assert stat == proc.parse_stat(OWN_STAT)._replace(pid=7, comm=decode(name))
    assert (stat.ppid, stat.session, stat.is_thread) == (os.getppid(), os.getsid(0), False)


@given(NAMES | st.sampled_from([b"PPid: 9", b"State: Z"]))
def test_a_name_cannot_disturb_the_other_fields_of_status(name):
    escaped = name.replace(b"\\", b"\\\\").replace(b"\n", b"\\n")  # as the kernel writes it
    usage = proc.parse_usage(b"Name:\t" + escaped + OWN_STATUS[OWN_STATUS.index(b"\n") :], os.getpid())
    assert (usage.ppid, usage.uid) == (os.getppid(), os.getuid())
    assert usage.anonymous > 1 << 20


@given(st.integers(0, len(OWN_STATUS)), st.binary(max_size=8))
def test_files_cut_short_give_nothing_or_a_value(length, junk):
    cut_stat = OWN_STAT[: length % len(OWN_STAT)]
    assert proc.parse_stat(cut_stat) in (None, proc.parse_stat(OWN_STAT))
    assert isinstance(proc.parse_stat(cut_stat + junk), proc.Stat | None)
    assert isinstance(proc.parse_usage(OWN_STATUS[:length] + junk, os.getpid()), proc.Usage | None)
    assert host.parse_disk_swap_free(OWN_STATUS[:length] + junk) >= 0
    assert isinstance(cgroups.parse_placement(junk).cgroup, str)


@given(st.dictionaries(st.from_regex(r"[A-Z][a-zA-Z_]{1,12}(\(file\))?", fullmatch=True), st.integers(0, 1 << 40)))
def test_meminfo_reads_back(fields):
    text = "".join(f"{name + ':':<16}{size:>8} kB\n" for name, size in fields.items()) + "HugePages_Total:  0\n"
    text = text.replace(":", ": ")
    assert host.parse_meminfo(text.encode()) == {name: size * 1024 for name, size in fields.items()}


@given(
    st.lists(st.tuples(st.integers(252, 9999), st.lists(st.integers(0, 99999), max_size=4)), max_size=3), st.booleans()
)
def test_only_the_surplus_on_per_cpu_lists_counts(memory_zones, prints_high_min):
    text = ""
    pages = 0
    for usual, counts in memory_zones:
        text += f"Node 0, zone Normal\n  pages free 5\n        low      {usual * len(counts)}\n  pagesets\n"
        for count in counts:
            text += f"  cpu: 0\n   count: {count}\n   high:  9\n   batch: 63\n"
            if prints_high_min:
                text += f"   high_min: {usual}\n"
            pages += max(0, count - usual)
    assert host.parse_per_cpu_surplus(text.encode()) == pages * os.sysconf("SC_PAGESIZE")


@given(st.text(max_size=30))
def test_subordinate_uids_count_as_their_holder_whatever_else_the_file_has(tmp_path_factory, junk):
    root = tmp_path_factory.mktemp("host")
    lines = ["nobody:100000:65536\r", "7:200000:2", "root:300000:70000", "gone-user:400000:10", "8:0:5", junk]
    put(root, "etc/subuid", "\n".join(lines))
    found = subuids.Subuids(root / "proc")
    found.refresh()
    shares = {
        165535: pwd.getpwnam("nobody").pw_uid,
        200001: 7,
        300009: 300000,
        365537: 365536,
        400009: 400000,
        4: 8,
        0: 0,
        -1: -1,
    }
    assert {uid: found.quota_owner(uid) for uid in shares} == shares


@given(st.text(st.characters(codec="utf-8", exclude_characters="\n"), max_size=20), st.booleans(), st.booleans())
def test_a_libcuda_is_found_in_maps_under_any_folder_if_it_is_executable(folder, executable, deleted):
    path = f"/{folder}/libcuda.so.580.95".encode()
    permissions = b"r-xp" if executable else b"r--p"
    suffix = b" (deleted)" if deleted else b""
    line = b"007f00-7fa0 %s 0000 fd:00 12    %s%s\n" % (permissions, path, suffix)
    found = libraries.LIBCUDA_MAPPING.match(line)
    if executable:
        assert found.group("start", "end", "path") == (b"7f00", b"7fa0", path)
    else:
        assert found is None
    assert not libraries.LIBCUDA_MAPPING.match(line.replace(b".580.95", b".bak"))


@given(st.integers(0, 50), st.binary(max_size=3))
def test_a_damaged_shim_message_is_taken_whole_or_rejected(position, junk):
    whole = b'{"type":"stats","allocated":1234,"reserved":5678}'
    packet = whole[:position] + junk + whole[position + len(junk) :]
    message = shims.parse_message(packet)
    if message and message.type == "stats":
        found = (re.search(rb'"%s":\s*(\d+)' % name, packet) for name in (b"allocated", b"reserved"))
        assert (message.allocated, message.reserved) == tuple(int(field[1]) if field else 0 for field in found)
    else:
        assert packet != whole
        assert not message or b'"stats"' not in packet


def test_zram_is_not_disk_swap():
    swaps = b"Filename Type Size Used Priority\n/dev/zram0 partition 900 0 5\n/my\\040swap file 1000 400 -2\n"
    assert host.parse_disk_swap_free(swaps) == 600 * 1024


@pytest.mark.parametrize(
    ("text", "unit", "container"),
    [
        ("0::/system.slice/vllm.service\n", "vllm.service", None),
        (f"0::/system.slice/docker-{ID}.scope\n", f"docker-{ID}.scope", ID),
        (f"4:memory:/docker/{ID}\n1:name=systemd:/docker/{ID}\n0::/\n", None, ID),
        (f"0::/kubepods.slice/cri-containerd-{ID}.scope/inner\n", f"cri-containerd-{ID}.scope", ID),
        ("0::/user.slice/user@1.service/app.slice/a:b.scope\n", "a:b.scope", None),
    ],
)
def test_cgroups_give_the_unit_and_the_container(text, unit, container):
    place = cgroups.parse_placement(text.encode())
    assert (place.unit, place.container) == (unit, container)


def test_memory_max_leaves_out_what_the_kernel_can_reclaim_and_what_the_driver_charged(tmp_path):
    stat = "anon 900\nkernel 600\npagetables 100\nactive_anon 700\nunevictable 200\nactive_file 1500\n"
    folder = tmp_path / "job"
    folder.mkdir()
    files = {"max": "8000\n", "current": "3000\n", "stat": stat}
    for name, text in files.items():
        (folder / f"memory.{name}").write_text(text)
    assert cgroups.memory_max("/job", tmp_path) == cgroups.MemoryMax("/job", 8000, 1000)
    (folder / "memory.max").write_text("max\n")
    assert cgroups.memory_max("/job", tmp_path) is None


with open(f"{ARCH_DIR}/libcuda.so.1", "rb") as library:
    LIBRARY = library.read()
HEADERS = st.integers(0, 700) | st.integers(len(LIBRARY) - 2000, len(LIBRARY) - 8)


def exports(data):
    with open(os.memfd_create("library"), "w+b", 0) as file:
        file.write(data)
        return list(elf.functions(file.fileno(), True, 1 << 20))


def test_exports_are_found():
    assert {"cuMemAlloc_v2", "cuMemCreate"} <= {function.name for function in exports(LIBRARY)} & set(SYMBOLS)


@given(HEADERS, st.binary(min_size=1, max_size=8))
def test_a_damaged_library_is_read_or_refused(position, junk):
    with contextlib.suppress(ValueError):
        damaged = LIBRARY[:position] + junk + LIBRARY[position + len(junk) :]
        assert all(len(function.name) <= 1024 for function in exports(damaged))


def receive(stream):
    """Return the files and the problems that the daemon finds when a worker answers a dump with these bytes."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    got = {}

    def worker():
        with theirs:
            _, fds, _, _ = socket.recv_fds(theirs, 99, 1)
            with socket.socket(fileno=fds[0]) as channel:
                channel.sendall(stream)

    def sink(name, data):
        got[name] = got.get(name, b"") + data

    with ours:
        threading.Thread(target=worker, daemon=True).start()
        deadline = time.monotonic() + 30
        caps = dict.fromkeys(shim_dump.NAMES, 100)
        problems = shim_dump.request_dump(SimpleNamespace(socket=ours), True, (deadline, deadline), print, sink, caps)
    return got, problems


@given(st.lists(st.binary(min_size=1, max_size=20), min_size=1, max_size=4))
def test_a_dump_arrives_whole_in_any_chunks(chunks):
    body = b"".join(b"data stacks.txt %d\n%s" % (len(chunk), chunk) for chunk in chunks)
    got, problems = receive(b"signal 0\n" + body + b"end stacks.txt\nmissing summary.json no torch\ndone\n")
    assert got == {"stacks.txt": b"".join(chunks)}
    assert "stacks.txt" not in problems
    assert problems["summary.json"] == "no torch"


_WORDS = st.sampled_from([b"data ", b"end ", b"stacks.txt", b"../x", b" 60\n", b" -1\n", b"\n", b"x" * 60, b"done"])


@given(st.lists(_WORDS | st.binary(max_size=4), max_size=16))
def test_a_malformed_dump_stays_within_its_names_and_caps(words):
    got, problems = receive(b"signal 0\n" + b"".join(words))
    assert all(name in shim_dump.NAMES and len(data) <= 100 for name, data in got.items())
    assert set(problems) <= set(shim_dump.NAMES)
    assert all(text.isprintable() for text in problems.values())


@given(st.binary(max_size=40) | st.just(b"[" * 100000))
def test_a_malformed_summary_has_no_sites(junk):
    assert parse_sites(b'{"sites": [' + junk) == []


@given(st.text() | st.binary().map(os.fsdecode))
def test_any_text_becomes_printable(text):
    assert printable(text).isprintable()
    assert printable(text).encode().decode() == printable(text)
    assert printable(text) == text or not text.isprintable()


def test_the_guilty_line_is_the_users_own_if_there_is_one():
    frames = [
        '  File "/v/lib/python3.12/site-packages/torch/nn/linear.py", line 1 in forward',
        '  File "/v/lib/python3.12/site-packages/vllm/worker.py", line 2 in load',
        '  File "/usr/lib/python3.12/threading.py", line 3 in run',
        '  File "/srv/serve.py", line 4 in <module>',
    ]
    assert [guilty_line("\n".join(frames[:count])).line for count in (1, 3, 4)] == [1, 2, 4]
    assert guilty_line("") is None
    for starter in ('  File "<string>", line 5 in <module>', '  File "/v/bin/vllm", line 5 in <module>'):
        assert [guilty_line("\n".join([*frames[:count], starter])).line for count in (1, 3, 4)] == [5, 2, 4]
    assert guilty_line("\n".join([*frames[:2], '  File "/home/me/bin/train", line 6 in step'])).line == 6


@pytest.mark.parametrize(
    ("record", "name"), [('{"ID": "x", "Name": "/lab_1"}', "lab_1"), ('{"Name": 7}', None), ("{", None), (None, None)]
)
def test_a_containers_name_is_read_from_wherever_docker_keeps_its_data(tmp_path, record, name):
    put(tmp_path, "daemon.json", f'{{"runtimes": {{}}, "data-root": "{tmp_path}/ssd"}}')
    if record:
        put(tmp_path, f"ssd/containers/{ID}/config.v2.json", record)
    assert cgroups.container_name(ID, tmp_path / "daemon.json") == name
