"""What an authentic delivery does: at most one halt for each firing."""

import asyncio
import contextlib
import hashlib
import json
import time
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from killswitch.alerts.firings import Claim, Firings
from killswitch.alerts.payloads import RESOLVED, Alert, Delivery
from killswitch.alerts.receipts import Outcome, Receipt
from killswitch.alerts.remarks import Remarks
from killswitch.alerts.rules import Order, Ruling, judge
from killswitch.inventory.sections.serve import AlertSource
from killswitch.model import Halt, HaltResult, Level
from killswitch.report.lines import names
from killswitch.report.result import verdict
from killswitch.text import count, printable
from killswitch.threads import in_thread

if TYPE_CHECKING:
    from killswitch.switch import KillSwitch

_ANSWER_WITHIN = 3.0  # PagerDuty gives up after five seconds.
_NAMELESS_FOR = 300.0


@dataclass(frozen=True, slots=True)
class _Hit:
    """An alert and the halt that it asks for. An edited rule asks for another halt, so it has another key."""

    alert: Alert
    order: Order
    key: str


class Intake:
    """Takes one inventory's alerts. `halt` runs a halt, and `spawn` owns whatever outlives a request."""

    def __init__(
        self,
        stored: dict[str, Any],
        halt: Callable[..., Awaitable[HaltResult]],
        spawn: Callable[[Coroutine[Any, Any, None], bool], object],
        say: Callable[[str], None],
    ) -> None:
        self._firings, self._remarks = Firings(stored), Remarks(say)
        self._halt, self._spawn, self._say = halt, spawn, say
        self._reading: asyncio.Future[set[str]] | None = None

    async def receive(self, switch: "KillSwitch", source: AlertSource, delivery: Delivery) -> Receipt:
        """Begin the halts, and return as soon as they are journaled."""
        rulings = [judge(switch.inventory.alerts, source.name, alert) for alert in delivery.alerts]
        hits = {at: _hit(source, one.alert, one.order) for at, one in enumerate(rulings) if one.order}
        await self._lapse(switch, source, rulings, list(hits.values()))
        begun = self._begin(switch, source, list(hits.values()))
        claims = {at: claim for at, hit in hits.items() if (claim := self._firings.get(hit.key))}
        known = set(claims.values()) - begun
        released: set[str] = set()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_ANSWER_WITHIN):
                for claim in (*begun, *known):
                    await claim.settled.wait()
                released = await self._revisit(switch, known)
        outcomes = [_outcome(one, claims.get(at), begun, released) for at, one in enumerate(rulings)]
        resumed = [hit for at, hit in hits.items() if outcomes[at].word == "resumed"]
        self._remark(switch, source, delivery, rulings, resumed)
        sound = all(c.settled.is_set() and not c.unjournaled and not c.failure for c in (*begun, *known))
        return Receipt(tuple(outcomes), sound, delivery.truncated)

    async def _lapse(
        self, switch: "KillSwitch", source: AlertSource, rulings: list[Ruling], hits: list[_Hit]
    ) -> None:
        """Forget firings that are over, where the sender would not mark the next one as new."""
        over = []
        if nameless := [hit.key for hit in hits if hit.alert.firing is None and self._firings.get(hit.key)]:
            released: set[str] = set()
            with contextlib.suppress(TimeoutError):
                released = await asyncio.wait_for(self._released(switch), 1)
            for key in nameless:
                claim = self._firings.get(key)
                if claim and (claim.halt_id in released or time.time() - claim.seen > _NAMELESS_FOR):
                    over.append(key)
        for ruling in rulings if source.kind == "generic" else ():
            if ruling.alert.harmless == RESOLVED:
                over += self._firings.starting_with(_firing(source, ruling.alert))
        for claim in self._firings.forget(over):
            self._spawn(self._save(switch, claim), True)

    def _begin(self, switch: "KillSwitch", source: AlertSource, hits: list[_Hit]) -> set[Claim]:
        """One halt for all the new firings that ask for the same level and scope, the highest first."""
        groups: dict[tuple[Level, tuple[str, ...]], list[_Hit]] = {}
        for hit in hits:
            if not self._firings.get(hit.key):
                groups.setdefault((hit.order.level, hit.order.only), []).append(hit)
        begun = set()
        for _, group in sorted(groups.items(), reverse=True):
            begun.add(claim := self._firings.claim((hit.key for hit in group), time.time()))
            self._spawn(self._carry_out(switch, source, claim, group), True)
        return begun

    async def _carry_out(
        self, switch: "KillSwitch", source: AlertSource, claim: Claim, hits: list[_Hit]
    ) -> None:
        def accepted(halt: Halt, journaled: bool) -> None:
            claim.halt_id, claim.unjournaled = halt.id, halt
            self._spawn(self._settle(switch, claim, journaled), True)

        level = hits[0].order.level
        try:
            result = await self._halt(switch, level, **_keywords(source, hits), on_accept=accepted)
            ending = printable(verdict(result).text)
        except Exception as error:
            ending = printable(f"{type(error).__name__}: {error}")
        if claim.halt_id is None:
            return self._give_up(switch, source, claim, hits, ending)
        self._say(f"{_reason(hits)}, from {source.name}: {ending}")
        alerts = [{"rule": hit.order.rule, "labels": hit.alert.labels} for hit in hits[:20]]
        fields = {"source": source.name, "halt_id": claim.halt_id, "detail": _reason(hits), "alerts": alerts}
        await in_thread(lambda: switch.journal.audit("alert", **fields))
        for old in self._firings.expire(time.time()):
            await self._save(switch, old)
        return None

    def _give_up(
        self, switch: "KillSwitch", source: AlertSource, claim: Claim, hits: list[_Hit], why: str
    ) -> None:
        """No halt began, so the next delivery must try again."""
        claim.failure = why
        self._firings.drop(claim)
        claim.settled.set()
        if self._remarks.due(f"failed {hits[0].key}"):
            sentence = f"NOT HALTED: {_reason(hits)}, from {source.name}, could not halt: {why}."
            self._spawn(self._remarks.make(switch, source.name, Level.ALL, [sentence]), False)

    async def _settle(self, switch: "KillSwitch", claim: Claim, journaled: bool) -> None:
        if not journaled and (halt := claim.unjournaled):
            # The first signal waits only a moment for the journal, and the answer can wait longer.
            journaled = await in_thread(partial(switch.journal.add, halt))
        if await self._firings.save(switch.journal, claim) and journaled:
            claim.unjournaled = None
        claim.settled.set()

    async def _save(self, switch: "KillSwitch", claim: Claim) -> None:
        await self._firings.save(switch.journal, claim)

    async def _revisit(self, switch: "KillSwitch", known: set[Claim]) -> set[str]:
        """A sender's retry after a 503 is the journal's second chance. Returns the released ids."""
        for claim in known:
            if claim.unjournaled:
                await self._settle(switch, claim, False)
            elif self._firings.renew(claim, time.time()):
                await self._save(switch, claim)
        return await self._released(switch) if known else set()

    async def _released(self, switch: "KillSwitch") -> set[str]:
        """One read serves every duplicate that arrives during it."""
        if self._reading is None or self._reading.done():
            self._reading = in_thread(switch.journal.released)
        return await asyncio.shield(self._reading)

    def _remark(
        self,
        switch: "KillSwitch",
        source: AlertSource,
        delivery: Delivery,
        rulings: list[Ruling],
        resumed: list[_Hit],
    ) -> None:
        said = [(f"resumed {hit.key}", hit.order.level, _still_firing(hit)) for hit in resumed]
        for ruling in rulings:
            for hit in (_hit(source, ruling.alert, trial) for trial in ruling.trials):
                said.append((hit.key, hit.order.level, f"DRY RUN: {_reason([hit])} would {hit.order}."))
            if ruling.flaws and not ruling.order:
                sentence = f"NOT HALTED: {ruling.alert.name}: {ruling.why_not}."
                said.append((_firing(source, ruling.alert), Level.ALL, sentence))
        if delivery.truncated:
            left_out = f"{source.name} left out {count(delivery.truncated, 'alert')}, which no rule saw"
            said.append((f"truncated {source.name}", Level.ALL, f"{left_out}; set its max_alerts to 0."))
        if due := [(level, sentence) for subject, level, sentence in said if self._remarks.due(subject)]:
            sentences = [sentence for _, sentence in due]
            self._spawn(self._remarks.make(switch, source.name, max(due)[0], sentences), False)


def _firing(source: AlertSource, alert: Alert) -> str:
    labels = {name: value for name, value in alert.labels.items() if name != "status"}
    return _digest(source.name, alert.firing or labels)


def _hit(source: AlertSource, alert: Alert, order: Order) -> _Hit:
    return _Hit(
        alert, order, _firing(source, alert) + _digest(order.level, order.assets, order.only, order.dry_run)
    )


def _digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:20]


def _keywords(source: AlertSource, hits: list[_Hit]) -> dict[str, Any]:
    return {
        "assets": tuple(dict.fromkeys(asset for hit in hits for asset in hit.order.assets)),
        "only": hits[0].order.only,
        "actor": f"alert:{source.name}",
        "reason": _reason(hits)
        + (f": {printable(hits[0].alert.summary, 300)}" if hits[0].alert.summary else ""),
        "without_pin": hits[0].order.level is Level.AGENTS,
    }


def _reason(hits: list[_Hit]) -> str:
    alerts, rules = [hit.alert.name for hit in hits], [hit.order.rule for hit in hits]
    return f"{names(alerts, limit=3)} (rule {names(rules, limit=3)})"


def _still_firing(hit: _Hit) -> str:
    return f"STILL FIRING: {_reason([hit])} would {hit.order}, but a person has resumed since it began."


def _outcome(ruling: Ruling, claim: Claim | None, begun: set[Claim], released: set[str]) -> Outcome:
    if claim is None:
        return Outcome.offline(ruling)
    if claim.failure:
        return Outcome(ruling.alert.name, "failed", ruling.order, claim.failure)
    word = "halt" if claim in begun else "resumed" if claim.halt_id in released else "duplicate"
    return Outcome(ruling.alert.name, word, ruling.order, halt_id=claim.halt_id)
