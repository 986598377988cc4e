"""Each level stops exactly what it should, behind its guards."""

import pytest

from tests.fleet import PHRASE, PIN
from tests.fleet.firm import RUNNING, STOPPED_AT, TOKENS, Firm

LEVELS = {1: ["asset", "BTC-USD"], 2: ["trading"], 3: ["agents"], 4: ["all"]}


@pytest.mark.parametrize("level", LEVELS)
def test_a_level_stops_exactly_its_daemons_and_resume_brings_them_back(firm, controller, level):
    first = firm.state()
    spared = firm.pids(RUNNING - STOPPED_AT[level])

    result = controller.halt(*LEVELS[level]).expect(0)

    assert firm.running() == spared.keys()
    assert firm.pids(spared) == spared
    assert {step["name"] for step in result.steps(kind="daemon", status="done")} == STOPPED_AT[level]
    assert (result.json["level"], result.json["active_level"], result.json["success"]) == (level, level, True)
    for server in (firm.trade, firm.broker):
        assert firm.records(server) == [f"{level}-{result.json['halt_id']}.json"]
    if level == 4:
        assert firm.tokens_revoked()
        assert firm.env_locked()
    else:
        assert {**firm.state(), "daemons": None} == {**first, "daemons": None}

    controller.resume("--restore-tokens").expect(0)

    assert firm.state() == first
    assert firm.pids(spared) == spared
    assert firm.records(firm.trade) == firm.records(firm.broker) == []


@pytest.mark.parametrize("transport", ["ssh", "asyncssh"])
def test_a_full_stop_works_through_sudo_over_either_transport(fleet, controller, transport):
    firm = Firm(fleet, login="ops", kinds={"btc": "leaky", "scout": "stubborn", "api": "forker"})
    firm.inventory(ssh={"transport": transport})
    first = firm.state()

    controller.halt("all").expect(0)
    assert firm.running() == {"watchdog", "bystander"}
    assert firm.tokens_revoked()
    assert firm.env_locked()

    controller.resume("--restore-tokens").expect(0)
    assert firm.state() == first
    assert firm.broker.run("ps -o user= -p $(pgrep -f ^/srv/scout/daemon)").stdout.split() == ["trader"]


def test_a_wrong_or_missing_pin_or_phrase_changes_nothing(firm, controller):
    before = firm.state(), firm.pids()
    attempts = [
        (["agents"], None, "PIN"),
        (["agents"], PIN + "0", "Invalid PIN"),
        (["all", "--confirm", PHRASE], "000000000", "Invalid PIN"),
        (["all"], PIN, "confirmation phrase"),
        (["all", "--confirm", PHRASE.lower()], PIN, "Invalid confirmation phrase"),
    ]
    for arguments, pin, error in attempts:
        result = controller.run("halt", *arguments, "--json", pin=pin).expect(3)
        assert error in result.json["error"]
        assert not result.json["success"]

    assert (firm.state(), firm.pids()) == before
    assert firm.records(firm.trade) == firm.records(firm.broker) == []


def test_a_freeze_cannot_be_resumed_without_the_pin(firm, controller, colleague):
    controller.halt("agents").expect(0)

    colleague.resume(pin=None).expect(3)
    colleague.resume(pin="000000000").expect(3)

    assert firm.running() == RUNNING - STOPPED_AT[3]
    assert len(firm.records(firm.broker)) == 1


def test_a_dry_run_needs_no_pin_and_opens_no_connection(firm, controller):
    before = firm.state(), firm.pids()

    result = controller.run("halt", "all", "--dry-run", "--json").expect(0)

    assert {step["name"] for step in result.steps(kind="daemon")} == STOPPED_AT[4] | {"idle"}
    assert {step["status"] for step in result.steps()} == {"planned"}
    assert (firm.state(), firm.pids()) == before
    assert "Accepted" not in firm.trade.log.read_text()
    controller.status().expect(0)
    assert "Accepted" in firm.trade.log.read_text()


def test_a_lower_halt_never_lowers_the_level(firm, controller):
    controller.halt("agents").expect(0)

    assert controller.halt("trading").expect(0).json["active_level"] == 3

    assert controller.status().expect(0).json["active_level"] == 3
    assert firm.running() == RUNNING - STOPPED_AT[3]


def test_an_asset_that_nothing_trades_is_recorded_but_fails_and_names_the_nearest(firm, controller):
    firm.inventory(daemons={"maker": None})

    result = controller.halt("asset", "BTC-UDS").expect(1)

    assert "BTC-USD" in result.json["error"]
    assert firm.running() == RUNNING
    assert len(firm.records(firm.trade)) == 1


def test_tokens_stay_revoked_until_they_are_restored_by_name(firm, controller):
    controller.halt("all").expect(0)

    resumed = controller.resume().expect(0)
    assert firm.running() == RUNNING
    assert firm.tokens_revoked()
    assert any("revoked" in warning for warning in resumed.json["warnings"])

    controller.resume("--restore-tokens", pin=None).expect(3)
    assert firm.tokens_revoked()
    controller.resume("--restore-tokens").expect(0)
    assert firm.tokens() == TOKENS
