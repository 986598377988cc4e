"""Everything that a halt will need, asked side by side. It changes nothing on any server."""

import asyncio
import functools
from collections.abc import Awaitable, Sequence

from killswitch import plan
from killswitch.actions import registries
from killswitch.actions.venues import Venues
from killswitch.drill import controller, servers
from killswitch.drill.result import Timeline
from killswitch.model import Halt, Kind, Level, Step
from killswitch.plan import ServerPlan
from killswitch.switch.context import Context, contained


async def run(context: Context, halt: Halt, pin: str | None, timeline: Timeline) -> None:
    """Put a step on the timeline for each check."""
    inventory, planned = context.inventory, plan.make(context.inventory, halt)
    timeline.warnings += planned.warnings
    for step in (*planned.faults, *controller.emptiness(inventory), *controller.notifiers(inventory)):
        timeline.put(step)

    async def put(checking: Awaitable[Step]) -> None:
        timeline.put(await checking)

    async with asyncio.TaskGroup() as group:
        for server in planned.servers:
            group.create_task(_server(context, server, timeline))
        group.create_task(_actions(context, planned.actions, timeline))
        group.create_task(put(controller.journal(context)))
        group.create_task(put(controller.serve(inventory)))
        if halt.level >= Level.AGENTS:
            group.create_task(put(controller.pin(inventory, pin)))


async def _server(context: Context, server: ServerPlan, timeline: Timeline) -> None:
    for step in await servers.rehearse(context, server):
        timeline.put(step)


async def _actions(context: Context, actions: Sequence[Step], timeline: Timeline) -> None:
    inventory, venues = context.inventory, Venues(context.inventory)

    async def rehearse(step: Step) -> Step:
        if step.kind is Kind.VENUE:
            return await venues.rehearse(inventory.venues[step.name])
        if step.kind is Kind.REGISTRY:
            return await registries.rehearse(inventory.registries[step.name], inventory, context.fleet)
        return controller.hook(inventory, step.name)

    async def one(step: Step) -> None:
        timeline.put(await contained(step, functools.partial(rehearse, step)))

    try:
        await asyncio.gather(*map(one, actions))
    finally:
        await venues.close()
