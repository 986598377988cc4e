"""A new inventory: its text, where it goes, and writing it without harming what exists."""

import dataclasses
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from killswitch.init.entries import Entry, flow
from killswitch.inventory.loading import _absolute, find
from killswitch.inventory.sections.servers import SshSettings
from killswitch.model import UsageError
from killswitch.paths import PLACES, VARIABLE
from killswitch.text import fold, printable

_TEXT = """\
# What killswitch stops, and where. After each change, run `killswitch check` and `killswitch drill`.
version: 1
name: {name}

# Levels 3 and 4 ask for the PIN; `killswitch pin` hashes a new one. Level 4 also asks for a phrase.
pin_hash: {pin_hash}
# confirmation: {confirmation}

# live_drills: true  # Allows `drill --live`, which really halts. For staging.
# timing: {{grace: 2s, settle: 500ms, deadline: 10s}}

# Defaults for every server. ~/.ssh/config applies beneath them. A halt writes to `dir`
# (/var/lib/killswitch) and stops other users' daemons, so log in as root or set `sudo: true`.
{ssh}

# Keys: address, port, user, identity_file, known_hosts, jump, sudo, dir, groups, local.
servers:
{servers}

# Each daemon needs a role, which decides the level that stops it:
#   trading (2), agent (3), service (4), or protected (never).
daemons:
{daemons}

# Where level 4 revokes tokens. If you keep any, replace `none` with entries like this one.
registries: none
  # agents: {{server: {server}, sqlite: /var/lib/app/registry.db, table: tokens, column: hash}}

# The secrets that level 4 locks away.
env_files:
  # - {{servers: all, path: /srv/bots/*/.env}}
"""
_EXAMPLES = (
    "  # btc-bot: {servers: all, role: trading, assets: [BTC-USD], systemd: btc-bot.service}",
    "  # scribe: {servers: all, role: agent, docker: scribe}",
    "  # api: {servers: all, role: service, process: {match: '^/srv/api/run( |$)', start: /srv/api/run}}",
    "  # watchdog: {servers: all, role: protected, systemd: watchdog.service}",
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Draft:
    """A new inventory. `daemons` holds comment lines, in place of the examples."""

    name: str
    servers: dict[str, Entry]
    pin_hash: str = "none"
    left_out: tuple[str, ...] = ()
    daemons: tuple[str, ...] = ()

    def text(self) -> str:
        shared = _shared(self.servers.values())
        notes = [f"  # Left out: {printable(note)}" for note in self.left_out]
        return _TEXT.format(
            name=flow(self.name),
            pin_hash=self.pin_hash,
            confirmation=flow(f"SHUTDOWN {self.name.upper()}"),
            ssh=f"ssh: {flow(shared)}" if shared else "# ssh: {user: ops, sudo: true}",
            servers="\n".join([*_server_lines(self.servers, shared), *notes]),
            daemons="\n".join(self.daemons or _EXAMPLES),
            server=flow(next(iter(self.servers))),
        )


def _shared(entries: Iterable[Entry]) -> Entry:
    first, *others = entries
    keys = (field.name for field in dataclasses.fields(SshSettings))
    return {
        key: first[key] for key in keys if key in first and all(one.get(key) == first[key] for one in others)
    }


def _server_lines(servers: dict[str, Entry], shared: Entry) -> Iterator[str]:
    alike: dict[str, list[str]] = defaultdict(list)
    for name, entry in servers.items():
        alike[flow({key: value for key, value in entry.items() if key not in shared})].append(name)
    for keys, names in alike.items():
        for name in fold(names, ":"):
            # Outside [...] and {...}, a range needs no quotes.
            yield f"  {name if '[' in name and not name.startswith('[') else flow(name)}: {keys}"


def destination(asked: str | None) -> Path:
    return _absolute(asked or os.environ.get(VARIABLE) or PLACES[-1])


def ensure_free(path: Path) -> None:
    """Raises UsageError, before anyone has typed a PIN for nothing."""
    if os.path.lexists(path):
        raise UsageError(f"{path} exists, and init never overwrites; edit it, or name a new file with -i")


def create(path: Path, text: str) -> None:
    """Write the whole file or none of it. It is private, since a short PIN can be guessed from its hash."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            with open(descriptor, "wb") as file:
                file.write(text.encode())
        except OSError:
            path.unlink()
            raise
    except OSError as error:
        ensure_free(path)
        raise UsageError(f"{path} cannot be written ({error.strerror}); name another place with -i") from None


def shadowing(path: Path, asked: str | None) -> Iterator[str]:
    """A warning if plain commands would use another inventory than the new one."""
    if not asked and (used := find(None)[0]) != path:
        yield f"commands will use {used} instead, unless you pass -i"
