"""The state rules, over every arrangement of a small fleet."""

from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st

from killswitch import plan
from killswitch.assets import covers
from killswitch.inventory import Inventory, Server
from killswitch.model import Halt, Level
from killswitch.remote.folder import Folder
from killswitch.switch import lowering, rules
from killswitch.switch.lowering import Wish

SERVERS = ("a", "b", "c", "d")
ASSETS = ("BTC", "ETH", "SOL")
INVENTORY = Inventory(name="prod", servers={name: Server(name=name, address=name) for name in SERVERS})
SIGNED = Halt("resume", Level.NONE, "")


def some(values, min_size=0):
    return st.lists(st.sampled_from(values), unique=True, min_size=min_size).map(tuple)


@st.composite
def halts(draw, halt_id="h"):
    level, only = draw(st.sampled_from(list(Level)[1:])), draw(some(SERVERS))
    assets = draw(some(ASSETS, 1)) if level is Level.ASSET else ()
    return Halt(halt_id, level, "prod", only or SERVERS, assets, only)


several = st.tuples(halts("h1"), halts("h2"), halts("h3"))


@given(halts(), some(SERVERS))
def test_the_journal_drops_a_halt_only_when_most_of_its_servers_released_it(halt, released):
    view = rules.view(INVENTORY, [halt], (), {name: Folder(released={halt.id}) for name in released})
    most = len(set(released) & set(halt.servers)) > len(halt.servers) / 2
    assert (view.dropped, view.active) == (((halt.id,), ()) if most else ((), (halt,)))


@given(halts(), some(SERVERS, 1))
def test_a_minority_cannot_spread_a_halt_above_level_2(halt, holders):
    view = rules.view(INVENTORY, [], (), {name: Folder(halts={halt.id: halt}) for name in holders})
    most = len(set(holders) & set(halt.servers)) > len(halt.servers) / 2
    assert (view.level, view.adopted) == (halt.level, (halt,) if most else ())
    reach = plan.scope_of(INVENTORY, view.confined(halt)).servers
    assert set(reach) == set(halt.servers if most or halt.level <= 2 else holders)


@given(halts(), some(SERVERS))
def test_a_halt_that_this_controller_released_never_comes_back(halt, holders):
    assert (
        rules.view(INVENTORY, [], {halt.id}, {name: Folder(halts={halt.id: halt}) for name in holders}).level
        == 0
    )


@given(halts())
def test_a_record_beside_its_own_release_is_a_leftover(halt):
    halt = replace(halt, servers=SERVERS)
    assert (
        rules.view(INVENTORY, [], (), {"a": Folder(halts={halt.id: halt}, released={halt.id})}).active == ()
    )


@given(halts())
def test_one_server_cannot_rewrite_what_the_others_hold(halt):
    copies = {"a": replace(halt, reason="forged"), "b": halt, "c": halt, "d": Halt(halt.id, Level.ALL, "")}
    folders = {name: Folder(halts={halt.id: copy}) for name, copy in copies.items()}
    assert rules.view(INVENTORY, [], (), folders).active == (halt,)


def level_on(active, server):
    return rules.highest(h for h in active if server in plan.scope_of(INVENTORY, h).servers and h.level > 1)


def assets_on(active, server):
    here = [halt for halt in active if server in plan.scope_of(INVENTORY, halt).servers]
    return {asset for asset in ASSETS for halt in here for one in halt.assets if covers(one, asset)}


@given(several, st.none() | st.sampled_from(Level), some(ASSETS), some(SERVERS))
def test_a_resume_lowers_exactly_what_was_asked_and_nothing_else(active, to, assets, only):
    after = lowering.lower(
        INVENTORY, rules.view(INVENTORY, active, (), {}), Wish(SIGNED, to, assets, only)
    ).remaining
    everything = to is Level.NONE or (to is None and not assets)
    for server in SERVERS:
        level, halted = level_on(active, server), assets_on(active, server)
        if server in (only or SERVERS):
            level = 0 if everything or to is Level.ASSET else min(level, to or level)
            halted = set() if everything else halted - set(assets)
        assert (level_on(after, server), assets_on(after, server)) == (level, halted)


@given(several, some(("h1", "h2", "h3")))
def test_a_resume_releases_only_the_ids_that_it_saw(active, ids):
    found = lowering.lower(INVENTORY, rules.view(INVENTORY, active, (), {}), Wish(SIGNED, ids=frozenset(ids)))
    assert ({halt.id for halt in found.released}, found.replacements) == (set(ids), ())
