"""YAML text to nodes, from the parser's events: no tag runs, and no alias is ever copied."""

import re
from collections.abc import Iterator
from typing import Any

import yaml

from killswitch.inventory import limits
from killswitch.inventory.decoding import UNDECODED
from killswitch.inventory.errors import quoted
from killswitch.inventory.limits import Refused
from killswitch.inventory.nodes import Items, Node, Pairs, Text, fold, line_of

Fault = tuple[int, str]

_HARMLESS_TAGS = {
    None,
    "!",
    *(f"tag:yaml.org,2002:{tag}" for tag in ("str", "int", "float", "bool", "map", "seq")),
}
_CURLY = re.compile("[\u201c\u201d\u201e\u2018\u00ab\u00bb]|^\u2019")
_INVISIBLE = re.compile("[\u00a0\u00ad\u2000-\u200b\u200e\u200f\u202a-\u202f\u2060\u3000\ufeff]")
_FORBIDDEN = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u2028\u2029\ufffe\uffff]")
_RETYPE_QUOTES = (
    "curly quotes are not quotes to YAML or a shell; retype them straight, or quote the whole value"
)
_REMEDIES = (
    (r"^[ ]*\t", "a tab indents this line, which YAML forbids; use spaces"),
    (_CURLY.pattern, _RETYPE_QUOTES),
    (_INVISIBLE.pattern, "the line holds a non-breaking or invisible space; retype it"),
    (r"^```", "this is a Markdown fence; remove it, and the one at the end"),
    (r"^ *\w+:[^\s:]+$", "the colon has no space after it; add one"),
    (r"^(<{7}|={7}|>{7})", "this is a merge conflict's marker; finish the merge"),
)


def parse(text: str) -> tuple[Node, list[Fault]]:
    """The file's one document, and the faults that did not stop the reading. Raises Refused."""
    if found := _FORBIDDEN.search(text):
        line = text.count("\n", 0, found.start()) + 1
        raise Refused(line, f"YAML forbids the control character {quoted(found[0])}; remove it")
    builder = _Builder(yaml.parse(text, Loader=getattr(yaml, "CSafeLoader", yaml.SafeLoader)))
    try:
        return builder.document(), builder.faults
    except yaml.MarkedYAMLError as error:
        raise _explain(error, text.split("\n")) from None


def _explain(error: yaml.MarkedYAMLError, lines: list[str]) -> Refused:
    """The parser's complaint with a remedy, and without the line itself, which may hold a secret."""
    marks = [min(mark.line, len(lines) - 1) for mark in (error.problem_mark, error.context_mark) if mark] or [
        0
    ]
    if "nesting" in str(error.problem):  # libyaml looks ahead, and can reach its own limit first.
        return Refused(marks[0] + 1, limits.TOO_DEEP)
    # A key that lacks its colon and space is only noticed on the next line that has them.
    above = [at for at in range(marks[0]) if lines[at].strip() and not lines[at].lstrip().startswith("#")][
        -1:
    ]
    for at in marks + above:
        for symptom, message in _REMEDIES:
            if re.search(symptom, lines[at]):
                return Refused(at + 1, message)
    begun = f" in what begins on line {marks[-1] + 1}" if marks[-1] != marks[0] else ""
    remedy = "check the indentation, and put 'single quotes' around a value with : # , [ ] { } * or \\"
    return Refused(marks[0] + 1, f"this is not valid YAML ({error.problem}{begun}); {remedy}")


class _Builder:
    def __init__(self, events: Iterator[Any]) -> None:
        self.events = events
        self.faults: list[Fault] = []
        self.anchors: dict[str, tuple[Node, int, int]] = {}
        self.size = 0
        self.deepest = 0

    def document(self) -> Node:
        starts = (event for event in self.events if isinstance(event, yaml.DocumentStartEvent))
        found: Node | None = None
        for _ in starts:
            node = self.node(next(self.events), 0)
            if isinstance(node, Text) and node.null:
                continue
            if found is not None:
                raise Refused(node.line, "a second YAML document begins here; remove the --- above it")
            found = node
        if found is None:
            raise Refused(0, "the file is empty; restore it, or write one with `killswitch init`")
        return found

    def node(self, event: Any, depth: int, key: str = "") -> Node:
        line = event.start_mark.line + 1
        if isinstance(event, yaml.AliasEvent):
            return self.alias(str(event.anchor), line, depth)
        if event.tag not in _HARMLESS_TAGS:
            self.faults.append(
                (line, f"the tag {quoted(event.tag)} means nothing here; remove it, or add quotes")
            )
        size, deepest, self.deepest = self.size, self.deepest, depth
        node: Node
        if isinstance(event, yaml.ScalarEvent):
            node = self.text(event, line)
            self.grow(len(node) + 1, depth, line)
        else:
            self.grow(1, depth + 1, line)
            is_list = isinstance(event, yaml.SequenceStartEvent)
            node = self.items(depth + 1) if is_list else self.pairs(depth + 1, key)
        node.line = line
        if event.anchor:
            self.anchors[event.anchor] = (node, self.size - size, self.deepest - depth)
        self.deepest = max(deepest, self.deepest)
        return node

    def alias(self, name: str, line: int, depth: int) -> Node:
        if name not in self.anchors:
            raise Refused(line, f"no anchor &{name} is complete above; define it first, or quote a leading *")
        node, size, height = self.anchors[name]
        self.grow(size, depth + height, line)
        return node

    def grow(self, size: int, depth: int, line: int) -> None:
        self.size += size
        self.deepest = max(self.deepest, depth)
        if self.size > limits.BYTES or depth > limits.DEPTH:
            raise Refused(line, limits.TOO_DEEP if depth > limits.DEPTH else limits.TOO_LARGE)

    def text(self, event: Any, line: int) -> Text:
        text = Text(event.value)
        if event.style or event.tag in ("!", "tag:yaml.org,2002:str"):
            text.plain = False
        if fault := _misread(text, wraps=event.end_mark.line + 1 > line):
            self.faults.append((line, fault))
        return text

    def items(self, depth: int) -> Items:
        items = Items()
        while not isinstance(event := next(self.events), yaml.SequenceEndEvent):
            items.append(self.node(event, depth))
        return items

    def pairs(self, depth: int, under: str) -> Pairs:
        pairs, lines = Pairs(), dict[str, int]()
        while not isinstance(event := next(self.events), yaml.MappingEndEvent):
            key = self.node(event, depth)
            if not isinstance(key, Text):
                raise Refused(
                    key.line, "a list or a mapping stands where a key belongs; put quotes around it"
                )
            value = self.node(next(self.events), depth, key)
            if key in pairs:
                self.faults.append((key.line, repeated(key, lines[key])))
                continue
            pairs[key], lines[key] = value, key.line
            if len(pairs) > limits.SERVERS and depth == 2 and fold(under) == "servers":
                raise Refused(key.line, limits.TOO_MANY_SERVERS)
        if "<<" in pairs:
            self.merge(pairs, lines["<<"])
        return pairs

    def merge(self, pairs: Pairs, line: int) -> None:
        given = pairs.pop("<<")
        own = set(pairs)
        for source in given if isinstance(given, Items) else [given]:
            if not isinstance(source, Pairs):
                self.faults.append((line, "<< merges only mappings; write <<: *anchor or <<: [*one, *two]"))
                continue
            for key, value in source.items():
                pairs.setdefault(key, value)
        pairs.merged = frozenset(pairs.keys() - own)


def repeated(key: str, first: int) -> str:
    """The message for a key that its mapping already has."""
    return f"{quoted(key)} is given twice, on lines {first} and {line_of(key)}; remove or rename one"


def _misread(text: Text, wraps: bool) -> str:
    """Why this scalar is not what its author sees, if it is not."""
    if "\0" in text:
        return "the value holds a NUL, which no command or path can; remove it"
    if text.plain and wraps and " - " in text:
        return "these lines read as one value; line up their dashes, or put quotes around the value"
    if text.isascii():
        return ""
    if re.search(f"[{UNDECODED}\ud800-\udfff]", text):
        return "the value is not UTF-8; retype it, and save the file as UTF-8"
    if text.plain and _CURLY.search(text):
        return _RETYPE_QUOTES
    if text.plain and (found := _INVISIBLE.search(text)):
        return f"the line holds the invisible character U+{ord(found[0]):04X}; retype it"
    return ""
