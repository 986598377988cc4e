"""The watchdog that limits a command on a server with no `timeout`, such as a Mac."""

import pytest

from killswitch.inventory import load
from killswitch.remote import Event, Fleet, Job
from tests.fleet import needs
from tests.safety.rig import until

pytestmark = needs("busybox")


@pytest.fixture(params=["dash", "bash", "busybox"])
def server(fleet, request):
    return fleet.server("a", sh=request.param)


@pytest.fixture
async def run(fleet, server):
    inventory = load(fleet.inventory())
    connections = Fleet(inventory, 1)

    def job(body):
        hidden = 'ks_has() { [ "$1" != timeout ]; }'
        return connections.run(inventory.servers["a"], Job(f"{hidden}\n{body}", timeout=60))

    yield job
    connections.close()


async def test_quick_commands_neither_break_the_job_off_nor_add_to_their_output(run):
    outcome = await run(
        f"for round in {'x ' * 200}; do ks_within 1 true; said=$said$(ks_within 1 true 2>&1); done\n"
        'ks_emit said "$said"'
    )
    assert (outcome.events, outcome.error) == ((Event("said", ("",)),), "")


async def test_a_command_keeps_its_status_and_one_that_hangs_is_killed(run, server):
    outcome = await run("ks_within 30 sh -c 'exit 7'; own=$?; ks_within 0 sleep 321; ks_emit ended $own $?")
    assert outcome.events == (Event("ended", ("7", "137")),)
    assert server.pids("^sleep 321") == []


async def test_no_watchdog_is_left_to_kill_whoever_gets_the_number_next(run, server):
    outcome = await run("trap '' TERM; ks_within 300 true; ks_emit watchdog $ks_watchdog")
    (watchdog,) = outcome.events[0].fields
    await until(lambda: server.run(f"kill -0 {watchdog}", check=False).returncode != 0)
