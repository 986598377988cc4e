import os
import shlex

import pytest

from tests.cli.desk import EVERYTHING, UNTRADING


@pytest.mark.usefixtures("with_pin")
@pytest.mark.parametrize(
    ("words", "left"),
    [
        (["asset", "btc/usd"], EVERYTHING - {"btc"}),
        (["2"], UNTRADING),
        (["Agents"], {"api", "watchdog"}),
        (["all", "--confirm", "SHUTDOWN DESK"], {"watchdog"}),
    ],
)
def test_each_level_stops_its_daemons(desk, words, left):
    lines = desk.run("halt", *words).expect(0).stdout.splitlines()

    assert desk.running() == left
    assert lines[0] == f"desk  {desk.path}"
    assert lines[1].startswith("Halting ")
    assert lines[-2].startswith("HALT COMPLETE")


def test_an_asset_halt_lists_the_traders_that_it_left(desk):
    assert "Left running: eth" in desk.run("halt", "asset", "BTC-USD").expect(0).stdout


def test_an_asset_that_nobody_trades_fails_and_names_the_nearest(desk):
    screen = desk.run("halt", "asset", "BTC-UDS").expect(1).stdout

    assert screen.count("BTC-USD") == 1
    assert "Servers with gates closed: 1 of 1" in screen
    assert "--wait" not in screen
    assert desk.running() == EVERYTHING


@pytest.mark.parametrize("words", [["--json", "halt", "trading"], ["halt", "trading", "--json"]])
def test_json_is_alone_on_stdout(desk, words):
    run = desk.run(*words, "--reason", "it's $(bad)\n\x1b[2J").expect(0)

    assert run.json["reason"] == "it's $(bad)\n\x1b[2J"
    assert run.step("btc")["status"] == "done"
    assert run.stderr.startswith("desk  ")


def test_a_reason_in_the_wrong_encoding_is_kept(desk):
    run = desk.run("halt", "trading", "--json", "--reason", os.fsdecode(b"caf\xe9")).expect(0)

    assert run.json["reason"] == "caf\ufffd"


def test_a_dry_run_needs_no_pin_and_changes_nothing(desk):
    screen = desk.run("halt", "all", "--dry-run").expect(0).stdout

    assert "api" in screen
    assert "watchdog" not in screen
    assert screen.endswith("DRY RUN: nothing was changed\nTo do it: killswitch halt all\n")
    assert desk.running() == EVERYTHING
    assert not (desk.folder / "dir").exists()


def test_with_no_terminal_a_missing_pin_and_phrase_are_refused_with_their_remedies(desk):
    screen = desk.run("halt", "all").expect(3).stdout

    assert "KILLSWITCH_PIN" in screen
    assert "--confirm" in screen
    assert desk.running() == EVERYTHING


@pytest.mark.usefixtures("with_pin")
def test_a_phrase_in_the_wrong_case_is_refused(desk):
    run = desk.run("halt", "all", "--confirm", "shutdown desk", "--json").expect(3)

    assert run.json["error"] == "Invalid confirmation phrase"
    assert desk.running() == EVERYTHING


def test_an_unreachable_server_fails_the_halt_and_the_next_command_keeps_the_scope(desk):
    desk.add_server("far", groups=["office"])

    lines = (
        desk.run("halt", "asset", "BTC-*", "--only", "office", "-i", desk.path).expect(1).stdout.splitlines()
    )

    assert desk.running() == EVERYTHING - {"btc"}
    assert lines[-2:] == [
        "HALT INCOMPLETE: far",
        f"Next: killswitch -i {desk.path} halt asset 'BTC-*' --only office --wait",
    ]


def test_a_retired_server_is_shown_but_does_not_fail_the_halt(desk):
    desk.add_server("far", retired="sold")

    assert "EXCUSED far" in desk.run("halt", "trading").expect(0).stdout


def test_a_broken_inventory_offers_a_command_that_works(desk):
    desk.run("check").expect(0)
    desk.path.write_text("name: [")

    offer = desk.run("halt", "trading", "--reason", "it's late").expect(2).stderr.splitlines()[-1]
    assert desk.running() == EVERYTHING
    assert offer.startswith("Next: killswitch halt trading --reason")

    screen = desk.run(*shlex.split(offer)[2:]).expect(0).stdout
    assert desk.running() == UNTRADING
    assert screen.count("last good copy") == 1
    assert screen.endswith("To undo: killswitch resume --last-good\n")


def test_last_good_is_not_offered_when_there_is_no_copy(desk):
    desk.path.write_text("name: [")

    assert "--last-good" not in desk.run("halt", "trading").expect(2).stderr


def test_a_shadowed_inventory_is_named(desk, tmp_path, monkeypatch):
    (tmp_path / "killswitch.yaml").write_text("name: other")
    monkeypatch.chdir(tmp_path)

    run = desk.run("halt", "trading", "--dry-run", "--json").expect(0)

    assert f"this inventory shadows {tmp_path}/killswitch.yaml" in run.json["warnings"]
    assert "shadows" in run.stderr
