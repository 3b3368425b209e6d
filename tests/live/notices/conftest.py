"""The places that a job's stderr may lead to."""

import os
import socket

import pytest


@pytest.fixture
def log(rig):
    with open(rig.folder / "job.log", "w+b", buffering=0) as file:
        file.text = (rig.folder / "job.log").read_text
        yield file


def journal_ends(rig):
    folder = rig.folder / "systemd/journal"
    folder.mkdir(parents=True)
    with socket.create_server(str(folder / "stdout"), family=socket.AF_UNIX) as server:
        theirs = socket.socket(socket.AF_UNIX)
        theirs.connect(server.getsockname())
        return server.accept()[0].detach(), theirs.detach()


@pytest.fixture
def pair(request, rig):
    """Make a stream of the kind in the parameter. Yield our end, and the job's."""
    ends = {
        "pipe": os.pipe,
        "terminal": os.openpty,
        "socket": lambda: [end.detach() for end in socket.socketpair()],
        "journal": lambda: journal_ends(rig),
    }
    made = ends[request.param]()
    yield made
    for fd in made:
        os.close(fd)
