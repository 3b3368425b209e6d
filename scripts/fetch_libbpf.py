"""Put Debian's builds of libbpf and libelf, with their licences, into FOLDER/ARCH for both architectures.

Usage: fetch_libbpf.py FOLDER. Ubuntu 22.04 has no libbpf 1, so the product carries one. Debian 12's needs only
glibc 2.34 and zlib. Without it most hosts would have no gate, so a build that cannot get it fails.
"""

import contextlib
import hashlib
import http.client
import io
import os
import sys
import tarfile
import urllib.request
from pathlib import Path
from typing import NamedTuple

# A point release drops the files that it replaces from the first. The second keeps them for good.
ARCHIVES = ("http://deb.debian.org/debian", "https://snapshot.debian.org/archive/debian/20261201T000000Z")
DEBIAN_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}
_LICENCES = Path(__file__).with_name("licences")
_TIMEOUT_S = 30
_AR_MAGIC_BYTES = 8
_AR_HEADER_BYTES = 60
_AR_SIZE_FIELD = slice(48, 58)


class Package(NamedTuple):
    name: str
    version: str
    pool_folder: str  # which has its source too
    soname: str
    sha256: dict[str, str]
    licences: tuple[str, ...] = ()  # whose text must go with it, where its copyright file only points to Debian's copy


PACKAGES = (
    Package(
        name="libbpf1",
        version="1.1.2-0+deb12u1",
        pool_folder="pool/main/libb/libbpf",
        soname="libbpf.so.1",
        sha256={
            "x86_64": "5e7505ef77ebc84ad0203411e4afdeb8a98f40fb7f78f013aa4dd8710e49f8ed",
            "aarch64": "c9929839798e7d8e66b212f345ecf1653ba7f1a9e1b753d0eb67bd521b0b5511",
        },
    ),
    Package(
        name="libelf1",
        version="0.188-2.1",
        pool_folder="pool/main/e/elfutils",
        soname="libelf.so.1",
        sha256={
            "x86_64": "619add379c606b3ac6c1a175853b918e6939598a83d8ebadf3bdfd50d10b3c8c",
            "aarch64": "32971952d8f5d563447bf275f24e26057500924da2d855c1edb53b0f0400bd11",
        },
        licences=("LGPL-3", "GPL-3"),  # the first is a supplement to the second, and asks for a copy of both
    ),
)


def cache_folder() -> Path:
    cache_home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(cache_home, "gpu-watchdogd", "debs")


def fetch(pool_path: str, sha256: str, cache: Path, archives: tuple[str, ...] = ARCHIVES) -> bytes:
    """Return the file from the cache, or else from the first archive that has it with this hash."""
    cached = cache / Path(pool_path).name
    failures = []
    urls = [cached.absolute().as_uri()]
    urls += [f"{archive}/{pool_path}" for archive in archives]
    for url in urls:
        try:
            with urllib.request.urlopen(url, timeout=_TIMEOUT_S) as response:
                content: bytes = response.read()
        except (OSError, http.client.HTTPException) as error:
            failures.append(f"  {url}: {error}")
            continue
        if hashlib.sha256(content).hexdigest() == sha256:
            with contextlib.suppress(OSError):  # a build may have no home folder to write to
                replace(cached, content)
            return content
        failures.append(f"  {url}: it has another sha256")
    remedy = f"Set http_proxy, or copy the file into {cache} from any Debian mirror. Its sha256 is {sha256}."
    sys.exit("\n".join([f"Cannot fetch {cached.name}, which the probes' loader needs.", *failures, remedy]))


def open_payload(deb: bytes) -> tarfile.TarFile:
    """Open the files of a .deb, which is an ar archive. A host that builds the wheel may have no dpkg."""
    archive = io.BytesIO(deb[_AR_MAGIC_BYTES:])
    while True:
        header = archive.read(_AR_HEADER_BYTES)
        size = int(header[_AR_SIZE_FIELD])
        member = archive.read(size)
        if header.startswith(b"data.tar"):
            return tarfile.open(fileobj=io.BytesIO(member))
        archive.read(size % 2)  # padding


def replace(path: Path, content: bytes) -> None:
    """Write the file by a rename, since a running daemon may have the old one mapped."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    partial.write_bytes(content)
    partial.replace(path)


def unpack_library(package: Package, arch: str, folder: Path) -> None:
    """Put a package's library, its copyright file and its licences into the folder."""
    pool_path = f"{package.pool_folder}/{package.name}_{package.version}_{DEBIAN_ARCHITECTURES[arch]}.deb"
    deb = fetch(pool_path, package.sha256[arch], cache_folder())
    with open_payload(deb) as files:
        library = files.extractfile(f"./usr/lib/{arch}-linux-gnu/{package.soname}").read()
        notice = files.extractfile(f"./usr/share/doc/{package.name}/copyright").read()
    origin = (
        f"{package.soname} is unchanged from Debian's {package.name} {package.version}, and you may replace it.\n"
        f"Its source is in {ARCHIVES[-1]}/{package.pool_folder}/\n\n"
    )
    replace(folder / package.soname, library)
    replace(folder / f"{package.name}.copyright", origin.encode() + notice)
    for name in package.licences:
        replace(folder / f"{package.name}.{name}", (_LICENCES / name).read_bytes())


def main() -> None:
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    for arch in DEBIAN_ARCHITECTURES:
        for package in PACKAGES:
            unpack_library(package, arch, Path(sys.argv[1], arch))


if __name__ == "__main__":
    main()
