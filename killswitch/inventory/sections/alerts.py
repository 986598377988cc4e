"""`alerts`: who may pull the switch over HTTP, and for what."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Annotated, Literal

from killswitch.inventory.errors import quoted, suggest
from killswitch.inventory.fields import Finding, Name, Names, Section, Targets, Timeout, levels
from killswitch.inventory.secret import Secret
from killswitch.model import Level


@dataclass(frozen=True, slots=True, kw_only=True)
class Source(Section):
    """A sender of alerts. It posts to /alerts/ and its name."""

    name: Name = ""
    kind: Literal["alertmanager", "grafana", "pagerduty", "generic"]
    """The form of its payloads, and how it proves itself."""
    secret: Secret
    """Its token, password or signing key, usually "${NAME}"."""
    timestamp_header: str | None = None
    """For `grafana`: the contact point's timestamp header, if its signature covers one."""
    max_age: Timeout | None = None
    """For `pagerduty`: older events are ignored (default 1h). For a signed timestamp: default 5m."""

    def problems(self) -> Iterator[Finding]:
        if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]*", self.name):
            yield "", "this name becomes part of a URL; use letters, digits and . _ -"
        if self.timestamp_header and self.kind != "grafana":
            yield "timestamp_header", "only grafana signs a timestamp; remove this key"
        if self.max_age and self.kind != "pagerduty" and not self.timestamp_header:
            yield "max_age", "it applies to pagerduty, or with timestamp_header; remove this key"


@dataclass(frozen=True, slots=True, kw_only=True)
class Rule(Section):
    """Which alerts make which halt. The first rule that fits an alert wins."""

    name: str | None = None
    """What logs and notices call it. Default: its number."""
    match: dict[str, Names] = field(hash=False)
    """Labels that must all fit. Each takes a value or a list of them, with `*` for any text."""
    halt: Annotated[Level, levels(Level.ASSET, Level.TRADING, Level.AGENTS)]
    """The level. No alert can make a full stop."""
    asset_label: str | None = None
    """For an asset halt: the label that names the asset."""
    assets: tuple[str, ...] = ()
    """For an asset halt: the assets, whatever the alert says."""
    only: Targets = ()
    """Limits the halt, as `--only` does."""
    sources: tuple[str, ...] = ()
    """The sources that it applies to. Default: all."""
    dry_run: bool = False
    """Log and announce what it would do, and halt nothing."""
    without_pin: bool = False
    """Needed for `halt: agents`, which an alert makes with no PIN."""

    def problems(self) -> Iterator[Finding]:
        if not self.match:
            yield "match", 'it names no label; to halt on every alert, write {alertname: "*"}'
        if self.halt is Level.AGENTS and not self.without_pin:
            yield "halt", "an agent freeze asks for the PIN, and an alert has none; add `without_pin: true`"
        if self.halt is Level.ASSET and bool(self.asset_label) == bool(self.assets):
            yield "halt", "an asset halt must know its asset; give exactly one of asset_label and assets"
        for key in ("asset_label", "assets"):
            if self.halt is not Level.ASSET and getattr(self, key):
                yield key, f"`halt: {self.halt.word}` covers every asset; remove it, or write `halt: asset`"


@dataclass(frozen=True, slots=True, kw_only=True)
class Alerts(Section):
    """Alerts that halt by themselves, through `killswitch serve`."""

    sources: dict[str, Source] = field(default_factory=dict, hash=False)
    """The senders, by name."""
    rules: tuple[Rule, ...] = ()
    """What their alerts do."""

    def problems(self) -> Iterator[Finding]:
        for index, rule in enumerate(self.rules):
            for name in (name for name in rule.sources if name not in self.sources):
                remedy = suggest(name, self.sources)
                yield ("rules", index, "sources"), f"there is no source {quoted(name)}; {remedy}"

    def cautions(self) -> Iterator[Finding]:
        if self.rules and not self.sources:
            yield "rules", "no alert can arrive; add a sender under alerts.sources"
        if self.sources and not self.rules:
            yield "sources", "their alerts will halt nothing; add a rule under alerts.rules"
