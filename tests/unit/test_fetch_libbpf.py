"""The build's download of libbpf. Folders stand for Debian's archives."""

import hashlib

import pytest

from scripts.fetch_libbpf import fetch

CONTENT = b"a package"
SHA256 = hashlib.sha256(CONTENT).hexdigest()
POOL_PATH = "pool/libbpf1_1.0+deb12u1_amd64.deb"


def archive(folder, content=None):
    (folder / "pool").mkdir(parents=True)
    if content:
        (folder / POOL_PATH).write_bytes(content)
    return folder.as_uri()


def test_a_file_that_the_first_archive_dropped_comes_from_the_second_and_then_from_the_cache(tmp_path):
    archives = (archive(tmp_path / "current"), archive(tmp_path / "snapshot", CONTENT))
    assert fetch(POOL_PATH, SHA256, tmp_path / "cache", archives) == CONTENT
    assert fetch(POOL_PATH, SHA256, tmp_path / "cache", ()) == CONTENT


def test_a_damaged_cache_is_mended(tmp_path):
    cached = tmp_path / "libbpf1_1.0+deb12u1_amd64.deb"
    cached.write_bytes(b"a pack")
    assert fetch(POOL_PATH, SHA256, tmp_path, (archive(tmp_path / "current", CONTENT),)) == CONTENT
    assert cached.read_bytes() == CONTENT


def test_a_cache_that_cannot_be_written_does_not_stop_the_build(tmp_path):
    (tmp_path / "file").touch()
    assert fetch(POOL_PATH, SHA256, tmp_path / "file/cache", (archive(tmp_path / "current", CONTENT),)) == CONTENT


def test_with_no_true_copy_the_build_fails_and_says_where_to_put_one(tmp_path):
    archives = (archive(tmp_path / "empty"), archive(tmp_path / "changed", b"another package"))
    with pytest.raises(SystemExit) as failure:
        fetch(POOL_PATH, SHA256, tmp_path / "cache", archives)
    assert all(part in str(failure.value) for part in ("another sha256", f"into {tmp_path}/cache", SHA256))
    assert not (tmp_path / "cache").exists()
