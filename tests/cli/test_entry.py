"""The entry point repeats a few decisions of click and of the inventory, which must not drift apart."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from killswitch.cli import halt
from killswitch.cli.app import root
from killswitch.cli.entry import plain_halt
from killswitch.cli.invocation import Invocation
from killswitch.inventory import find

_PIECES = [
    piece.split("|")
    for piece in [
        "--reason|why",
        "--reason=a=b",
        "--reason|--json",
        "--reason=",
        "--reason",
        "--rea|x",
        "--only|a",
        "--only=b",
        "--confirm|X",
        "-i|one",
        "--inventory=two",
        "-ione",
        "--json",
        "--wait",
        "--wait=1",
        "--dry-run",
        "--last-good",
        "--help",
        "--",
        "BTC",
        "-",
    ]
]
_SOME = st.lists(st.sampled_from(_PIECES), max_size=3).map(lambda pieces: [w for p in pieces for w in p])


@pytest.fixture
def home(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("one", "two", "killswitch.yaml"):
        (tmp_path / name).touch()
    return tmp_path


def test_whatever_the_entry_point_reads_click_reads_alike(home, monkeypatch):
    run, seen, read = Invocation(), {}, []
    monkeypatch.setattr(halt.halt, "callback", lambda **parsed: seen.update(parsed))

    @settings(max_examples=400)
    @given(_SOME.map(lambda words: words[:2]) | st.just([]), _SOME, _SOME)
    def compare(before, between, after):
        arguments = [*before, "halt", *between, "asset", *after]
        if not (plain := plain_halt(arguments)):
            return
        read.append(arguments)
        (path, keywords), run.inventory_path = plain, None
        root.main(arguments, "killswitch", standalone_mode=False, obj=run)
        assert path == str(find(run.inventory_path)[0])
        assert seen == {
            "word": keywords["level"],
            "assets": tuple(keywords["assets"]),
            "only": tuple(keywords["only"]),
            "reason": keywords["reason"],
            "confirm": keywords["confirmation"],
            "wait": keywords["wait"],
            "now": keywords["now"],
            "dry_run": False,
            "last_good": False,
        }

    compare()
    assert len(read) > 20


def test_it_finds_the_inventory_that_the_command_would(home, monkeypatch):
    (home / ".config/killswitch").mkdir(parents=True)
    for name in ("killswitch.yaml", ".config/killswitch/killswitch.yaml"):
        (home / name).touch()
        assert plain_halt(["halt", "2"])[0] == str(find()[0]) == str(home / name)
    monkeypatch.setenv("KILLSWITCH_INVENTORY", "missing.yaml")
    assert plain_halt(["halt", "2"]) is None
    assert plain_halt(["halt", "2", "-i", "~/killswitch.yaml"])[0] == f"{home}/killswitch.yaml"
