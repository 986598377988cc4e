import json
import os

import pytest

from killswitch.gate import StopProtocol
from tests.safety.gate.world import gate_dir, python


def outcome(protocol):
    return protocol.is_hands_off("acme"), protocol.is_stopped("scribe"), len(protocol.read_ack_log())


def test_a_full_stop_does_both(protocol):
    ack, entry = protocol.full_stop("scribe", "acme", "ana", "looping", lock_seconds=60)
    assert (ack.session_id, ack.source, entry.entity, entry.reason) == ("scribe", "ana", "acme", "looping")
    assert outcome(StopProtocol()) == (True, True, 1)


def test_a_kill_before_any_of_its_writes_leaves_both_or_neither(tmp_path):
    source = """
        import itertools, os, signal, sys
        from killswitch.gate import StopProtocol
        def fatal(call):
            def first(*arguments):
                if next(calls) == point:
                    os.kill(os.getpid(), signal.SIGKILL)
                return call(*arguments)
            return first
        for point in itertools.count():
            os.environ["KILLSWITCH_GATE_DIR"] = f"{sys.argv[1]}/{point}"
            if not os.fork():
                calls = itertools.count()
                for name in ("open", "fsync", "replace", "unlink"):
                    setattr(os, name, fatal(getattr(os, name)))
                StopProtocol().full_stop("scribe", "acme", "ana")
                os._exit(0)
            if not os.wait()[1]:
                break
    """
    python(source, tmp_path)
    folders = list(tmp_path.iterdir())
    outcomes = {outcome(StopProtocol(f / "stop_ack.jsonl", f / "hands_off.json")) for f in folders}
    assert len(folders) > 20
    assert outcomes == {(False, False, 0), (True, True, 1)}


class Crash(BaseException):
    pass


def crash(*_):
    raise Crash


def test_the_next_user_finishes_it_in_the_first_ones_registry(protocol, tmp_path, monkeypatch):
    first = StopProtocol(registry_path=tmp_path / "own.json")
    with monkeypatch.context() as patch:
        patch.setattr("killswitch.gate.hands_off.LockRegistry.add", crash)
        with pytest.raises(Crash):
            first.full_stop("scribe", "acme", "ana")
    assert outcome(protocol) == (False, True, 1)
    assert json.loads((tmp_path / "own.json").read_text())["locks"][0]["entity"] == "acme"


@pytest.mark.parametrize("stopped_before", [False, True])
def test_a_lock_that_cannot_be_written_takes_back_only_this_stop(protocol, stopped_before):
    protocol.acknowledge_stop("ana", "scribe" if stopped_before else "another")
    os.mkdir(protocol.registry_path + ".lock")
    with pytest.raises(IsADirectoryError):
        protocol.full_stop("scribe", "acme", "ana")
    assert outcome(protocol) == (False, stopped_before, 1)


def test_a_log_that_cannot_be_written_leaves_neither(protocol):
    os.makedirs(protocol.ack_log_path)
    with pytest.raises(IsADirectoryError):
        protocol.full_stop("scribe", "acme", "ana")
    assert (protocol.is_stopped("scribe"), protocol.is_hands_off("acme")) == (False, False)


def test_a_damaged_unfinished_full_stop_fails_closed_and_blocks_no_new_stop(protocol):
    gate_dir().mkdir(parents=True)
    (gate_dir() / "full_stop.json").write_text('{"ack": 7}')
    assert (protocol.is_stopped("anyone"), protocol.is_hands_off("anything")) == (True, True)
    protocol.acknowledge_stop("ana", "scribe")
    (gate_dir() / "full_stop.json").unlink()
    assert outcome(protocol) == (False, True, 1)
