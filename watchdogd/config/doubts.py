"""Settings that load but are probably a slip: rules that match nothing, open secrets, a hook that is missing."""

import os
import re
import shutil

from watchdogd.config.settings import SETTINGS, Config
from watchdogd.config.shadowing import shadowed_rules
from watchdogd.config.unknown_users import unknown_users

# What belongs to a list, a command line or a regular expression. A space after a colon is a process's title.
_FOREIGN = re.compile(r"""[,;|^$(){}"']|(?<!:)\s|\.\*""")


def doubts(config: Config, for_service: bool = True) -> list[str]:
    """A sentence for each. They are not errors, since a process may give itself any name."""
    found = []
    if for_service and any(word.startswith(("/tmp/", "/var/tmp/")) for word in config.hook_command[:1]):
        found.append("hook.command: the service has a /tmp and a /var/tmp of its own. Move it to /usr/local/bin.")
    if config.open_file:
        found.append(f"Other users can read {config.open_file}. Run `chmod 600` on it, since notify.urls are secrets.")
    # Another user may not see root's program. Nothing is quoted, since a hook's words may hold a token.
    if config.hook_command and not os.geteuid() and not shutil.which(config.hook_command[0]):
        found.append("hook.command: its program is missing or not executable. Give its full path, and `chmod +x` it.")
    for key, user in unknown_users(config):
        found.append(
            f"{key}: there is no user {user!r}, so that rule is not in force. The daemon applies it once the account "
            "is there. Correct the name, or remove the rule."
        )
    found += shadowed_rules(config)
    for name, setting in SETTINGS.items():
        entries = getattr(config, name)
        for entry in entries if setting.key.startswith(("protect.", "limit", "priority")) else ():
            selector = getattr(entry, "selector", entry)
            odd = _FOREIGN.search(selector.pattern) or (selector.by != "cgroup" and re.search("/", selector.pattern))
            if odd and odd[0] == ".*":
                found.append(
                    f"{setting.key}: {selector.pattern!r} is a glob, in which the dot must be there, so it probably "
                    "matches nothing. Write * alone for any text. If the dot is meant, write [.] in its place."
                )
            elif odd:
                found.append(
                    f"{setting.key}: {selector.pattern!r} is read as one {selector.by} that holds {odd[0]!r}, so it "
                    f"probably matches nothing. Give each {selector.by} alone, in an entry of its own, with * for any "
                    "text. If the character is meant, write ? in its place."
                )
    return found
