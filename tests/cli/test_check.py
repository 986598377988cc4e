import json
import sys

import jsonschema
import pytest


def test_a_good_inventory_passes_with_its_contents(desk):
    lines = desk.run("check").expect(0).stdout.splitlines()

    assert "Daemons: 2 trading, 1 agent, 1 service, 1 protected" in lines
    assert lines[-1] == "CHECK PASSED"


@pytest.mark.parametrize("key", ["pin_hash", "registries"])
def test_an_absent_key_fails_and_none_opts_out(desk, key):
    desk.write(**{key: None})
    assert f"Error: {key}: it is absent" in desk.run("check").expect(2).stdout
    assert [problem["key"] for problem in desk.run("check", "--json").expect(2).json["problems"]] == [key]

    desk.write(**{key: "none"})
    assert desk.run("check", "--json").expect(0).json["success"]


def test_every_error_is_listed_with_its_line(desk):
    desk.path.write_text("name: x\nsevrers: {}\ntiming: {grace: soon}\n")

    run = desk.run("check", "--json").expect(2)

    assert [problem["line"] for problem in run.json["problems"]] == [2, 3]
    assert f"{desk.path}:2" in run.stderr


def test_what_this_machine_lacks_is_a_warning(desk, monkeypatch):
    desk.write(registries={"people": {"postgres": "${PEOPLE_DSN}"}})
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "psycopg", None)
        screen = desk.run("check").expect(0).stdout
    assert "${PEOPLE_DSN} is not set" in screen
    assert "needs psycopg" in screen

    monkeypatch.setenv("PEOPLE_DSN", "hunter2")
    screen = desk.run("check").expect(0).stdout
    assert "PEOPLE_DSN" not in screen
    assert "hunter2" not in screen


def test_a_venues_missing_key_is_named_once(desk):
    desk.write(
        venues={
            "spot": {"ccxt": "binance", "orders": "all", "api_key": "${SPOT_KEY}", "secret": "${SPOT_SECRET}"}
        }
    )

    assert desk.run("check").expect(0).stdout.count("SPOT_KEY") == 1


def test_the_inventorys_own_warnings_are_shown(desk):
    desk.write(daemons={"bot": {"servers": "here", "role": "trading", "process": {"match": "some-bot"}}})

    assert "Warning: " in desk.run("check").expect(0).stdout


def test_the_schema_needs_no_inventory_and_describes_a_real_one(desk):
    desk.path.unlink()

    validator = jsonschema.Draft7Validator(json.loads(desk.run("check", "--schema").expect(0).stdout))

    assert validator.is_valid(desk.document)
    assert not validator.is_valid(desk.document | {"sevrers": {}})
