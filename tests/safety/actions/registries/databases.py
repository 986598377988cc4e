"""Real databases behind one face, so that a behaviour is tested wherever a registry can live."""

import asyncio
import contextlib
import hashlib
import sqlite3
from dataclasses import replace

import psycopg

from killswitch.actions import registries
from killswitch.inventory import Registry, Timing
from killswitch.model import Halt, Level
from killswitch.remote import Fleet

HALT = Halt("20260101T000000Z-abc123", Level.ALL, "test", actor="ana", reason='it\'s "$(bad)"\nvery')
SIDE = "killswitch_revoked_v1"


def digest(token):
    return hashlib.sha256(token.encode()).hexdigest()


AGENTS = {name: digest(name) for name in ("ada", "bob", "watchdog")}


class Store:
    """Runs the product's four calls on a registry of this store."""

    def __init__(self, inventory, **location):
        self.inventory, self.location = inventory, location

    def hurry(self, deadline):
        self.inventory = replace(self.inventory, timing=Timing(deadline=deadline))

    def declare(self, *names):
        self.inventory = replace(self.inventory, registries={name: Registry(name=name) for name in names})

    async def call(self, action, *, due=None, name="agents", **fields):
        registry = Registry(name=name, **{**self.location, **fields})
        with contextlib.closing(Fleet(self.inventory, 1)) as fleet:
            if action is not registries.revoke:
                return await action(registry, self.inventory, fleet)
            if due is None:
                (due := asyncio.Event()).set()
            return await action(registry, self.inventory, HALT, fleet, due)

    def revoke(self, **fields):
        return self.call(registries.revoke, **fields)

    def restore(self, **fields):
        return self.call(registries.restore, **fields)

    def census(self, **fields):
        return self.call(registries.census, **fields)

    def rehearse(self, **fields):
        return self.call(registries.rehearse, **fields)


class Database(Store):
    def run(self, script):
        with self.connect() as db:
            getattr(db, "executescript", db.execute)(script)

    def rows(self, query="SELECT * FROM agent_registry ORDER BY 1"):
        with self.connect() as db:
            return db.execute(query).fetchall()

    def create(self, column="TEXT UNIQUE", tokens=AGENTS):
        self.run(f"CREATE TABLE agent_registry (name TEXT PRIMARY KEY, role TEXT, auth_token_hash {column})")
        for name, value in tokens.items():
            self.issue(name, value)

    def issue(self, name, value):
        value = "NULL" if value is None else f"'{value}'"
        self.run(
            f"INSERT INTO agent_registry VALUES ('{name}', NULL, {value}) "
            "ON CONFLICT (name) DO UPDATE SET auth_token_hash = excluded.auth_token_hash"
        )

    def tokens(self):
        return dict(self.rows("SELECT name, auth_token_hash FROM agent_registry"))

    def working(self):
        """The agents whose first token would still let them in."""
        return {name for name, value in self.tokens().items() if value == digest(name)}


class SqliteFile(Database):
    def __init__(self, inventory, file, **location):
        super().__init__(inventory, **location)
        self.file = file

    @contextlib.contextmanager
    def connect(self):
        with contextlib.closing(sqlite3.connect(self.file, isolation_level=None)) as db:
            db.execute("PRAGMA synchronous = OFF")
            yield db

    def tables(self):
        return {name for (name,) in self.rows("SELECT name FROM sqlite_master WHERE type = 'table'")}

    def undo_updates(self, name):
        self.run(f"""CREATE TRIGGER undo AFTER UPDATE ON agent_registry WHEN NEW.name = '{name}' BEGIN
            UPDATE agent_registry SET auth_token_hash = OLD.auth_token_hash WHERE name = NEW.name; END""")

    def allow_updates(self):
        self.run("DROP TRIGGER undo")

    @contextlib.contextmanager
    def locked(self):
        with self.connect() as db:
            db.execute("BEGIN IMMEDIATE")
            yield db


class PostgresSchema(Database):
    def __init__(self, inventory, dsn, **location):
        super().__init__(inventory, **location)
        self.dsn = dsn

    def connect(self):
        return contextlib.closing(psycopg.connect(self.dsn, autocommit=True))

    def tables(self):
        return {
            name for (name,) in self.rows("SELECT tablename FROM pg_tables WHERE schemaname = current_schema")
        }

    def undo_updates(self, name):
        """At the commit, so that only a reading after it can tell."""
        self.run(f"""CREATE FUNCTION undo() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
                UPDATE agent_registry SET auth_token_hash = OLD.auth_token_hash WHERE name = NEW.name;
                RETURN NULL; END $$;
            CREATE CONSTRAINT TRIGGER undo AFTER UPDATE ON agent_registry INITIALLY DEFERRED FOR EACH ROW
                WHEN (NEW.name = '{name}' AND pg_trigger_depth() = 0) EXECUTE FUNCTION undo()""")

    def allow_updates(self):
        self.run("DROP TRIGGER undo ON agent_registry")

    @contextlib.contextmanager
    def locked(self, statement="LOCK TABLE agent_registry IN EXCLUSIVE MODE"):
        with self.connect() as db:
            db.execute("BEGIN")
            db.execute(statement)
            yield db
