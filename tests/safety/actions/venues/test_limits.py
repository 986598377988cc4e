"""Rate limits. These assert only that requests come no sooner than allowed."""

import asyncio
import time

from killswitch.actions.venues.client import RateLimiter
from killswitch.actions.venues.described.alpaca import Described as Alpaca
from killswitch.model import Status


async def test_a_429_silences_the_client_for_as_long_as_the_venue_asks(ks, binance):
    binance.place()
    binance.fail("openAlgoOrders", 429, headers={"Retry-After": "1"}, times=1)
    step = await ks.halt(binance)
    limited, following = binance.asked("openAlgoOrders")[:2]
    assert (step.status, binance.open) == (Status.DONE, set())
    assert following.at - limited.at >= 1


async def test_past_its_burst_a_client_keeps_to_ccxts_rate(ks, alpaca, monkeypatch):
    monkeypatch.setattr(Alpaca, "burst", 2)
    alpaca.place()
    began = time.time()
    await ks.halt(alpaca)
    assert alpaca.requests[-1].at - began >= (len(alpaca.requests) - 3) * 0.333 > 0


async def test_a_free_request_does_not_wait_for_a_debt():
    pace = RateLimiter(seconds_each=1000, burst=0)
    await pace.take()
    free, paid = asyncio.create_task(pace.take(0)), asyncio.create_task(pace.take(1))
    await asyncio.sleep(0.01)
    assert (free.done(), paid.cancel()) == (True, True)
