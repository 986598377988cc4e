"""Which halt an alert asks for. Pure, so that `alerts test` and `serve` cannot disagree."""

from dataclasses import dataclass
from fnmatch import fnmatchcase

from killswitch.alerts.payloads import Alert
from killswitch.assets import normalise
from killswitch.inventory.sections.serve import AlertRule, Alerts
from killswitch.model import Level
from killswitch.text import printable

_LONGEST_ASSET = 100


@dataclass(frozen=True, slots=True)
class Order:
    """The halt that one rule asks for."""

    rule: str
    level: Level
    assets: tuple[str, ...]
    only: tuple[str, ...]
    dry_run: bool

    def __str__(self) -> str:
        limit = f" (only {', '.join(self.only)})" if self.only else ""
        return " ".join(("halt", self.level.word, *self.assets)) + limit


@dataclass(frozen=True, slots=True)
class Ruling:
    """What the rules make of one alert."""

    alert: Alert
    order: Order | None = None
    trials: tuple[Order, ...] = ()
    """From `dry_run` rules. They hide no later rule, so trying one cannot switch off a real halt."""
    flaws: tuple[str, ...] = ()
    """Rules that fit but could not be followed."""

    @property
    def why_not(self) -> str:
        """Why nothing halts."""
        return self.alert.harmless or "; ".join(self.flaws) or "no rule fits it"


def judge(alerts: Alerts, source: str, alert: Alert) -> Ruling:
    """Follow the first rule that fits and can be followed."""
    trials: list[Order] = []
    flaws: list[str] = []
    for number, rule in enumerate(() if alert.harmless else alerts.rules, 1):
        if not _fits(rule, source, alert):
            continue
        name = printable(rule.name or str(number))
        asset = alert.labels.get(rule.asset_label or "", "").strip()
        if rule.asset_label and not _is_asset(asset):
            flaws.append(f"rule {name} fits, but the label {printable(rule.asset_label)} names no asset")
            continue
        order = Order(
            name, rule.halt, rule.assets or ((asset,) if rule.asset_label else ()), rule.only, rule.dry_run
        )
        if not rule.dry_run:
            return Ruling(alert, order, tuple(trials), tuple(flaws))
        trials.append(order)
    return Ruling(alert, None, tuple(trials), tuple(flaws))


def _fits(rule: AlertRule, source: str, alert: Alert) -> bool:
    return (not rule.sources or source in rule.sources) and all(
        label in alert.labels and any(_like(pattern, alert.labels[label]) for pattern in patterns)
        for label, patterns in rule.match.items()
    )


def _like(pattern: str, value: str) -> bool:
    """Only `*` is special: titles are full of brackets."""
    return fnmatchcase(value, pattern.replace("[", "[[]").replace("?", "[?]"))


def _is_asset(text: str) -> bool:
    return bool(normalise(text)) and text.isprintable() and len(text) <= _LONGEST_ASSET
