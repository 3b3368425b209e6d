"""Fetch NVIDIA's real libcuda into a folder, for the tests. It loads with no GPU.

Usage: fetch_libcuda.py DEST. Needs tar and zstd. The library is under NVIDIA's own licence.
"""

import hashlib
import io
import platform
import subprocess
import sys
import tempfile
import urllib.request
import zipfile
from pathlib import Path

VERSION = "595.45.04"
PACKAGE = f"cuda-compat-impl-{VERSION}-h676940d_0"
URL = f"https://conda.anaconda.org/conda-forge/linux-64/{PACKAGE}.conda"
SHA256 = "501d1ba0dff19f595f5f5de5d7683b0741aa2e33097310bb53043d7ba0f0b549"
MEMBER = f"cuda-compat/libcuda.so.{VERSION}"
TIMEOUT_S = 60


def fetch(library: Path) -> None:
    with urllib.request.urlopen(URL, timeout=TIMEOUT_S) as response:
        package = response.read()
    digest = hashlib.sha256(package).hexdigest()
    if digest != SHA256:
        raise ValueError(f"its sha256 is {digest}, not {SHA256}")
    archive = zipfile.ZipFile(io.BytesIO(package)).read(f"pkg-{PACKAGE}.tar.zst")
    library.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=library.parent) as staging:
        subprocess.run(["tar", "--zstd", "--no-same-owner", "-xf-", "-C", staging, MEMBER], input=archive, check=True)
        Path(staging, MEMBER).replace(library)


def main() -> None:
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    if platform.machine() != "x86_64":
        sys.exit("Only the x86-64 package is pinned. The tests will use the system's libcuda, if there is one.")
    library = Path(sys.argv[1], "libcuda.so.1")
    try:
        if not library.exists():
            fetch(library)
    except (OSError, ValueError, subprocess.CalledProcessError) as error:
        sys.exit(f"Cannot fetch {URL}: {error}")
    print(library)


if __name__ == "__main__":
    main()
