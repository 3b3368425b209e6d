"""An interactive bash on a real terminal."""

import os
import re
import select
import signal
import time

from tests.live.rig import DEADLINE_S


class Terminal:
    def __init__(self, rig, env=None):
        self._master, other = os.openpty()
        command = ["setsid", "--ctty", "bash", "--norc", "--noprofile", "--noediting", "-i"]
        env = (env or {}) | {"PS1": "prompt> ", "HISTFILE": ""}
        self.shell = rig.spawn(command, env=env, stdin=other, stdout=other, stderr=other)
        os.close(other)
        self.unread = ""
        self.expect("prompt> ")

    def type(self, text):
        os.write(self._master, text.encode())

    def expect(self, pattern, deadline_s=DEADLINE_S):
        """Wait for the pattern, and return its match. Output up to its end is used up."""
        deadline = time.monotonic() + deadline_s
        while not (found := re.search(pattern, self.unread)):
            assert select.select([self._master], [], [], max(0, deadline - time.monotonic()))[0], self.unread
            self.unread += os.read(self._master, 65536).decode(errors="replace")
        self.unread = self.unread[found.end() :]
        return found

    def close(self):
        self.shell.send_signal(signal.SIGKILL)
        os.close(self._master)
