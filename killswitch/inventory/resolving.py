"""What follows from the whole file: each server of a range, the defaults, and the conflicts."""

import dataclasses
from collections.abc import Iterator
from dataclasses import replace

from killswitch.inventory import ranges
from killswitch.inventory.errors import Place, quoted
from killswitch.inventory.nodes import Node, Pairs, Text, child
from killswitch.inventory.root import Inventory
from killswitch.inventory.scalars import Reading, beside_inventory
from killswitch.inventory.sections.daemons import Daemon
from killswitch.inventory.sections.managers import Kubernetes
from killswitch.inventory.sections.registries import Registry
from killswitch.inventory.sections.servers import Login, Server
from killswitch.model import Role


def resolve(written: Inventory, tree: Node, reading: Reading) -> Inventory:
    """The inventory with nothing left to look up."""
    directory, registries = reading.directory, child(tree, "registries")
    servers = (
        server
        for key, one in written.servers.items()
        for server in _each(
            _with_defaults(one, written.ssh, _entry(tree, "servers", key)), directory.expansions[key]
        )
    )
    return replace(
        written,
        confirmation=written.confirmation or _phrase(written.name),
        servers={server.name: server for server in servers},
        groups={group: tuple(members) for group, members in directory.groups.items()},
        daemons={
            name: one
            if child(_entry(tree, "daemons", name), "grace")
            else replace(one, grace=written.timing.grace)
            for name, one in written.daemons.items()
        },
        registries={name: _placed(one, reading) for name, one in written.registries.items()},
        # An empty section is what a template leaves when it fails, so only the word opts out.
        registries_declared=bool(written.registries)
        or (isinstance(registries, Text) and not registries.null),
    )


def _phrase(name: str) -> str:
    typeable = "".join(character if character.isprintable() else " " for character in name)
    return " ".join(["SHUTDOWN", *typeable.upper().split()])


def _entry(tree: Node, section: str, name: str) -> Node | None:
    entries = child(tree, section)
    return entries[name] if isinstance(entries, Pairs) else None


def _with_defaults(server: Server, defaults: Login, node: Node | None) -> Server:
    unset = (one.name for one in dataclasses.fields(Login) if child(node, one.name) is None)
    return replace(server, **{key: getattr(defaults, key) for key in unset})


def _each(server: Server, names: list[str]) -> Iterator[Server]:
    addresses = ranges.expand(server.address) if server.address else names
    for name, address in zip(names, addresses, strict=True):
        yield replace(server, name=name, address=address)


def _placed(registry: Registry, reading: Reading) -> Registry:
    if registry.sqlite and not registry.server:
        return replace(registry, sqlite=beside_inventory(registry.sqlite, reading))
    return registry


def conflicts(inventory: Inventory) -> Iterator[tuple[Place, str]]:
    """The daemons that a halt would stop although they are also declared protected."""
    protected: dict[tuple[str, ...], dict[object, str]] = {}
    for daemon in inventory.daemons.values():
        for target in _targets(daemon) if daemon.role is Role.PROTECTED else ():
            protected.setdefault(target, {}).update(dict.fromkeys(_machines(daemon, inventory), daemon.name))
    for daemon in inventory.daemons.values():
        for target in _targets(daemon) if daemon.role is not Role.PROTECTED else ():
            places = _machines(daemon, inventory) if target in protected else {}
            if shared := next((machine for machine in places if machine in protected[target]), None):
                cause = (
                    f"on {quoted(places[shared])} this is the protected {quoted(protected[target][shared])}"
                )
                yield ("daemons", daemon.name), f"{cause}; remove one, or give them different servers"


def _targets(daemon: Daemon) -> list[tuple[str, ...]]:
    manager = daemon.manager
    if isinstance(manager, Kubernetes):
        return [(manager.kind, *replace(manager, resources=(one,)).identity()) for one in manager.resources]
    return [(manager.kind, *manager.identity())]


def _machines(daemon: Daemon, inventory: Inventory) -> dict[object, str]:
    """Where it runs. Two names may lead to one machine, and every server's kubectl to one cluster."""
    if isinstance(daemon.manager, Kubernetes):
        return {"cluster": daemon.servers[0]}
    servers = (inventory.servers[name] for name in daemon.servers)
    return {
        "here" if one.local else (one.address.lower(), one.port or 22, one.jump): one.name for one in servers
    }
