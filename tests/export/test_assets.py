"""The script's awk against killswitch.assets."""

import os
import shutil
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from killswitch.assets import overlap
from killswitch.export.calls import alphabet, lines
from killswitch.export.script import source
from killswitch.switch.requests import asset_names
from tests.fleet import require

AWKS = (["gawk"], ["mawk"], ["original-awk"], ["busybox", "awk"])
PIECES = [*"aAbB01**--/_ :.\\[%&\t\n\xa0ßẞ\u017fKkİéÉ\u03c3ςΣ😀", "ss", "-*", "*-", "e1", "BTC", "usd"]
NAMES = st.lists(st.sampled_from(PIECES), min_size=1, max_size=5).map("".join)
ANY = st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0"), min_size=1, max_size=4)
LEFT = """END {
    read_assets()
    for (i = 1; i <= TRADERS; i++) printf "%d", !(TRADER[i] in LEFT)
    print "", ASSETS + 0
}"""


def stopped(awk, halted, traded):
    """Whether the script would stop a daemon for each of `traded`, and how many assets it saw."""
    rows = [row for n, name in enumerate(traded) for row in (("trader", n), ("trades", name.casefold()))]
    program = "".join(source(f"{name}.awk") for name in ("text", "assets", "plan")) + LEFT
    flags, count = subprocess.run(
        [shutil.which(awk[0]), *awk[1:], program],
        input=lines([*alphabet(traded), *rows]).encode(),
        env={"LC_ALL": "C", "KX_LEVEL": "1", "KX_ASSETS": os.fsencode(halted)},
        stdout=subprocess.PIPE,
        check=True,
    ).stdout.split()
    return [flag == ord("1") for flag in flags], int(count)


def relatives(name):
    """Names that nearly match, because two random ones seldom do."""
    half = len(name) // 2
    plain = name.replace("*", "")
    return [
        *(
            name.upper(),
            name.swapcase(),
            f"{plain}:x",
            f" {plain}",
            name.replace("*", "x-y"),
            f"{name[:half]}*",
        ),
        *(
            f"{name[:half]}-*",
            f"*-{name[half:]}",
            f"{plain[:half]}--{plain[half:]}",
            name.replace("*", "")[1:] + "b",
        ),
    ]


@pytest.mark.parametrize("awk", AWKS, ids=lambda awk: awk[0])
def test_it_stops_exactly_the_daemons_that_the_command_would(awk):
    require(awk[0])

    @settings(max_examples=50)
    @given(st.lists(NAMES | ANY, min_size=1, max_size=2).map(",".join), st.lists(NAMES | ANY, max_size=12))
    def check(halted, others):
        names = asset_names(halted)
        traded = ["BTC-USD", *others, *(relative for name in names for relative in relatives(name))]
        expected = [any(overlap(name, other) for name in names) for other in traded]
        assert stopped(awk, halted, traded) == (expected, len(names))

    check()


def test_the_documented_spellings_meet_and_their_neighbours_do_not():
    traded = ["eth/usd", "ETHFI-USD", "BTC/USDT:USDT", "BTC-USD", "1e1", "STRASSE"]
    assert stopped(["awk"], "ETH-*,btc_usdt,10,straße", traded) == (
        [True, False, True, False, False, True],
        4,
    )
