"""An Ansible inventory's hosts as servers, with everything that was left out named."""

import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from killswitch.init.ansible.files import blaming, read_files
from killswitch.init.ansible.graph import Graph, Host
from killswitch.init.ansible.program import PROGRAM, Failed, ask_ansible
from killswitch.init.ansible.settings import Settings
from killswitch.init.entries import Entry, by_reason
from killswitch.inventory import Inventory, InventoryError
from killswitch.inventory.sections.servers import is_address


class Imported(NamedTuple):
    servers: dict[str, Entry]
    left_out: list[str]
    reader: str
    """`ansible-inventory` or `built-in`."""


def read(path: str | os.PathLike[str]) -> Imported:
    """The servers of the Ansible inventory at `path`. Raises InventoryError."""
    hosts, notes, reader = _hosts(Path(path), Inventory(name="").child_environment())
    dropped = _unusable_groups(hosts)
    servers: dict[str, Entry] = {}
    reasons = []
    for host in hosts:
        settings = Settings(host.variables)
        obstacle = _obstacle(host, settings)
        for reason in [f"the whole host, since {obstacle}"] if obstacle else settings.left_out:
            reasons.append((host.name, reason))
        if not obstacle:
            entry = {**settings.entry, "groups": [group for group in host.groups if group not in dropped]}
            servers[host.name] = {k: v for k, v in entry.items() if v and (k, v) != ("address", host.name)}
    notes += [f"the group {group}: {why}" for group, why in dropped.items()]
    notes += by_reason(reasons)
    with blaming(Path(path)):
        if not servers:
            raise ValueError("; ".join(["it has no host that SSH reaches", *notes[:3], "add one"]))
    return Imported(servers, notes, reader)


def unknown_hosts(path: str | os.PathLike[str], inventory: Inventory) -> tuple[list[str], list[str]]:
    """The Ansible hosts that are no server of `inventory`, by name or by address and port.

    Also returns what could not be read, and so may hide more. Raises InventoryError.
    """
    hosts, notes, _ = _hosts(Path(path), inventory.child_environment())
    servers = inventory.servers.values()
    names = {server.name.lower() for server in servers}
    places = {(server.address.lower(), server.port or 22) for server in servers}

    def known(host: Host) -> bool:
        settings = Settings(host.variables)
        entry = settings.entry
        if entry.get("local") and _is_controller(host, settings):
            return host.name.lower() in names or any(server.local for server in servers)
        place = (entry.get("address", host.name).lower(), int(entry.get("port", 22)))
        return host.name.lower() in names or place in places

    return [host.name for host in hosts if not known(host)], notes


def _hosts(path: Path, environment: Mapping[str, str]) -> tuple[list[Host], list[str], str]:
    with blaming(path):
        graph, reader = _graph(path, environment)
        hosts = list(graph.resolved())
        if not hosts:
            raise ValueError("; ".join(["it names no host", *graph.notes[:3], "is it the right file?"]))
    return hosts, list(dict.fromkeys(graph.notes)), reader


def _graph(path: Path, environment: Mapping[str, str]) -> tuple[Graph, str]:
    if not shutil.which(PROGRAM) or not _ansible_can_decode(path):
        return read_files(path), "built-in"
    try:
        return ask_ansible(path, environment), PROGRAM
    except Failed as failure:
        note = f"{PROGRAM} failed ({failure}); run `{PROGRAM} --list -i {path}` to see why"
    try:
        graph = read_files(path)
    except InventoryError as error:
        error.add_note(note)
        raise
    graph.notes.append(f"whatever only Ansible can read: {note}")
    return graph, "built-in"


def _ansible_can_decode(path: Path) -> bool:
    """Ansible takes a byte order mark for part of the first name. And a pipe can be read only once."""
    if not path.is_file():
        return path.is_dir()
    with path.open("rb") as file:
        start = file.read(4)
    return not start.startswith((b"\xef\xbb\xbf", b"\xff\xfe", b"\xfe\xff"))


def _obstacle(host: Host, settings: Settings) -> str:
    if not settings.reachable:
        return f"its connection is {settings.connection}, not SSH"
    if settings.entry.get("local") and not _is_controller(host, settings):
        # Ansible's way to manage a device through an API. Here a halt would "verify" the wrong machine.
        return "its connection is local but its name is another machine's"
    if host.name.lower() == "all" or not is_address(host.name):
        return "its name is not a host name; add it by hand"
    return ""


def _is_controller(host: Host, settings: Settings) -> bool:
    here = os.uname().nodename.lower()
    address = settings.entry.get("address", host.name).lower()
    return address in ("localhost", "127.0.0.1", "::1", here, here.partition(".")[0])


def _unusable_groups(hosts: list[Host]) -> dict[str, str]:
    names = {host.name for host in hosts}
    spellings = {"all": "all"}
    dropped = {}
    for group in dict.fromkeys(group for host in hosts for group in host.groups):
        if group in names:
            dropped[group] = "a host has the same name"
        elif not group.strip() or not group.isprintable() or "\ufffd" in group:
            dropped[group] = "its name is not plain text"
        elif (first := spellings.setdefault(group.strip().casefold(), group)) != group:
            dropped[group] = f"only its letter case differs from {first}"
    return dropped
