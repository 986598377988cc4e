import json
import os

import pytest

from killswitch.cli import main
from killswitch.journal import Journal
from killswitch.session import Policy, PolicyError, Session
from tests.fleet import needs
from tests.safety.gate.world import gate_dir


@pytest.fixture
def agent(capfd, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*words, code=0):
        assert main(["agent", *map(str, words)]) == code
        output = capfd.readouterr()
        return json.loads(output.out) if "--json" in words else output.out + output.err

    return run


def test_a_session_is_listed_stopped_and_cleared_all_in_the_audit_log(agent, protocol):
    assert f"No sessions in {gate_dir()}" in agent("list")
    protocol.pre_tool_check("scribe")
    assert "scribe  seen" in agent("list")
    assert "Stopped scribe" in agent("stop", "scribe", "--reason", "looping")
    assert protocol.is_stopped("scribe")
    (row,) = agent("list", "--json")["sessions"]
    assert (row["stopped"], row["stop"].endswith("looping")) == (True, True)
    assert agent("clear", "scribe", "--json")["changed"]
    assert not protocol.is_stopped("scribe")
    log = Journal("local").read_log(10)
    assert [entry["operation"] for entry in log] == ["list", "list", "stop", "list", "clear"]
    assert (log[2]["arguments"]["reason"], log[2]["actor"]) == (
        "looping",
        protocol.read_ack_log()[0]["source"],
    )


def test_a_misspelt_session_is_a_failure_on_screen_and_in_the_log(agent, protocol):
    protocol.pre_tool_check("scribe")
    screen = agent("stop", "scrib", code=1)
    assert "did you mean 'scribe'?" in screen
    assert "Stopped" not in screen
    assert Journal("local").read_log(1)[0]["success"] is False


def test_a_question_is_shown_safely_and_answered_once(agent):
    session = Session("scribe")
    with session.turn():
        session.ask("Deploy?\x1b[2J", "to prod", ["yes", "no"])
    (question,) = agent("questions", "--json")["questions"]
    shown = (
        f"  Deploy?\\x1b[2J\n  to prod\n  - yes\n  - no\nNext: killswitch agent answer {question['id']} TEXT"
    )
    assert shown in agent("questions")
    assert "another run" in agent("answer", question["id"], "yes", "--run", 99, code=1)
    agent("answer", question["id"], "not", "today")
    assert "already answered" in agent("answer", question["id"], "yes", code=1)
    with session.turn() as turn:
        assert next(iter(turn)).answers[0].text == "not today"


def test_a_running_turn_is_steered_and_interrupted_and_an_ended_one_is_not(agent):
    with Session("scribe").turn() as turn:
        agent("steer", "scribe", "use", "staging")
        assert "not yet delivered: 1" in agent("list")
        for step in turn:
            assert step.messages == ["use staging"]
            agent("interrupt", "scribe")
    assert turn.status == "cancelled"
    assert "has ended" in agent("steer", "scribe", "hello", "--json", code=1)["error"]


def test_locks_are_added_listed_and_removed(agent, protocol):
    agent("hands-off", "add", "acme", "--for", "2h", "--reason", "in dispute")
    (entry,) = protocol.list_hands_off()
    assert entry.locked_until - entry.locked_at == pytest.approx(7200)
    assert "in dispute" in agent("hands-off", "list")
    agent("hands-off", "remove", "acme")
    assert protocol.list_hands_off() == []
    protocol.pre_tool_check("scribe")
    agent("stop", "scribe", "--hands-off", "acme")
    assert (protocol.is_stopped("scribe"), protocol.is_hands_off("acme")) == (True, True)


def test_a_refused_target_is_shown_and_approved(agent):
    session = Session("scribe", Policy(default="allow", target_gate=True))
    with pytest.raises(PolicyError):
        session.check("net", "new.test")
    assert "by target gate" in agent("refusals", "scribe")
    agent("approve", "scribe", "new.test")
    session.check("net", "new.test")


@pytest.mark.parametrize(
    "words",
    [
        ["stop", ""],
        ["stop", "scribe", "--server", ""],
        ["stop", "scribe", "--user", "trader"],
        ["hands-off", "add", "acme", "--for", "0"],
        ["hands-off", "add", "acme", "--for", "2"],
    ],
)
def test_bad_usage_changes_nothing(agent, words):
    agent(*words, code=2)
    assert not gate_dir().exists()


def test_a_broken_inventory_blocks_no_stop_on_this_machine(agent, protocol, tmp_path):
    (tmp_path / "killswitch.yaml").write_text("{")
    protocol.pre_tool_check("scribe")
    assert "logged under the name `local`" in agent("stop", "scribe")
    assert protocol.is_stopped("scribe")


@needs("sandbox")
def test_root_writes_nothing_into_another_users_folder(agent, tmp_path):
    (theirs := tmp_path / "theirs").mkdir()
    os.chown(theirs, 54321, 54321)
    assert "sudo -H -u 54321" in agent("stop", "scribe", "--gate-dir", theirs, code=1)
    assert list(theirs.iterdir()) == []
