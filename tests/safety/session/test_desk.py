import json
import os
import subprocess
import sys

import pytest

from killswitch.session import Policy, PolicyError, Session, desk, spawn
from tests.safety.gate.world import gate_dir, record


def request(operation, **arguments):
    return {"version": 1, "operation": operation, "arguments": arguments, "actor": "ana"}


def put(operation, **arguments):
    return json.loads(json.dumps(desk.handle(request(operation, **arguments))))


def test_looking_creates_nothing():
    assert put("list")["sessions"] == put("questions")["questions"] == put("locks")["locks"] == []
    assert not gate_dir().exists()


def test_the_list_has_sessions_plain_checkers_and_stops(session, protocol):
    protocol.pre_tool_check("plain")
    protocol.acknowledge_stop("ana", "unborn")
    with session.turn():
        rows = {row["session_id"]: row for row in put("list")["sessions"]}
    shown = {name: (row.get("status"), row["stopped"]) for name, row in rows.items()}
    assert shown == {"plain": (None, False), "scribe": ("running", False), "unborn": (None, True)}
    assert [put("knows", session_id=name)["known"] for name in (*rows, "x")] == [True, True, True, False]


def test_a_stop_of_a_misspelt_session_is_recorded_but_is_no_success(session, protocol):
    assert "did you mean 'scribe'?" in put("stop", session_id="scrib")["error"]
    assert (protocol.is_stopped("scrib"), protocol.is_stopped("scribe")) == (True, False)


def test_a_stop_needs_neither_the_database_nor_the_log(session, protocol):
    session.check("tool", "mail")
    (gate_dir() / "sessions.db").write_text("junk" * 100)
    os.mkdir(protocol.ack_log_path)
    reply = put("stop", session_id="scribe")
    assert (reply.get("error"), len(reply["warnings"]), protocol.is_stopped("scribe")) == (None, 2, True)


def test_a_stop_that_was_not_written_is_an_error(session):
    (gate_dir() / "stops").touch()
    assert "File exists" in put("stop", session_id="scribe")["error"]


def test_clear_says_what_still_holds(session, protocol):
    with session.calling():
        child = spawn()
    assert "hands off acme" in put("stop", session_id="scribe", entity="acme")["message"]
    assert "with its ancestor scribe" in put("clear", session_id=child.id)["error"]
    record(3)
    reply = put("clear", session_id="scribe")
    assert (reply["changed"], protocol.is_stopped("scribe"), protocol.is_hands_off("acme")) == (
        True,
        False,
        True,
    )
    assert "agent freeze" in reply["warnings"][0]


def test_a_turn_can_be_answered_steered_and_interrupted(session):
    with session.turn():
        session.ask("Deploy?")
    (question,) = put("questions")["questions"]
    assert put("knows", question_id=question["id"])["known"]
    put("answer", question_id=question["id"], text="yes")
    put("steer", session_id="scribe", message="slowly")
    with session.turn() as turn:
        for step in turn:
            assert (step.messages, session.ask("Deploy?").text) == (["slowly"], "yes")
            put("interrupt", session_id="scribe")
    assert turn.status == "cancelled"


def test_a_refusal_can_be_read_and_then_approved():
    session = Session("scribe", Policy(default="allow", target_gate=True))
    with pytest.raises(PolicyError):
        session.check("net", "new.test")
    (refusal,) = put("refusals", session_id="scribe")["refusals"]
    put("approve", session_id="scribe", target=refusal["target"])
    session.check("net", "new.test")


def test_locks_come_and_go_and_lost_ones_keep_being_reported(protocol):
    put("lock", entity="acme", seconds=60)
    assert [lock["entity"] for lock in put("locks")["locks"]] == ["acme"]
    assert [put("unlock", entity="acme")["changed"] for _ in range(2)] == [True, False]
    (gate_dir() / "hands_off.json").write_text("junk")
    protocol.is_hands_off("acme")
    assert "locks were lost" in put("locks")["warnings"][0]


def test_a_request_from_a_newer_controller_is_refused():
    assert "upgrade" in put("teleport")["error"]
    assert "upgrade" in desk.handle(request("list") | {"version": 2})["error"]


def test_a_request_sent_twice_is_carried_out_once(session, operator):
    steer = request("steer", session_id="scribe", message="slowly")
    assert desk.handle_once(steer | {"id": "1"}) == desk.handle_once(steer | {"id": "1"})
    assert operator.sessions()[0]["queued"] == 1
    (old,) = (gate_dir() / "receipts").iterdir()
    os.utime(old, (0, 0))
    desk.handle_once(steer | {"id": "2"})
    assert (operator.sessions()[0]["queued"], old.exists()) == (2, False)


def test_a_stop_goes_ahead_when_no_receipt_can_be_kept(session, protocol):
    (gate_dir() / "receipts").touch()
    assert "error" not in desk.handle_once(request("stop", session_id="scribe") | {"id": "1"})
    assert protocol.is_stopped("scribe")


def test_as_a_program_it_prints_one_line_of_json(protocol):
    protocol.add_hands_off("100%")
    command = [sys.executable, "-m", "killswitch.session.desk"]
    output = subprocess.check_output(command, input=json.dumps(request("locks")), text=True)
    assert json.loads(output.splitlines()[-1])["locks"][0]["entity"] == "100%"
