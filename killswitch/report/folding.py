"""Equal results from many servers, said once."""

import re
from collections.abc import Iterable, Iterator, Sized
from typing import NamedTuple

from killswitch.report.lines import Line, Tone
from killswitch.text import fold, printable

_EXAMPLES = 3
_FIGURES = re.compile(r"[0-9]+")
_SERVER = "\0"


class Finding(NamedTuple):
    """Something to say about one target. `server` is None for the controller's own."""

    label: str
    tone: Tone
    server: str | None
    target: str
    detail: str = ""


def names(items: Iterable[str], limit: int | None = None) -> str:
    """`ny12, ld[07-08]`. Past `limit` ranges, the rest are counted."""
    distinct = list(dict.fromkeys(items))
    ranges = fold(distinct)
    if limit is None or len(ranges) <= limit:
        return ", ".join(ranges)
    ranges = fold(distinct[:limit])
    return f"{', '.join(ranges)} and {len(distinct) - limit} more"


def folded(findings: Iterable[Finding]) -> list[Line]:
    """A heading for each set of servers whose targets fared alike, with the detail beneath it."""
    targets: dict[Finding, list[str]] = {}
    for finding in findings:
        targets.setdefault(finding._replace(target=""), []).append(finding.target)
    groups: dict[tuple[object, ...], list[Finding]] = {}
    for finding, found in targets.items():
        merged = finding._replace(target=names(sorted(filter(None, found))))
        shape = _FIGURES.sub("0", _anonymous(merged))  # Pids, ports and addresses differ by server.
        key = (merged.label, merged.target, shape, merged.server is None)
        groups.setdefault(key, []).append(merged)
    return [line for group in groups.values() for line in _group_lines(group)]


def abridged(texts: Iterable[str]) -> Iterator[str]:
    """Each text once, and of many that differ only in their figures, the first few."""
    alike: dict[str, list[str]] = {}
    for text in dict.fromkeys(texts):
        alike.setdefault(_FIGURES.sub("0", text), []).append(text)
    for group in alike.values():
        yield from group[:_EXAMPLES]
        if len(group) > _EXAMPLES:
            yield _more(group)


def _more(group: Sized) -> str:
    return f"and {len(group) - _EXAMPLES} more like these (see --json)"


def _anonymous(finding: Finding) -> str:
    """The detail without its own server's name."""
    detail = printable(finding.detail)
    if not finding.server or finding.server not in detail:
        return detail
    return re.sub(rf"(?<![\w/.-]){re.escape(finding.server)}(?![\w/-])", _SERVER, detail)


def _group_lines(group: list[Finding]) -> Iterator[Line]:
    first = group[0]
    servers = names(finding.server for finding in group if finding.server)
    heading = " ".join(filter(None, (first.label, servers, first.target)))
    yield Line(heading, first.tone)
    shapes = {_anonymous(finding) for finding in group}
    if len(shapes) == 1:
        if first.detail:
            yield Line("  " + shapes.pop().replace(_SERVER, "SERVER" if "," in servers else servers))
        return
    for finding in group[:_EXAMPLES]:
        yield Line(f"  {finding.server or 'controller'}: {printable(finding.detail)}")
    if len(group) > _EXAMPLES:
        yield Line(f"  {_more(group)}")
