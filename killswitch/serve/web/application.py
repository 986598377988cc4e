"""The aiohttp application, from its routes to its shutdown."""

import asyncio
import contextlib
import logging
import socket
import ssl
from collections.abc import AsyncIterator
from importlib.resources import files

from aiohttp import web
from aiohttp.typedefs import Handler

from killswitch.serve.web import access, alert_routes, api, metrics
from killswitch.serve.web.context import CONTEXT, Context
from killswitch.serve.web.host import Host
from killswitch.serve.web.replies import answering

_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}


@contextlib.asynccontextmanager
async def running(host: Host, listener: socket.socket, tls: ssl.SSLContext | None) -> AsyncIterator[None]:
    """Answer on `listener` for as long as the block runs."""
    secure = bool(tls) or host.switch.inventory.serve.behind_proxy
    context = Context(host, secure=secure, port=listener.getsockname()[1])
    await context.memory(host.switch)
    runner = web.AppRunner(
        _application(context),
        access_log=None,
        # aiohttp logs a traceback for each malformed request, which quotes its headers.
        logger=logging.Logger(__name__, logging.CRITICAL),
        auto_decompress=False,
        max_headers=64,
        read_bufsize=1 << 14,
        shutdown_timeout=0.5,
    )
    await runner.setup()
    assert runner.server
    admitting = asyncio.create_task(context.door.admit(listener, runner.server, tls))
    try:
        yield
    finally:
        admitting.cancel()
        await asyncio.wait([admitting])
        listener.close()
        await context.door.clear(trusted_too=False)
        await context.finish()
        host.activity.notify()  # Ends the pages' long polls.
        await runner.cleanup()
        await context.door.clear(trusted_too=True)


def _application(context: Context) -> web.Application:
    application = web.Application(middlewares=[answering])
    application[CONTEXT] = context
    for module in (alert_routes, access, api, metrics):
        application.add_routes(module.routes)
    for file in files(__package__).joinpath("page").iterdir():
        if content_type := _TYPES.get(file.name.rpartition(".")[2]):
            path = "/" if file.name == "index.html" else f"/{file.name}"
            application.router.add_get(path, _constant(file.read_bytes(), content_type))
    return application


def _constant(body: bytes, content_type: str) -> Handler:
    """From memory, so that neither an upgrade nor a failing disk takes the page from a running `serve`."""

    async def handler(_: web.Request) -> web.Response:
        return web.Response(body=body, content_type=content_type, charset="utf-8")

    return handler
