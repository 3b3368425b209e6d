"""The terminal: drawing frames and reading keys. curses sends only what changed, which suits a slow link."""

import contextlib
import curses
import os
import select
import sys

from watchdogd.base.errors import WatchdogError
from watchdogd.commands.top.feed import Feed
from watchdogd.commands.top.jobs import JobList
from watchdogd.commands.top.view import Line, Messages, frame

_POLL_MS = 200  # how long to wait for a key before looking for a new status
_COLOURS = ("red", "green", "yellow", "blue", "magenta", "cyan")
_PAGE = 10  # rows
_MOVES = {
    curses.KEY_UP: -1,
    ord("k"): -1,
    curses.KEY_DOWN: 1,
    ord("j"): 1,
    curses.KEY_PPAGE: -_PAGE,
    curses.KEY_NPAGE: _PAGE,
    curses.KEY_HOME: -sys.maxsize,
    curses.KEY_END: sys.maxsize,
}
_SHIFTS = {curses.KEY_LEFT: -1, ord("<"): -1, curses.KEY_RIGHT: 1, ord(">"): 1}
_TOGGLES = (curses.KEY_ENTER, ord("\n"), ord("\r"), ord(" "))


def show(feed: Feed, jobs: JobList) -> None:
    """Run the live view until the user quits or the terminal closes."""
    if not _can_move_cursor():
        raise WatchdogError(f"top cannot draw on a terminal of type {os.environ.get('TERM')!r}", "Try TERM=xterm.")
    curses.wrapper(_interact, feed, jobs)


def _can_move_cursor() -> bool:
    try:
        curses.setupterm()
        return bool(curses.tigetstr("cup"))
    except curses.error:
        return False


def _styles() -> dict[str, int]:
    """Set up the colours, and map each word of a span's style to its curses attribute."""
    styles = {"bold": curses.A_BOLD, "reverse": curses.A_REVERSE}
    if not curses.has_colors():
        return styles
    with contextlib.suppress(curses.error):  # a terminal with no default colours stays plain
        curses.use_default_colors()
        if not os.environ.get("NO_COLOR"):
            for number, name in enumerate(_COLOURS, 1):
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
    """Tell whether the terminal has closed. With SIGHUP ignored, reading it would only look like an instant timeout."""
    poll = select.poll()
    poll.register(sys.stdin, select.POLLHUP)
    return bool(poll.poll(0))


def _interact(window: curses.window, feed: Feed, jobs: JobList) -> None:
    styles = _styles()
    drawn = None
    with contextlib.suppress(curses.error):  # a vt100 cannot hide its cursor
        curses.curs_set(0)
    window.timeout(_POLL_MS)
    while not _hung_up():
        status = feed.status
        incidents = feed.incidents
        messages = Messages(feed.problem, feed.notice, feed.withheld)
        if (status, incidents, messages) != drawn:
            jobs.update(status)
            height, width = window.getmaxyx()
            _draw(window, frame(status, jobs, incidents, (width, height), messages), styles)
            drawn = (status, incidents, messages)
        key = window.getch()
        if key == ord("q"):
            return
        if key != curses.ERR:
            _press(key, window, feed, jobs)
            drawn = None


def _press(key: int, window: curses.window, feed: Feed, jobs: JobList) -> None:
    feed.dismiss_notice()
    if key in _MOVES:
        jobs.move(_MOVES[key])
    elif key in _SHIFTS:
        jobs.shift_order(_SHIFTS[key])
    elif key in _TOGGLES:
        jobs.toggle()
    elif key == ord("s") and (pid := jobs.snapshot_target()):
        feed.snapshot(pid)
    elif key == ord("\f"):  # Ctrl-L
        window.clear()
