"""What a resume releases, and what must be applied first so that the rest stays halted. Pure."""

from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, replace

from killswitch import plan
from killswitch.assets import covers, normalise
from killswitch.identity import new_id
from killswitch.inventory import Inventory
from killswitch.model import Halt, Kind, Level
from killswitch.switch.rules import View


@dataclass(frozen=True, slots=True)
class Wish:
    """What a resume was asked to do. With nothing set, it releases every halt."""

    signed: Halt
    to: Level | None = None
    assets: tuple[str, ...] = ()
    only: tuple[str, ...] = ()
    ids: frozenset[str] | None = None
    restore_tokens: bool = False
    leave_down: tuple[str, ...] = ()

    def allows(self, halt_id: str) -> bool:
        """Whether this id may be released."""
        return self.ids is None or halt_id in self.ids


@dataclass(frozen=True, slots=True)
class Lowering:
    """The active halts, sorted by what becomes of them."""

    released: tuple[Halt, ...]
    kept: tuple[Halt, ...]
    replacements: tuple[Halt, ...]

    @property
    def remaining(self) -> tuple[Halt, ...]:
        """What is active afterwards."""
        return (*self.kept, *self.replacements)


def lower(inventory: Inventory, view: View, wish: Wish) -> Lowering:
    """A record is never edited: a halt that is partly released gives way to new ones for the rest."""
    chosen = set(plan.select(inventory, wish.only).names)
    released, kept = [], []
    replacements: dict[tuple[object, ...], Halt] = {}
    for halt in map(view.confined, view.active):
        level, assets = _left_of(halt, wish)
        untouched = level is halt.level and assets == halt.assets
        outside = bool(wish.only) and chosen.isdisjoint(plan.scope_of(inventory, halt).names)
        if untouched or outside or not wish.allows(halt.id):
            kept.append(halt)
            continue
        released.append(halt)
        for rest in _replacements(inventory, halt, replace(halt, level=level, assets=assets), wish, chosen):
            replacements.setdefault((rest.level, rest.assets, rest.only, rest.servers), rest)
    return Lowering(tuple(released), tuple(kept), tuple(replacements.values()))


def unnamed_assets(halts: Sequence[Halt], wish: Wish) -> list[str]:
    """The wished assets that would release nothing of these halts."""
    return [
        asset for asset in wish.assets if not any(_releases(asset, one) for h in halts for one in h.assets)
    ]


def _releases(wished: str, halted: str) -> bool:
    return normalise(wished) == normalise(halted) or (
        "*" in wished and "*" not in halted and covers(wished, halted)
    )


def _left_of(halt: Halt, wish: Wish) -> tuple[Level, tuple[str, ...]]:
    """The level and assets to which the wish lowers a halt."""
    if wish.to is Level.NONE or (wish.to is None and not wish.assets):
        return Level.NONE, ()
    if halt.level is Level.ASSET:
        left = tuple(one for one in halt.assets if not any(_releases(asset, one) for asset in wish.assets))
        return (Level.ASSET, left) if left else (Level.NONE, ())
    if wish.to is None or wish.to >= halt.level:
        return halt.level, halt.assets
    return Level.NONE if wish.to is Level.ASSET else wish.to, ()


def _replacements(
    inventory: Inventory, halt: Halt, lowered: Halt, wish: Wish, chosen: set[str]
) -> Iterator[Halt]:
    parts = [lowered]
    if wish.only:
        # A server that this inventory lacks stays halted, for the inventories that have it.
        scope = plan.scope_of(inventory, halt)
        names = dict.fromkeys([*halt.servers, *scope.names])
        servers = {*halt.servers, *scope.servers}
        parts = [
            _narrowed(lowered, [name for name in names if name in chosen], servers),
            _narrowed(halt, [name for name in names if name not in chosen], servers),
        ]
    elif not halt.only:
        parts = [replace(lowered, servers=tuple(inventory.servers))]
    why = f"what remains of {halt.id}" + (f": {halt.reason}" if halt.reason else "")
    who = (wish.signed.actor, why, wish.signed.started_at)
    for part in (part for part in parts if part.level and _holds_anything(inventory, part)):
        yield Halt(new_id(), part.level, inventory.name, part.servers, part.assets, part.only, *who)


def _narrowed(halt: Halt, names: Sequence[str], servers: Container[str]) -> Halt:
    return replace(halt, servers=tuple(name for name in names if name in servers), only=tuple(names))


def _holds_anything(inventory: Inventory, halt: Halt) -> bool:
    """With its last server resumed, a halt of a venue, or of a registry above its level, is no halt."""
    if halt.servers or not halt.only:
        return bool(halt.servers)
    steps = plan.actions(inventory, halt, plan.scope_of(inventory, halt))
    return any(step.kind is not Kind.VENUE for step in steps)
