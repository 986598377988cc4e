"""A partial resume lowers no more than it was asked, whatever has become of the inventory."""

import pytest

from tests.safety.rig import FULL_STOP, PIN, entry, notes, succeeded, switch_for


@pytest.fixture
def server(fleet):
    return fleet.server("a")


def test_a_daemon_that_left_the_inventory_stays_down_while_a_halt_covers_its_role(fleet, server):
    bot, agent = server.daemon("bot"), server.daemon("agent")
    switch_for(fleet, bot, entries={"agent": entry(agent, "agent")}).halt(3, pin=PIN)
    switch = switch_for(fleet)
    succeeded(switch.resume(to=2, pin=PIN))
    assert (bot.gone, agent.running) == (True, True)
    assert [(one.name, one.halted) for one in succeeded(switch.status()).daemons] == [("bot", True)]
    succeeded(switch.resume())
    assert (bot.running, notes(server)) == (True, [])


def test_a_server_that_was_renamed_stays_under_a_halt_that_named_it(fleet, server):
    bot = server.daemon("bot")
    switch_for(fleet, bot).halt(**FULL_STOP, only="a")
    switch = switch_for(
        fleet, entries={"bot": entry(bot, servers="z")}, servers={"a": None, "z": server.entry}
    )
    assert [one.halted for one in switch.status().daemons] == [True]
    assert (succeeded(switch.resume(to=2, pin=PIN)).active_level, bot.gone) == (2, True)


def test_a_daemon_that_was_stopped_under_two_patterns_starts_once(fleet, server):
    bot = server.daemon("bot")
    switch_for(fleet, bot).halt(2)
    bot.start()
    switch = switch_for(fleet, entries={"bot": entry(bot, process={**bot.process, "match": "^/srv/bot/dae"})})
    switch.halt(2)
    succeeded(switch.resume())
    assert (len(bot.pids), notes(server)) == (1, [])
