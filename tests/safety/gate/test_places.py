"""A gate finds its folders with no variable, and can be found."""

import os
import subprocess
from pathlib import Path

import pytest

from killswitch.gate import StopInterrupt, check_agents, check_trading, files, last_seen, places
from tests.safety.gate.world import gate_dir, record


@pytest.fixture
def stripped(monkeypatch, folder):
    halt = record(4)
    monkeypatch.delenv("KILLSWITCH_DIR")
    for name, value in {"FRESH_FOR": 0, "_named": (0, ""), "_inherited": ""}.items():
        monkeypatch.setattr(places, name, value)
    check_agents()
    return halt


def test_a_file_names_the_folder(stripped, folder, monkeypatch):
    (pointer := Path.home() / ".config/killswitch/dir").parent.mkdir(parents=True)
    pointer.write_text(f"\ufeff{folder}\r\n")
    with pytest.raises(StopInterrupt, match="full stop by ana"):
        check_trading("BTC")
    pointer.unlink()
    pointer.mkdir()
    with pytest.raises(StopInterrupt, match="cannot read"):
        check_agents()
    monkeypatch.setattr(places, "FRESH_FOR", 1000)
    assert places.named() == str(folder)


def test_a_process_above_names_it(stripped, folder, monkeypatch):
    shell = ["sh", "-c", "env -i sh -c 'echo $$; read _'; :"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(shell, env={"KILLSWITCH_DIR": str(folder), "PATH": os.defpath}, **pipes) as client:
        monkeypatch.setattr(os, "getppid", lambda pid=int(client.stdout.readline()): pid)  # noqa: B008
        monkeypatch.setattr(places, "_inherited", None)
        with pytest.raises(StopInterrupt, match="full stop by ana"):
            check_trading("BTC")
    monkeypatch.setattr(places, "_inherited", None)
    check_agents()


def test_a_stop_of_all_agents_leaves_trading_alone(folder):
    (folder / "halts/agents.0.stop").write_text('{"actor": "ana", "reason": "injection"}')
    check_trading("BTC")
    with pytest.raises(StopInterrupt, match=r"all agents stopped by ana.*injection") as stop:
        check_agents()
    assert stop.value.level == 0


def test_a_user_with_no_home_has_a_folder_unless_another_has_taken_it(monkeypatch, tmp_path):
    monkeypatch.setattr(os, "access", lambda path, mode, real=os.access: mode != os.W_OK and real(path, mode))
    monkeypatch.setattr(files, "HOMELESS", f"{tmp_path}/spare-")
    assert files.gate_dir() == f"{tmp_path}/spare-{os.geteuid()}"
    (tmp_path / "spare-12345").mkdir()
    monkeypatch.setattr(os, "geteuid", lambda: 12345)
    assert files.gate_dir() == str(gate_dir())


def test_an_agent_keeps_its_descriptors_open_even_after_closing_all(protocol, monkeypatch):
    monkeypatch.setattr(last_seen, "_held", held := {})
    monkeypatch.setattr(last_seen, "_MOST_HELD", 2)
    protocol.pre_tool_check("a")
    protocol.pre_tool_check("b")
    mark, folder = (descriptor for descriptor, _ in held.values())
    assert os.readlink(f"/proc/self/fd/{mark}").startswith(
        f"/memfd:killswitch-agent:{os.environ['KILLSWITCH_DIR']}"
    )
    os.dup2(mark, folder)
    protocol.pre_tool_check("c")
    assert os.readlink(f"/proc/self/fd/{list(held.values())[1][0]}") == f"{gate_dir()}/killswitch-agent"
    monkeypatch.setattr(last_seen, "_MOST_HELD", 0)
    for descriptor in (folder, *(descriptor for descriptor, _ in held.values())):
        os.close(descriptor)
    held.clear()
    protocol.pre_tool_check("d")
    assert held == {}
