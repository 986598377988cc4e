"""Which hooks a resume undoes. It follows from the halts' levels, so any controller can tell."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from killswitch import plan
from killswitch.inventory import Inventory
from killswitch.model import Halt, Level, Step
from killswitch.switch.lowering import Lowering


def due(
    inventory: Inventory, lowering: Lowering, owed: Mapping[str, Halt], scope: plan.Scope
) -> dict[str, Halt]:
    """The hooks to undo, each with the halt to undo it for."""
    found = {}
    for name in (name for name in scope.hooks if inventory.hooks[name].undo):
        staying = _ran(inventory, name, lowering.remaining)
        going = _ran(inventory, name, lowering.released) + ([owed[name]] if name in owed else [])
        if not going or is_needed(inventory, name, staying):
            continue
        halt = max(going, key=lambda halt: halt.level)
        if halt.level is Level.ASSET:
            still = {asset for one in staying for asset in one.assets}
            freed = dict.fromkeys(asset for one in going for asset in one.assets if asset not in still)
            halt = replace(halt, assets=tuple(freed))
        if halt.level > Level.ASSET or halt.assets:
            found[name] = halt
    return found


def is_needed(inventory: Inventory, name: str, halts: Sequence[Halt]) -> bool:
    """Whether one of these halts wants the whole of the hook's effect to stay."""
    return any(halt.level > Level.ASSET for halt in _ran(inventory, name, halts))


async def undo(inventory: Inventory, name: str, halt: Halt, remaining: Sequence[Halt]) -> Step:
    """Undo a hook, then run it again for the asset halts that remain, which the undo may have lifted."""
    from killswitch.actions import hooks

    step = await hooks.undo(inventory.hooks[name], inventory, halt)
    for staying in _ran(inventory, name, remaining):
        again = await hooks.run(inventory.hooks[name], inventory, staying)
        if not again.ok:
            return replace(again, detail=f"undone, but not applied again for {staying.id}: {again.detail}")
    return step


def _ran(inventory: Inventory, name: str, halts: Sequence[Halt]) -> list[Halt]:
    level = inventory.hooks[name].level
    return [halt for halt in halts if halt.level >= level and name in plan.scope_of(inventory, halt).hooks]
