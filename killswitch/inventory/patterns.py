"""`match` patterns: POSIX extended regular expressions, rewritten so that every awk reads them alike.

An awk that misreads a pattern finds no process, and that reads as "already stopped". So the rewrite
holds only literals, `.`, plain brackets, `* + ?`, groups, `|` and anchors, all on one line.
"""

import re
from collections.abc import Callable
from functools import lru_cache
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


LONGEST = 4000
DEEPEST = 20

_REPEAT = re.compile(r"[*+?]|\{(?:([0-9]{1,9})|([0-9]{0,9}),([0-9]{0,9}))\}")
_BOUNDS = {"*": (0, None), "+": (1, None), "?": (0, 1)}
_UNRELATED = ("/sbin/init", "sshd: ops@pts/0", "-bash", "/usr/sbin/cron -f", "/lib/systemd/systemd-journald")

Advance = Callable[[str, set[int]], set[int]]
"""From the positions in a line at which a piece may begin, those at which it may end."""


class _CharacterSet(NamedTuple):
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
            return f"({'|'.join([_CharacterSet(narrow).portable(), *wide] if narrow else wide)})"
        if len(narrow) > 1 or self.negated:
            return f"[{'^' * self.negated}{_listed(narrow)}]"
        (only,) = narrow
        return "\\" + only if only in "\\^" else f"[{only}]" if only in ".[]$()|*+?{}" else only


def _escape(rest: str) -> tuple[_CharacterSet, str]:
    """What the text after a backslash begins with, and what is left of it."""
    letter = rest[:1]
    if letter.lower() in _SHORTHANDS and letter.isascii():
        return _CharacterSet(_spanned(_SHORTHANDS[letter.lower()]), letter.isupper()), rest[1:]
    if not letter:
        raise ValueError(r"the pattern ends in a backslash; write \\ for the character")
    if letter.isdigit():
        raise ValueError(rf"\{letter} is a backreference, which POSIX patterns lack; write the text out")
    if letter in "bB<>":
        raise ValueError(rf"\{letter} is not POSIX; write (^| ) before a word, or ( |$) after it")
    if letter.isalpha() or letter in "`'":
        raise ValueError(rf"\{letter} means different things to different programs; remove the backslash")
    return _CharacterSet(frozenset(letter)), rest[1:]


def _bracket(rest: str) -> tuple[_CharacterSet, str]:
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
    return _CharacterSet(members, negated), rest[at + 1 :]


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


class _Piece(NamedTuple):
    text: str
    advance: Advance
    marks: frozenset[str] = frozenset()
    """Which of ^, $ and * (for any endless repeat) it holds anywhere."""

    def finds(self, line: str, first: int = 0) -> bool:
        return bool(self.advance(line, set(range(first, len(line) + 1))))


class _Pattern(NamedTuple):
    piece: _Piece
    anchored: bool


def portable(pattern: str) -> str:
    """The pattern for awk's `~`, or ValueError("the cause; the remedy")."""
    return _parse(pattern).piece.text


def finds(pattern: str, line: str) -> bool:
    """Whether a halt would take this command line for a match."""
    return _parse(pattern).piece.finds(line)


def anchored(pattern: str) -> bool:
    """Whether it matches only from the start of a command line."""
    return _parse(pattern).anchored


@lru_cache(maxsize=4096)
def vet(pattern: str) -> str:
    """The pattern itself, unless it is no extended regular expression or would stop everything."""
    piece = _parse(pattern).piece
    if piece.finds(""):
        raise ValueError("the pattern matches an empty line, so it names no program; write it like ^/srv/bot")
    if sum(map(piece.finds, _UNRELATED)) > len(_UNRELATED) // 2:
        raise ValueError("the pattern matches nearly every process; name the program, as in ^/srv/bot")
    return pattern


@lru_cache(maxsize=4096)
def _parse(pattern: str) -> _Pattern:
    if "\n" in pattern or "\r" in pattern:
        raise ValueError("the pattern holds a line break; write it on one line")
    parser = _Parser(_bounded(pattern))
    branches = parser.branches(0)
    if parser.rest:
        raise ValueError(r"a ) closes no group; write \) for the character")
    return _Pattern(_either(branches), all(re.match(r"\(*\^(?!\(*\.[*+])", one.text) for one in branches))


class _Parser:
    def __init__(self, pattern: str) -> None:
        self.rest = pattern

    def take(self, text: str) -> bool:
        found = self.rest.startswith(text)
        self.rest = self.rest.removeprefix(text)
        return found

    def branches(self, depth: int) -> list[_Piece]:
        if depth > DEEPEST:
            raise ValueError(f"groups nest more than {DEEPEST} deep; write a simpler pattern")
        found = [self.branch(depth)]
        while self.take("|"):
            found.append(self.branch(depth))
        return found

    def branch(self, depth: int) -> _Piece:
        pieces = []
        while self.rest and self.rest[0] not in "|)":
            pieces.append(self.repeated(self.atom(depth)))
        if not pieces:
            raise ValueError(
                r"a group or a side of | is empty; write (x)? for an optional part, \| for a bar"
            )
        if any("^" in one.marks for one in pieces[1:]) or any("$" in one.marks for one in pieces[:-1]):
            raise ValueError(r"^ can only come first and $ only last; write \^ or \$ for the character")
        return _chain(pieces)

    def atom(self, depth: int) -> _Piece:
        first, self.rest = self.rest[0], self.rest[1:]
        if first == "(":
            return self.group(depth)
        if first in "*+?{":
            raise ValueError(
                rf"{first} has nothing to repeat; write .* for any text, \{first} for the character"
            )
        if first in "^$":
            return _Piece(first, lambda line, at: at & {0 if first == "^" else len(line)}, frozenset(first))
        if first == ".":
            return _Piece(".", lambda line, at: {one + 1 for one in at if one < len(line)})
        if first in "[\\":
            chosen, self.rest = (_bracket if first == "[" else _escape)(self.rest)
            return _one_of(chosen)
        return _one_of(_CharacterSet(frozenset(first)))

    def group(self, depth: int) -> _Piece:
        if self.take("?"):
            raise ValueError("(?...) is Perl's, and POSIX has no lookarounds or flags; use a plain group")
        inner = _either(self.branches(depth + 1))
        if not self.take(")"):
            raise ValueError(r"a ( is never closed; close it, or write \( for the character")
        return inner._replace(text=f"({inner.text})")

    def repeated(self, piece: _Piece) -> _Piece:
        if not (found := _REPEAT.match(self.rest)):
            return piece
        self.rest = self.rest[found.end() :]
        if _REPEAT.match(self.rest):
            raise ValueError(
                f"POSIX has no lazy or doubled repeats; remove the {self.rest[0]} after {found[0]}"
            )
        if piece.marks - {"*"}:
            raise ValueError(f"^ and $ cannot be repeated or optional; move them out from under {found[0]}")
        most = found[1] or found[3]
        bounds = _BOUNDS.get(found[0]) or (int(found[1] or found[2] or 0), int(most) if most else None)
        return _repeat(piece, *bounds)


def _one_of(chosen: _CharacterSet) -> _Piece:
    return _Piece(
        chosen.portable(), lambda line, at: {i + 1 for i in at if i < len(line) and chosen.has(line[i])}
    )


def _chain(pieces: list[_Piece]) -> _Piece:
    def advance(line: str, at: set[int]) -> set[int]:
        for piece in pieces:
            at = at and piece.advance(line, at)
        return at

    text = _bounded("".join(piece.text for piece in pieces))
    return _Piece(text, advance, frozenset().union(*(piece.marks for piece in pieces)))


def _either(pieces: list[_Piece]) -> _Piece:
    return _Piece(
        _bounded("|".join(piece.text for piece in pieces)),
        lambda line, at: set().union(*(piece.advance(line, at) for piece in pieces)),
        frozenset().union(*(piece.marks for piece in pieces)),
    )


def _repeat(piece: _Piece, least: int, most: int | None) -> _Piece:
    if max(least, most or 0) > 255 or (most is not None and most < max(least, 1)):
        raise ValueError(
            "the bounds of a repeat are out of order or range; write {n,m} with n <= m, m in 1..255"
        )
    if most != 1 and piece.finds(""):
        # mawk backtracks, and can take for ever over this.
        raise ValueError(f"{piece.text} can be empty and is repeated; remove the inner * or ?")
    if most is None:
        if "*" in piece.marks:
            # mawk 1.3.4 loses its place in a loop within a loop, and misses lines that match.
            raise ValueError(
                f"{piece.text} holds * or + and is repeated without end; bound one, as in {{0,9}}"
            )
        endless = _Piece(piece.text + "*", lambda line, at: _closure(piece, line, at), frozenset("*"))
        whole = _chain([piece] * least + [endless])
        return whole._replace(text=piece.text * least + "+") if least else whole
    # Nested, not x?x?x?, which a backtracking awk tries in every combination.
    optional = _Piece(piece.text + "?", lambda line, at: at | piece.advance(line, at), piece.marks)
    spare = most - least
    whole = _chain([piece] * least + [optional] * spare)
    nested = f"({piece.text}" * (spare - 1) + optional.text + ")?" * (spare - 1) if spare else ""
    return whole._replace(text=_bounded(piece.text * least + nested))


def _closure(piece: _Piece, line: str, at: set[int]) -> set[int]:
    reached, fresh = set(at), at
    while fresh := piece.advance(line, fresh) - reached:
        reached |= fresh
    return reached


def _bounded(text: str) -> str:
    if len(text) > LONGEST:
        raise ValueError(f"the pattern is over {LONGEST} characters with its repeats written out; shorten it")
    return text
