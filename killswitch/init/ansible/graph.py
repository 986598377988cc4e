"""Ansible's hosts and groups, and the order in which their variables override one another."""

import graphlib
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from killswitch.inventory import limits, ranges
from killswitch.inventory.errors import quoted

Variables = dict[str, Any]

_IMPLIED = ("all", "ungrouped")
_WITH_PORT = re.compile(
    r"\[([0-9a-fA-F:.]*:[0-9a-fA-F.]*:[0-9a-fA-F:.]*)\]:([0-9]+)|((?:[^:\[]|\[[^\]]*\])+):([0-9]+)"
)


class Host(NamedTuple):
    name: str
    groups: tuple[str, ...]
    variables: Variables


class Graph:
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
        if len(self.hosts) > limits.SERVERS:
            raise ValueError(limits.TOO_MANY_SERVERS)

    def resolved(self) -> Iterator[Host]:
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
            yield Host(name, tuple(sorted(groups)), variables)

    def _lineage(self) -> tuple[dict[str, set[str]], dict[str, tuple[int, int, str]]]:
        """Each group with its ancestors, and its rank: by depth, then priority, then name."""
        lineage: dict[str, set[str]] = {}
        rank: dict[str, tuple[int, int, str]] = {}
        parents = {group: self._parents[group] - {"all"} for group in self.groups}
        try:
            for group in graphlib.TopologicalSorter(parents).static_order():
                lineage[group] = {group}.union(*(lineage[parent] for parent in parents[group]))
                depth = 1 + max((rank[parent][0] for parent in parents[group]), default=0)
                if depth > limits.DEPTH:
                    raise ValueError(f"groups nest more than {limits.DEPTH} deep; flatten them")
                priority = str(self.groups[group].get("ansible_group_priority"))
                rank[group] = (depth, int(priority) if re.fullmatch(r"-?[0-9]{1,9}", priority) else 1, group)
        except graphlib.CycleError as error:
            raise ValueError(
                f"the group {quoted(error.args[1][0])} contains itself; break the loop"
            ) from None
        return lineage, rank
