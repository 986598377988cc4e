"""The path for venues with no stand-in: ccxt's common calls, and its table of features."""

import json
import re

import ccxt.async_support as ccxt
import pytest

from killswitch.actions.venues import described, exchange
from killswitch.actions.venues.client import VenueUnusable
from killswitch.model import Status
from tests.exchanges import KEY, SECRET


@pytest.fixture
def generic(ks, monkeypatch):
    """The client for a stand-in, as if killswitch knew nothing about its venue."""
    monkeypatch.setattr(described, "DESCRIBED", ())
    return lambda stand_in, **keys: ks.desk._client(ks.account(stand_in, **keys))


FUTURES = {
    "books": ["swap"],
    "options": {"fetchCurrencies": False, "warnOnFetchOpenOrdersWithoutSymbol": False},
}


def traits(client):
    return client.api.features["swap"]["linear"]["fetchOpenOrders"]


async def test_conditional_orders_are_found_from_ccxts_features(ks, generic, binance):
    binance.hold("BTC", 1)
    guard = binance.place("BTC", "sell", "stop")
    filled = binance.place("ETH", on_cancel="fill")
    binance.place("ETH", "buy", "stop")
    binance.place()
    step = await ks.halt(binance, keep_protective=True, **FUTURES)
    assert (step.status, binance.open, step.data["gone"][0]["id"]) == (Status.DONE, {guard}, filled)
    assert step.data["tested"] is False


async def test_until_the_inventory_vouches_the_orders_are_cancelled_and_the_step_is_unknown(
    ks, generic, kraken
):
    kraken.place()
    step = await ks.halt(kraken)
    assert (step.status, kraken.open, "vouch for it with `books`" in step.detail) == (
        Status.UNKNOWN,
        set(),
        True,
    )
    assert not (await ks.desk.rehearse(ks.account(kraken))).ok
    assert (await ks.halt(kraken, books=["spot", "margin"])).status is Status.ALREADY


async def test_a_stop_has_no_evidence_where_ccxt_lists_no_positions(ks, generic, binance):
    generic(binance, keep_protective=True, **FUTURES).api.has["fetchPositions"] = False
    binance.place("BTC", "sell", "stop")
    step = await ks.halt(binance, keep_protective=True, **FUTURES)
    assert (step.status, binance.open, step.data["positions"]) == (Status.DONE, set(), None)


async def test_a_paged_book_is_emptied_page_by_page(ks, generic, binance):
    traits(generic(binance, **FUTURES))["limit"] = 2
    for _ in range(15):
        binance.place()
    step = await ks.halt(binance, **FUTURES)
    assert (step.status, binance.open) == (Status.DONE, set())


@pytest.mark.parametrize("most", [50, 0])
async def test_behind_a_full_page_it_asks_by_symbol_or_says_unknown(ks, generic, binance, monkeypatch, most):
    monkeypatch.setattr(exchange, "MAX_SYMBOLS", most)
    traits(generic(binance, **FUTURES))["limit"] = 2
    hidden, others = binance.place("BTC"), {binance.place("ETH"), binance.place("ETH")}
    step = await ks.halt(binance, "BTC-USDT", **FUTURES)
    expected = (Status.DONE, others) if most else (Status.UNKNOWN, {*others, hidden})
    assert (step.status, binance.open) == expected


@pytest.mark.parametrize("declared", [True, False])
async def test_a_venue_that_lists_by_symbol_only_is_asked_for_each(ks, generic, binance, declared):
    client = generic(binance, **FUTURES)
    traits(client)["symbolRequired"] = declared
    fetch = client.api.fetch_open_orders

    async def by_symbol_only(symbol, *rest):
        if symbol is None:
            raise ccxt.ArgumentsRequired("a symbol is required")
        return await fetch(symbol, *rest)

    client.api.fetch_open_orders = by_symbol_only
    binance.place("BTC")
    binance.place("ETH", "sell", "stop")
    step = await ks.halt(binance, **FUTURES)
    assert (step.status, binance.open) == (Status.DONE, set())


async def test_too_many_markets_to_ask_one_by_one_fails_with_the_remedy(ks, generic, binance):
    traits(generic(binance, **FUTURES))["symbolRequired"] = True
    binance.coins |= {f"C{number}": f"C{number}USDT" for number in range(60)}
    step = await ks.halt(binance, **FUTURES)
    assert (step.status, "name up to 50 in `symbols`" in step.detail) == (Status.FAILED, True)


async def test_an_order_that_two_books_show_is_counted_once(ks, generic, kraken):
    generic(kraken).api.features["spot"]["fetchOpenOrders"]["trigger"] = True
    kraken.place("BTC", "buy", "stop", on_cancel="refuse")
    step = await ks.halt(kraken)
    assert (step.status, step.data["counts"]["open"]) == (Status.FAILED, 1)


async def test_a_market_type_is_never_sent_to_a_venue_that_has_one_list(ks, generic, alpaca):
    alpaca.place()
    step = await ks.halt(alpaca, books=["spot"])
    assert (step.status, alpaca.open) == (Status.DONE, set())
    assert all(set(request.params) == {"status", "limit"} for request in alpaca.asked(alpaca.listing))


@pytest.mark.parametrize("name", ["alpaca", "kraken", "binance", "okx", "bybit", "coinbase", "gate", "htx"])
def test_url_replaces_every_base_address(ks, kraken, name):
    credentials = {"apiKey": KEY, "secret": SECRET, "password": "pass"}
    client = described.connect(ks.account(kraken, ccxt=name, credentials=credentials))
    assert set(re.findall(r'\w+://[^/"]+', json.dumps(client.api.urls["api"]))) == {kraken.url}


async def test_a_request_that_would_go_round_url_is_not_sent(ks, kraken, alpaca):
    ks.desk._client(ks.account(kraken)).api.urls["api"]["private"] = alpaca.url
    step = await ks.halt(kraken)
    assert (step.status, alpaca.requests, "go round `url`" in step.detail) == (Status.FAILED, [], True)


@pytest.mark.parametrize(
    ("name", "route", "host"),
    [("alpaca", "trader", "paper-api."), ("binanceusdm", "fapiPrivate", "demo-fapi.")],
)
def test_sandbox_chooses_the_practice_service(ks, kraken, name, route, host):
    for sandbox in (True, False):
        client = described.connect(ks.account(kraken, ccxt=name, sandbox=sandbox, url=None))
        assert (host in client.api.urls["api"][route]) == sandbox


@pytest.mark.parametrize(
    ("keys", "remedy"),
    [
        ({"ccxt": "krakn"}, "has no venue 'krakn'; correct the `ccxt` key"),
        ({"ccxt": "okx"}, "okx needs `password`"),
        ({"ccxt": "hyperliquid"}, "hyperliquid needs `private_key`"),
        ({"ccxt": "ndax"}, "use a hook"),
        ({"books": ["swap"]}, "kraken has no book 'swap'; in `books`, choose from orders"),
        ({"ccxt": "paymium"}, "cannot list and cancel open orders"),
        ({"sandbox": True}, "kraken has no sandbox"),
    ],
)
def test_a_venue_that_cannot_work_says_what_to_do(ks, kraken, keys, remedy):
    with pytest.raises(VenueUnusable, match=re.escape(remedy)):
        described.connect(ks.account(kraken, **keys))


async def test_with_no_list_of_markets_there_is_nowhere_to_look(ks, generic, binance):
    placed = binance.place()
    binance.fail("exchangeInfo", 400, {"code": -1102, "msg": "Rejected."})
    step = await ks.halt(binance, **FUTURES)
    assert (step.ok, binance.open) == (False, {placed})
