"""Ansible's YAML form, and the JSON that `ansible-inventory --list` prints."""

from typing import Any

import yaml

from killswitch.init.ansible.graph import Graph, Variables
from killswitch.inventory.errors import quoted
from killswitch.inventory.limits import Refused
from killswitch.inventory.parsing import parse


class _Loader(yaml.SafeLoader):
    """Reads Ansible's tags as `ansible-inventory` prints them."""


_Loader.add_constructor("!vault", lambda loader, node: {"__ansible_vault": ""})
_Loader.add_constructor("!unsafe", lambda loader, node: node.value if isinstance(node.value, str) else {})
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda loader, node: node.value)


def load_yaml(text: str) -> tuple[Any, list[tuple[int, str]]]:
    """The data, and the repeated keys, whose earlier values Ansible drops. Raises Refused."""
    if not any(line.strip(" -.") and not line.lstrip().startswith("#") for line in text.split("\n")):
        return None, []
    # The inventory's own parser goes first, for its limits and its messages.
    _, faults = parse(text)
    try:
        return yaml.load(text, _Loader), [fault for fault in faults if "given twice" in fault[1]]
    except (yaml.YAMLError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        raise Refused(
            mark.line + 1 if mark else 0, "a tag or a value cannot be read; put it in quotes"
        ) from None


def read_tree(data: Any, graph: Graph) -> None:
    """Add the document's hosts and groups. Raises ValueError("the cause; the remedy")."""
    groups = _mapping(data, "the file")
    if isinstance(groups.get("plugin"), str):
        raise ValueError("only Ansible can run an inventory plugin; install ansible-core")
    listed = _mapping(_mapping(groups.pop("_meta", None), "_meta").get("hostvars"), "hostvars")
    for name, group in groups.items():
        _group(name, group, None, graph)
    for name in listed.keys() & graph.hosts.keys():
        graph.hosts[name].update(_mapping(listed[name], name))


def _group(name: str, data: Any, parent: str | None, graph: Graph) -> None:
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
