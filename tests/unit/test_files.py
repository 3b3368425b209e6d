"""Reading and writing whole files."""

import os
import stat

import psutil
import pytest

from watchdogd.base.files import read_or_empty, read_whole, write_atomically


@pytest.mark.parametrize("size", [0, 1, 16384, 100_000])
def test_a_file_of_any_size_is_read_whole(tmp_path, size):
    data = os.urandom(size)
    path = tmp_path / "file"
    path.write_bytes(data)
    assert read_or_empty(path) == data
    assert read_or_empty(str(path)) == data


def test_a_file_that_the_kernel_gives_a_page_at_a_time_is_read_to_its_end():
    with open("/proc/kallsyms", "rb") as file:
        first_pages = file.read(50_000)
    assert read_or_empty("/proc/kallsyms").startswith(first_pages)


def test_what_cannot_be_opened_or_read_is_empty_and_leaves_no_descriptor(tmp_path):
    open_before = psutil.Process().num_fds()
    assert read_or_empty(tmp_path / "missing") == b""
    assert read_or_empty(tmp_path) == b""  # a folder opens, and then fails to read
    assert psutil.Process().num_fds() <= open_before


def test_an_open_file_is_read_from_its_start_each_time(tmp_path):
    with open(tmp_path / "file", "w+b", buffering=0) as file:
        file.write(b"one")
        assert read_whole(file.fileno()) == b"one"
        file.write(b" two")
        assert read_whole(file.fileno()) == b"one two"


@pytest.mark.parametrize("sync", [True, False])
def test_a_reader_keeps_the_old_content_while_a_file_is_replaced(tmp_path, sync):
    path = tmp_path / "file"
    path.write_bytes(b"old")
    with path.open("rb") as reader:
        write_atomically(path, b"new", sync=sync)
        assert reader.read() == b"old"
    assert path.read_bytes() == b"new"
    assert os.listdir(tmp_path) == ["file"]


@pytest.mark.parametrize(("umask", "mode"), [(0o077, 0o644), (0o000, 0o600)])
def test_a_written_file_has_its_mode_whatever_the_umask(tmp_path, umask, mode):
    previous = os.umask(umask)
    try:
        write_atomically(tmp_path / "file", b"", mode)
    finally:
        os.umask(previous)
    assert stat.S_IMODE((tmp_path / "file").stat().st_mode) == mode


def test_a_link_is_replaced_and_not_followed(tmp_path):
    target = tmp_path / "target"
    target.write_bytes(b"kept")
    link = tmp_path / "link"
    link.symlink_to(target)
    write_atomically(link, b"new")
    assert link.read_bytes() == b"new"
    assert target.read_bytes() == b"kept"


def test_a_write_that_fails_leaves_no_draft(tmp_path):
    folder = tmp_path / "folder"
    folder.mkdir()
    with pytest.raises(IsADirectoryError):
        write_atomically(folder, b"new")
    assert os.listdir(tmp_path) == ["folder"]
