"""SQLite registries. Each outcome is compared with the command's on an equal database."""

import contextlib
import sqlite3

import pytest

from killswitch import KillSwitch
from tests.export.fallback import trader
from tests.fleet import PHRASE, needs, wait_until

pytestmark = needs("sandbox", "sqlite3")

TOKEN = "ab" * 32
TABLE = "CREATE TABLE agent_registry (name, auth_token_hash {});"
ROWS = f"INSERT INTO agent_registry VALUES ('a', '{TOKEN}'), ('b', '{TOKEN[::-1]}');"
PLAIN = TABLE.format("") + ROWS
TRIGGER = "CREATE TRIGGER t AFTER UPDATE ON agent_registry BEGIN {}; END"
CASES = {
    "plain": (PLAIN, {}, "tokens revoked: 2"),
    "kept": (PLAIN, {"keep": {"name": ["a", "it's"]}}, "revoked: 1; a value in keep matches no row"),
    "hex only": (TABLE.format("CHECK (auth_token_hash NOT GLOB '*[^0-9a-f]*')") + ROWS, {}, "revoked: 2"),
    "unsaved": (PLAIN + "CREATE TABLE killswitch_revoked_v1 (x)", {}, "originals could not be saved"),
    "undone": (
        PLAIN + TRIGGER.format(f"UPDATE agent_registry SET auth_token_hash = '{TOKEN}'"),
        {},
        "still live",
    ),
    "refused": (PLAIN + TRIGGER.format(f"SELECT RAISE(ABORT, 'not {TOKEN}')"), {}, "not ..."),
    "empty": (TABLE.format(""), {}, "no token is selected"),
    "no table": (PLAIN, {"table": "other"}, "no such table"),
    "bad where": (PLAIN, {"where": "1; 2"}, "stray ;"),
    "no file": (None, {}, "no such file"),
}


def query(path, sql):
    with contextlib.closing(sqlite3.connect(path, timeout=30)) as database:
        return database.execute(sql).fetchall()


def create(path, schema):
    with contextlib.closing(sqlite3.connect(path)) as database:
        database.executescript(schema)


def live(path):
    return query(path, "SELECT name FROM agent_registry WHERE auth_token_hash GLOB '[ab][ab]*'")


@pytest.mark.parametrize(("schema", "keys", "words"), CASES.values(), ids=CASES)
def test_a_registry_on_the_controller_ends_as_it_does_under_the_command(
    desk, export, tmp_path, schema, keys, words
):
    def inventory(name):
        if schema:
            create(tmp_path / name, schema)
        return desk(daemons={}, pin_hash="none", registries={"agents": {"sqlite": name, **keys}})

    result = KillSwitch.from_file(inventory("theirs.db")).halt(4, confirmation=PHRASE)
    script = export(inventory("ours.db"))

    ran = script.full_stop().expect(result.exit_code, words)

    assert TOKEN not in ran.text + script.log.read_text()
    if schema:
        assert live(tmp_path / "ours.db") == live(tmp_path / "theirs.db")
    else:
        assert not (tmp_path / "ours.db").exists()


def test_a_registry_is_revoked_from_its_own_level_and_a_retry_keeps_the_originals(desk, export, tmp_path):
    create(path := tmp_path / "r.db", PLAIN)
    script = export(desk(registries={"agents": {"sqlite": "r.db", "level": 3}}))
    script.run("trading").expect(0)
    assert len(live(path)) == 2
    script.run("agents", "--confirm", PHRASE).expect(0, "tokens revoked: 2")
    script.full_stop().expect(0, "already revoked: 2")
    halt_id = desk.records()[1].stem.removeprefix("3-")
    assert (TOKEN, halt_id) in query(path, "SELECT original, halt_id FROM killswitch_revoked_v1")


def test_a_full_stop_with_no_registries_declared_fails(desk, export):
    inventory = desk()
    inventory.write_text(inventory.read_text().replace("registries: none\n", ""))
    export(inventory).full_stop().expect(1, "no token was revoked")
    assert not desk.running()


@needs("fleet")
def test_tokens_outlast_a_stopping_daemon_and_go_even_if_logins_end_with_it(fleet, export):
    server = fleet.server("a")
    create(path := server.path("/srv/r.db"), PLAIN)
    commands = {"stop": "touch /srv/asked", "status": "test ! -e /srv/finished || exit 3"}
    script = export(
        fleet.inventory(
            daemons={"bot": {"servers": "a", "role": "agent", "grace": "60s", "command": commands}},
            registries={"agents": {"server": "a", "sqlite": "/srv/r.db"}},
        )
    )
    process = script.start("all", "--confirm", PHRASE)
    wait_until(server.path("/srv/asked").exists, "the stop")
    wait_until(lambda: server.log.read_text().count("Accepted publickey") == 2, "both logins")
    server.write("/etc/ssh/authorized_keys", "")
    assert len(live(path)) == 2

    server.write("/srv/finished", "")
    script.finish(process).expect(0, "tokens revoked: 2")
    assert not live(path)


@needs("fleet")
def test_tokens_do_not_wait_for_a_server_that_is_out_of_reach(fleet, export, tmp_path):
    server = fleet.server("a")
    create(path := tmp_path / "r.db", PLAIN)
    inventory = fleet.inventory(
        daemons={"bot": trader(server.daemon("bot"), grace="0s")},
        registries={"agents": {"sqlite": str(path)}},
        timing={"deadline": "90s"},
    )
    script = export(inventory)
    with server.silence():
        process = script.start("all", "--confirm", PHRASE)
        wait_until(lambda: not live(path), "the revocation")
        assert process.poll() is None
    script.finish(process).expect(0)
