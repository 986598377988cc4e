"""Servers that the inventory does not list: those of its `sources`, and the nodes that have been seen."""

from killswitch.sources.asking import ask, refresh
from killswitch.sources.lists import faults, forget_node, last_faults, remembered

__all__ = ["ask", "faults", "forget_node", "last_faults", "refresh", "remembered"]
