"""An alert from the real daemon, over the simulated GPU, to a real ntfy server."""

import json
from pathlib import Path

import pytest

from tests.live.rig import Rig, free_port, wait_for
from tests.live.test_outputs import fetch


def test_a_refusal_reaches_an_ntfy_topic(request, monkeypatch):
    if not (ntfy := Path(request.config.getoption("--environments")) / "ntfy/bin/ntfy").exists():
        pytest.skip("ntfy comes from conda-forge, and so needs micromamba")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with Rig() as rig:
        port = free_port()
        settings = f"listen-http: 127.0.0.1:{port}\nvisitor-request-limit-exempt-hosts: 127.0.0.1"
        rig.spawn([ntfy, "serve", "--config", rig.write("ntfy.yml", settings)])
        wait_for(lambda: fetch(port, "/v1/health"), "ntfy to start")
        rig.start(config=f'notify.urls = ["ntfy://127.0.0.1:{port}/lab"]')
        assert rig.cli("notify", "--test").returncode == 0
        rig.worker().run("code_of(cuda.alloc, 400 * GIB)")
        lines = wait_for(lambda: len(got := fetch(port, "/lab/json?poll=1").splitlines()) == 2 and got)
        trial, refusal = map(json.loads, lines)
        assert trial["title"].endswith(": test") and ": refused, root's" in refusal["title"]
        assert str(rig.incident("refused").line) in refusal["message"]
