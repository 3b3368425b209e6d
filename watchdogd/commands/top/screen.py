"""The terminal: drawing frames and reading keys. curses sends only what changed, which suits a slow link."""

import contextlib
import curses
import os
import select
import sys

from watchdogd.base.errors import WatchdogError
from watchdogd.commands.top.feed import Feed
from watchdogd.commands.top.jobs import JobList
from watchdogd.commands.top.view import Line, frame

_POLL_MS = 200
_COLOURS = ("red", "green", "yellow", "blue", "magenta", "cyan")
_PAGE = 10
_MOVES = {
    **dict.fromkeys((curses.KEY_UP, ord("k")), -1),
    **dict.fromkeys((curses.KEY_DOWN, ord("j")), 1),
    curses.KEY_PPAGE: -_PAGE,
    curses.KEY_NPAGE: _PAGE,
    curses.KEY_HOME: -sys.maxsize,
    curses.KEY_END: sys.maxsize,
}
_SHIFTS = {curses.KEY_LEFT: -1, ord("<"): -1, curses.KEY_RIGHT: 1, ord(">"): 1}


def show(feed: Feed, jobs: JobList) -> None:
    try:
        curses.setupterm()
        capable = curses.tigetstr("cup")
    except curses.error:
        capable = None
    if not capable:
        raise WatchdogError(f"top cannot draw on a terminal of type {os.environ.get('TERM')!r}", "Try TERM=xterm.")
    curses.wrapper(_interact, feed, jobs)


def _styles() -> dict[str, int]:
    styles = {"bold": curses.A_BOLD, "reverse": curses.A_REVERSE}
    if curses.has_colors():
        with contextlib.suppress(curses.error):  # with no default colours, it stays plain
            curses.use_default_colors()
            for number, name in enumerate(() if os.environ.get("NO_COLOR") else _COLOURS, 1):
                curses.init_pair(number, getattr(curses, f"COLOR_{name.upper()}"), -1)
                styles[name] = curses.color_pair(number)
    return styles


def _draw(window: curses.window, lines: list[Line], styles: dict[str, int]) -> None:
    window.erase()
    for number, line in enumerate(lines):
        with contextlib.suppress(curses.error):  # the last cell of the screen, or a resize under way
            window.move(number, 0)
            for text, style in line:
                window.addstr(text, sum(styles.get(word, 0) for word in style.split()))
    window.refresh()


def _hung_up() -> bool:
    """With SIGHUP ignored, reading a closed terminal looks like a timeout that takes no time."""
    poll = select.poll()
    poll.register(sys.stdin, select.POLLHUP)
    return bool(poll.poll(0))


def _interact(window: curses.window, feed: Feed, jobs: JobList) -> None:
    styles, drawn = _styles(), None
    with contextlib.suppress(curses.error):  # a vt100 cannot hide its cursor
        curses.curs_set(0)
    window.timeout(_POLL_MS)
    while not _hung_up():
        status, incidents, problem, notice = state = feed.status, feed.incidents, feed.problem, feed.notice
        if state != drawn:
            jobs.update(status)
            height, width = window.getmaxyx()
            _draw(window, frame(status, jobs, incidents, (width, height), problem, notice, feed.withheld), styles)
            drawn = state
        if (key := window.getch()) == ord("q"):
            return
        if key != curses.ERR:
            _press(key, window, feed, jobs)
            drawn = None


def _press(key: int, window: curses.window, feed: Feed, jobs: JobList) -> None:
    feed.notice = ""
    if key in _MOVES:
        jobs.move(_MOVES[key])
    elif key in _SHIFTS:
        jobs.shift_order(_SHIFTS[key])
    elif key in (curses.KEY_ENTER, *b"\n\r "):
        jobs.toggle()
    elif key == ord("s") and (pid := jobs.snapshot_target()):
        feed.snapshot(pid)
    elif key == ord("\f"):
        window.clear()
