"""A web application, for WSGI and for ASGI, whose every worker holds the simulated GPU. It logs nothing."""

import os

from tests.real.jobs.launched import take_gpu

take_gpu(os.environ["HOLDERS"])


def wsgi(_environment, start_response):
    start_response("204 No Content", [])
    return []


async def asgi(_scope, _receive, send):
    await send({"type": "http.response.start", "status": 204})
    await send({"type": "http.response.body"})
