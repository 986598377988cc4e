"""A SQLite registry, on the controller or on a server."""

import contextlib
import os
import re
import sqlite3
import time
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING
from urllib.parse import quote as quote_path

from killswitch.actions.registries.sql import SIDE, RevokeOptions, Script, ScriptFault, ScriptResult, Sql
from killswitch.remote import Job, quote
from killswitch.remote.request import Request, digest
from killswitch.threads import in_thread

if TYPE_CHECKING:
    from killswitch.inventory import Inventory, Registry
    from killswitch.remote import Fleet

_SIDE_SHAPE = """(replacement TEXT NOT NULL, original BLOB NOT NULL, inventory TEXT NOT NULL,
    registry TEXT NOT NULL, table_name TEXT NOT NULL, column_name TEXT NOT NULL, halt_id TEXT NOT NULL,
    revoked_at TEXT NOT NULL, PRIMARY KEY (replacement, inventory, registry))"""
_TOKEN = re.compile(r"""'[^']*'|(?:"[^"]*")+|`[^`]*`|\[[^]]*]|--[^\n]*|/\*.*?\*/|/\*|.""", re.DOTALL)
_SHELL_NOISE = re.compile(r"^(Parse error|Runtime error|Error)[^:]*: (near line \d+: )?(\w+, )?| \(\d+\)$")
_NO_FILE = "no such file"


class SqliteSql(Sql):
    """Keeps to what SQLite 3.7.17 knows, since a server's may be that old."""

    def __init__(self, registry: "Registry", inventory: "Inventory") -> None:
        super().__init__(registry, inventory)
        self.table, self.side = self.name(registry.table), SIDE
        self.saved, self.text = self.column(), f"CAST({self.column()} AS TEXT)"

    def name(self, identifier: str) -> str:
        # SQLite reads an unknown "name" as text, and would go on without the column.
        return "`" + identifier.replace("`", "``") + "`"

    def literal(self, text: str) -> str:
        return "'" + text.replace("'", "''") + "'"

    def where(self, condition: str) -> str:
        return "".join(map(self._token, _TOKEN.findall(condition.strip().rstrip(";"))))

    def _token(self, token: str) -> str:
        if token in (";", "'", '"', "`", "[", "/*"):
            raise ValueError(f"`where` has a stray {token}; write one SQL condition")
        if token.startswith('"'):
            return self.name(token[1:-1].replace('""', '"'))
        # The sqlite3 program ends a statement at a line that holds only "/" or "go".
        return " " if token.isspace() or token.startswith(("--", "/*")) else token

    def place(self) -> tuple[str, str]:
        return self.registry.table.lower(), self.registry.column.lower()

    def prelude(self, lock_wait: float) -> list[str]:
        """Until the database has a side table, its name finds an empty one in memory."""
        return [
            f"PRAGMA busy_timeout = {int(lock_wait * 1000)}",
            "PRAGMA temp_store = MEMORY",
            "PRAGMA cache_size = -65536",
            "ATTACH ':memory:' AS killswitch",
            f"CREATE TABLE killswitch.{SIDE} {_SIDE_SHAPE}",
        ]

    def begin(self, *, write: bool) -> list[str]:
        return ["BEGIN IMMEDIATE" if write else "BEGIN"]

    def replace(self, way: RevokeOptions) -> list[str]:
        column = self.name(self.registry.column)
        length = f"length({self.saved})"
        random_hex = f"lower(hex(randomblob(CASE WHEN {length} > 64 THEN 256 ELSE 32 END)))"
        fresh = self.fresh(random_hex, length, way.hex_only)
        value = f"CASE typeof({self.saved}) WHEN 'blob' THEN CAST({fresh} AS BLOB) ELSE {fresh} END"
        new = f"CAST(NEW.{column} AS TEXT)"
        pair = f"(SELECT {new} AS replacement, OLD.{column} AS original)"
        # The trigger pairs old and new values without a rowid, and cannot be put on a view.
        return [
            *[f"CREATE TABLE IF NOT EXISTS main.{SIDE} {_SIDE_SHAPE}"] * way.save,
            f"""CREATE TEMP TRIGGER killswitch_pair BEFORE UPDATE OF {column} ON main.{self.table}
                WHEN {self.marked(new)} BEGIN {self.claim(way, pair) if way.save else "SELECT 1"}; END""",
            f"UPDATE {self.table} SET {column} = {value} WHERE {self.live()}",
        ]

    def put_back(self, original: str, condition: str) -> list[str]:
        # Under UNIQUE ON CONFLICT REPLACE, the update would silently delete a row with the same token.
        return [
            "CREATE TEMP TABLE killswitch_rows (was, now, CHECK (now >= was))",
            f"INSERT INTO killswitch_rows (was) SELECT count(*) FROM {self.table}",
            f"UPDATE {self.table} SET {self.name(self.registry.column)} = {original} WHERE {condition}",
            f"UPDATE killswitch_rows SET now = (SELECT count(*) FROM {self.table})",
        ]

    def hidden(self) -> list[str]:
        return []


Consent = Mapping[str, str]
"""The fields of a request with which an installed helper checks that a restore is approved."""


class Sqlite:
    """Runs scripts against the file, wherever it is."""

    def __init__(
        self, registry: "Registry", inventory: "Inventory", fleet: "Fleet", consent: Consent
    ) -> None:
        self._sql, self._fleet, self._consent = SqliteSql(registry, inventory), fleet, consent
        self._server = inventory.servers[registry.server] if registry.server else None
        self._deadline = inventory.timing.deadline
        self.label = location(registry, inventory)

    async def run(self, build: Script, timeout: float, lock_wait: float) -> ScriptResult:
        """Run a script up to its first error, which rolls back an open transaction."""
        script = [*self._sql.prelude(lock_wait), *build(self._sql)]
        if self._server is None:
            until = time.monotonic() + timeout
            return await in_thread(lambda: self._run_here(script, until))
        job = script_job(self.label, script, timeout).answering_within(self._deadline)
        fields = {"registry": digest(self._sql.registry), "act": build.name, "halt": build.way.halt_id}
        request = Request.of("registry", **{**fields, **self._consent})
        outcome = await self._fleet.run(self._server, replace(job, request=request))
        answers = [event.fields for event in outcome.events if event.name == "sqlite"]
        if outcome.error or not answers:
            return ScriptResult({}, ScriptFault.SILENT, outcome.error or "the server gave no answer")
        return _read_output(*answers[-1])

    def _run_here(self, script: list[str], until: float) -> ScriptResult:
        lines: list[str] = []
        try:
            os.stat(self.label)
            with contextlib.closing(sqlite3.connect(_uri(self.label), isolation_level=None, uri=True)) as db:
                # A script that was reported as unknown must not go on, and commit after a later resume.
                db.set_progress_handler(lambda: time.monotonic() > until, 10_000)
                for statement in script:
                    if time.monotonic() > until:
                        return _failure(lines, "interrupted")
                    lines += [str(row[0]) for row in db.execute(statement)]
        except FileNotFoundError:
            return _failure(lines, _NO_FILE)
        except (OSError, sqlite3.Error) as error:
            return _failure(lines, getattr(error, "strerror", None) or str(error))
        return ScriptResult.of(lines)


def location(registry: "Registry", inventory: "Inventory") -> str:
    """The file's full path, on its server or on the controller."""
    path = registry.sqlite or ""
    return path if registry.server else str(inventory.path.parent / os.path.expanduser(path))


def script_job(path: str, script: list[str], timeout: float) -> Job:
    """The job that runs a script against the file, and emits one `sqlite` event."""
    text = "".join(f"{statement};\n" for statement in script)
    body = f"ks_sqlite {quote(path)} {quote(_uri(path))} {quote(text)} {timeout:.3f}"
    return Job(body, needs=("lib/sqlite.sh",), timeout=timeout)


def _uri(path: str) -> str:
    return f"file://{quote_path(os.fsencode(path))}?mode=rw"


def _read_output(status: str, output: str) -> ScriptResult:
    lines = output.splitlines()
    if status == "0" and "ks end 1" in lines:
        return ScriptResult.of(lines)
    errors = [_SHELL_NOISE.sub("", line) for line in lines if not re.fullmatch(r"ks .*|\d*", line)]
    if errors and 0 < int(status) < 126:
        return _failure(lines, errors[0])
    return ScriptResult.of(lines, ScriptFault.SILENT, f"SQLite ended half-way, with status {status}")


def _failure(lines: list[str], error: str) -> ScriptResult:
    """SQLite's message is all that the sqlite3 program gives, so it decides in both places."""
    for words, trouble, remedy in _KNOWN:
        if re.search(words, error):
            return ScriptResult.of(lines, trouble, remedy.format(error))
    return ScriptResult.of(lines, ScriptFault.REFUSED, error)


_KNOWN = (
    (r"^database (table )?is locked", ScriptFault.LOCKED, "{}; end the program that holds it, and try again"),
    (r"^interrupted", ScriptFault.SILENT, "it did not finish in time; raise its `timeout`"),
    (
        r"^(CHECK )?constraint.* failed",
        ScriptFault.CHECK,
        "{}; allow the replacement, or use a command registry",
    ),
    (r"trigger on view|is a view", ScriptFault.REFUSED, "`table` is a view; name the table behind it"),
    (r"^no such table", ScriptFault.REFUSED, "{}; correct `table`"),
    (
        r"^no such column",
        ScriptFault.REFUSED,
        "{}; correct `column`, `keep` or `where` (text is 'single-quoted')",
    ),
    (f"^{_NO_FILE}", ScriptFault.REFUSED, "{}; correct `sqlite` or `server`"),
    (
        r"readonly|unable to open|denied",
        ScriptFault.REFUSED,
        "{}; this user must write the file and its folder",
    ),
)
