"""What a sender, or `alerts test`, is told of each alert."""

from dataclasses import dataclass
from typing import Any, Self

from killswitch.alerts.rules import Order, Ruling

_MOST_LISTED = 100


@dataclass(frozen=True, slots=True)
class Outcome:
    """`word` is halt, duplicate, resumed, dry_run, ignored or failed."""

    alert: str
    word: str
    order: Order | None = None
    detail: str = ""
    halt_id: str | None = None

    @classmethod
    def offline(cls, ruling: Ruling) -> Self:
        """What the rules alone say, with no memory of earlier firings."""
        if order := ruling.order or next(iter(ruling.trials), None):
            return cls(ruling.alert.name, "dry_run" if order.dry_run else "halt", order)
        return cls(ruling.alert.name, "ignored", detail=ruling.why_not)

    def to_dict(self) -> dict[str, Any]:
        """As the JSON shows it."""
        order = self.order
        return {
            "alert": self.alert,
            "outcome": self.word,
            "rule": order.rule if order else None,
            "level": int(order.level) if order else 0,
            "assets": list(order.assets) if order else [],
            "only": list(order.only) if order else [],
            "halt_id": self.halt_id,
            "detail": self.detail,
        }


@dataclass(frozen=True, slots=True)
class Receipt:
    """The answer to one delivery."""

    outcomes: tuple[Outcome, ...]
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
