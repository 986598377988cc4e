"""YAML to a typed Inventory, or to a list of errors. Importing this loads neither YAML nor pydantic."""

from killswitch.inventory.discovery import find
from killswitch.inventory.errors import InventoryError, Problem
from killswitch.inventory.loading import has_last_good, load
from killswitch.inventory.root import Inventory, Timing
from killswitch.inventory.secret import MissingSecret, Secret
from killswitch.inventory.sections.daemons import Daemon
from killswitch.inventory.sections.env_files import EnvFile
from killswitch.inventory.sections.hooks import Hook
from killswitch.inventory.sections.managers import Manager
from killswitch.inventory.sections.registries import Registry, RegistryCommands
from killswitch.inventory.sections.servers import Fence, Server
from killswitch.inventory.sections.venues import Venue

__all__ = [
    "Daemon",
    "EnvFile",
    "Fence",
    "Hook",
    "Inventory",
    "InventoryError",
    "Manager",
    "MissingSecret",
    "Problem",
    "Registry",
    "RegistryCommands",
    "Secret",
    "Server",
    "Timing",
    "Venue",
    "find",
    "has_last_good",
    "load",
]
