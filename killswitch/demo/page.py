"""`serve` for a kept demo. It runs inside the fleet's own process, so it cannot outlive the fleet."""

import asyncio
import contextlib
import json
from collections.abc import AsyncIterator

import yaml

from killswitch import inventory
from killswitch.demo.world import World
from killswitch.serve.service import Service
from killswitch.serve.web.tokens import hash_token, new_token

_LISTENING = "listening on "


@contextlib.asynccontextmanager
async def serving(world: World) -> AsyncIterator[None]:
    """Serve the page on a free port, and leave its address and a token in `world.page`."""
    # A fixed token would hand the fleet to every other user of this machine.
    token, ready = new_token(), asyncio.Event()
    settings = {"serve": {"listen": "127.0.0.1:0", "operators": {"demo": hash_token(token)}}}
    world.inventory.write_text(world.inventory.read_text() + yaml.safe_dump(settings))

    def say(line: str) -> None:
        if line.startswith(_LISTENING):
            world.page.write_text(json.dumps({"url": line.removeprefix(_LISTENING), "token": token}))
            ready.set()

    service = Service(inventory.load(world.inventory), say)
    running = asyncio.create_task(service.run(asyncio.Event(), asyncio.Event()))
    running.add_done_callback(lambda _: ready.set())
    await ready.wait()
    if running.done():
        running.result()
    try:
        yield
    finally:
        running.cancel()
        await asyncio.wait([running], timeout=5)
