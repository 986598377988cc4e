"""The lines of `status` that say how ready the next halt is: whether it is armed, and when it was drilled."""

from collections.abc import Mapping
from typing import Any

from killswitch.report.folding import names
from killswitch.report.lines import Line, Tone
from killswitch.text import count

_UNARMED = {
    "absent": Line("Not armed: no `serve` runs here"),
    "silent": Line("Not armed: `serve` does not answer", Tone.WARN),
    "different": Line("Not armed: `serve` holds another version of the inventory", Tone.WARN),
}
_UNITS = (("day", 86400), ("hour", 3600), ("minute", 60))


def readiness_lines(document: Mapping[str, Any]) -> list[Line]:
    """From the `serve` and `last_drill` keys of `status --json`."""
    drill = document["last_drill"]
    drilled = f"Last drill passed {_ago(drill['age'])}" if drill else "No drill has passed here"
    return [_armed(document["serve"]), Line(drilled)]


def _armed(serve: Mapping[str, Any]) -> Line:
    if serve["state"] in _UNARMED:
        return _UNARMED[serve["state"]]
    tally = f"{serve['servers_armed']} of {count(serve['servers'], 'server')}"
    if not serve["unarmed"]:
        return Line(f"Armed: {tally}")
    return Line(f"Armed: only {tally}, not {names(serve['unarmed'], limit=6)}", Tone.WARN)


def _ago(age: float) -> str:
    return next((f"{count(int(age // size), unit)} ago" for unit, size in _UNITS if age >= size), "just now")
