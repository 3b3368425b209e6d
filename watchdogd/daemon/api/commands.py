"""Who may ask what of the daemon. The handlers run on the decision loop."""

import dataclasses
from collections.abc import Callable, Coroutine
from typing import Any

from watchdogd.base import proc, tasks
from watchdogd.daemon.sockets.control import Client
from watchdogd.daemon.sockets.server import CONTAINED_ROOT
from watchdogd.daemon.view.view import HostView
from watchdogd.host.model import Process
from watchdogd.protocol.control import Request

_FOR_CONTAINERS = ("status", "room", "limit", "wait", "start", "give_up")
_LONGEST_ECHO_CHARS = 40  # of a command that is not known

Handlers = dict[str, Callable[[Request, Client], Coroutine[Any, Any, None] | None]]


def dispatch(handlers: Handlers, is_ready: bool, request: Request, client: Client) -> None:
    """Pass a request to its handler, which may be a coroutine function, or tell the client why not."""
    if client.uid == CONTAINED_ROOT and request.command == "ending":
        client = dataclasses.replace(client, uid=0)  # this concerns only the job of the process that asks
    if not is_ready:
        client.refuse("the daemon is still starting. Try again in a moment.")
    elif client.uid == CONTAINED_ROOT and request.command not in _FOR_CONTAINERS:
        client.refuse(
            "root in a container may only read the status, and limit or queue its own job. Run this on the host."
        )
    elif handler := handlers.get(request.command):
        answering = handler(request, client)
        if answering:
            tasks.spawn(answering)
    elif request.command == "limit":
        client.refuse("the daemon has no probes, and so no gate.")
    else:
        client.refuse(
            f"the daemon has no command {request.command[:_LONGEST_ECHO_CHARS]!r}. It may be an older release."
        )


def own_process(view: HostView, request: Request, client: Client) -> Process | None:
    """Find the process that a request names. If the client may not look into it, refuse and return None."""
    pid = request.pid
    process = view.tracker.find(pid)
    if not process:
        client.refuse(f"there is no process {pid}. `gpu-watchdogd status` lists the GPU processes.")
    elif client.uid and proc.owner(pid) != client.uid:
        client.refuse(f"process {pid} is another user's. Run as root.")
    elif not view.scope.contains(pid):
        client.refuse(f"process {pid} is outside the daemon's --only-under scope.")
    else:
        return process
    return None
