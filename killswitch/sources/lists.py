"""Each source's last good list, and the inventory with those servers in it."""

import contextlib
import dataclasses
import json
import time
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any, TypeVar

from killswitch.inventory import Daemon, EnvFile, Inventory, Server, ranges
from killswitch.inventory.fields import Selection
from killswitch.inventory.sections.servers import SshSettings
from killswitch.inventory.sections.sources import NODES
from killswitch.model import Kind, Status, Step
from killswitch.private import PrivateFile
from killswitch.text import printable

Entry = dict[str, Any]
Placed = TypeVar("Placed", Daemon, EnvFile)

KEPT_FOR = 86400.0
"""How long a server that its source has dropped is still tried, and longer while a halt names it."""
_VERSION = 1


@dataclasses.dataclass
class Listing:
    """What is known of one source."""

    servers: dict[str, Entry] = dataclasses.field(default_factory=dict)
    dropped: dict[str, float] = dataclasses.field(default_factory=dict)
    """Since when the source has not listed each of these."""
    fault: str = ""
    """Of the latest asking."""

    @classmethod
    def read(cls, inventory: Inventory, source: str) -> "Listing":
        """An empty one, if none was kept or it is damaged."""
        with contextlib.suppress(ValueError, TypeError, LookupError):
            kept = json.loads((_file(inventory, source).read() or (b"", 0))[0])
            if (kept.pop("version"), kept.pop("inventory")) == (_VERSION, inventory.name):
                return cls(**kept)
        return cls()

    def write(self, inventory: Inventory, source: str) -> None:
        """A disk that will not take it costs the next command its start on these servers."""
        with contextlib.suppress(OSError):
            kept = {"version": _VERSION, "inventory": inventory.name, **vars(self)}
            _file(inventory, source).write(json.dumps(kept).encode())

    def after(self, listed: dict[str, Entry], halted: Collection[str]) -> "Listing":
        """The listing once the source has given this whole list."""
        now = time.time()
        gone = {name: self.dropped.get(name, now) for name in self.servers if name not in listed}
        gone = {name: since for name, since in gone.items() if now - since < KEPT_FOR or name in halted}
        return Listing({name: self.servers[name] for name in gone} | listed, gone)


def _file(inventory: Inventory, source: str) -> PrivateFile:
    return PrivateFile(inventory.path, f"source-{source.encode(errors='replace').hex()[:100]}")


def remembered(inventory: Inventory, **fresh: Listing) -> Inventory:
    """The inventory with each source's servers, from its last good list unless it is in `fresh`."""
    if not inventory.source_names:
        return inventory
    servers = {name: server for name, server in inventory.servers.items() if not server.source}
    groups: dict[str, list[str]] = {}
    for source in inventory.source_names:
        shared = (
            inventory.nats.groups if source == NODES and inventory.nats else inventory.sources[source].groups
        )
        groups |= {group: [] for group in shared}
        for server in _servers(
            inventory, source, fresh.get(source) or Listing.read(inventory, source), shared
        ):
            # What the file says of a server stands, and so does a list against another's having dropped it.
            if server.name not in servers or (
                servers[server.name].source and servers[server.name].retired and source != NODES
            ):
                servers[server.name] = server
    for server in servers.values():
        for group in server.groups:
            groups.setdefault(group, []).append(server.name)
    widened = replace(
        inventory, servers=servers, groups={name: tuple(members) for name, members in groups.items()}
    )
    return replace(
        widened,
        daemons={name: _placed(widened, daemon) for name, daemon in inventory.daemons.items()},
        env_files=tuple(_placed(widened, file) for file in inventory.env_files),
    )


def _servers(
    inventory: Inventory, source: str, listing: Listing, shared: tuple[str, ...]
) -> Iterator[Server]:
    defaults = {one.name: getattr(inventory.ssh, one.name) for one in dataclasses.fields(SshSettings)}
    for name, entry in listing.servers.items():
        own = {key: tuple(value) if isinstance(value, list) else value for key, value in entry.items()}
        own["groups"] = tuple(dict.fromkeys((*shared, *own.get("groups", ()))))
        retired = f"{source} no longer lists it" if name in listing.dropped else None
        yield Server(**{**defaults, "address": name, **own}, name=name, source=source, retired=retired)


def _placed(inventory: Inventory, thing: Placed) -> Placed:
    words = getattr(thing.servers, "words", ())
    chosen = (name for word in words for name in _stands_for(inventory, word))
    return replace(thing, servers=Selection.of(words, chosen))


def _stands_for(inventory: Inventory, word: str) -> Collection[str]:
    if word in inventory.groups or word.lower() == "all":
        return inventory.groups.get(word, inventory.servers)
    return [
        name
        for name in ([word] if word in inventory.servers else ranges.expand(word))
        if name in inventory.servers
    ]


def faults(inventory: Inventory) -> Iterator[Step]:
    """A step for each word that nothing stands for. If it is misspelt, its daemon is stopped nowhere."""
    things: list[Daemon | EnvFile] = [*inventory.daemons.values(), *inventory.env_files]
    for word in dict.fromkeys(word for thing in things for word in getattr(thing.servers, "words", ())):
        if word not in inventory.groups and word.lower() != "all" and not _stands_for(inventory, word):
            detail = (
                "neither the inventory nor a source has a server or a group of that name; correct `servers`"
            )
            yield Step(Kind.SOURCE, word, None, Status.FAILED, detail=detail)


def last_faults(inventory: Inventory) -> list[Step]:
    """What was wrong when the sources were last asked."""
    said = {name: Listing.read(inventory, name).fault for name in inventory.source_names}
    steps = (
        Step(Kind.SOURCE, name, None, Status.FAILED, detail=printable(why))
        for name, why in said.items()
        if why
    )
    return [*steps, *faults(inventory)]


def forget_node(inventory: Inventory, name: str) -> bool:
    """Stop expecting a node that has only been seen. False if it was not expected."""
    listing = Listing.read(inventory, NODES)
    if known := listing.servers.pop(name, None) is not None:
        listing.write(inventory, NODES)
    return known
