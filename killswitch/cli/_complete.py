"""What the shell offers on Tab."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

import click

from killswitch.cli._invocation import Invocation
from killswitch.model import Level

if TYPE_CHECKING:
    from killswitch.inventory import Inventory

Completer = Callable[[click.Context, click.Parameter, str], list[str]]


def among(words: Iterable[str]) -> Completer:
    """Completion from fixed words."""
    return lambda _, __, typed: _beginning(typed, words)


def _beginning(typed: str, words: Iterable[str]) -> list[str]:
    return [w for w in dict.fromkeys(words) if w.isprintable() and w.casefold().startswith(typed.casefold())]


def _from_inventory(names: "Callable[[Inventory], Iterable[str]]") -> Completer:
    def complete(context: click.Context, _: click.Parameter, typed: str) -> list[str]:
        from killswitch.inventory import InventoryError, find, load

        try:
            inventory = load(find(context.ensure_object(Invocation).inventory_path)[0])
        except InventoryError:
            return []
        return _beginning(typed, names(inventory))

    return complete


levels = among([level.word for level in Level if level])
only_names = _from_inventory(lambda i: [*i.groups, *i.servers, *i.registries, *i.venues])
daemon_names = _from_inventory(lambda i: i.daemons)
asset_names = _from_inventory(lambda i: [a for daemon in i.daemons.values() for a in daemon.assets or ()])
