"""An inventory's bytes to an Inventory, or to every problem that they have. This is the slow path."""

import dataclasses
import hashlib
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from killswitch.inventory import limits, resolving
from killswitch.inventory.binding import Binder
from killswitch.inventory.decoding import decode
from killswitch.inventory.directory import Directory
from killswitch.inventory.errors import InventoryError, Place, Problem, in_order
from killswitch.inventory.fields import Section
from killswitch.inventory.nodes import Node, Pairs, locate
from killswitch.inventory.parsing import parse
from killswitch.inventory.root import PIN_VARIABLE, Inventory
from killswitch.inventory.scalars import Reading
from killswitch.inventory.secret import Secret
from killswitch.inventory.sections.managers import Manager
from killswitch.inventory.shapes import Findings, Stray

Located = tuple[Place, str]


def validate(data: bytes, path: Path) -> Inventory:
    """The inventory that `data` describes if it lies at `path`. Raises InventoryError."""
    try:
        if len(data) > limits.BYTES:
            raise limits.Refused(0, limits.TOO_LARGE)
        return dataclasses.replace(
            _read(decode(data), path), path=path, digest=hashlib.sha256(data).hexdigest()
        )
    except limits.Refused as refusal:
        raise InventoryError([Problem(str(path), refusal.line, "", refusal.message)]) from None


def _read(text: str, path: Path) -> Inventory:
    tree, faults = parse(text)

    def placed(found: Iterable[Located]) -> list[Problem]:
        return [
            Problem(str(path), locate(tree, place) or tree.line, _dotted(place), why) for place, why in found
        ]

    reading = Reading(str(path.parent), Directory(tree))
    problems = [Problem(str(path), line, "", why) for line, why in faults] + placed(reading.directory.faults)
    try:
        written = _adapter().validate_python(_without_extensions(tree), context=reading)
    except ValidationError as error:
        problems += placed(_explained(error))
        # Another version's keys are not this one's mistakes.
        raise InventoryError([one for one in problems if one.key == "version"] or problems) from None
    if not reading.directory.faults:
        inventory = resolving.resolve(written, tree, reading)
        problems += placed(resolving.conflicts(inventory))
    if problems:
        raise InventoryError(problems)
    warnings = [Problem(str(path), line, "", why) for line, why in reading.warnings] + placed(
        _cautions(written)
    )
    secrets = (value.names for _, value in _walk(written, ()) if isinstance(value, Secret))
    return dataclasses.replace(
        inventory,
        secret_names=frozenset({PIN_VARIABLE}).union(*secrets),
        warnings=tuple(map(str, in_order(warnings))),
    )


@cache
def _adapter() -> TypeAdapter[Inventory]:
    return TypeAdapter(Binder().bind(Inventory))


def _without_extensions(tree: Node) -> Node:
    """Top-level keys that begin with `x-` are only there to hold anchors."""
    if not isinstance(tree, Pairs):
        return tree
    kept = Pairs({key: value for key, value in tree.items() if not key.lower().startswith("x-")})
    kept.merged = tree.merged
    return kept


def _explained(error: ValidationError) -> Iterator[Located]:
    for detail in error.errors(include_url=False):
        place, cause = detail["loc"], detail.get("ctx", {}).get("error")
        if isinstance(stray := detail["input"], Stray):
            yield (*place[:-1], str(place[-1]).removesuffix(" ")), stray.message()
        elif isinstance(cause, Findings):
            yield from ((_under(place, key), why) for key, why in cause.findings)
        elif detail["type"] == "missing":
            yield place[:-1], f"`{place[-1]}` is missing; add it"
        else:
            yield place, str(cause or detail["msg"])


def _cautions(inventory: Inventory) -> Iterator[Located]:
    for place, value in _walk(inventory, ()):
        if isinstance(value, Section):
            yield from ((_under(place, key), why) for key, why in value.cautions())


def _walk(value: Any, place: Place) -> Iterator[tuple[Place, Any]]:
    """Every section and secret, with its place in the file."""
    if isinstance(value, Section | Secret):
        yield place, value
    inside: Iterable[tuple[Any, Any]] = ()
    if isinstance(value, dict):
        inside = value.items()
    elif isinstance(value, tuple):
        inside = enumerate(value)
    elif isinstance(value, Section) and dataclasses.is_dataclass(value):
        inside = ((one.name, getattr(value, one.name)) for one in dataclasses.fields(value))
    for key, item in inside:
        if item and not isinstance(item, str):
            yield from _walk(item, (*place, item.kind if isinstance(item, Manager) else key))


def _under(place: Place, key: str | Place) -> Place:
    return (*place, *key) if isinstance(key, tuple) else (*place, key) if key else place


def _dotted(place: Place) -> str:
    return ".".join(part for part in place if isinstance(part, str))
