"""A rewritten pattern means to every awk what the original means to `grep -E`."""

import os
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from killswitch.inventory import patterns
from tests.fleet import needs

AWKS = (["mawk"], ["gawk"], ["busybox", "awk"], ["original-awk"])
# As in the driver, the pattern is data from the environment and never part of the program.
PROGRAM = """
BEGIN { count = split(ENVIRON["PATTERNS"], pattern, "\\n") }
{ line[NR] = $0 }
END { for (p = 1; p <= count; p++) for (n = 1; n <= NR; n++) if (line[n] ~ pattern[p]) print p, n }
"""
SPECIAL = ".[]\\()*+?{}|^$"
LETTERS = 'ab1 _-/"&:=\t' + SPECIAL
CLASSES = ["[:alpha:]", "[:digit:]", "[:space:]", "[:punct:]", "[:alnum:]", "[:print:]", "[:cntrl:]"]


def run(argv, lines, **environment):
    text = "".join(f"{line}\n" for line in lines)
    environment = {"PATH": os.environ["PATH"], "LC_ALL": "C", **environment}
    done = subprocess.run(
        argv, input=text, env=environment, capture_output=True, encoding="utf-8", check=False
    )
    assert done.stderr == "", argv
    return done.stdout.split("\n")[:-1]


def by_awk(awk, sources, lines):
    found = {source: set() for source in sources}
    for pair in run([*awk, PROGRAM], lines, PATTERNS="\n".join(map(patterns.portable, sources))):
        pattern, line = map(int, pair.split())
        found[sources[pattern - 1]].add(lines[line - 1])
    return found


def bracket(random):
    members = random.choices([*CLASSES, *"ab1 ./*$|(", "a-c", "!-/", "0-9", "\\\\"], k=random.randint(1, 3))
    start, end = random.choice(["", "", "]"]), random.choice(["", "", "-", "^", "[", "^-"])
    return f"[{random.choice(['', '', '^'])}{start}{''.join(members)}{end}]"


def atom(random, depth):
    kind = random.randrange(8 if depth < 2 else 7)
    if kind == 7:
        return f"({'|'.join(branch(random, depth + 1) for _ in range(random.randint(1, 2)))})"
    if kind == 6:
        return bracket(random)
    letter = random.choice(LETTERS if kind else "ab")
    return (
        random.choice([".", r"\w", r"\s", r"\W", r"\S"]) if kind == 5 else "\\" * (letter in SPECIAL) + letter
    )


def branch(random, depth):
    repeats = [*[""] * 8, "*", "+", "?", "{2}", "{1,3}", "{2,}", "{0,2}"]
    body = "".join(atom(random, depth) + random.choice(repeats) for _ in range(random.randint(1, 3)))
    if depth:
        return body
    return random.choice(["", "^", "^", "(^| )", "(^a|^b)"]) + body + random.choice(["", "", "$", "( |$)"])


def accepted(source):
    try:
        return patterns.portable(source)
    except ValueError as error:
        refusal = str(error)
    assert "and is repeated" in refusal
    return None


@needs("mawk", "gawk", "busybox", "original-awk")
@settings(max_examples=20)
@given(st.randoms(use_true_random=True))
def test_four_awks_agree_with_grep(random):
    sources = ["|".join(branch(random, 0) for _ in range(random.choice([1, 1, 2]))) for _ in range(20)]
    sources = [source for source in sources if accepted(source)]
    lines = [*LETTERS, *(one * 3 for one in LETTERS)]
    lines += ["".join(random.choices(LETTERS + "aabb ", k=random.randint(2, 7))) for _ in range(300)]
    expected = {source: set(run(["grep", "-E", "-e", source], lines)) for source in sources}
    assert any(0 < len(found) < len(set(lines)) for found in expected.values())
    for awk in AWKS:
        found = by_awk(awk, sources, lines)
        assert [source for source in sources if found[source] != expected[source]] == [], awk


@needs("mawk", "gawk", "busybox", "original-awk")
@pytest.mark.parametrize("awk", AWKS, ids=lambda awk: awk[0])
def test_digits_and_wide_characters_match_in_every_awk(awk):
    lines = ["bot7", "bot77", "botd", "cafè", "caféé", "cafe"]
    expected = {
        r"^bot\d{2}$": {"bot77"},
        r"^bot\D": {"botd"},
        "^café{2}$": {"caféé"},
        "^caf[èe]$": {"cafè", "cafe"},
    }
    assert by_awk(awk, list(expected), lines) == expected


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("^bot(?!x)", "lookarounds"),
        ("(?i)bot", "flags"),
        (r"(b)\1", "backreference"),
        ("^bot.*?x", "lazy"),
        (r"\bbot", "not POSIX"),
        (r"^bot\n", "remove the backslash"),
        ("^bot\\", "ends in a backslash"),
        (r"^bot[\w]", "inside brackets"),
        ("^bot[:digit:]", "two pairs"),
        ("^bot[[:digits:]]", "not a class"),
        ("^bot[[.a.]]", "not portable"),
        ("^bot[z-a]", "rising"),
        ("^bot[a-c-e]", "move it to the end"),
        ("^bot[^é]", "ASCII"),
        ("^bot[", "never closed"),
        ("^(bot", "never closed"),
        ("^bot)", "closes no group"),
        ("*bot*", "nothing to repeat"),
        ("^bot{x}", "nothing to repeat"),
        ("^bot{3,2}", "out of order"),
        ("^bot|", "is empty"),
        ("^bot(a*)*", "is repeated"),
        (r"^(\.*[ab]{1,3}\.*)+$", "without end"),
        ("^bot(-(a+)?)*", "without end"),
        ("^bot$+", "cannot be repeated"),
        ("^/srv/${APP}", "nothing to repeat"),
        ("^/srv/$APP", "only last"),
        ("^bot\n", "line break"),
        ("((b{99}){99}){99}", "shorten"),
        ("(" * 99 + "b" + ")" * 99, "nest"),
        ("(bot)?", "names no program"),
        ("^bot|x*", "names no program"),
        (".", "nearly every process"),
        ("^/.+", "nearly every process"),
        ("[a-z]+", "nearly every process"),
    ],
)
def test_a_pattern_that_could_mislead_is_refused(source, cause):
    with pytest.raises(ValueError, match=cause):
        patterns.vet(source)


@given(st.text(LETTERS + ",2", max_size=10))
def test_any_text_is_a_pattern_or_is_refused_with_a_remedy(source):
    try:
        outcome = patterns.vet(source) == source
    except ValueError as error:
        outcome = "; " in str(error)
    assert outcome
