"""The job of a drill. tests/drill breaks each thing that it checks."""

import contextlib

from killswitch.remote import Fleet, jobs
from killswitch.switch.context import Context
from tests.safety.rig import STATE, switch_for


async def test_a_rehearsal_tells_a_running_daemon_from_an_absent_one_and_leaves_no_trace(fleet):
    server = fleet.server("a")
    bot, idle = server.daemon("bot"), server.daemon("idle", start=False)
    switch, pids = switch_for(fleet, bot, idle), bot.pids
    listed = switch.inventory.servers["a"]

    with contextlib.closing(Fleet(switch.inventory, 1)) as connections:
        site = Context(switch.inventory, switch.journal, connections).site(listed)
        outcome = await connections.run(listed, jobs.rehearsal_job(site, site.daemons, ()))

    assert outcome.error == ""
    assert [site.daemons[int(e.fields[0])].name for e in outcome.events if e.name == "flaw"] == ["idle"]
    assert bot.pids == pids
    assert not server.path(STATE).exists()
