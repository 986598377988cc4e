"""Which halt an alert asks for, and what its sender is told.

It is pure, so that `alerts test` and `serve` cannot disagree.
"""

from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, Self

from killswitch.alerts.senders import Alert
from killswitch.assets import normalise
from killswitch.inventory.sections.serve import AlertRule, Alerts
from killswitch.model import Level
from killswitch.text import printable

_LONGEST_ASSET = 100


@dataclass(frozen=True, slots=True)
class AlertHalt:
    """The halt that one rule asks for."""

    rule: str
    level: Level
    assets: tuple[str, ...]
    only: tuple[str, ...]
    dry_run: bool
    now: bool = False

    def __str__(self) -> str:
        limit = f" (only {', '.join(self.only)})" if self.only else ""
        return " ".join(("halt", self.level.word, *self.assets)) + " --now" * self.now + limit


@dataclass(frozen=True, slots=True)
class Decision:
    """What the rules make of one alert."""

    alert: Alert
    halt: AlertHalt | None = None
    trials: tuple[AlertHalt, ...] = ()
    """From `dry_run` rules. They hide no later rule, so trying one cannot switch off a real halt."""
    flaws: tuple[str, ...] = ()
    """Rules that fit but could not be followed."""

    @property
    def why_not(self) -> str:
        """Why nothing halts."""
        return self.alert.harmless or "; ".join(self.flaws) or "no rule fits it"


def judge(alerts: Alerts, source: str, alert: Alert) -> Decision:
    """Follow the first rule that fits and can be followed."""
    trials: list[AlertHalt] = []
    flaws: list[str] = []
    for number, rule in enumerate(() if alert.harmless else alerts.rules, 1):
        if not _fits(rule, source, alert):
            continue
        name = printable(rule.name or str(number))
        named = [value.strip() for value in alert.values(rule.asset_label)] if rule.asset_label else []
        assets = tuple(filter(_is_asset, named))
        if rule.asset_label and not assets:
            flaws.append(f"rule {name} fits, but the label {printable(rule.asset_label)} names no asset")
            continue
        halt = AlertHalt(name, rule.halt, rule.assets or assets, rule.only, rule.dry_run, rule.now)
        if not rule.dry_run:
            return Decision(alert, halt, tuple(trials), tuple(flaws))
        trials.append(halt)
    return Decision(alert, None, tuple(trials), tuple(flaws))


def _fits(rule: AlertRule, source: str, alert: Alert) -> bool:
    return (not rule.sources or source in rule.sources) and all(
        any(_like(pattern, value) for pattern in patterns for value in alert.values(label))
        for label, patterns in rule.match.items()
    )


def _like(pattern: str, value: str) -> bool:
    """Only `*` is special: titles are full of brackets."""
    return fnmatchcase(value, pattern.replace("[", "[[]").replace("?", "[?]"))


def _is_asset(text: str) -> bool:
    return bool(normalise(text)) and text.isprintable() and len(text) <= _LONGEST_ASSET


_MOST_LISTED = 100


@dataclass(frozen=True, slots=True)
class AlertOutcome:
    """`word` is halt, duplicate, resumed, dry_run, ignored or failed."""

    alert: str
    word: str
    halt: AlertHalt | None = None
    detail: str = ""
    halt_id: str | None = None

    @classmethod
    def offline(cls, decision: Decision) -> Self:
        """What the rules alone say, with no memory of earlier firings."""
        if halt := decision.halt or next(iter(decision.trials), None):
            return cls(decision.alert.name, "dry_run" if halt.dry_run else "halt", halt)
        return cls(decision.alert.name, "ignored", detail=decision.why_not)

    def to_dict(self) -> dict[str, Any]:
        """As the JSON shows it."""
        halt = self.halt
        return {
            "alert": self.alert,
            "outcome": self.word,
            "rule": halt.rule if halt else None,
            "level": int(halt.level) if halt else 0,
            "assets": list(halt.assets) if halt else [],
            "only": list(halt.only) if halt else [],
            "halt_id": self.halt_id,
            "detail": self.detail,
        }


@dataclass(frozen=True, slots=True)
class Receipt:
    """The answer to one delivery."""

    outcomes: tuple[AlertOutcome, ...]
    sound: bool
    """Every halt that it asks for has begun and is in the journal."""
    truncated: int = 0

    @property
    def status(self) -> int:
        """The HTTP status. Senders retry a 503, and nothing else here."""
        if not self.sound:
            return 503
        return 202 if any(outcome.word == "halt" for outcome in self.outcomes) else 200

    def to_dict(self) -> dict[str, Any]:
        """The body, with the alerts that did something first."""
        listed = sorted(self.outcomes, key=lambda outcome: outcome.word == "ignored")[:_MOST_LISTED]
        failure = next((outcome.detail for outcome in self.outcomes if outcome.word == "failed"), None)
        return {
            "error": None if self.sound else failure or "the halt is going ahead, but is not in the journal",
            "alerts": [outcome.to_dict() for outcome in listed],
            "truncated": self.truncated,
        }
