"""`killswitch init`, judged by the file that it leaves."""

import json
import re
import resource
import subprocess
import sys
from pathlib import Path

import pytest

from killswitch.cli import main
from killswitch.inventory import load
from killswitch.switch.guards import verify_pin

FILE = Path("killswitch.yaml")


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch, without_ansible):
    monkeypatch.chdir(tmp_path)


def test_the_new_inventory_has_the_pin_and_passes_check(monkeypatch, capfd):
    monkeypatch.setenv("KILLSWITCH_PIN", "correct horse")
    assert main(["init", "--name", "desk"]) == 0
    inventory = load(FILE)
    assert (inventory.name, [server.local for server in inventory.servers.values()]) == ("desk", [True])
    assert verify_pin("correct horse", inventory.pin_hash)
    assert "correct horse" not in FILE.read_text() + capfd.readouterr().out
    assert FILE.stat().st_mode & 0o777 == 0o600
    assert main(["check"]) == 0


def test_every_commented_example_is_valid():
    assert main(["init", "--no-pin"]) == 0
    text = re.sub(r"(?m)^( *)# (?=[a-z_-]+: |- )", r"\1", FILE.read_text())
    FILE.write_text(text.replace("registries: none", "registries:"))
    inventory = load(FILE)
    assert (len(inventory.daemons), len(inventory.registries), len(inventory.env_files)) == (4, 1, 1)
    assert (inventory.live_drills, inventory.ssh.sudo, inventory.warnings) == (True, True, ())


@pytest.mark.parametrize("occupy", [lambda: FILE.write_text("mine"), lambda: FILE.symlink_to("elsewhere")])
def test_nothing_is_ever_overwritten(occupy, capfd):
    occupy()
    before = FILE.lstat()
    assert main(["init", "--no-pin"]) == 2
    assert "never overwrites" in "".join(capfd.readouterr())
    assert (list(Path().iterdir()), FILE.lstat().st_mtime_ns) == ([FILE], before.st_mtime_ns)


def test_a_file_that_appears_during_the_prompt_is_kept(monkeypatch):
    monkeypatch.setattr("killswitch.cli.init.new_pin_hash", lambda run: FILE.write_text("mine") and "none")
    assert (main(["init"]), FILE.read_text()) == (2, "mine")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "KILLSWITCH_PIN"),
        (["--no-pin", "--name", " "], "--name"),
        (["--no-pin", "--from-ansible", ""], "is empty"),
        (["--no-pin", "--from-ansible", "missing"], "No such file"),
        (["--no-pin", "-i", "/dev/null/k.yaml"], "cannot be written"),
    ],
)
def test_bad_usage_leaves_no_file(arguments, words, capfd):
    assert main(["init", *arguments]) == 2
    assert words in "".join(capfd.readouterr())
    assert list(Path().iterdir()) == []


def test_a_write_that_fails_half_way_leaves_no_file(monkeypatch):
    monkeypatch.delenv("COVERAGE_PROCESS_CONFIG", raising=False)  # The limit would cut its data short too.
    done = subprocess.run(
        [sys.executable, "-B", "-m", "killswitch", "init", "--no-pin"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100)),
        capture_output=True,
        text=True,
        check=False,
    )
    assert (done.returncode, "cannot be written" in done.stdout + done.stderr, FILE.exists()) == (
        2,
        True,
        False,
    )


def test_it_warns_when_another_inventory_would_be_used(capfd):
    assert main(["init", "--no-pin", "-i", "~/.config/killswitch/killswitch.yaml"]) == 0
    assert "Warning" not in capfd.readouterr().out
    assert main(["init", "--no-pin"]) == 0
    assert "commands will use" in capfd.readouterr().out


def test_what_was_left_out_is_in_the_result_and_in_the_file(capfd, monkeypatch):
    monkeypatch.setenv("KILLSWITCH_INVENTORY", "new/fleet.yaml")
    Path("hosts").write_text("web[08:10]\nwin ansible_connection=winrm\n")
    assert main(["init", "--no-pin", "--from-ansible", "hosts", "--json"]) == 0
    result = json.loads(capfd.readouterr().out)
    assert result["servers"] == list(load("new/fleet.yaml").servers) == ["web08", "web09", "web10"]
    (note,) = result["left_out"]
    assert f"\n  web[08:10]: {{}}\n  # Left out: {note}\n" in Path(result["path"]).read_text()
