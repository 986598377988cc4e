"""The PIN and the phrase: a wrong one changes nothing, and the right one is the control."""

import hashlib
from dataclasses import replace

import pytest

from killswitch import Level, UsageError
from killswitch.switch import guards
from killswitch.switch.guards import hash_pin, verify_pin
from tests.fleet import PHRASE
from tests.safety.rig import FULL_STOP, PIN, STATE, succeeded, switch_for


@pytest.fixture
def bot(fleet):
    return fleet.server("a").daemon("bot")


def test_each_hash_has_its_own_salt_and_fits_only_its_pin():
    first, second = hash_pin("1234"), hash_pin("1234")
    assert first != second
    assert [verify_pin(pin, first) for pin in ("1234", "\uff11234", "1235", "")] == [True, True, False, False]


@pytest.mark.parametrize(
    "damage", [lambda h: h[:-2], lambda h: "", lambda h: "x" + h, lambda h: h.replace("$14$", "$99$")]
)
def test_no_pin_fits_a_damaged_hash(damage):
    assert not verify_pin("1234", damage(hash_pin("1234")))


def test_a_short_pin_is_refused():
    with pytest.raises(UsageError, match="at least 4"):
        hash_pin("123")


def test_a_wrong_pin_or_phrase_changes_nothing_and_is_logged(fleet, bot):
    switch = switch_for(fleet, bot)
    attempts = [
        ({"level": 3}, "Invalid PIN"),
        ({"level": 3, "pin": PIN + "0"}, "Invalid PIN"),
        ({"level": 4, "confirmation": PHRASE}, "Invalid PIN"),
        ({"level": 4, "confirmation": PHRASE, "without_pin": True}, "Invalid PIN"),
        ({"level": 4, "pin": PIN}, "Invalid confirmation phrase"),
        ({"level": 4, "pin": PIN, "confirmation": PHRASE.lower()}, "Invalid confirmation phrase"),
    ]
    for keywords, error in attempts:
        result = switch.halt(**keywords)
        assert (result.success, result.error, result.exit_code, result.steps) == (False, error, 3, ())
    assert (bot.running, switch.active_level, bot.server.path(STATE).exists()) == (True, 0, False)
    log = switch.journal.read_log(None)
    assert [entry["event"] for entry in log] == ["refused"] * len(attempts)
    assert PIN not in str(log)
    succeeded(switch.halt(**FULL_STOP))
    assert bot.gone


@pytest.mark.parametrize(("pin_hash", "keywords"), [("none", {}), (None, {"without_pin": True})])
def test_an_opt_out_or_an_alert_rule_needs_no_pin(fleet, bot, pin_hash, keywords):
    succeeded(switch_for(fleet, bot, pin_hash=pin_hash).halt(3, **keywords))
    assert bot.gone


def test_with_no_hash_only_the_first_two_levels_work(fleet, bot):
    switch = switch_for(fleet, bot, pin_hash=None)
    assert [switch.needs_pin(level) for level in range(5)] == [False, False, False, True, True]
    assert "No PIN is set" in switch.halt(3, pin=PIN).error
    assert bot.running
    succeeded(switch.halt(2))


def test_releasing_an_agent_freeze_or_restoring_tokens_needs_the_pin(fleet, bot):
    switch = switch_for(fleet, bot)
    switch.halt(2)
    assert switch.resume(restore_tokens=True).refused
    switch.halt(3, pin=PIN)
    for keywords in ({}, {"pin": "0000"}, {"to": 2}):
        result = switch.resume(**keywords)
        assert (result.error, result.active_level, result.released) == ("Invalid PIN", 3, ())
    assert bot.gone
    succeeded(switch.resume(pin=PIN))
    assert bot.running


def test_a_dry_run_needs_no_pin_and_no_connection(fleet, bot):
    switch = switch_for(fleet, bot)
    result = succeeded(switch.halt(4, dry_run=True))
    assert (result.dry_run, result.steps, bot.running) == (True, switch.plan(4), True)
    assert "Accepted" not in bot.server.log.read_text()
    assert ([entry["event"] for entry in switch.journal.read_log(None)], switch.active_level) == (
        ["dry_run"],
        0,
    )


@pytest.mark.parametrize(
    ("level", "pin", "phrase", "without_pin", "refusal"),
    [
        (2, None, None, False, None),
        (3, None, None, False, guards.WRONG_PIN),
        (3, None, None, True, None),
        (3, PIN, None, False, None),
        (4, None, "SHUTDOWN PROD", True, guards.WRONG_PIN),
        (4, PIN, "SHUTDOWN PROD ", False, guards.WRONG_PHRASE),
        (4, PIN, "SHUTDOWN PROD", False, None),
    ],
)
async def test_each_level_has_exactly_its_guard(prod, level, pin, phrase, without_pin, refusal):
    cheap = hashlib.scrypt(PIN.encode(), salt=b"\1", n=4, r=1, p=1, dklen=32)
    guarded = replace(prod, pin_hash=f"scrypt$2$1$1$01${cheap.hex()}")
    assert await guards.check_halt(guarded, Level(level), pin, phrase, without_pin=without_pin) == refusal


@pytest.mark.parametrize(("pin_hash", "refusal"), [("none", None), (None, guards.NO_PIN_SET)])
async def test_only_an_explicit_opt_out_drops_the_pin(prod, pin_hash, refusal):
    assert await guards.check_pin(replace(prod, pin_hash=pin_hash), Level.ALL, PIN) == refusal


@pytest.mark.parametrize(
    ("pin_hash", "asked"),
    [(hash_pin(PIN), True), ("none", False), (None, False)],
    ids=["hash", "none", "absent"],
)
def test_a_person_is_asked_for_the_pin_only_if_some_answer_could_be_right(fleet, pin_hash, asked):
    fleet.server("a")
    inventory = replace(switch_for(fleet).inventory, pin_hash=pin_hash)
    assert [guards.asks_for_pin(inventory, level) for level in (Level.TRADING, Level.AGENTS)] == [
        False,
        asked,
    ]
