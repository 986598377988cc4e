"""Whole halts, on a real server, with a bot that quotes until it is killed."""

from pathlib import Path

import pytest

from killswitch import KillSwitch, Level
from killswitch.model import Kind, Status
from tests.exchanges import ENVIRONMENT, KEY, SECRET, bot
from tests.fleet import wait_until

TIMING = {"grace": "300ms", "settle": "200ms", "deadline": "30s"}


@pytest.fixture
def server(fleet):
    return fleet.server("a")


def quoting(server, venue, coin):
    """Start a bot, and return its entry under `daemons`."""
    before, script = len(venue.orders), f"/srv/{coin}/bot.py"
    server.write(script, Path(bot.__file__).read_text())
    server.spawn(["/usr/bin/python3", script, venue.url, coin])
    wait_until(lambda: any(coin in one.symbol for one in list(venue.orders.values())[before:]), "a quote")
    process = {"match": f"^/usr/bin/python3 {script}", "start": "true"}
    return {"servers": "a", "role": "trading", "assets": [f"{coin}-*"], "process": process}


def test_a_trading_halt_leaves_no_order_of_a_bot_that_quotes_to_its_last_moment(
    fleet, server, binance, venue_keys
):
    daemons = {"maker": quoting(server, binance, "BTC")}
    binance.hold("BTC", 1)
    stop, filled = binance.place("BTC", "sell", "stop"), binance.place("ETH", on_cancel="fill")
    binance.fail("openOrders", 503, times=1)
    binance.fail("DELETE", 429, headers={"Retry-After": "0"}, times=1)
    path = fleet.inventory(daemons=daemons, venues={"main": binance.entry("keep-protective")}, timing=TIMING)
    result = KillSwitch.from_file(path).halt(Level.TRADING)
    (step,) = (step for step in result.steps if step.kind is Kind.VENUE)
    assert (result.success, step.status, binance.open) == (True, Status.DONE, {stop}), result
    assert (server.pids("bot.py"), step.data["gone"][0]["id"]) == ([], filled)


def test_an_asset_halt_cancels_only_that_asset_while_another_bot_quotes_on(fleet, server, controller, alpaca):
    daemons = {coin.lower(): quoting(server, alpaca, coin) for coin in ("BTC", "ETH")}
    fleet.inventory(daemons=daemons, venues={"main": alpaca.entry()}, timing=TIMING)
    run = controller.halt("asset", "BTC-USD", env=ENVIRONMENT).expect(0)
    fates = {(order.symbol, order.status) for order in list(alpaca.orders.values())}
    assert fates == {("BTC/USD", "cancelled"), ("ETH/USD", "open")}
    assert (run.step("main")["status"], bool(server.pids("ETH/bot.py"))) == ("done", True)


def test_venues_that_hang_refuse_or_lack_a_key_fail_the_halt_but_stop_nothing_else(
    fleet, server, controller, alpaca, binance, kraken
):
    daemons = {"maker": quoting(server, alpaca, "BTC")}
    stuck = binance.place(on_cancel="refuse")
    kraken.hang()
    venues = {
        "fine": alpaca.entry(),
        "refuses": binance.entry(),
        "hangs": kraken.entry(timeout="500ms"),
        "keyless": alpaca.entry(secret="${NOT_SET}"),
    }
    fleet.inventory(daemons=daemons, venues=venues, timing=TIMING)
    run = controller.halt("trading", env=ENVIRONMENT).expect(1)
    assert not server.pids("bot.py")
    statuses = {name: run.step(name)["status"] for name in (*venues, "maker")}
    assert list(statuses.values()) == ["done", "failed", "unknown", "failed", "done"], run
    assert (alpaca.open, stuck in run.step("refuses")["detail"]) == (set(), True)
    assert "NOT_SET is not set" in controller.run("check", env=ENVIRONMENT).stdout


def test_a_trader_on_a_server_that_is_down_may_place_more(fleet, server, controller, kraken):
    kraken.place()
    daemons = {"maker": {"servers": "a", "role": "trading", "process": {"match": "^/srv/maker"}}}
    fleet.inventory(daemons=daemons, venues={"main": kraken.entry()}, timing={**TIMING, "deadline": "1s"})
    server.power_off()
    step = controller.halt("trading", env=ENVIRONMENT).expect(1).step("main")
    assert (step["status"], kraken.open) == ("unknown", set())
    assert "maker" in step["detail"].partition("may place more")[0]


def test_a_full_stop_cancels_with_the_keys_whose_file_it_locks_and_resume_places_nothing(
    fleet, server, controller, kraken
):
    kraken.place()
    server.write("/srv/bots/.env", f"VENUE_KEY={KEY}\nVENUE_SECRET={SECRET}\n")
    keys = dict(line.split("=", 1) for line in server.read("/srv/bots/.env").split())
    env_files = [{"servers": "a", "path": "/srv/bots/.env"}]
    fleet.inventory(venues={"main": kraken.entry()}, env_files=env_files, timing=TIMING)
    run = controller.halt("all", env=keys).expect(0)
    assert (kraken.open, server.read("/srv/bots/.env")) == (set(), "")
    written = b"".join(path.read_bytes() for path in controller.state.rglob("*") if path.is_file())
    assert SECRET not in written.decode(errors="replace") + run.stdout + run.stderr

    asked = len(kraken.requests)
    controller.resume(env=keys).expect(0)
    controller.run("halt", "trading", "--dry-run", env=keys).expect(0)
    assert (len(kraken.requests), kraken.open) == (asked, set())
