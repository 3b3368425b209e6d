"""Hosts to log in to. Each is a real sshd on a loopback port, with keys, a home and a PATH of its own."""

import json
import os
import pwd
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.live.rig import DEADLINE_S, free_port, wait_for

SSHD = shutil.which("sshd", path="/usr/sbin:/usr/local/sbin:/usr/bin")
TOOLS = ("sh", "sleep", "yes")


class Lab:
    def __init__(self, rig):
        if not (SSHD and shutil.which("ssh")):
            pytest.skip("needs OpenSSH's server and client")
        # sshd confines itself here. Its service makes the folder, and may never have run.
        Path("/run/sshd").mkdir(mode=0o755, exist_ok=True)
        self.rig, self.folder = rig, rig.folder / "lab"
        self.folder.mkdir()
        self.config, self.ports, self.servers = self.folder / "ssh_config", {}, {}
        self.config.touch()
        for name in ("host_key", "user_key"):
            self.key(name)
        (self.folder / "known_hosts").write_text("lab " + (self.folder / "host_key.pub").read_text())

    def key(self, name, passphrase=""):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", passphrase, "-f", self.folder / name], check=True)
        return self.folder / name

    def product(self, source=None):
        """The body of a script that runs the real command on the rig's folders. Given flags win."""
        python = shlex.join([sys.executable, "-m", "watchdogd"])
        path = shlex.quote(str(source or self.rig.env["PYTHONPATH"]))
        return f'verb=$1; shift; PYTHONPATH={path} exec {python} "$verb" {shlex.join(self.rig.folders)} "$@"'

    def alias(self, name, port, *options):
        """An entry in the user's config. ssh takes the first value that it finds, so `options` win."""
        usual = [
            *("HostName 127.0.0.1", f"Port {port}", f"User {pwd.getpwuid(os.getuid()).pw_name}", "HostKeyAlias lab"),
            *(f"UserKnownHostsFile {self.folder}/known_hosts", "GlobalKnownHostsFile /dev/null", "IdentityAgent none"),
        ]
        if not any(option.startswith("IdentityFile") for option in options):
            usual.append(f"IdentityFile {self.folder}/user_key")
        with self.config.open("a") as config:
            print(f"Host {name}", *options, *usual, sep="\n  ", file=config)

    def host(self, name, script, *options, server=()):
        """A host whose `gpu-watchdogd` is this sh script, or which has none."""
        home = self.folder / name
        (home / "bin").mkdir(parents=True)
        for tool in TOOLS:
            (home / "bin" / tool).symlink_to(shutil.which(tool))
        if script:
            (home / "bin/gpu-watchdogd").write_text(f"#!/bin/sh\n{script}\n")
            (home / "bin/gpu-watchdogd").chmod(0o755)
        self.ports[name] = free_port()
        settings = [
            *(*server, f"ListenAddress 127.0.0.1:{self.ports[name]}", f"HostKey {self.folder}/host_key"),
            *(f"AuthorizedKeysFile {self.folder}/user_key.pub", "StrictModes no", "PidFile none", "UsePAM no"),
            *("PasswordAuthentication no", "KbdInteractiveAuthentication no", "PermitUserRC no"),
            f"SetEnv HOME={home} PATH={home}/bin",
        ]
        (home / "sshd_config").write_text("\n".join(settings) + "\n")
        self.alias(name, self.ports[name], *options)
        self.boot(name)
        return home

    def boot(self, name):
        home = self.folder / name
        with open(home / "sshd.log", "w") as log:
            self.servers[name] = self.rig.spawn([SSHD, "-De", "-f", home / "sshd_config"], stderr=log)

        def listens():
            assert self.servers[name].poll() is None, self.log(name)
            return "Server listening" in self.log(name)

        wait_for(listens, "sshd")

    def log(self, name):
        return (self.folder / name / "sshd.log").read_text()

    def command(self, *arguments):
        flags = [self.rig.folders[0], f"--ssh-config={self.config}", f"--timeout={2 * DEADLINE_S}s"]
        return [sys.executable, "-m", "watchdogd", "fleet", *flags, *map(str, arguments)]

    def fleet(self, *arguments, env=None):
        env = self.rig.env | (env or {})
        return subprocess.run(self.command(*arguments), env=env, capture_output=True, text=True, timeout=4 * DEADLINE_S)

    def reports(self, *arguments, env=None):
        result = self.fleet("--json", *arguments, env=env)
        assert result.stderr == ""
        return {report["host"]: report for report in json.loads(result.stdout)["hosts"]}
