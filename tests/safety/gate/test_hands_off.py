import json
import os
import pickle
import time
from pathlib import Path

import pytest

from killswitch.gate import HandsOffError, StopInterrupt, StopProtocol, hands_off
from tests.safety.gate.world import gate_dir, python


def test_a_lock_refuses_that_entity_for_every_session(protocol):
    entry = protocol.add_hands_off("Acme", "in dispute")
    assert entry.locked_until - entry.locked_at == pytest.approx(86400)
    with pytest.raises(HandsOffError, match=r"hands off 'Acme' until .*: in dispute") as caught:
        StopProtocol().pre_tool_check("anyone", "acme ")
    assert pickle.loads(pickle.dumps(caught.value)).locked_until == entry.locked_until
    protocol.pre_tool_check("anyone", "another")
    protocol.pre_tool_check("anyone")
    assert StopProtocol().list_hands_off() == [entry]


def test_a_stop_outranks_a_lock(protocol):
    protocol.full_stop("scribe", "acme", "ana")
    with pytest.raises(StopInterrupt):
        protocol.pre_tool_check("scribe", "acme")


def test_a_lock_expires_by_itself(protocol, monkeypatch):
    entry = protocol.add_hands_off("acme", lock_seconds=60)
    assert protocol.is_hands_off("acme")
    monkeypatch.setattr(time, "time", lambda: entry.locked_until)
    assert not protocol.is_hands_off("acme")
    assert protocol.list_hands_off() == []
    assert protocol.remove_hands_off("acme") is False


def test_remove_lifts_one_lock_once(protocol):
    for name in "ab":
        protocol.add_hands_off(name)
    assert (protocol.remove_hands_off("A"), protocol.remove_hands_off("A")) == (True, False)
    assert [entry.entity for entry in protocol.list_hands_off()] == ["b"]


def test_locking_again_extends_and_never_shortens(protocol):
    first = protocol.add_hands_off("acme", lock_seconds=100)
    assert protocol.add_hands_off("acme", lock_seconds=1).locked_until == first.locked_until
    assert protocol.add_hands_off("acme", lock_seconds=200).locked_until > first.locked_until


@pytest.mark.parametrize("settled", [-1, 1000])
def test_a_long_running_checker_sees_each_change_at_once(protocol, monkeypatch, settled):
    monkeypatch.setattr(hands_off, "SETTLED", settled)
    writer = StopProtocol()
    for name in ("a", "bb", "ccc"):
        writer.add_hands_off(name)
        assert protocol.is_hands_off(name)
        assert protocol.is_hands_off(name)
        writer.remove_hands_off(name)
        assert not protocol.is_hands_off(name)


def test_a_registry_deleted_during_a_check_holds_no_locks(protocol, monkeypatch):
    protocol.add_hands_off("acme")
    read = hands_off.files.read
    monkeypatch.setattr(hands_off.files, "read", lambda path: os.unlink(path) or read(path))
    assert not protocol.is_hands_off("acme")


@pytest.mark.parametrize("seconds", [-1, float("nan"), float("inf")])
def test_a_senseless_duration_changes_nothing(protocol, seconds):
    with pytest.raises(ValueError, match="lock_seconds"):
        protocol.full_stop("scribe", "acme", "ana", lock_seconds=seconds)
    assert (protocol.is_stopped("scribe"), protocol.is_hands_off("acme")) == (False, False)


BAD_TIME = b'{"version": 1, "locks": [{"entity": "a", "locked_at": 0, "locked_until": 1e999}]}'


@pytest.mark.parametrize("junk", [b"", b'{"vers', b"\xff", b"[]", b'{"version": 1, "locks": [{}]}', BAD_TIME])
def test_a_damaged_registry_is_kept_aside_reported_and_started_empty(protocol, caplog, junk):
    protocol.add_hands_off("acme")
    Path(protocol.registry_path).write_bytes(junk)
    protocol.pre_tool_check("scribe", "acme")
    (aside,) = gate_dir().glob("hands_off.json.damaged-*")
    assert aside.read_bytes() == junk
    assert str(aside) in caplog.text
    assert json.loads(Path(protocol.registry_path).read_text())["locks"] == []


def test_the_report_reaches_stderr_in_a_program_that_set_up_no_logging(protocol):
    protocol.add_hands_off("acme")
    Path(protocol.registry_path).write_text("junk")
    source = "import sys, killswitch.gate as g; sys.stderr = sys.stdout; g.StopProtocol().add_hands_off('b')"
    assert "ALL HANDS-OFF LOCKS ARE LOST" in python(source)
    assert protocol.is_hands_off("b")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_registry_saved_by_an_editor_is_not_damaged(protocol, encoding):
    protocol.add_hands_off("acme")
    path = Path(protocol.registry_path)
    path.write_text(json.dumps(json.loads(path.read_text()), indent=2), encoding, newline="\r\n")
    assert protocol.is_hands_off("acme")


def test_a_newer_registry_locks_everything_and_is_left_alone(protocol):
    protocol.add_hands_off("acme")
    Path(protocol.registry_path).write_text('{"version": 2}')
    with pytest.raises(HandsOffError, match=r"hands off 'anything': .*upgrade"):
        protocol.pre_tool_check("scribe", "anything")
    assert Path(protocol.registry_path).read_text() == '{"version": 2}'
