"""Registries, as a resume and a status see them."""

import asyncio
from collections.abc import Sequence
from typing import TYPE_CHECKING

from killswitch import plan
from killswitch.model import Halt, Kind, Level, Status, Step
from killswitch.switch.context import Context

if TYPE_CHECKING:
    from killswitch.actions.registries import Census


def revoked_by(context: Context, halts: Sequence[Halt]) -> set[str]:
    """The registries that these halts want revoked."""
    inventory = context.inventory
    covered = ((halt, name) for halt in halts for name in plan.scope_of(inventory, halt).registries)
    return {name for halt, name in covered if inventory.registries[name].level <= halt.level}


def restorable(context: Context, remaining: Sequence[Halt], scope: plan.Scope, wanted: bool) -> list[Step]:
    """The planned step of each registry to restore. One that a remaining halt covers stays revoked."""
    staying, steps = revoked_by(context, remaining), []
    for name in scope.registries if wanted else ():
        if name in staying:
            context.warn(f"tokens in {name} stay revoked while a halt covers them")
        else:
            steps.append(Step(Kind.REGISTRY, name, context.inventory.registries[name].server, Status.PLANNED))
    return steps


async def restore(context: Context, name: str) -> Step:
    """Put back one registry's tokens."""
    from killswitch.actions import registries

    return await registries.restore(context.inventory.registries[name], context.inventory, context.fleet)


async def census(context: Context, names: Sequence[str]) -> "dict[str, Census | None]":
    """How many tokens are live and revoked in each, or None where that cannot be read."""
    from killswitch.actions import registries

    inventory = context.inventory
    counts = (registries.census(inventory.registries[name], inventory, context.fleet) for name in names)
    return dict(zip(names, await asyncio.gather(*counts), strict=True))


def warn_if_revoked(context: Context, counted: "dict[str, Census | None]", level: Level) -> None:
    """A daemon that is back without its token looks broken, so say why. `level` is the highest released."""
    for name, found in counted.items():
        if found.revoked if found else context.inventory.registries[name].level <= level:
            context.warn(
                f"tokens in {name} are still revoked; a resume with --restore-tokens restores them"
            )
