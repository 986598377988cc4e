"""An Ansible inventory's hosts as servers, with everything that was left out named."""

import json
import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from killswitch.init.ansible_files import (
    AnsibleHost,
    AnsibleInventory,
    Variables,
    errors_in,
    read_files,
    read_tree,
)
from killswitch.init.entries import Entry, accepts_server, by_reason
from killswitch.inventory import Inventory, InventoryError
from killswitch.inventory.fields import boolean
from killswitch.inventory.sections.servers import is_address

# Where a host has both, Ansible's SSH plugin takes the later one.
_KEYS = {
    "ansible_host": "address",
    "ansible_ssh_host": "address",
    "ansible_port": "port",
    "ansible_ssh_port": "port",
    "ansible_user": "user",
    "ansible_ssh_user": "user",
    "ansible_private_key_file": "identity_file",
    "ansible_ssh_private_key_file": "identity_file",
    "ansible_become": "sudo",
}
_ARGUMENTS = ("ansible_ssh_args", "ansible_ssh_common_args", "ansible_ssh_extra_args")
_PASSWORD = re.compile(r"ansible_(ssh_|become_|sudo_)?pass(word)?")
_SSH = re.compile(r"(ansible\.\w+\.)?(ssh|smart|paramiko(_ssh)?)")
_LOCAL = re.compile(r"(ansible\.\w+\.)?local")
_BASTION = re.compile(r"ssh (?:-q )?(?:-W \[?%h\]?:%p (?:-q )?([^\s-]\S*)|([^\s-]\S*) -W \[?%h\]?:%p)")
PROGRAM = "ansible-inventory"
_TIMEOUT = 120
_LOSSES = r"Skipping (unexpected )?(key )?\S+( in group \S+)?|[Ff]ound (a )?duplicate (dict|mapping) key \S+"
_STRICT = {
    # Left alone, it warns of a file that it cannot read, prints the rest and exits 0.
    "ANSIBLE_INVENTORY_ANY_UNPARSED_IS_FAILED": "true",
    "ANSIBLE_INVENTORY_UNPARSED_FAILED": "true",
    "ANSIBLE_NOCOLOR": "true",
    "PYTHONUTF8": "1",
}


class _HostSettings:
    """`entry` is the server, and `left_out` says what of its connection could not be carried over."""

    def __init__(self, variables: Variables) -> None:
        self.entry: Entry = {}
        self.left_out: list[str] = []
        self.connection = str(variables.get("ansible_connection") or "ssh")
        if _LOCAL.fullmatch(self.connection):
            self.entry["local"] = True
        for name, key in _KEYS.items():
            if variables.get(name) not in (None, ""):
                self._take(name, key, variables[name])
        for name in _ARGUMENTS:
            self._take_arguments(name, variables.get(name) or "")
        self._check_sudo(variables)
        for name in map(str, variables):
            if _PASSWORD.fullmatch(name):
                self.left_out.append(f"{name}, since killswitch needs keys and sudo without a password")
            elif name not in _KEYS and name.strip().lower() in _KEYS:
                self.left_out.append(f"{name}, which Ansible ignores too unless it is in lower case")

    @property
    def reachable(self) -> bool:
        return bool(_SSH.fullmatch(self.connection) or _LOCAL.fullmatch(self.connection))

    def _take(self, name: str, key: str, value: object) -> None:
        text = str(value)
        if isinstance(value, dict | list) or "{{" in text or "{%" in text:
            self.left_out.append(f"{name}, which is a template or a vault; set `{key}` by hand")
        elif not accepts_server(key, text := _normal(key, text)):
            self.left_out.append(f"{name}, which is not a valid `{key}`; set that by hand")
        else:
            self.entry[key] = boolean(text) if key == "sudo" else text

    def _take_arguments(self, name: str, arguments: object) -> None:
        for option, value in _options(str(arguments)):
            bastion = _BASTION.fullmatch(value) if option == "proxycommand" else None
            if option == "proxyjump" or bastion:
                self._take(name, "jump", bastion[1] or bastion[2] if bastion else value)
            elif option == "userknownhostsfile" and value != os.devnull and " " not in value:
                self._take(name, "known_hosts", value)
            elif not option.startswith("control"):
                self.left_out.append(f"{option} in {name}; if it is needed, put it in ~/.ssh/config")

    def _check_sudo(self, variables: Variables) -> None:
        for name, usual in (("ansible_become_method", "sudo"), ("ansible_become_user", "root")):
            if self.entry.get("sudo") and str(variables.get(name) or usual).rpartition(".")[2] != usual:
                self.left_out.append(f"ansible_become, since {name} is not {usual}")
                del self.entry["sudo"]


def _normal(key: str, text: str) -> str:
    if key == "sudo":
        return {"y": "yes", "1": "yes", "n": "no", "0": "no"}.get(text.lower(), text)
    # Ansible starts a relative path at the current folder, and an inventory at its own.
    return os.path.abspath(text) if key in ("identity_file", "known_hosts") and text[0] != "~" else text


def _options(arguments: str) -> Iterator[tuple[str, str]]:
    """ssh's arguments as lower-case option names, or flags, and their values."""
    try:
        words = iter(shlex.split(arguments))
    except ValueError:
        words = iter(["everything"])
    for word in words:
        if word.startswith("-J"):
            yield "proxyjump", word[2:] or next(words, "")
        elif word.startswith("-o") and (found := re.match(r"(\w+)[= ]+(.+)", word[2:] or next(words, ""))):
            yield found[1].lower(), found[2].strip("\"'")
        elif word != "-C":
            yield (word[:2] if word.startswith("-") else "other text"), ""


class Imported(NamedTuple):
    servers: dict[str, Entry]
    left_out: list[str]
    reader: str
    """`ansible-inventory` or `built-in`."""


def read(path: str | os.PathLike[str]) -> Imported:
    """The servers of the Ansible inventory at `path`. Raises InventoryError."""
    hosts, notes, reader = _hosts(Path(path), Inventory(name="").child_environment())
    servers, left_out = _entries(hosts)
    notes += left_out
    with errors_in(Path(path)):
        if not servers:
            raise ValueError("; ".join(["it has no host that SSH reaches", *notes[:3], "add one"]))
    return Imported(servers, notes, reader)


def from_listing(text: str) -> tuple[dict[str, Entry], list[str]]:
    """The servers in what `ansible-inventory --list` has printed, and the hosts that cannot be one."""
    graph = AnsibleInventory()
    read_tree(json.loads(text, object_hook=_unwrapped), graph)
    hosts = list(graph.resolved())
    servers, _ = _entries(hosts)
    return servers, [host.name for host in hosts if host.name not in servers]


def _unwrapped(one: dict[str, object]) -> object:
    return one.get("__ansible_unsafe", one)


def _entries(hosts: list[AnsibleHost]) -> tuple[dict[str, Entry], list[str]]:
    dropped = _unusable_groups(hosts)
    servers: dict[str, Entry] = {}
    reasons = []
    for host in hosts:
        settings = _HostSettings(host.variables)
        obstacle = _obstacle(host, settings)
        for reason in [f"the whole host, since {obstacle}"] if obstacle else settings.left_out:
            reasons.append((host.name, reason))
        if not obstacle:
            entry = {**settings.entry, "groups": [group for group in host.groups if group not in dropped]}
            servers[host.name] = {k: v for k, v in entry.items() if v and (k, v) != ("address", host.name)}
    return servers, [*(f"the group {group}: {why}" for group, why in dropped.items()), *by_reason(reasons)]


def unknown_hosts(path: str | os.PathLike[str], inventory: Inventory) -> tuple[list[str], list[str]]:
    """The Ansible hosts that are no server of `inventory`, by name or by address and port.

    Also returns what could not be read, and so may hide more. Raises InventoryError.
    """
    hosts, notes, _ = _hosts(Path(path), inventory.child_environment())
    servers = inventory.servers.values()
    names = {server.name.lower() for server in servers}
    places = {(server.address.lower(), server.port or 22) for server in servers}

    def known(host: AnsibleHost) -> bool:
        settings = _HostSettings(host.variables)
        entry = settings.entry
        if entry.get("local") and _is_controller(host, settings):
            return host.name.lower() in names or any(server.local for server in servers)
        place = (entry.get("address", host.name).lower(), int(entry.get("port", 22)))
        return host.name.lower() in names or place in places

    return [host.name for host in hosts if not known(host)], notes


def _hosts(path: Path, environment: Mapping[str, str]) -> tuple[list[AnsibleHost], list[str], str]:
    with errors_in(path):
        graph, reader = _graph(path, environment)
        hosts = list(graph.resolved())
        if not hosts:
            raise ValueError("; ".join(["it names no host", *graph.notes[:3], "is it the right file?"]))
    return hosts, list(dict.fromkeys(graph.notes)), reader


def _graph(path: Path, environment: Mapping[str, str]) -> tuple[AnsibleInventory, str]:
    if not shutil.which(PROGRAM) or not _ansible_can_decode(path):
        return read_files(path), "built-in"
    try:
        return _ask_ansible(path, environment), PROGRAM
    except _AnsibleFailed as failure:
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


def _obstacle(host: AnsibleHost, settings: _HostSettings) -> str:
    if not settings.reachable:
        return f"its connection is {settings.connection}, not SSH"
    if settings.entry.get("local") and not _is_controller(host, settings):
        # Ansible's way to manage a device through an API. Here a halt would "verify" the wrong machine.
        return "its connection is local but its name is another machine's"
    if host.name.lower() == "all" or not is_address(host.name):
        return "its name is not a host name; add it by hand"
    return ""


def _is_controller(host: AnsibleHost, settings: _HostSettings) -> bool:
    here = os.uname().nodename.lower()
    address = settings.entry.get("address", host.name).lower()
    return address in ("localhost", "127.0.0.1", "::1", here, here.partition(".")[0])


def _unusable_groups(hosts: list[AnsibleHost]) -> dict[str, str]:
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


class _AnsibleFailed(Exception):
    """It gave no inventory. Its own words are left out, because they quote lines that may hold passwords."""


def _ask_ansible(path: Path, environment: Mapping[str, str]) -> AnsibleInventory:
    """The inventory as `ansible-inventory` reads it, which also knows plugins, scripts and vaults."""
    graph = AnsibleInventory()
    try:
        done = subprocess.run(
            [PROGRAM, "--list", "--inventory", os.path.abspath(path)],
            env={**environment, **_STRICT},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_TIMEOUT,
            check=True,
        )
        read_tree(json.loads(done.stdout, object_hook=_unwrapped), graph)
    except subprocess.CalledProcessError as error:
        raise _AnsibleFailed(f"exit {error.returncode}") from None
    except subprocess.TimeoutExpired:
        raise _AnsibleFailed(f"no answer in {_TIMEOUT}s") from None
    except (OSError, ValueError) as error:
        raise _AnsibleFailed(getattr(error, "strerror", None) or "its answer cannot be used") from None
    said = " ".join(done.stderr.decode(errors="replace").split())
    graph.notes += [f"{PROGRAM} says: {found[0]}" for found in re.finditer(_LOSSES, said)]
    return graph
