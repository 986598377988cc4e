"""Ansible's INI form."""

import re
import shlex

from killswitch.init.ansible.graph import Graph
from killswitch.inventory.errors import quoted
from killswitch.inventory.limits import Refused

_HEADING = re.compile(r"\[([^:\]\s]+)(?::([A-Za-z]+))?\]\s*(?:[#;].*)?")


def read_ini(text: str, graph: Graph) -> None:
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
            raise Refused(number, str(error)) from None
    for name, number in mentioned.items():
        if name not in defined:
            raise Refused(
                number, f"the group {quoted(name)} is never defined; correct it, or add its heading"
            )


def _part(word: str | None) -> str:
    if (part := (word or "hosts").lower()) not in _READERS:
        raise ValueError(f"a heading cannot end in :{word}; write [group], [group:vars] or [group:children]")
    return part


def _host(line: str, group: str, graph: Graph) -> str:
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


def _variable(line: str, group: str, graph: Graph) -> str:
    key, equals, value = line.partition("=")
    if not equals:
        raise ValueError("this is not a variable; write key=value")
    graph.add_group(group)[key.strip()] = _unquoted(value.strip())
    return group


def _child(line: str, group: str, graph: Graph) -> str:
    if not (found := re.fullmatch(r"([^:\]\s]+)\s*(?:#.*)?", line)):
        raise ValueError("this is not a group's name; write one name on each line")
    graph.add_group(found[1], parent=group)
    return found[1]


def _unquoted(value: str) -> str:
    """Ansible reads a value as a Python literal if it is one, and such a literal may have a comment."""
    found = re.fullmatch(r"""(?:"([^"]*)"|'([^']*)'|([0-9]+|True|False))\s*(?:#.*)?""", value)
    return "".join(found.groups("")) if found else value


_READERS = {"hosts": _host, "vars": _variable, "children": _child}
