"""`registries`: where the agents' tokens are kept."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Annotated

from killswitch.inventory.fields import ONE_SERVER, Command, Finding, Name, Names, Section, levels
from killswitch.inventory.secret import Secret
from killswitch.model import Level


@dataclass(frozen=True, slots=True, kw_only=True)
class RegistryCommands(Section):
    """A registry with commands of its own."""

    revoke: Command
    """Revokes the tokens."""
    verify: Command
    """Exits 0 only when they are revoked."""
    restore: Command | None = None
    """What `resume --restore-tokens` runs."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Registry(Section):
    """A store of tokens, with exactly one of `sqlite`, `postgres` and `command`."""

    name: Name = ""
    level: Annotated[Level, levels(Level.AGENTS, Level.ALL)] = Level.ALL
    """The level from which its tokens are revoked."""
    server: Annotated[str, ONE_SERVER] | None = None
    """Where the file is or the commands run. Default: the controller."""
    sqlite: str | None = None
    """The database file."""
    postgres: Secret | None = None
    """The connection string, usually "${NAME}". The controller connects."""
    command: RegistryCommands | None = None
    """Commands, for any other store."""
    table: str = "agent_registry"
    """The table of tokens."""
    column: str = "auth_token_hash"
    """The column that holds each token's hash."""
    keep: dict[str, Names] = field(default_factory=dict, hash=False)
    """Rows to leave alone, as a column and its values."""
    where: str | None = None
    """An SQL condition. Only the rows that meet it are revoked."""

    def problems(self) -> Iterator[Finding]:
        given = [key for key in ("sqlite", "postgres", "command") if getattr(self, key)]
        if len(given) != 1:
            cause = f"it has {' and '.join(given)}" if given else "it names no store"
            yield "", f"{cause}; give exactly one of sqlite, postgres and command"
        if self.postgres and self.server:
            yield (
                "server",
                "the controller connects to PostgreSQL itself; put the host in the connection string",
            )
        if self.server and self.sqlite and not self.sqlite.startswith("/"):
            yield "sqlite", "this is not a full path on the server; write it from the leading /"
        for key in ("keep", "where"):
            if self.command and getattr(self, key):
                yield key, "commands cannot be filtered; remove this key and leave those rows out in `revoke`"
