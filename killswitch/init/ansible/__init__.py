"""Ansible inventories, as killswitch servers."""

from killswitch.init.ansible.reading import Imported, read, unknown_hosts

__all__ = ["Imported", "read", "unknown_hosts"]
