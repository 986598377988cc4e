"""Children under a parent's bounds, interrupts in mid-step, and what can be read back."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

from killswitch.session import (
    Interrupted,
    Operator,
    Policy,
    PolicyError,
    Session,
    SessionError,
    allow,
    deny,
    spawn,
)
from killswitch.session.desk import handle
from killswitch.session.turn import current_step


def allowlist(**flags):
    return Session("p", Policy({"task": [allow("write", "/srv/notes")]}, default="deny", **flags))


def test_a_child_is_refused_whatever_its_parent_would_be():
    with allowlist(bounds_children=True).calling(), spawn().calling() as child:
        grandchild = spawn()
    for one in (child, grandchild):
        one.check("write", "/srv/notes/a")
        Operator().approve(one.id, "/etc/passwd", "write")
        with pytest.raises(PolicyError, match="default deny of p"):
            one.check("write", "/etc/passwd")
    with Session("p").calling():
        strict = spawn(policy=Policy(default="deny", bounds_children=True))
    with pytest.raises(PolicyError):
        strict.check("write", "/srv/notes/a")


def test_without_the_bound_it_is_free_and_that_is_said():
    with allowlist().calling(), pytest.warns(UserWarning, match="bounds_children=True"):
        child = spawn()
    child.check("write", "/etc/passwd")


def test_a_spawn_with_no_caller_during_a_turn_warns_or_is_refused():
    with ThreadPoolExecutor(1) as pool:
        with Session("open").turn(), pytest.warns(UserWarning, match=r"session\.calling"):
            assert pool.submit(spawn).result().id == "child"
        with allowlist(bounds_children=True).turn(), pytest.raises(SessionError, match=r"session\.calling"):
            pool.submit(spawn).result()


def test_a_childs_copy_of_a_rule_keeps_its_note_and_a_refusal_has_its_run():
    with Session("p", Policy({"a": [deny("tool", "rm", note="ticket 7")]}, default="allow")).calling():
        child = spawn()
    with child.turn() as turn, pytest.raises(PolicyError, match="ticket 7"):
        child.check("tool", "rm")
    assert (child.policy.layers["a"][0].note, Operator().refusals(child.id)[0]["run"]) == (
        "ticket 7",
        turn.id,
    )


def test_an_interrupt_waits_for_the_first_turn_and_reaches_children():
    session = Session("p")
    assert (session.take_messages(), current_step(), Operator().interrupt("p")) == ([], None, False)
    with session.turn() as turn:
        with spawn().turn() as late:
            assert list(late) == []
        assert list(turn) == []
    assert (turn.status, late.status) == ("cancelled", "cancelled")
    with session.turn() as turn, spawn().turn() as inner:
        Operator().steer("p", "slow down")
        assert (session.take_messages(), session.take_messages()) == (["slow down"], [])
        Operator().interrupt("p")
        assert list(inner) == []
        session.take_messages()
        pytest.fail("the step went on")
    assert (turn.status, inner.status) == ("cancelled", "cancelled")
    with pytest.raises(Interrupted), session.turn():
        raise Interrupted


async def test_an_async_responder_answers_and_all_can_be_read_back():
    async def responder(question):
        await asyncio.sleep(0)
        return None if question.question == "Really?" else "yes"

    session = Session("p", responder=responder)
    Operator().steer("p", "hello")
    for _ in range(2):
        with session.turn(state=0) as turn:
            for _ in turn:
                said = [
                    session.ask("Sync?"),
                    await session.ask_async("Async?"),
                    await session.ask_async("Really?"),
                ]
                turn.state += 1
                turn.finish()
        for question in Operator().questions():
            Operator("ana").answer(question.id, "no")
    assert list(map(str, said)) == ["yes", "yes", "no"]
    (read,) = Operator().turns("p")
    assert (read["status"], read["state"], read["steps"]) == (
        "completed",
        1,
        [{"number": 0, "messages": ["hello"]}],
    )

    def ask(operation):
        return handle({"version": 1, "operation": operation, "actor": "", "arguments": {"session_id": "p"}})[
            operation
        ]

    assert [(one["answered_by"], one["actor"]) for one in ask("answers")][1:] == [
        ("responder", ""),
        ("human", "ana"),
    ]
    assert ask("turns")[0]["steps"] == 1
