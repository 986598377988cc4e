import asyncio
import contextlib
import sqlite3

import pytest

from killswitch.gate import StopInterrupt, stops
from killswitch.session import (
    Policy,
    PolicyError,
    Session,
    SessionError,
    Trigger,
    allow,
    current,
    deny,
    spawn,
)
from tests.safety.gate.world import gate_dir, python, record

DENIES = (deny("write", "/etc"), deny("tool", "mail", enabled=False), deny("net", "bad.test"))


def parent(target_gate=True, name="parent"):
    layers = {"company": DENIES, "task": [allow("net", "known.test")]}
    return Session(name, Policy(layers, default="allow", target_gate=target_gate))


def child_of(session, *arguments):
    with session.calling():
        return spawn(*arguments)


def test_a_child_takes_the_gate_and_every_deny_but_no_allow_or_approval(operator):
    caller = parent()
    operator.approve("parent", "approved.test")
    child = child_of(caller)
    assert (child.policy.target_gate, child.policy.layers) == (True, {"company": DENIES})
    for target in ("known.test", "approved.test"):
        caller.check("net", target)
        with pytest.raises(PolicyError, match="target gate"):
            child.check("net", target)
    assert child_of(child).policy.layers == {"company": DENIES}


def test_a_caller_with_the_gate_off_passes_on_its_denies_but_not_those_for_net():
    policy = child_of(parent(target_gate=False)).policy
    assert (policy.target_gate, policy.layers) == (False, {"company": DENIES[:2]})


def test_with_no_caller_the_child_is_ungated_and_has_no_rules():
    parent()
    policy = spawn().policy
    assert (current(), policy.target_gate, policy.layers) == (None, False, {})


def test_the_rules_are_a_copy():
    child = child_of(parent())
    Session("parent", Policy(default="allow"))
    assert child.policy.layers == {"company": DENIES}


def test_a_child_cannot_shed_what_it_inherited():
    loose = Policy({"company": [allow("write", "/etc")]}, default="allow")
    child = child_of(parent(), "child", loose)
    for session in (child, Session(child.id, loose)):
        assert session.policy.target_gate
        with pytest.raises(PolicyError):
            session.check("write", "/etc/passwd")


def test_a_name_from_the_model_chooses_no_parent_and_takes_over_no_session():
    Session("lenient")
    Session("parent/lenient")
    caller = parent()
    children = [child_of(caller, name) for name in ("lenient", "../lenient", "lenient", "")]
    ids = ["parent/lenient-2", "parent/..-lenient", "parent/lenient-3", "parent/child"]
    assert [child.id for child in children] == ids
    assert all(child.policy.target_gate for child in children)


async def test_concurrent_tasks_each_spawn_from_their_own_session():
    both_in = asyncio.Barrier(2)

    async def agent(session):
        with session.turn():
            await both_in.wait()
            return (await asyncio.to_thread(spawn)).policy.target_gate

    assert await asyncio.gather(agent(parent(True, "a")), agent(parent(False, "b"))) == [True, False]


def test_a_child_answers_through_its_callers_responder():
    with Session("parent", responder=lambda question: question.session_id).turn():
        child = spawn()
        with child.turn():
            assert child.ask("Who am I?").text == "parent/child"


@pytest.mark.parametrize("damage", ["UPDATE sessions SET policy = '{}'", "DELETE FROM sessions"])
def test_a_spawn_is_refused_if_the_callers_rules_cannot_be_read(operator, damage):
    caller = parent()
    with contextlib.closing(sqlite3.connect(gate_dir() / "sessions.db")) as db, db:
        db.execute(damage)
    with pytest.raises(SessionError, match="spawn is refused"):
        child_of(caller)
    assert [row for row in operator.sessions() if row["parent"]] == []


def test_a_process_whose_session_is_unknown_cannot_spawn(monkeypatch):
    monkeypatch.setenv("KILLSWITCH_SESSION", "gone")
    with pytest.raises(SessionError, match="spawn is refused"):
        spawn()


def test_a_trigger_notes_the_gate_flag_when_it_fires_and_nothing_else():
    with parent().calling():
        gated = Trigger.fire()
    with parent(target_gate=False).calling():
        ungated = Trigger.fire()
    assert [gated, ungated, Trigger.fire()] == [(True,), (False,), (False,)]
    assert not Session("a", triggers=[ungated, ungated]).policy.target_gate
    merged = Session("b", Policy(default="allow"), triggers=[ungated, gated]).policy
    assert (merged.target_gate, merged.layers) == (True, {})


def test_a_stop_reaches_descendants_in_child_processes(protocol):
    environment = child_of(parent()).environment()
    grandchild = python("from killswitch.session import spawn; print(spawn().id)", env=environment)
    assert Session(grandchild).policy.layers == {"company": DENIES}
    source = """
        import sys
        from killswitch.gate import StopProtocol
        print(StopProtocol().is_stopped(sys.argv[1]))
    """
    assert python(source, grandchild) == "False"
    protocol.acknowledge_stop("ana", "parent")
    assert python(source, grandchild) == "True"


def test_a_stopped_session_cannot_spawn_and_nobody_can_in_a_freeze(protocol, operator):
    caller = parent()
    protocol.acknowledge_stop("ana", "parent")
    with pytest.raises(StopInterrupt):
        child_of(caller)
    record(3)
    with pytest.raises(StopInterrupt):
        spawn()
    assert len(operator.sessions()) == 1


def test_an_agent_that_spawns_itself_is_refused_in_the_end(monkeypatch):
    monkeypatch.setattr(stops, "DEEPEST", 2)
    with pytest.raises(SessionError, match="nest more than 2 deep"):
        child_of(child_of(child_of(parent())))
