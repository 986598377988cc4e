"""POST /alerts/<source>."""

import asyncio
import time
from functools import partial

from aiohttp import web

from killswitch.alerts import authentication, payloads
from killswitch.inventory import MissingSecret
from killswitch.inventory.sections.serve import AlertSource
from killswitch.serve.web.context import CONTEXT
from killswitch.serve.web.replies import Rejection, read_body, reply

routes = web.RouteTableDef()

_PENALTY = 0.25


@routes.put("/alerts/{source}")
@routes.post("/alerts/{source}")
async def receive(request: web.Request) -> web.Response:
    """Authenticate, read, act, and count the answer."""
    context = request.app[CONTEXT]
    source = context.host.switch.inventory.alerts.sources.get(request.match_info["source"])
    try:
        response = await _receive(request, source)
    except Rejection as rejection:
        response = rejection.response()
    except payloads.BadPayload as error:
        response = Rejection(400, str(error)).response()
    except MissingSecret:
        response = Rejection(503, "this source's secret is not set where serve runs").response()
    context.alert_requests[source.name if source else "", response.status] += 1
    return response


async def _receive(request: web.Request, source: AlertSource | None) -> web.Response:
    context = request.app[CONTEXT]
    body = await _authentic_body(request, source) if source else None
    if source is None or body is None:
        # Only wrong secrets wait, so no number of them can keep a real alert out.
        if context.wrong_secrets.guess(request.remote or ""):
            await asyncio.sleep(_PENALTY)
        raise Rejection(401, "unknown source, or wrong credentials", {"WWW-Authenticate": "Bearer"})
    with context.door.trusting(context.door.visitor(request.transport)):
        delivery = payloads.parse(source, body, time.time())
        switch = context.host.switch
        receipt = await (await context.memory(switch)).intake.receive(switch, source, delivery)
    return reply(receipt.to_dict(), receipt.status)


async def _authentic_body(request: web.Request, source: AlertSource) -> bytes | None:
    if authentication.shows_secret(source, request.headers):
        return await read_body(request, payloads.LARGEST_BODY)
    if not authentication.claims_signature(source, request.headers):
        return None
    door = request.app[CONTEXT].door
    weigh = partial(door.weigh, door.visitor(request.transport))
    try:
        body = await read_body(request, payloads.LARGEST_BODY, weigh)
    finally:
        weigh(0)
    return body if authentication.is_signed(source, request.headers, body, time.time()) else None
