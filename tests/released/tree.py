import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
RELEASE = "40685f4"


def built_release():
    """The release's own code, from git, built once. None if the history lacks it."""
    folder = ROOT / ".cache" / f"release-{RELEASE}"
    if not (folder / "built").exists():
        git = ["git", "-c", "safe.directory=*", "-C", ROOT, "archive", RELEASE]
        if (archive := subprocess.run(git, capture_output=True)).returncode:
            return None
        folder.mkdir(parents=True, exist_ok=True)
        subprocess.run(["tar", "-xC", folder], input=archive.stdout, check=True)
        subprocess.run([sys.executable, folder / "scripts/build_native.py"], check=True)
        (folder / "built").touch()
    return folder
