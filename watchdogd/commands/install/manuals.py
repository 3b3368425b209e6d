"""The man page and the shell completions, which are made from the parser at each install."""

from pathlib import Path

from watchdogd import NAME
from watchdogd.commands import completion, manual

_SHARE = Path("/usr/local/share")
_MAN_PAGE = _SHARE / f"man/man8/{NAME}.8"
_COMPLETIONS = {
    "bash": _SHARE / f"bash-completion/completions/{NAME}",
    "zsh": _SHARE / f"zsh/site-functions/_{NAME}",
    "fish": Path(f"/etc/fish/completions/{NAME}.fish"),  # fish looks in /usr/local only under a desktop's XDG_DATA_DIRS
}
PATHS = (_MAN_PAGE, *_COMPLETIONS.values())


def files() -> dict[Path, bytes]:
    scripts = {path: completion.script(shell).encode() for shell, path in _COMPLETIONS.items()}
    return {_MAN_PAGE: manual.man_page().encode(), **scripts}
