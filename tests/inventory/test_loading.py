"""Which file is used, the last good copy, and the cache."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import killswitch
from killswitch.inventory import InventoryError, find, has_last_good, load, loading
from tests.fleet import untraced

GOOD = (
    "name: good\nservers: {a: {identity_file: key}}\ndaemons: {d: {servers: a, role: agent, process: ^/x}}\n"
)
PROBE = """
import sys
from killswitch.inventory import load
inventory = load(sys.argv[1])
inventory.daemons["d"].manager.fields()
print(inventory.name, *sorted({"yaml", "pydantic", "pydantic_core"} & set(sys.modules)))
"""


@pytest.fixture
def places(tmp_path, monkeypatch):
    """The five places, from first to last, with a folder of the test's in place of /etc."""
    home, system, here = loading.PLACES
    assert system == "/etc/killswitch/killswitch.yaml"
    monkeypatch.setattr(loading, "PLACES", (home, f"{tmp_path}{system}", here))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KILLSWITCH_INVENTORY", "variable.yaml")
    found = [
        tmp_path / "flag.yaml",
        tmp_path / "variable.yaml",
        Path.home() / ".config/killswitch/killswitch.yaml",
    ]
    found += [tmp_path / "etc/killswitch/killswitch.yaml", tmp_path / "killswitch.yaml"]
    for path in found:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(GOOD)
    return found


def kept(suffix):
    (path,) = Path(os.environ["KILLSWITCH_STATE_DIR"]).rglob(f"*{suffix}")
    return path


def test_each_place_shadows_those_after_it(places, monkeypatch):
    assert find("flag.yaml") == (places[0], places[1:])
    assert find(None) == (places[1], places[2:])
    monkeypatch.setenv("KILLSWITCH_INVENTORY", "")
    for at in (2, 3, 4):
        assert find(None) == (places[at], places[at + 1 :])
        places[at].unlink()
    with pytest.raises(InventoryError, match="killswitch init"):
        find(None)
    Path("killswitch.yml").touch()
    with pytest.raises(InventoryError, match=r"rename \./killswitch\.yml"):
        find(None)


def test_a_file_does_not_shadow_itself(places):
    Path("link.yaml").symlink_to("killswitch.yaml")
    assert find("link.yaml")[1] == places[1:4]


def test_a_missing_file_never_falls_back_to_another_fleet(places, monkeypatch):
    places[1].unlink()
    assert find(None)[0] == places[1]
    with pytest.raises(InventoryError, match="no such file"):
        load(places[1])
    with pytest.raises(InventoryError, match="path is empty"):
        find("")
    monkeypatch.delenv("KILLSWITCH_INVENTORY")
    places[2].unlink()
    places[2].symlink_to("gone")
    assert find(None)[0] == places[2]


def test_a_folder_is_refused(tmp_path):
    with pytest.raises(InventoryError, match="is a folder"):
        load(tmp_path)


@pytest.mark.parametrize("damage", [lambda path: path.write_text("name: ["), Path.unlink])
def test_the_last_good_copy_stands_in_only_when_asked(files, damage):
    files.load(GOOD.replace("good", "older"))
    good = files.load(GOOD)
    damage(files.path)
    with pytest.raises(InventoryError):
        load(files.path)
    kept(".cache").unlink()
    copy = load(files.path, last_good=True)
    assert (copy.name, copy.servers, copy.digest, copy.path) == (
        "good",
        good.servers,
        good.digest,
        files.path,
    )
    assert "last good copy" in copy.warnings[0]


def test_a_valid_file_wins_over_its_copy(files):
    files.load(GOOD)
    files.path.write_text(GOOD.replace("good", "newer"))
    inventory = load(files.path, last_good=True)
    assert (inventory.name, inventory.warnings) == ("newer", ())


def test_each_path_has_its_own_copy(files, tmp_path):
    files.load(GOOD)
    (other := tmp_path / "other.yaml").write_text("name: [")
    assert (has_last_good(files.path), has_last_good(other)) == (True, False)
    with pytest.raises(InventoryError, match="no last good copy"):
        load(other, last_good=True)


def test_copies_are_private_and_hold_nothing_from_the_environment(files, monkeypatch):
    monkeypatch.setenv("DSN", "hunter2")
    files.load(GOOD + "registries: {r: {postgres: '${DSN}'}}")
    for path in (kept(".cache"), kept(".yaml")):
        assert (path.stat().st_mode & 0o777, path.parent.stat().st_mode & 0o777) == (0o600, 0o700)
        assert b"hunter2" not in path.read_bytes()


def test_an_unchanged_file_loads_without_yaml_or_pydantic_until_the_code_changes(files, tmp_path):
    def probe():
        run = [sys.executable, "-c", PROBE, files.path]
        # Traced, the copy would count as a second package that is hardly tested.
        return subprocess.check_output(run, cwd=tmp_path, env=untraced(os.environ), text=True).split()

    shutil.copytree(Path(killswitch.__file__).parent, tmp_path / "killswitch")
    files.path.write_text(GOOD)
    assert probe() == ["good", "pydantic", "pydantic_core", "yaml"]
    assert probe() == ["good"]
    with open(tmp_path / "killswitch/inventory/sections/servers.py", "a") as source:
        source.write("# upgraded\n")
    assert "yaml" in probe()


def test_the_cache_follows_the_machine_and_the_home(files, monkeypatch):
    assert not files.load("name: x\nservers: {a: {local: elsewhere, known_hosts: ~/k}}").servers["a"].local
    monkeypatch.setattr(os, "uname", lambda: os.uname_result(("Linux", "elsewhere", "", "", "")))
    assert load(files.path).servers["a"].local
    monkeypatch.setenv("HOME", "/moved")
    assert load(files.path).servers["a"].known_hosts == "/moved/k"


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.write_bytes(b""),
        lambda path: path.write_bytes(path.read_bytes()[:-9]),
        lambda path: path.write_bytes(path.read_bytes().replace(b"good", b"evil")),
        lambda path: (path.unlink(), os.mkfifo(path)),
        lambda path: (path.unlink(), path.mkdir()),
        lambda path: (shutil.rmtree(path.parents[1]), path.parents[1].touch()),
    ],
)
def test_a_damaged_cache_is_only_slower(files, damage):
    good = files.load(GOOD)
    damage(kept(".cache"))
    assert load(files.path) == good


@pytest.mark.parametrize("fault", ["file's mode", "folder's mode", "owner"])
def test_a_copy_that_another_user_could_have_written_is_not_trusted(files, monkeypatch, fault):
    files.load(GOOD)
    assert has_last_good(files.path)
    if fault == "owner":
        monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    else:
        (kept(".yaml") if fault == "file's mode" else kept(".yaml").parent).chmod(0o770)
    assert not has_last_good(files.path)
