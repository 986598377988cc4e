"""An Ansible inventory read without Ansible: its INI and YAML forms, and the variable folders beside them.

Ansible's own parser is not a dependency: it is large, and its licence is the GPL.
"""

import contextlib
import graphlib
import re
import shlex
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from killswitch.inventory import InventoryError, Problem, ranges
from killswitch.inventory.errors import (
    MAX_BYTES,
    MAX_DEPTH,
    MAX_SERVERS,
    TOO_MANY_SERVERS,
    FatalProblem,
    quoted,
)
from killswitch.inventory.yaml_tree import decode, parse

Variables = dict[str, Any]

_IMPLIED = ("all", "ungrouped")
_WITH_PORT = re.compile(
    r"\[([0-9a-fA-F:.]*:[0-9a-fA-F.]*:[0-9a-fA-F:.]*)\]:([0-9]+)|((?:[^:\[]|\[[^\]]*\])+):([0-9]+)"
)
_YAML = (".yml", ".yaml", ".json")
_SKIPPED = re.compile(r"\..*|.*(~|\.(bak|cfg|md|orig|pyc|retry|rst|swp|txt))|(group|host)_vars|vars_plugins")
_HEADING = re.compile(r"\[([^:\]\s]+)(?::([A-Za-z]+))?\]\s*(?:[#;].*)?")


class AnsibleHost(NamedTuple):
    name: str
    groups: tuple[str, ...]
    variables: Variables


class AnsibleInventory:
    """What the files have said so far. Its methods raise ValueError("the cause; the remedy")."""

    def __init__(self) -> None:
        self.hosts: dict[str, Variables] = {}
        self.groups: dict[str, Variables] = {name: {} for name in _IMPLIED}
        self.host_files: dict[str, Variables] = defaultdict(dict)
        self.group_files: dict[str, Variables] = defaultdict(dict)
        self.notes: list[str] = []
        """What was left out."""
        self._memberships: dict[str, set[str]] = defaultdict(set)
        self._parents: dict[str, set[str]] = defaultdict(set)

    def add_group(self, name: str, parent: str | None = None) -> Variables:
        """The group's variables, to add to."""
        if parent and name not in _IMPLIED:
            self._parents[name].add(parent)
        return self.groups.setdefault(name, {})

    def add_hosts(self, pattern: str, group: str, variables: Variables) -> None:
        """`pattern` is a name with any ranges, and perhaps a port."""
        found = _WITH_PORT.fullmatch(pattern)
        for name in ranges.expand((found[1] or found[3] if found else pattern).replace("[:", "[0:")):
            # Ansible takes the port only from the line that first names the host.
            first = {"ansible_port": found[2] or found[4]} if found else {}
            self.hosts.setdefault(name, first).update(variables)
            self._memberships[name].add(group)
        if len(self.hosts) > MAX_SERVERS:
            raise ValueError(TOO_MANY_SERVERS)

    def resolved(self) -> Iterator[AnsibleHost]:
        """Each host with all its groups, inherited ones included, and the variables that win."""
        lineage, rank = self._lineage()
        for name, own in self.hosts.items():
            groups = set().union(*(lineage[group] for group in self._memberships[name])).difference(_IMPLIED)
            ordered = ["all", *sorted(groups or ["ungrouped"], key=rank.__getitem__)]
            layers = [
                source.get(group, {}) for source in (self.groups, self.group_files) for group in ordered
            ]
            variables = {
                key: value for layer in (*layers, own, self.host_files[name]) for key, value in layer.items()
            }
            yield AnsibleHost(name, tuple(sorted(groups)), variables)

    def _lineage(self) -> tuple[dict[str, set[str]], dict[str, tuple[int, int, str]]]:
        """Each group with its ancestors, and its rank: by depth, then priority, then name."""
        lineage: dict[str, set[str]] = {}
        rank: dict[str, tuple[int, int, str]] = {}
        parents = {group: self._parents[group] - {"all"} for group in self.groups}
        try:
            for group in graphlib.TopologicalSorter(parents).static_order():
                lineage[group] = {group}.union(*(lineage[parent] for parent in parents[group]))
                depth = 1 + max((rank[parent][0] for parent in parents[group]), default=0)
                if depth > MAX_DEPTH:
                    raise ValueError(f"groups nest more than {MAX_DEPTH} deep; flatten them")
                priority = str(self.groups[group].get("ansible_group_priority"))
                rank[group] = (depth, int(priority) if re.fullmatch(r"-?[0-9]{1,9}", priority) else 1, group)
        except graphlib.CycleError as error:
            raise ValueError(
                f"the group {quoted(error.args[1][0])} contains itself; break the loop"
            ) from None
        return lineage, rank


def read_files(path: Path) -> AnsibleInventory:
    """The inventory in a file, or in all the files of a folder. Raises InventoryError."""
    graph = AnsibleInventory()
    for file in _files(path):
        with errors_in(file):
            _read_source(file, graph)
    folder = path if path.is_dir() else path.parent
    for kind, names, found in (
        ("group", graph.groups, graph.group_files),
        ("host", graph.hosts, graph.host_files),
    ):
        for name, file in _variable_files(folder / f"{kind}_vars"):
            if name in names:
                found[name].update(_variables(file, graph))
    return graph


@contextlib.contextmanager
def errors_in(path: Path) -> Iterator[None]:
    """Turn what goes wrong into an InventoryError that names the file."""
    try:
        yield
    except FatalProblem as refusal:
        raise InventoryError([Problem(str(path), refusal.line, "", refusal.message)]) from None
    except OSError as error:
        message = f"it cannot be read ({error.strerror}); check the path and its mode"
        raise InventoryError([Problem(str(path), 0, "", message)]) from None
    except ValueError as error:
        raise InventoryError([Problem(str(path), 0, "", str(error))]) from None


def _files(path: Path) -> Iterator[Path]:
    with errors_in(path):
        if not path.is_dir():
            yield path
            return
        entries = sorted(entry for entry in path.iterdir() if not _SKIPPED.fullmatch(entry.name))
    for entry in entries:
        yield from _files(entry)


def _text(file: Path) -> str:
    with file.open("rb") as stream:
        data = stream.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise ValueError(f"it is over {MAX_BYTES // 1_000_000} MB; split the fleet into several inventories")
    return decode(data)


def _read_source(file: Path, graph: AnsibleInventory) -> None:
    text = _text(file)
    if text.startswith(("#!", "$ANSIBLE_VAULT")):
        raise ValueError("only Ansible can read a script or a vault; install ansible-core")
    first = re.search(r"(?m)^[ \t]*([^#;\s].*)", text)
    if file.suffix.lower() in _YAML or (first and re.match(r"---|\{|[^\s=\[]+:(\s|$)", first[1])):
        data, repeats = _load_yaml(text)
        graph.notes += [f"{file.name}:{line}: {why}" for line, why in repeats]
        read_tree(data, graph)
    else:
        _read_ini(text, graph)


def _variable_files(folder: Path) -> Iterator[tuple[str, Path]]:
    """Each file with the host or group that it is for: NAME, NAME.yml, or anything under NAME/."""
    for entry in _files(folder) if folder.is_dir() else ():
        top = entry.relative_to(folder).parts[0]
        if top == entry.name:
            yield entry.stem if entry.suffix in _YAML else top, entry
        elif entry.suffix in ("", *_YAML):
            yield top, entry


def _variables(file: Path, graph: AnsibleInventory) -> Variables:
    with errors_in(file):
        if (text := _text(file)).startswith("$ANSIBLE_VAULT"):
            graph.notes.append(f"{file}: it is encrypted, so any address, user or key in it is missing")
            return {}
        data, _ = _load_yaml(text)
        if not isinstance(data, dict | None):
            raise ValueError("it is not a mapping; write `key: value` lines")
    return data or {}


def _read_ini(text: str, graph: AnsibleInventory) -> None:
    """Add the file's hosts and groups. Raises Refused, which never repeats a line: it may hold a password."""
    group, part = "ungrouped", "hosts"
    mentioned: dict[str, int] = {}
    defined = set(graph.groups)
    for number, line in enumerate(map(str.strip, text.split("\n")), 1):
        try:
            if heading := _HEADING.fullmatch(line):
                group, part = heading[1], _part(heading[2])
                graph.add_group(group)
                mentioned.setdefault(group, number)
                defined.update([group] if part != "vars" else [])
            elif line and line[0] not in "#;":
                mentioned.setdefault(_READERS[part](line, group, graph), number)
        except ValueError as error:
            raise FatalProblem(number, str(error)) from None
    for name, number in mentioned.items():
        if name not in defined:
            raise FatalProblem(
                number, f"the group {quoted(name)} is never defined; correct it, or add its heading"
            )


def _part(word: str | None) -> str:
    if (part := (word or "hosts").lower()) not in _READERS:
        raise ValueError(f"a heading cannot end in :{word}; write [group], [group:vars] or [group:children]")
    return part


def _host(line: str, group: str, graph: AnsibleInventory) -> str:
    if line.startswith("[") and not re.match(r"\[\S*:\S*\]\S", line):
        raise ValueError("this is not a heading; write it like [web], with no spaces")
    try:
        pattern, *settings = shlex.split(line, comments=True)
    except ValueError:
        raise ValueError("a quote is never closed; close it") from None
    if "=" in pattern or not all("=" in setting for setting in settings):
        raise ValueError("this is not a host line; write a name and then key=value, with no space around =")
    pairs = (setting.partition("=") for setting in settings)
    graph.add_hosts(pattern, group, {key: _unquoted(value) for key, _, value in pairs})
    return group


def _variable(line: str, group: str, graph: AnsibleInventory) -> str:
    key, equals, value = line.partition("=")
    if not equals:
        raise ValueError("this is not a variable; write key=value")
    graph.add_group(group)[key.strip()] = _unquoted(value.strip())
    return group


def _child(line: str, group: str, graph: AnsibleInventory) -> str:
    if not (found := re.fullmatch(r"([^:\]\s]+)\s*(?:#.*)?", line)):
        raise ValueError("this is not a group's name; write one name on each line")
    graph.add_group(found[1], parent=group)
    return found[1]


def _unquoted(value: str) -> str:
    """Ansible reads a value as a Python literal if it is one, and such a literal may have a comment."""
    found = re.fullmatch(r"""(?:"([^"]*)"|'([^']*)'|([0-9]+|True|False))\s*(?:#.*)?""", value)
    return "".join(found.groups("")) if found else value


_READERS = {"hosts": _host, "vars": _variable, "children": _child}


class _AnsibleLoader(yaml.SafeLoader):
    """Reads Ansible's tags as `ansible-inventory` prints them."""


_AnsibleLoader.add_constructor("!vault", lambda loader, node: {"__ansible_vault": ""})
_AnsibleLoader.add_constructor(
    "!unsafe", lambda loader, node: node.value if isinstance(node.value, str) else {}
)
_AnsibleLoader.add_constructor("tag:yaml.org,2002:timestamp", lambda loader, node: node.value)


def _load_yaml(text: str) -> tuple[Any, list[tuple[int, str]]]:
    """The data, and the repeated keys, whose earlier values Ansible drops. Raises Refused."""
    if not any(line.strip(" -.") and not line.lstrip().startswith("#") for line in text.split("\n")):
        return None, []
    # The inventory's own parser goes first, for its limits and its messages.
    _, faults = parse(text)
    try:
        return yaml.load(text, _AnsibleLoader), [fault for fault in faults if "given twice" in fault[1]]
    except (yaml.YAMLError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        raise FatalProblem(
            mark.line + 1 if mark else 0, "a tag or a value cannot be read; put it in quotes"
        ) from None


def read_tree(data: Any, graph: AnsibleInventory) -> None:
    """Add the document's hosts and groups. Raises ValueError("the cause; the remedy")."""
    groups = _mapping(data, "the file")
    if isinstance(groups.get("plugin"), str):
        raise ValueError("only Ansible can run an inventory plugin; install ansible-core")
    listed = _mapping(_mapping(groups.pop("_meta", None), "_meta").get("hostvars"), "hostvars")
    for name, group in groups.items():
        _group(name, group, None, graph)
    for name in listed.keys() & graph.hosts.keys():
        graph.hosts[name].update(_mapping(listed[name], name))


def _group(name: str, data: Any, parent: str | None, graph: AnsibleInventory) -> None:
    parts = _mapping(data, name)
    graph.add_group(name, parent).update(_mapping(parts.pop("vars", None), f"{name}.vars"))
    for pattern, variables in _members(parts.pop("hosts", None), f"{name}.hosts").items():
        graph.add_hosts(pattern, name, _mapping(variables, pattern))
    for child, inner in _members(parts.pop("children", None), f"{name}.children").items():
        _group(child, inner, name, graph)
    graph.notes += [f"{name}.{key}: Ansible reads only hosts, vars and children here" for key in parts]


def _members(data: Any, place: str) -> Variables:
    names = [data] if isinstance(data, str) else data
    if isinstance(names, list) and all(isinstance(name, str) for name in names):
        return dict.fromkeys(names)
    return _mapping(data, place)


def _mapping(data: Any, place: str) -> Variables:
    if data is not None and not isinstance(data, dict):
        raise ValueError(
            f"{quoted(place)} is not a mapping; write `name:` lines under it, as Ansible expects"
        )
    for key in data or ():
        if not isinstance(key, str):
            raise ValueError(f"YAML reads a name in {quoted(place)} as {key}; put quotes around it")
    return dict(data or {})
