"""Cancel until a venue shows nothing to cancel."""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from killswitch.actions.venues.client import Unusable, may_pass
from killswitch.actions.venues.exchange import Batch, Exchange, Reply
from killswitch.actions.venues.orders import Book, Order, Position, Purpose, Scope

CEILING = 300.0
"""The longest that progress can keep a sweep going after the traders have reported."""

_WHILE_WAITING = 2.0
_LEAST_PAUSE = 0.1
_REFUSALS = 2
_COMEBACKS = 5


@dataclass(slots=True)
class Look:
    """One pass over all of a venue's books."""

    final: bool
    """It began after the traders had reported."""
    began: float = field(default_factory=time.monotonic)
    doomed: list[Order] = field(default_factory=list)
    kept: list[Order] = field(default_factory=list)
    others: list[Order] = field(default_factory=list)
    """Orders in markets that are out of scope."""
    errors: list[Exception] = field(default_factory=list)
    cut: bool = False


class Sweep:
    """One halt on one venue. After `run`, its fields are all that a report may rest on."""

    def __init__(self, exchange: Exchange, assets: Sequence[str], traders: "asyncio.Future[list[str]]"):
        self.exchange, self.account, self.traders = exchange, exchange.account, traders
        self.scope = Scope(self.account.symbols, assets)
        self.began = time.monotonic()
        self.look: Look | None = None
        """The last pass that ran to its end."""
        self.seen: dict[Order, None] = {}
        self.replies: dict[Order, Reply] = {}
        self.reasons: dict[Order, str] = {}
        self.unknown: list[str] = []
        """The symbols and assets that mean no market here."""
        self.unseen = 0
        """How many orders a cancel-all took while no listing could be had."""
        self.timed_out = self.comes_back = False
        self._tries: Counter[Order] = Counter()
        self._refusals: Counter[Order] = Counter()
        self._comebacks = 0
        self._named = False
        self._disturbed = self._progressed = self.began

    async def run(self) -> None:
        """Sweep while the traders stop, and then until there is proof, or no hope or time left."""
        work = asyncio.create_task(self._sweep())
        try:
            either: list[asyncio.Future[Any]] = [work, self.traders]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            reported = self._disturbed = self._progressed = time.monotonic()
            while not work.done():
                end = min(self._progressed + self.account.settle + self.account.timeout, reported + CEILING)
                if end <= time.monotonic():
                    self.timed_out = True
                    return
                await asyncio.wait([work], timeout=end - time.monotonic())
            work.result()
        finally:
            work.cancel()

    async def survey(self, *, act: bool) -> Look:
        """List every book, and with `act` cancel what each shows before going on to the next."""
        look = Look(final=self.traders.done())
        for book in await self._books(look):
            doomed = await self._sort(book, look)
            if act:
                await self._cancel(doomed)
        # Until the other orders are gone, a fill may yet open the position that a stop is there for.
        if look.final and not (act and (look.doomed or look.errors)):
            doomed = await self._entry_stops(look)
            if act:
                await self._cancel(doomed)
        if act and look.errors and self.scope.whole and not self.account.keep_protective:
            with contextlib.suppress(Exception):  # The listing's error is the one to report.
                self.unseen += await self.exchange.cancel_unseen()
        self.look = look
        return look

    async def positions(self) -> list[Position] | None:
        """The positions in scope, or None where they cannot be listed."""
        found = await self.exchange.positions(self.scope)
        return found and [position for position in found if self.scope.holds(position.market)]

    def outlived_cancel(self, order: Order) -> bool:
        """Whether the venue refused to cancel `order`, or listed it again after being asked to."""
        return bool(self._refusals[order]) or self._tries[order] > 1

    async def _sweep(self) -> None:
        while True:
            before = len(self.seen)
            look = await self.survey(act=True)
            if not look.final:
                await asyncio.wait([self.traders], timeout=_WHILE_WAITING)
                continue
            if look.doomed or look.errors:
                self._disturbed = time.monotonic()
            self._comebacks += len(self.seen) > before and not look.cut
            self.comes_back = self._comebacks >= _COMEBACKS
            if self.comes_back or self._is_over(look):
                return
            await asyncio.sleep(max(self._disturbed + self.account.settle - time.monotonic(), _LEAST_PAUSE))

    def _is_over(self, look: Look) -> bool:
        if look.doomed or look.errors:
            stuck = all(self._refusals[order] >= _REFUSALS for order in look.doomed)
            return stuck and not any(map(may_pass, look.errors))
        # An order can still be on its way from a bot that has died, or from one that its gate spared.
        return look.began >= self._disturbed + self.account.settle

    async def _books(self, look: Look) -> list[Book]:
        try:
            await self.exchange.load_markets()
            if not self._named and await self._unknown_names():
                await self.exchange.load_markets(since=self.began)  # It may have been listed since.
                self.unknown = await self._unknown_names()
            self._named = True
        except Exception as error:
            look.errors.append(error)
        books = self.exchange.books(self.scope) if self.exchange.has_markets() else []
        if not (books or look.errors or self.unknown):
            look.errors.append(Unusable("it lists no markets, so there is nowhere to look; check `options`"))
        return books

    async def _unknown_names(self) -> list[str]:
        names = (*self.scope.symbols, *self.scope.assets)
        return [name for name in names if not await self.exchange.knows(name)]

    async def _sort(self, book: Book, look: Look) -> list[Order]:
        try:
            listing = await self.exchange.list_book(book, self.scope)
            strange = any(not order.market.known for order in listing.orders)
            if strange and not self.exchange.has_markets(since=self.began):
                await self.exchange.load_markets(since=self.began)
                listing = await self.exchange.list_book(book, self.scope)
        except Exception as error:
            look.errors.append(error)
            return []
        look.cut |= listing.cut
        sorted_before, doomed_before = {*look.doomed, *look.kept, *look.others}, len(look.doomed)
        for order in listing.orders:
            if order not in sorted_before:  # On some venues, books overlap.
                self._pile(order, look).append(order)
        return look.doomed[doomed_before:]

    def _pile(self, order: Order, look: Look) -> list[Order]:
        if not self.scope.holds(order.market):
            return look.others
        protects = order.purpose is not Purpose.TRADE and order not in self.seen
        return look.kept if self.account.keep_protective and protects else look.doomed

    async def _entry_stops(self, look: Look) -> list[Order]:
        """Move the stops that guard no position from `kept` to `doomed`."""
        stops = [order for order in look.kept if order.purpose is Purpose.STOP]
        if not stops:
            return []
        try:
            held = await self.exchange.positions(self.scope, sorted({stop.market.symbol for stop in stops}))
        except Exception as error:
            look.errors.append(error)
            return []
        if held is None:
            return []
        entries = [stop for stop in stops if not any(position.is_guarded_by(stop) for position in held)]
        look.kept = [order for order in look.kept if order not in entries]
        look.doomed += entries
        return entries

    async def _cancel(self, orders: list[Order]) -> None:
        self.seen.update(dict.fromkeys(orders))
        fresh = [order for order in orders if not self._tries[order]]
        batches = self.exchange.batches(fresh, self.scope) if fresh else []
        batched = {order for batch in batches for order in batch.orders}
        singles = [order for order in orders if order not in batched and not order.cancelling]
        self._tries.update(orders)
        await asyncio.gather(*map(self._cancel_batch, batches), *map(self._cancel_one, singles))

    async def _cancel_batch(self, batch: Batch) -> None:
        with contextlib.suppress(Exception):  # Whatever survives is cancelled by id, which tells why.
            accepted = await batch.send(batch.orders)
            for order in batch.orders:
                if order.id in accepted:
                    self._note(order, Reply.ACCEPTED)

    async def _cancel_one(self, order: Order) -> None:
        try:
            reply = await self.exchange.cancel(order)
        except Exception as error:
            self.reasons[order] = self.exchange.explain(error)
            self._refusals[order] += not may_pass(error)
        else:
            self._note(order, reply)

    def _note(self, order: Order, reply: Reply) -> None:
        if order not in self.replies:
            self._progressed = time.monotonic()  # A long book at a slow rate is not a hanging venue.
        if self.replies.get(order) is not Reply.ACCEPTED:
            self.replies[order] = reply
