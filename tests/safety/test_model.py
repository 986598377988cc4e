import json

import pytest

import killswitch
from killswitch.model import (
    DaemonStatus,
    FleetStatus,
    HaltResult,
    Kind,
    Level,
    Role,
    State,
    Status,
    Step,
    UsageError,
)


@pytest.mark.parametrize("value", [2, "2", "trading", " Trading ", Level.TRADING])
def test_a_level_is_its_number_or_its_word(value):
    level = Level.parse(value)
    assert (level, level.word, level.title) == (2, "trading", "trading halt")


@pytest.mark.parametrize("value", [5, -1, "", "everything"])
def test_anything_else_names_the_levels(value):
    with pytest.raises(UsageError, match=r"trading \(2\)"):
        Level.parse(value)


def result_with(*steps, **fields):
    return HaltResult("id", "prod", Level.TRADING, Level.ALL, steps=steps, **fields)


@pytest.mark.parametrize(("status", "code"), [("done", 0), ("already", 0), ("failed", 1), ("unknown", 1)])
def test_only_a_verified_step_is_a_success(status, code):
    result = result_with(Step(Kind.DAEMON, "bot", "a", Status(status)))
    assert (result.exit_code, result.success, len(result.failures)) == (code, not code, code)


def test_a_refusal_exits_3():
    assert result_with(refused=True, error="Invalid PIN").exit_code == 3


def test_a_result_survives_json():
    plain = Step(Kind.DAEMON, "bot", "a", Status.UNKNOWN, elapsed=0.25)
    result = result_with(
        plain, Step(Kind.VENUE, "main", None, Status.DONE, data={"kept": 1}), assets=("BTC",)
    )
    document = json.loads(json.dumps(result.to_dict()))
    assert HaltResult.from_dict(document) == result
    assert (document["schema"], document["level"], document["success"]) == (1, 2, False)
    assert list(document["steps"][0]) == ["kind", "name", "server", "status", "held", "detail", "elapsed"]


@pytest.mark.parametrize(("state", "code"), [("stopped", 0), ("running", 1), ("unknown", 1)])
def test_status_fails_unless_a_halted_daemon_is_known_to_be_down(state, code):
    daemon = DaemonStatus("bot", "a", State(state), Role.TRADING, halted=True)
    status = FleetStatus("prod", Level.TRADING, daemons=(daemon,))
    assert (status.exit_code, status.to_dict()["daemons"][0]["state"]) == (code, state)


def test_every_public_name_loads_and_no_other():
    assert [getattr(killswitch, name).__name__ for name in killswitch.__all__] == killswitch.__all__
    assert not hasattr(killswitch, "Journal")
