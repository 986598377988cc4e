"""The parts of a pattern that stand for one character: literals, escapes and [brackets]."""

import re
from typing import NamedTuple

_CLASSES = {
    "alnum": "09AZaz",
    "alpha": "AZaz",
    "blank": "  \t\t",
    "cntrl": "\x01\t\x0b\x1f\x7f\x7f",
    "digit": "09",
    "graph": "!~",
    "lower": "az",
    "print": " ~",
    "punct": "!/:@[`{~",
    "space": "  \t\t",
    "upper": "AZ",
    "xdigit": "09AFaf",
}
"""Each class as pairs of a first and a last character. None holds a newline."""
_SHORTHANDS = {"d": _CLASSES["digit"], "s": _CLASSES["space"], "w": _CLASSES["alnum"] + "__"}
_MEMBER = re.compile(r"\[:(?P<name>\w*):\]|(?P<first>\\\\|.)(?:-(?P<last>[^\]]))?")
_RUNS = ("0123456789", "ABCDEFGHIJKLMNOPQRSTUVWXYZ", "abcdefghijklmnopqrstuvwxyz")


class Choice(NamedTuple):
    """Any one of `members`, or if `negated` any other character."""

    members: frozenset[str]
    negated: bool = False

    def has(self, character: str) -> bool:
        return (character in self.members) != self.negated

    def portable(self) -> str:
        """One atom, which a `*` can follow."""
        # An awk that reads bytes would split a wide character inside brackets or before a `*`.
        wide = sorted(member for member in self.members if not member.isascii())
        narrow = self.members.difference(wide)
        if wide and self.negated:
            raise ValueError(f"not every awk can exclude {wide[0]}; keep [^...] to ASCII characters")
        if wide:
            return f"({'|'.join([Choice(narrow).portable(), *wide] if narrow else wide)})"
        if len(narrow) > 1 or self.negated:
            return f"[{'^' * self.negated}{_listed(narrow)}]"
        (only,) = narrow
        return "\\" + only if only in "\\^" else f"[{only}]" if only in ".[]$()|*+?{}" else only


def escape(rest: str) -> tuple[Choice, str]:
    """What the text after a backslash begins with, and what is left of it."""
    letter = rest[:1]
    if letter.lower() in _SHORTHANDS and letter.isascii():
        return Choice(_spanned(_SHORTHANDS[letter.lower()]), letter.isupper()), rest[1:]
    if not letter:
        raise ValueError(r"the pattern ends in a backslash; write \\ for the character")
    if letter.isdigit():
        raise ValueError(rf"\{letter} is a backreference, which POSIX patterns lack; write the text out")
    if letter in "bB<>":
        raise ValueError(rf"\{letter} is not POSIX; write (^| ) before a word, or ( |$) after it")
    if letter.isalpha() or letter in "`'":
        raise ValueError(rf"\{letter} means different things to different programs; remove the backslash")
    return Choice(frozenset(letter)), rest[1:]


def bracket(rest: str) -> tuple[Choice, str]:
    """What the text after a `[` begins with, and what is left of it."""
    if found := re.match(r"\^?:(\w+):\]", rest):
        raise ValueError(f"a class needs two pairs of brackets; write [[:{found[1]}:]]")
    negated = rest.startswith("^")
    at, members = int(negated), frozenset[str]()
    while not (members and rest.startswith("]", at)):
        if not (found := _MEMBER.match(rest, at)):
            raise ValueError(r"a [ is never closed; close it, or write \[ for the character")
        if found["name"] is None and re.match(r"(.-)?\[[.=:]", rest[at:]):
            raise ValueError("[. [= and [: inside brackets are not portable; list the characters")
        if found["first"] == "-" and members and not rest.startswith("]", found.end()):
            raise ValueError("a - inside brackets is neither a range nor last; move it to the end")
        at, members = found.end(), members | _members(found)
    return Choice(members, negated), rest[at + 1 :]


def _members(found: re.Match[str]) -> frozenset[str]:
    if (name := found["name"]) is not None:
        if name not in _CLASSES:
            raise ValueError(f"[:{name}:] is not a class; use one of: {', '.join(_CLASSES)}")
        return _spanned(_CLASSES[name])
    if "\\" in (found["first"], found["last"]):
        raise ValueError(
            r"programs disagree on \ inside brackets; list the characters plainly, as in [0-9a-z._-]"
        )
    first = found["first"][0]
    last = found["last"] or first
    if first != last and not (" " <= first < last <= "~"):
        raise ValueError(f"{first}-{last} is not a rising ASCII range; put a plain - last in the brackets")
    return _spanned(first + last)


def _spanned(pairs: str) -> frozenset[str]:
    spans = zip(pairs[::2], pairs[1::2], strict=True)
    return frozenset(chr(code) for first, last in spans for code in range(ord(first), ord(last) + 1))


def _listed(members: frozenset[str]) -> str:
    """The inside of brackets, in an order in which no member reads as syntax."""
    if members == {"^", "-"}:
        return "-^"
    plain = "".join(sorted(members.difference("][\\^-")))
    for run in _RUNS:
        plain = plain.replace(run, f"{run[0]}-{run[-1]}")
    # Some awks read `\\` as one backslash and some as two, which is the same set.
    ordered = (("]", "]"), ("", plain), ("\\", "\\\\"), ("[", "["), ("^", "^"), ("-", "-"))
    return "".join(text for member, text in ordered if not member or member in members)
