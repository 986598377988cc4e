"""The fast path repeats a few decisions of the ordinary one, which must not drift apart."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from killswitch.cli import _app, _fast, halt
from killswitch.inventory import loading
from killswitch.report.lines import plain
from killswitch.report.status import readiness_lines

_PIECES = [
    *(
        ["--reason", "why"],
        ["--reason=a=b"],
        ["--reason", "--json"],
        ["--reason="],
        ["--reason"],
        ["--rea", "x"],
    ),
    *(
        ["--only", "a"],
        ["--only=b"],
        ["--confirm", "SHUTDOWN X"],
        ["-i", "one"],
        ["--inventory=two"],
        ["-ione"],
    ),
    *(
        ["--json"],
        ["--wait"],
        ["--wait=1"],
        ["--dry-run"],
        ["--last-good"],
        ["--help"],
        ["--"],
        ["BTC"],
        ["-"],
    ),
]
_SOME = st.lists(st.sampled_from(_PIECES), max_size=3).map(lambda pieces: [w for p in pieces for w in p])


@settings(max_examples=400)
@given(_SOME.map(lambda words: words[:2]) | st.just([]), _SOME, _SOME)
def test_whatever_the_fast_path_reads_the_ordinary_parser_reads_alike(before, between, after):
    arguments = [*before, "halt", *between, "asset", *after]
    words, options = _fast._parse(arguments)
    if words[:1] != ["halt"] or len(words) < 2:
        return
    order, seen = _fast._order(words, options), {}
    run = _app.Invocation.__new__(_app.Invocation)
    run.json, run.inventory_path = False, None
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(halt.halt, "callback", lambda **parsed: seen.update(parsed))
        _app._root.main(arguments, "killswitch", standalone_mode=False, obj=run)
    assert (run.json, run.inventory_path) == ("--json" in options, options.get("-i", [None])[0])
    assert seen == {
        "word": order["level"],
        "assets": tuple(order["assets"]),
        "only": tuple(order["only"]),
        "reason": order["reason"],
        "confirm": order["confirmation"],
        "wait": order["wait"],
        "dry_run": False,
        "last_good": False,
    }


def test_it_finds_the_inventory_that_the_ordinary_path_would(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / ".config/killswitch").mkdir(parents=True)
    for name in ("killswitch.yaml", ".config/killswitch/killswitch.yaml"):
        (tmp_path / name).touch()
        assert loading._absolute(_fast._inventory(None)) == loading.find()[0] == tmp_path / name
    monkeypatch.setenv(loading.VARIABLE, "missing.yaml")
    assert (_fast._inventory(None), _fast._inventory("~/killswitch.yaml")) == (
        None,
        f"{tmp_path}/killswitch.yaml",
    )


@pytest.mark.parametrize(("age", "words"), [(5, "just now"), (3700, "1 hour ago"), (3 * 86400, "3 days ago")])
def test_status_gives_the_age_of_the_last_drill_in_round_figures(age, words):
    lines = readiness_lines({"serve": {"state": "silent"}, "last_drill": {"age": age}})
    assert plain(lines).splitlines() == ["Not armed: `serve` does not answer", f"Last drill passed {words}"]
