"""`env_files`: the secrets that a full stop locks away."""

from dataclasses import dataclass

from killswitch.inventory.fields import Section, ServerPath, Servers


@dataclass(frozen=True, slots=True, kw_only=True)
class EnvFile(Section):
    """A file of secrets on one or more servers."""

    servers: Servers
    """Server names, ranges, group names or `all`."""
    path: ServerPath
    """Its full path, which may hold a glob."""
