"""A stand-in for journald, which the host that runs the tests may not have."""

import json

from tests.live.altered import replace


def send_journal_to(path):
    """Make journald's client library append each entry's fields to a file, as a line of JSON."""
    import systemd.journal

    def send(message, **fields):
        with open(path, "a") as file:
            print(json.dumps(fields), file=file)

    replace(systemd.journal, "send", send)
