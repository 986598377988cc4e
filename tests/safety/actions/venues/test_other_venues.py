"""The path for venues with no stand-in: ccxt's common calls, and its table of features."""

import json
import re

import ccxt.async_support as ccxt
import pytest

from killswitch.actions.venues import client, exchanges
from killswitch.actions.venues.client import VenueUnusable
from killswitch.actions.venues.orders import MarketScope
from killswitch.model import Status
from tests.exchanges import KEY, SECRET


@pytest.fixture
def generic(ks, monkeypatch):
    """The client for a stand-in, as if killswitch knew nothing about its venue."""
    monkeypatch.setattr(exchanges, "EXCHANGES", {})
    return lambda stand_in, **keys: ks.desk._client(ks.account(stand_in, **keys))


FUTURES = {"options": {"fetchCurrencies": False, "warnOnFetchOpenOrdersWithoutSymbol": False}}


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
    assert (step.data["tested"], "binanceusdm is untested" in step.detail) == (False, True)


async def test_stops_are_kept_where_ccxt_lists_no_positions(ks, generic, binance):
    generic(binance, keep_protective=True, **FUTURES).api.has["fetchPositions"] = False
    stop = binance.place("BTC", "sell", "stop")
    step = await ks.halt(binance, keep_protective=True, **FUTURES)
    assert (step.status, binance.open, step.data["positions"]) == (Status.ALREADY, {stop}, None)


async def test_a_paged_book_is_emptied_page_by_page(ks, generic, binance):
    traits(generic(binance, **FUTURES))["limit"] = 2
    for _ in range(15):
        binance.place()
    step = await ks.halt(binance, **FUTURES)
    assert (step.status, binance.open) == (Status.DONE, set())


@pytest.mark.parametrize("most", [50, 0])
async def test_behind_a_full_page_it_asks_by_symbol_or_says_unknown(ks, generic, binance, monkeypatch, most):
    monkeypatch.setattr(client, "MAX_SYMBOLS", most)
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
    step = await ks.halt(alpaca)
    assert (step.status, alpaca.open) == (Status.DONE, set())
    assert all(set(request.params) == {"status", "limit"} for request in alpaca.asked(alpaca.listing))


async def listings(ks, recorder, name, answer, markets):
    """The queries with which a real client lists every book."""
    client = ks.desk._client(
        ks.account(recorder, ccxt=name, credentials={"apiKey": KEY, "secret": SECRET, "password": "pass"})
    )
    recorder.fail("", 200, answer)
    client.api.set_markets([client.api.safe_market_structure(market) for market in markets])
    await client.load_markets()
    for book in client.books(MarketScope()):
        await client.list_book(book, MarketScope())
    return [request.params for request in recorder.requests]


async def test_bybit_is_asked_about_every_settlement_coin(ks, alpaca):
    swap = {"type": "swap", "swap": True, "linear": True, "subType": "linear", "base": "BTC"}
    markets = [
        {**swap, "id": coin, "symbol": f"BTC/{coin}:{coin}", "settle": coin} for coin in ("USDT", "USDC")
    ]
    markets.append({"id": "BTCEUR", "symbol": "BTC/EUR", "type": "spot", "spot": True, "base": "BTC"})
    asked = await listings(ks, alpaca, "bybit", {"retCode": 0, "result": {"list": []}}, markets)
    assert {(one["category"], one.get("settleCoin"), one.get("orderFilter")) for one in asked} == {
        (category, coin, kind)
        for category, coin in (("spot", None), ("linear", "USDT"), ("linear", "USDC"))
        for kind in (None, "StopOrder")
    }


async def test_okx_is_asked_for_stop_losses_by_type(ks, alpaca):
    market = {"id": "BTC-EUR", "symbol": "BTC/EUR", "type": "spot", "spot": True, "base": "BTC"}
    asked = await listings(ks, alpaca, "okx", {"code": "0", "data": []}, [market])
    assert {one.get("ordType") for one in asked} >= {None, "conditional", "oco", "trigger", "move_order_stop"}


@pytest.mark.parametrize("name", ["alpaca", "kraken", "binance", "okx", "bybit", "coinbase", "gate", "htx"])
def test_url_replaces_every_base_address(ks, kraken, name):
    credentials = {"apiKey": KEY, "secret": SECRET, "password": "pass"}
    client = exchanges.connect(ks.account(kraken, ccxt=name, credentials=credentials))
    assert set(re.findall(r'\w+://[^/"]+', json.dumps(client.api.urls["api"]))) == {kraken.url}


async def test_a_request_that_would_go_round_url_is_not_sent(ks, kraken, alpaca):
    ks.desk._client(ks.account(kraken)).api.urls["api"]["public"] = alpaca.url
    step = await ks.halt(kraken)
    assert (step.status, alpaca.requests, "go round `url`" in step.detail) == (Status.FAILED, [], True)


@pytest.mark.parametrize(
    ("name", "route", "host"),
    [("alpaca", "trader", "paper-api."), ("binanceusdm", "fapiPrivate", "demo-fapi.")],
)
def test_sandbox_chooses_the_practice_service(ks, kraken, name, route, host):
    for sandbox in (True, False):
        client = exchanges.connect(ks.account(kraken, ccxt=name, sandbox=sandbox, url=None))
        assert (host in client.api.urls["api"][route]) == sandbox


@pytest.mark.parametrize(
    ("keys", "remedy"),
    [
        ({"ccxt": "krakn"}, "has no venue 'krakn'; correct the `ccxt` key"),
        ({"ccxt": "okx"}, "okx needs `password`"),
        ({"ccxt": "hyperliquid"}, "use a hook"),
        ({"ccxt": "paymium"}, "cannot list and cancel open orders"),
        ({"sandbox": True}, "kraken has no sandbox"),
    ],
)
def test_a_venue_that_cannot_work_says_what_to_do(ks, kraken, keys, remedy):
    with pytest.raises(VenueUnusable, match=re.escape(remedy)):
        exchanges.connect(ks.account(kraken, **keys))
