"""What a halt cancels and what it leaves. The stand-in's order book is the witness."""

import asyncio
import time

import pytest

from killswitch.model import Status
from tests.exchanges import Binance


def ids(step, pile):
    return {order["id"] for order in step.data[pile]}


async def test_a_trading_halt_cancels_every_kind_of_order(ks, venue):
    kinds = ("limit", "stop", "trailing", "take-profit")
    placed = {venue.place(coin, "sell", kind) for coin in ("BTC", "ETH") for kind in kinds}
    venue.hold("BTC", 2)
    venue.hold("ETH", -1)
    venue.hold("ETHFI", 0)
    before = dict(venue.positions)
    step = await ks.halt(venue)
    assert (step.status, venue.open, ids(step, "cancelled")) == (Status.DONE, set(), placed)
    assert step.data["counts"] == {"cancelled": 8, "gone": 0, "open": 0, "kept": 0, "outside": 0}
    held = [(one["symbol"][:4], one["side"], one["size"]) for one in step.data["positions"]]
    assert held == [("BTC/", "long", 2), ("ETH/", "short", 1)]
    assert "cancelled 8 orders; stops were cancelled too, so positions are unguarded; 2 pos" in step.detail
    assert venue.positions == before


async def test_an_empty_account_is_already_clear(ks, venue):
    step = await ks.halt(venue)
    assert (step.status, step.detail) == (Status.ALREADY, "no order to cancel")
    assert not venue.asked(venue.cancels)


@pytest.mark.parametrize("many", [3, 60])
async def test_an_asset_halt_touches_no_other_asset(ks, venue, many):
    for _ in range(many if venue.ccxt != "alpaca" else 3):
        venue.place("ETH")
    venue.place("ETH", "sell", "stop")
    others = {venue.place("BTC"), venue.place("ETHFI"), venue.place("BTC", "sell", "stop")}
    venue.hold("BTC", 1)
    step = await ks.halt(venue, "eth-*")
    assert (step.status, venue.open, step.data["positions"]) == (Status.DONE, others, [])


async def test_keep_protective_leaves_only_the_stops_that_guard_a_position(ks, venue):
    venue.hold("BTC", 2)
    guards = {venue.place("BTC", "sell", "stop"), venue.place("BTC", "sell", "trailing")}
    venue.place("BTC", "sell", "take-profit")
    venue.place("BTC", "buy", "stop")
    venue.place("ETH", "buy", "stop")
    for _ in range(12):
        venue.place("BTC")
    step = await ks.halt(venue, keep_protective=True)
    assert (step.status, venue.open, ids(step, "kept")) == (Status.DONE, guards, guards)
    assert "cancelled 15 orders; kept 2 protective; 1 position still open" in step.detail


async def test_a_stop_is_kept_when_a_fill_during_the_cancel_opens_its_position(ks, binance):
    entry, stop = binance.place(on_cancel="ignore"), binance.place("BTC", "sell", "stop")
    binance.on(binance.listing, lambda _: binance.fill(entry), skip=1, times=1)
    step = await ks.halt(binance, keep_protective=True)
    assert (step.status, binance.open) == (Status.DONE, {stop})


async def test_no_stop_is_cancelled_while_positions_cannot_be_read(ks, binance):
    stop = binance.place("BTC", "sell", "stop")
    binance.place()
    binance.fail("positionRisk", 401, {"code": -2015, "msg": "Invalid permissions"})
    step = await ks.halt(binance, keep_protective=True)
    assert (step.status, binance.open) == (Status.FAILED, {stop})


async def test_binance_keeps_what_can_only_reduce_a_position(ks, binance):
    binance.hold("BTC", 1)
    kept = {
        binance.place("ETH", "sell", reduceOnly=True),
        binance.place("ETH", "sell", "take-profit", closePosition=True),
        binance.place("ETH", "buy", positionSide="SHORT"),
    }
    binance.place("BTC", "sell", "stop", positionSide="SHORT")
    step = await ks.halt(binance, keep_protective=True)
    assert (step.status, binance.open) == (Status.DONE, kept)


async def test_kraken_judges_a_margin_stop_by_its_position(ks, kraken):
    kraken.hold("BTC", -1)
    kept = {kraken.place("BTC", "buy", "stop", leverage="2:1"), kraken.place("ETH", "sell", "stop")}
    kraken.place("ETH", "sell", "stop", leverage="2:1")
    step = await ks.halt(kraken, keep_protective=True)
    assert (step.status, kraken.open) == (Status.DONE, kept)


@pytest.mark.parametrize("keep", [True, False])
async def test_alpaca_keeps_the_take_profit_whose_cancel_would_end_a_hidden_stop(ks, alpaca, keep):
    alpaca.hold("AAPL", 5)
    legs = {
        alpaca.place("AAPL", "sell", order_class="bracket", group="exit"),
        alpaca.place("AAPL", "sell", "stop", order_class="bracket", group="exit", status="held"),
    }
    alpaca.place("AAPL", "buy", order_class="bracket")
    step = await ks.halt(alpaca, "AAPL", keep_protective=keep)
    assert (step.status, alpaca.open) == (Status.DONE, legs if keep else set())


async def test_alpaca_finds_an_order_behind_a_full_page_of_others(ks, alpaca):
    alpaca.place("BTC")
    others = {alpaca.place("ETH") for _ in range(501)}
    step = await ks.halt(alpaca, "BTC-USD")
    assert (step.status, alpaca.open) == (Status.DONE, others)


async def test_a_list_that_cannot_be_paged_to_its_end_is_unknown(ks, alpaca):
    hidden = alpaca.place("BTC")
    for _ in range(500):
        alpaca.orders[alpaca.place("ETH")].at = 1.9e9
    step = await ks.halt(alpaca, "BTC-USD")
    assert (step.status, hidden in alpaca.open) == (Status.UNKNOWN, True)
    assert "cut short" in step.detail


async def test_binance_cancels_a_long_book_with_one_request_a_symbol(ks, binance):
    for coin in ("BTC", "ETH") * 30:
        binance.place(coin)
    step = await ks.halt(binance)
    assert (step.status, binance.open, len(binance.asked("DELETE"))) == (Status.DONE, set(), 2)


async def test_an_order_that_triggers_between_two_listings_is_not_missed(ks, binance):
    stop = binance.orders[binance.place("BTC", "buy", "stop")]
    binance.on("GET /fapi.*open", lambda _: setattr(stop, "kind", "limit"), skip=1, times=1)
    step = await ks.desk.rehearse(ks.account(binance))
    assert ids(step, "open") == {stop.id}


async def test_it_cancels_before_the_traders_report_and_again_after(ks, venue):
    first, traders = venue.place(), asyncio.Future()
    halting = asyncio.create_task(ks.halt(venue, traders=traders))
    await ks.until(lambda: not venue.open)
    await asyncio.sleep(0.1)  # Time for a sweep that does not wait for the traders to finish.
    last = venue.place()
    assert not halting.done()
    traders.set_result([])
    step = await halting
    assert (step.status, venue.open, ids(step, "cancelled")) == (Status.DONE, set(), {first, last})


async def test_an_order_still_on_its_way_when_the_bot_died_is_cancelled(ks, kraken):
    kraken.on("OpenOrders", lambda _: kraken.place(), skip=1, times=1)
    began = time.time()
    step = await ks.halt(kraken, settle=0.3)
    assert (step.status, kraken.open, len(kraken.orders)) == (Status.DONE, set(), 1)
    assert kraken.asked("OpenOrders")[-1].at - began >= 0.3


async def test_a_bot_that_was_not_verified_down_makes_a_clear_book_unknown(ks, kraken):
    kraken.place()
    traders = asyncio.Future()
    traders.set_result(["maker"])
    step = await ks.halt(kraken, traders=traders)
    assert (step.status, kraken.open, step.data["may_place_more"]) == (Status.UNKNOWN, set(), ["maker"])
    assert step.detail.startswith("maker not verified down, and may place more orders")


async def test_something_that_keeps_quoting_fails_the_step(ks, venue):
    venue.on(venue.listing, lambda _: venue.place())
    step = await ks.halt(venue)
    assert step.status is Status.FAILED
    assert step.detail.startswith("new orders keep appearing")


async def test_a_rehearsal_counts_and_cancels_nothing(ks, venue):
    placed = {venue.place(), venue.place("BTC", "buy", "stop")}
    step = await ks.desk.rehearse(ks.account(venue, keep_protective=True))
    book = "usdm" if venue.ccxt == "binanceusdm" else "orders"
    assert (step.status, step.detail, venue.open) == (
        Status.DONE,
        f"would cancel 2 orders; orders in each book: {book} 2",
        placed,
    )
    assert not venue.asked(venue.cancels)


async def test_a_rehearsal_that_cannot_list_fails_and_cancels_nothing(ks, kraken):
    placed = kraken.place()
    kraken.fail("OpenOrders", 200, {"error": ["EGeneral:Permission denied"]})
    step = await ks.desk.rehearse(ks.account(kraken))
    assert (step.status, kraken.open) == (Status.FAILED, {placed})


async def test_a_warm_client_asks_for_no_markets(ks):
    with Binance() as venue:
        await ks.desk.warm(ks.account(venue))
        venue.place()
        step = await ks.halt(venue, "BTC-USDT")
    assert (step.status, len(venue.asked("exchangeInfo"))) == (Status.DONE, 1)


async def test_two_halts_share_one_load_of_markets_and_survive_a_third_that_gives_up(ks, binance):
    binance.place("BTC"), binance.place("ETH")
    binance.hang("exchangeInfo", times=1)
    quitter = asyncio.create_task(ks.halt(binance, "SOL-USDT"))
    await ks.until(lambda: binance.asked("exchangeInfo"))
    halting = asyncio.gather(ks.halt(binance, "BTC-USDT"), ks.halt(binance, "ETH-USDT"))
    await asyncio.sleep(0.02)
    quitter.cancel()
    assert [step.status for step in await halting] == [Status.DONE, Status.DONE]
    assert (binance.open, len(binance.asked("exchangeInfo"))) == (set(), 2)
