import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from killswitch.gate import StopInterrupt, StopProtocol, files, last_seen, stops
from tests.safety.gate.world import gate_dir, race, record, script


def test_a_stop_refuses_that_session_and_no_other(protocol):
    protocol.pre_tool_check("scribe")
    ack = protocol.acknowledge_stop("ana", "scribe", "looping")
    with pytest.raises(StopInterrupt) as caught:
        StopProtocol().pre_tool_check("scribe")
    stop = caught.value
    assert (stop.source, stop.reason, stop.timestamp, stop.level) == ("ana", "looping", ack.timestamp, 0)
    protocol.pre_tool_check("Scribe")
    assert (protocol.is_stopped("scribe"), protocol.is_stopped("Scribe")) == (True, False)


def test_a_stop_made_in_one_process_blocks_the_next_check_in_another(protocol):
    source = """
        import sys
        from killswitch.gate import StopProtocol
        protocol = StopProtocol()
        for _ in sys.stdin:
            protocol.pre_tool_check("scribe")
            print("acted", flush=True)
    """
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(script(source), text=True, **pipes) as agent:
        print(file=agent.stdin, flush=True)
        assert agent.stdout.readline() == "acted\n"
        protocol.acknowledge_stop("ana", "scribe")
        output, errors = agent.communicate("\n")
    assert output == ""
    assert "session scribe stopped by ana" in errors


def test_clear_lifts_a_stop_once(protocol):
    protocol.acknowledge_stop("ana", "scribe")
    assert (protocol.clear_stop("scribe"), protocol.clear_stop("scribe")) == (True, False)
    protocol.pre_tool_check("scribe")


def test_tools_are_refused_from_level_3_and_clear_does_not_lift_that(protocol):
    record(2)
    protocol.pre_tool_check("scribe")
    record(3)
    assert protocol.clear_stop("scribe") is False
    with pytest.raises(StopInterrupt, match="agent freeze"):
        protocol.pre_tool_check("scribe")


@pytest.mark.parametrize("name", ["../../x", "a/b", ".", "x" * 5000, "é\n\0", "\ud800"], ids=range(6))
def test_any_text_can_name_a_session(protocol, name):
    protocol.acknowledge_stop("ana", name, name)
    assert (protocol.is_stopped(name), protocol.is_stopped(name + "x")) == (True, False)
    assert stops.Stops(str(gate_dir())).stopped() == [name]


@pytest.mark.parametrize("name", ["", " ", None])
def test_a_blank_session_id_is_an_error(protocol, name):
    with pytest.raises(ValueError, match="no session id"):
        protocol.pre_tool_check(name)


def test_the_folder_is_read_when_the_object_is_made(monkeypatch, tmp_path):
    monkeypatch.setenv("KILLSWITCH_GATE_DIR", str(tmp_path / "first"))
    protocol = StopProtocol()
    monkeypatch.setenv("KILLSWITCH_GATE_DIR", str(tmp_path / "second"))
    protocol.full_stop("scribe", "acme", "ana")
    assert os.listdir(tmp_path) == ["first"]
    assert (tmp_path / "first").stat().st_mode & 0o777 == 0o700


def test_given_paths_keep_everything_out_of_the_default_folder(tmp_path):
    StopProtocol(tmp_path / "a/acks.jsonl", tmp_path / "b/locks.json").full_stop("scribe", "acme", "ana")
    assert json.loads((tmp_path / "a/acks.jsonl").read_text())["session_id"] == "scribe"
    assert json.loads((tmp_path / "b/locks.json").read_text())["locks"][0]["entity"] == "acme"
    assert not gate_dir().exists()


def test_the_ack_is_one_line_and_is_synced_before_the_call_returns(protocol, monkeypatch):
    synced, fsync = {}, os.fsync

    def watch(descriptor):
        synced[os.readlink(f"/proc/self/fd/{descriptor}")] = os.fstat(descriptor).st_size
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", watch)
    ack = protocol.acknowledge_stop("ana", "scribe", "two\nlines")
    (line,) = Path(protocol.ack_log_path).read_text().splitlines(keepends=True)
    said = {"source": "ana", "session_id": "scribe", "reason": "two\nlines", "timestamp": ack.timestamp}
    assert json.loads(line) == {"version": 1, **said}
    assert synced[protocol.ack_log_path] == len(line)


def test_the_log_gives_its_last_entries_oldest_first(protocol, monkeypatch):
    monkeypatch.setattr(stops, "BLOCK", 37)
    assert protocol.read_ack_log() == []
    for name in "abcde":
        protocol.acknowledge_stop("ana", name)
    for limit, names in [(100, "abcde"), (2, "de"), (0, "")]:
        assert [entry["session_id"] for entry in protocol.read_ack_log(limit)] == list(names)


def test_a_torn_line_is_skipped_and_spoils_no_other(protocol):
    protocol.acknowledge_stop("ana", "a")
    with open(protocol.ack_log_path, "ab") as log:
        log.write(b'7\n\xff\n{"source": "an')
    protocol.acknowledge_stop("ana", "b")
    assert [entry["session_id"] for entry in protocol.read_ack_log()] == ["a", "b"]


def test_a_stop_holds_even_when_it_cannot_be_logged(protocol):
    os.makedirs(protocol.ack_log_path)
    with pytest.raises(IsADirectoryError):
        protocol.acknowledge_stop("ana", "scribe")
    assert protocol.is_stopped("scribe")


def test_a_frozen_writer_delays_no_stop_and_hangs_nobody(protocol, monkeypatch):
    monkeypatch.setattr(files, "PATIENCE", 0.02)
    with files.locked(f"{gate_dir()}/stops.lock"), pytest.raises(TimeoutError, match="end the process"):
        protocol.acknowledge_stop("ana", "scribe")
    assert protocol.is_stopped("scribe")


@pytest.mark.parametrize("junk", [b"", b"\xff\xfe", b"[]", b"{}"])
def test_damage_to_every_file_lifts_no_stop(protocol, junk):
    protocol.acknowledge_stop("ana", "scribe")
    for path in filter(Path.is_file, gate_dir().rglob("*")):
        path.write_bytes(junk)
    with pytest.raises(StopInterrupt, match="cannot be read"):
        protocol.pre_tool_check("scribe")
    assert protocol.clear_stop("scribe")
    protocol.pre_tool_check("scribe")


def test_stops_that_cannot_be_looked_up_stop_everyone(protocol):
    protocol.acknowledge_stop("ana", "scribe")
    shutil.rmtree(gate_dir() / "stops")
    (gate_dir() / "stops").touch()
    with pytest.raises(StopInterrupt, match="repair or remove"):
        protocol.pre_tool_check("another")


@pytest.mark.parametrize("junk", [b"", b"{}", b'{"version": 1, "ancestors": [7]}'])
def test_a_child_whose_ancestry_is_damaged_is_stopped(protocol, junk):
    stops.Stops(str(gate_dir())).link("child", "parent")
    (path,) = (gate_dir() / "parents").iterdir()
    path.write_bytes(junk)
    assert (protocol.is_stopped("child"), protocol.is_stopped("parent")) == (True, False)


def test_a_stop_goes_down_a_family_and_never_up(protocol, monkeypatch):
    monkeypatch.setattr(stops, "CACHED", 1)
    family = stops.Stops(str(gate_dir()))
    assert not protocol.is_stopped("c")
    for child, parent in ("ba", "cb", "dc"):
        family.link(child, parent)
    protocol.acknowledge_stop("ana", "b")
    assert protocol.clear_stop("c") is False
    assert [protocol.is_stopped(name) for name in "abcdd"] == [False, True, True, True, True]


def test_20_processes_adding_locks_and_acks_at_once_lose_none(protocol):
    race("""
        from killswitch.gate import StopProtocol
        def work(number):
            protocol = StopProtocol()
            protocol.add_hands_off(f"a{number}")
            protocol.acknowledge_stop("racer", f"a{number}")
            protocol.full_stop(f"b{number}", f"b{number}", "racer")
    """)
    names = sorted(f"{letter}{number}" for letter in "ab" for number in range(20))
    assert sorted(entry.entity for entry in protocol.list_hands_off()) == names
    assert sorted(entry["session_id"] for entry in protocol.read_ack_log()) == names
    assert all(map(protocol.is_stopped, names))


def test_sessions_that_ask_are_remembered_for_a_week(protocol, monkeypatch):
    monkeypatch.setattr(last_seen, "CACHED", 1)
    old = gate_dir() / "seen/20200101"
    old.mkdir(parents=True)
    (old / "a").write_text('{"session_id": "old"}')
    (old / "b").write_text("torn")
    assert list(last_seen.recent(str(gate_dir()))) == ["old"]
    for name in "abab":
        protocol.pre_tool_check(name)
    assert sorted(last_seen.recent(str(gate_dir()))) == ["a", "b"]


def test_a_check_passes_when_it_cannot_be_remembered(protocol):
    gate_dir().mkdir(parents=True)
    (gate_dir() / "seen").touch()
    protocol.pre_tool_check("scribe")
    assert last_seen.recent(str(gate_dir())) == {}
