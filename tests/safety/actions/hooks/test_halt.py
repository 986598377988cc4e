"""Hooks in whole halts, around a real daemon."""

import pytest


@pytest.fixture
def daemon(fleet):
    return fleet.server("a").daemon("btc")


def inventory(fleet, daemon, **hooks):
    daemons = {"btc": {"servers": "a", "role": "trading", "process": daemon.process}}
    return fleet.inventory(daemons=daemons, hooks=hooks).parent


def test_hooks_run_around_the_stops_and_are_undone_once_at_resume(fleet, controller, daemon):
    alive = f"if grep -qs srv /proc/{daemon.pids[0]}/cmdline; then echo alive; else echo dead; fi"
    folder = inventory(
        fleet,
        daemon,
        early={
            "level": 2,
            "when": "before",
            "timeout": "30s",
            "run": f"{alive} >early",
            "undo": "echo >>undone",
        },
        late={"level": 2, "run": f"{alive} >late", "verify": "test -s late"},
        higher={"level": 3, "run": "touch higher", "undo": "touch higher"},
    )
    run = controller.halt("trading").expect(0)
    assert [(folder / name).read_text() for name in ("early", "late")] == ["alive\n", "dead\n"]
    assert [run.step(name).get("unverified") for name in ("early", "late")] == [True, None]
    for _ in range(2):
        controller.resume().expect(0)
    assert ((folder / "undone").read_text(), (folder / "higher").exists()) == ("\n", False)


def test_a_before_hook_that_hangs_fails_the_halt_but_not_the_stop(fleet, controller, daemon):
    inventory(fleet, daemon, stuck={"level": 2, "when": "before", "run": "sleep 600"})
    run = controller.halt("trading").expect(1)
    assert (run.step("stuck")["status"], daemon.gone) == ("unknown", True)
