"""Cancel until a venue shows nothing to cancel, and give a step with every doubt before the counts."""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from killswitch.actions.venues.client import VenueUnusable, may_pass
from killswitch.actions.venues.exchange import Batch, CancelReply, Exchange
from killswitch.actions.venues.markets import EVER
from killswitch.actions.venues.orders import Book, MarketScope, Order, Position, Purpose
from killswitch.model import Kind, Status, Step
from killswitch.text import count, printable, seconds

CEILING = 300.0
"""The longest that progress can keep a sweep going after the traders have reported."""

_WHILE_WAITING = 2.0
LEAST_PAUSE = 0.1
_REFUSALS = 2
_COMEBACKS = 5

_SHOWN = 5

Doubt = tuple[Status, str]


@dataclass(slots=True)
class BookScan:
    """One pass over all of a venue's books."""

    final: bool
    """It began after the traders had reported."""
    began: float = field(default_factory=time.monotonic)
    doomed: list[Order] = field(default_factory=list)
    kept: list[Order] = field(default_factory=list)
    others: list[Order] = field(default_factory=list)
    """Orders in markets that are out of scope."""
    errors: list[tuple[str, Exception]] = field(default_factory=list)
    """Each with the name of the book that it hides, if it is about one."""
    cut: list[str] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)
    """The orders in each book that the account has, and that answered."""


class Sweep:
    """One halt on one venue. After `run`, its fields are all that a report may rest on."""

    def __init__(self, exchange: Exchange, assets: Sequence[str], traders: "asyncio.Future[list[str]]"):
        self.exchange, self.account, self.traders = exchange, exchange.account, traders
        self.scope = MarketScope(self.account.symbols, assets)
        self.began = time.monotonic()
        self.look: BookScan | None = None
        """The last pass that ran to its end."""
        self.seen: dict[Order, None] = {}
        self.replies: dict[Order, CancelReply] = {}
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
        self._unloaded: dict[str, Exception] = {}
        """The lists of markets that could not be had in this pass."""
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

    async def survey(self, *, act: bool) -> BookScan:
        """List every book, and with `act` cancel what each shows as soon as it has answered."""
        look = BookScan(final=self.traders.done())
        self._unloaded = {}
        books = sorted(await self._books(look), key=lambda book: book.conditional)
        # An order that triggers moves to a plain list, so a pass that may be the proof reads those last.
        waves = [[book for book in books if book.conditional is which] for which in (True, False)]
        proves = not act or (look.final and look.began >= self._disturbed + self.account.settle)
        for wave in waves if proves else [books]:
            await asyncio.gather(*(self._sweep_book(book, look, act) for book in wave))
        await self._check_names(look)
        if not (look.counts or look.errors or self.unknown):
            look.errors.append(("", VenueUnusable("it has no book to look in; check `books` and `options`")))
        # Until the other orders are gone, a fill may yet open the position that a stop is there for.
        if look.final and not (act and (look.doomed or look.errors)):
            doomed = await self._entry_stops(look)
            for book in dict.fromkeys(order.book for order in doomed) if act else ():
                await self._cancel([order for order in doomed if order.book is book])
        if act and look.errors and self.exchange.may_cancel_all(self.scope):
            with contextlib.suppress(Exception):  # The listing's error is the one to report.
                self.unseen += await self.exchange.cancel_unseen()
        self.look = look
        return look

    async def positions(self, look: BookScan) -> list[Position] | None:
        """The positions in scope, or None where they cannot be listed."""
        await self._load(self.exchange.market_types())
        found = await self.exchange.positions(look.counts)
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
            if look.doomed or any(may_pass(error) for _, error in look.errors):
                self._disturbed = time.monotonic()
            self._comebacks += len(self.seen) > before and not look.cut
            self.comes_back = self._comebacks >= _COMEBACKS
            if self.comes_back or self._is_over(look):
                return
            await asyncio.sleep(max(self._disturbed + self.account.settle - time.monotonic(), LEAST_PAUSE))

    def _is_over(self, look: BookScan) -> bool:
        if any(may_pass(error) for _, error in look.errors):
            return False
        if look.doomed or not look.counts:
            return all(self._refusals[order] >= _REFUSALS for order in look.doomed)
        # An order can still be on its way from a bot that has died, or from one that its gate spared.
        return look.began >= self._disturbed + self.account.settle

    async def _books(self, look: BookScan) -> list[Book]:
        try:
            return await self.exchange.books(self.scope)
        except Exception as error:
            look.errors.append(("", error))
            return []

    async def _load(self, kinds: Sequence[str], since: float = EVER) -> None:
        async def load(kind: str) -> None:
            try:
                await self.exchange.markets.load(kind, since)
            except Exception as error:
                self._unloaded[kind] = error

        await asyncio.gather(*(load(kind) for kind in kinds if kind not in self._unloaded))

    async def _check_names(self, look: BookScan) -> None:
        """A name that no stored list has may have been listed since."""
        unknown = [] if self._named else [*self.scope.symbols, *self.scope.assets]
        try:
            for since in (EVER, self.began):
                await self._load(self.exchange.market_types() if unknown else (), since)
                unknown = [name for name in unknown if not await self.exchange.knows(name)]
        except Exception as error:
            self._unloaded["a name"] = error
        if unknown and self._unloaded:
            look.errors += [("", error) for error in self._unloaded.values()]
        elif not self._named:
            self.unknown, self._named = unknown, True

    async def _name_markets(self, orders: Sequence[Order], book: Book) -> Exception | None:
        """Give each order its market. Returns why that is not known of some, if a list of markets failed."""
        for since in (EVER, self.began):
            if strange := [order for order in orders if not order.market.known]:
                await self._load(book.markets, since)
            for order in strange:
                order.market = self.exchange.market(order.market_id, book)
        failures = (self._unloaded[kind] for kind in book.markets if kind in self._unloaded)
        return None if all(order.market.known for order in orders) else next(failures, None)

    async def _sweep_book(self, book: Book, look: BookScan, act: bool) -> None:
        try:
            listing = await self.exchange.list_book(book, self.scope)
        except Exception as error:
            if not await self._is_outside_symbols(book):
                look.errors.append((book.name, error))
            return
        if listing.absent:
            return
        # A halt of the whole account needs no names, so its cancels do not wait for them.
        names_first = not self.scope.whole or self.exchange.cancels_by_market
        if names_first and (nameless := await self._name_markets(listing.orders, book)):
            look.errors.append((book.name, nameless))
        look.cut += [book.name] * listing.cut
        sorted_before, doomed_before = {*look.doomed, *look.kept, *look.others}, len(look.doomed)
        new = [
            order for order in dict.fromkeys(listing.orders) if order not in sorted_before
        ]  # Lists overlap.
        look.counts[book.name] += len(new)
        for order in new:
            self._pile(order, look).append(order)
        if act:
            await self._cancel(look.doomed[doomed_before:])
        await self._name_markets(new, book)

    async def _is_outside_symbols(self, book: Book) -> bool:
        await self._load(book.markets if self.scope.symbols else ())
        markets = (
            self.exchange.markets.of(book.markets) if self._unloaded.keys().isdisjoint(book.markets) else []
        )
        return bool(markets) and not any(map(self.scope.allows, markets))

    def _pile(self, order: Order, look: BookScan) -> list[Order]:
        if not self.scope.holds(order.market):
            return look.others
        protects = order.purpose is not Purpose.TRADE and order not in self.seen
        return look.kept if self.account.keep_protective and protects else look.doomed

    async def _entry_stops(self, look: BookScan) -> list[Order]:
        """Move the stops that could do more than close a position from `kept` to `doomed`."""
        stops = [order for order in look.kept if order.purpose is Purpose.STOP]
        if not stops:
            return []
        try:
            symbols = sorted({stop.market.symbol for stop in stops})
            held = await self.exchange.positions({stop.book.name for stop in stops}, symbols)
        except Exception as error:
            look.errors.append(("", error))
            return []
        left, entries = {position: position.size for position in held or ()}, []
        for stop in sorted(stops, key=lambda stop: (-stop.size, stop.id)):
            guarded = (
                one for one in left if one.is_guarded_by(stop) and stop.size <= left[one] + one.size * 1e-9
            )
            if position := next(guarded, None):
                left[position] -= stop.size
            else:
                entries.append(stop)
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
                    self._note(order, CancelReply.ACCEPTED)

    async def _cancel_one(self, order: Order) -> None:
        try:
            reply = await self.exchange.cancel(order)
        except Exception as error:
            self.reasons[order] = self.exchange.explain(error)
            self._refusals[order] += not may_pass(error)
        else:
            self._note(order, reply)

    def _note(self, order: Order, reply: CancelReply) -> None:
        if order not in self.replies:
            self._progressed = time.monotonic()  # A long book at a slow rate is not a hanging venue.
        if self.replies.get(order) is not CancelReply.ACCEPTED:
            self.replies[order] = reply


async def halt_step(sweep: Sweep, peers: Sequence[Exchange]) -> Step:
    """The verdict on a sweep that has run. `peers` are the inventory's other venues."""
    look = sweep.look or BookScan(final=False)
    doubts = [*_open_orders(sweep, look), *_blind_spots(sweep, look), *await _names(sweep, look, peers)]
    if running := sweep.traders.result():
        doubts.append((Status.UNKNOWN, f"{_some(running)} not verified down, and may place more orders"))
    still_open = set(look.doomed)
    ended = [order for order in sweep.seen if order not in still_open]
    cancelled = [order for order in ended if sweep.replies.get(order) is CancelReply.ACCEPTED]
    # An order that a failed listing left out has not been seen to end.
    gone = [order for order in ended if sweep.replies.get(order) is not CancelReply.ACCEPTED]
    unsure = [] if look.final and not look.errors and not look.cut else gone
    piles = {"cancelled": cancelled, "gone": [] if unsure else gone, "open": look.doomed + unsure}
    acted = bool(sweep.seen or sweep.unseen)
    words = [f"cancelled {count(len(cancelled), 'order')}"] if sweep.seen else []
    if sweep.unseen:
        words.append(f"cancelled {count(sweep.unseen, 'order')} without a listing")
    if piles["gone"]:
        words.append(f"{len(gone)} filled or ended meanwhile")
    if not doubts and not acted:
        words.append("no order to cancel")
    return await _step(sweep, look, doubts, words, piles, Status.DONE if acted else Status.ALREADY)


async def rehearsal_step(sweep: Sweep, look: BookScan) -> Step:
    """The verdict on a look that cancelled nothing."""
    doubts = [*_blind_spots(sweep, look), *await _names(sweep, look, ())]
    words = [] if look.errors else [f"would cancel {count(len(look.doomed), 'order')}"]
    if books := [f"{one['name']} {one['orders']}" for one in _books(look) if one["listed"]]:
        words.append(f"orders in each book: {', '.join(books)}")
    return await _step(sweep, look, doubts, words, {"open": look.doomed}, Status.DONE)


async def _step(
    sweep: Sweep,
    look: BookScan,
    doubts: list[Doubt],
    words: list[str],
    piles: dict[str, list[Order]],
    otherwise: Status,
) -> Step:
    outside = [order for order in look.others if not sweep.scope.allows(order.market)]
    piles = {**piles, "kept": look.kept, "outside": outside}
    data: dict[str, Any] = {key: [order.to_dict() for order in pile] for key, pile in piles.items()}
    data["counts"] = {key: len(pile) for key, pile in piles.items()}
    positions, about_positions = await _positions(sweep, look)
    data["positions"] = positions and [position.to_dict() for position in positions]
    data["may_place_more"], data["tested"] = sweep.traders.result(), sweep.exchange.described
    data["books"] = _books(look)
    notes = [*words, *_notes(sweep, look, outside), *about_positions]
    statuses = [status for status, _ in doubts]
    status = next((one for one in (Status.FAILED, Status.UNKNOWN) if one in statuses), otherwise)
    detail = printable("; ".join([*(text for _, text in doubts), *notes]))
    return Step(Kind.VENUE, sweep.account.name, None, status, detail=detail, data=data)


def _open_orders(sweep: Sweep, look: BookScan) -> Iterator[Doubt]:
    if sweep.comes_back:
        yield Status.FAILED, "new orders keep appearing; something is still trading on this account"
    elif stuck := [order for order in look.doomed if sweep.outlived_cancel(order)]:
        reason = next((f" ({sweep.reasons[order]})" for order in stuck if order in sweep.reasons), "")
        ids = _some(sorted(order.id for order in stuck))
        yield Status.FAILED, f"{count(len(stuck), 'order')} would not cancel: {ids}{reason}"
    elif sweep.timed_out:
        yield Status.UNKNOWN, f"not confirmed in {seconds(sweep.account.timeout)}; assume orders are open"


def _books(look: BookScan) -> list[dict[str, Any]]:
    hidden = {*look.cut, *(name for name, _ in look.errors if name)}
    names = sorted({*look.counts, *hidden})
    return [{"name": name, "orders": look.counts[name], "listed": name not in hidden} for name in names]


def _blind_spots(sweep: Sweep, look: BookScan) -> Iterator[Doubt]:
    """A refusal of every book is a failure. One of some books leaves it unknown whether they hold orders."""
    causes: dict[tuple[Status, str, str], set[str]] = {}
    for name, error in look.errors:
        partial = bool(name and look.counts) and not may_pass(error)
        status = Status.UNKNOWN if partial or may_pass(error) else Status.FAILED
        remedy = "; if the account does not use that, name those that it does in `books`" * partial
        causes.setdefault((status, sweep.exchange.explain(error), remedy), set()).update(filter(None, [name]))
    for (status, cause, remedy), names in causes.items():
        yield status, f"could not list {', '.join(sorted(names))}: {cause}{remedy}" if names else cause
    if look.cut:
        yield (
            Status.UNKNOWN,
            f"the list of {_some(sorted(set(look.cut)))} was cut short; check the rest at the venue",
        )
    if not (sweep.exchange.described or sweep.account.books):
        remedy = "once a drill counts each kind that you use, vouch for it with `books`, as in [spot, swap]"
        yield Status.UNKNOWN, f"{sweep.account.ccxt} is not described, so ccxt may leave orders out; {remedy}"


async def _names(sweep: Sweep, look: BookScan, peers: Sequence[Exchange]) -> list[Doubt]:
    """Orders that stay open only because of how a market was named."""
    listed = {order.market for order in (*sweep.seen, *look.doomed, *look.kept, *look.others)}
    unknown = [name for name in sweep.unknown if not any(market.is_among([name]) for market in listed)]
    texts = [
        f"`symbols` has {name}, which is no market here; correct it"
        for name in unknown
        if name in sweep.scope.symbols
    ]
    if sweep.scope.assets and (barred := _barred(sweep, look, peers)):
        texts.append(f"{_open_in(barred)}, outside `symbols`; cancel by hand, or add the market")
    for name in unknown:
        if name in sweep.scope.assets and (suspects := await _suspects(name, sweep, look, peers)):
            texts.append(f"{name} is no market here, but {_open_in(suspects)}; halt it by that name")
    return [(Status.FAILED, text) for text in texts]


def _barred(sweep: Sweep, look: BookScan, peers: Sequence[Exchange]) -> list[Order]:
    """The halted asset's orders that neither this entry nor another on the same key may touch."""
    twins = [peer.account for peer in peers if peer.account.credentials == sweep.account.credentials]
    return [
        order
        for order in look.others
        if sweep.scope.halts(order.market)
        and not any(not twin.symbols or order.market.is_among(twin.symbols) for twin in twins)
    ]


async def _suspects(name: str, sweep: Sweep, look: BookScan, peers: Sequence[Exchange]) -> list[Order]:
    """The open orders that may be what `name` was meant to halt."""
    others = [order for order in look.others if sweep.scope.allows(order.market)]
    alike = [order for order in others if order.market.resembles(name)]
    if alike or not others or sweep.scope.symbols:
        return alike
    known = await asyncio.gather(*(_knows(peer, name) for peer in peers))
    return [] if any(known) else others


async def _knows(peer: Exchange, name: str) -> bool:
    try:
        async with asyncio.timeout(peer.account.timeout):
            await asyncio.gather(*map(peer.markets.load, peer.market_types()))
            return await peer.knows(name)
    except Exception:
        return False


async def _positions(sweep: Sweep, look: BookScan) -> tuple[list[Position] | None, list[str]]:
    if sweep.look is None or look.errors:
        return None, []
    try:
        async with asyncio.timeout(sweep.account.timeout / 2):
            positions = await sweep.positions(look)
    except Exception as error:
        cause = "no answer" if isinstance(error, TimeoutError) else sweep.exchange.explain(error)
        return None, [f"positions not read ({cause})"]
    if not positions:
        return positions, []
    held = [f"{one.market.symbol} {'long' if one.long else 'short'} {one.size:g}" for one in positions]
    return positions, [f"{count(len(held), 'position')} still open: {_some(held)}"]


def _notes(sweep: Sweep, look: BookScan, outside: list[Order]) -> Iterator[str]:
    if look.kept:
        yield f"kept {len(look.kept)} protective"
    if not sweep.account.keep_protective and any(one.purpose is not Purpose.TRADE for one in sweep.seen):
        yield "stops were cancelled too, so positions are unguarded"
    if outside and not sweep.scope.assets:
        yield f"left {_open_in(outside)}, outside `symbols`"
    alike = [one for one in look.others if any(map(one.market.resembles, sweep.scope.assets))]
    if alike and not sweep.unknown and not outside:
        yield f"left {_open_in(alike)}, which the halt does not name"


def _open_in(orders: Sequence[Order]) -> str:
    return f"{count(len(orders), 'order')} open in {_some(sorted({one.market.symbol for one in orders}))}"


def _some(names: Sequence[str]) -> str:
    rest = f" and {len(names) - _SHOWN} more" if len(names) > _SHOWN else ""
    return ", ".join(names[:_SHOWN]) + rest
