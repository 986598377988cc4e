"""/healthz and Prometheus's /metrics. They hold counts only, and ask for no token."""

import asyncio
import time
from collections.abc import Iterator, Mapping

from aiohttp import web

from killswitch.serve.web.activity import BUCKETS, Tally
from killswitch.serve.web.context import CONTEXT, DISK_PATIENCE, Context, stored
from killswitch.serve.web.replies import reply
from killswitch.threads import in_thread

routes = web.RouteTableDef()

_Samples = Mapping[str, float | None]
"""Each value by what follows the metric's name."""


@routes.get("/healthz")
async def healthz(request: web.Request) -> web.Response:
    """Always 200: a load balancer must not drop the switch because a server is down."""
    armed, servers = request.app[CONTEXT].host.armed()
    return reply({"status": "ok" if armed == servers else "degraded", "armed": armed, "servers": servers})


@routes.get("/metrics")
async def metrics(request: web.Request) -> web.Response:
    """The text format, version 0.0.4."""
    context = request.app[CONTEXT]
    switch = context.host.switch
    level = in_thread(lambda: switch.active_level)
    drill = (await stored(switch, "drill")).get("last_pass")
    await asyncio.wait([level], timeout=DISK_PATIENCE)
    passed = drill.get("at") if isinstance(drill, dict) else None
    age = round(time.time() - passed, 3) if isinstance(passed, int | float) else None
    lines = [*_gauges(context, int(level.result()) if level.done() else None, age), *_totals(context)]
    return web.Response(body="".join(lines).encode(), headers={"Content-Type": "text/plain; version=0.0.4"})


def _gauges(context: Context, level: int | None, drill_age: float | None) -> Iterator[str]:
    tally, (armed, servers) = context.host.activity.tally, context.host.armed()
    for name, about, value in (
        ("active_level", "The highest halt in force: 0 none, 1 asset, 2 trading, 3 agents, 4 all.", level),
        ("servers", "Servers that should be armed.", servers),
        ("servers_armed", "Servers with a connection ready for a halt.", armed),
        ("last_halt_duration_seconds", "From the latest halt's start to its result.", tally.last_seconds),
        ("last_halt_failed_steps", "Failed or unknown steps of the latest halt.", tally.last_failed_steps),
        ("last_drill_pass_age_seconds", "Since the last drill that passed. Absent if none has.", drill_age),
    ):
        yield from _family(name, "gauge", about, {"": value})


def _totals(context: Context) -> Iterator[str]:
    tally = context.host.activity.tally
    # Zeros are listed too, or increase() would miss the first halt.
    halts = {
        f'{{level="{level}",result="{word}"}}': tally.halts[level, success]
        for level in range(1, 5)
        for success, word in ((True, "complete"), (False, "incomplete"))
    }
    sources = context.host.switch.inventory.alerts.sources
    answers = {(name, code): 0 for name in sources for code in (202, 400, 401)} | context.alert_requests
    requests = {f'{{source="{name}",code="{code}"}}': total for (name, code), total in answers.items()}
    yield from _family("halts_total", "counter", "Halts run by this serve.", halts)
    yield from _family(
        "failed_steps_total", "counter", "Their failed or unknown steps.", {"": tally.failed_steps}
    )
    yield from _family("halt_duration_seconds", "histogram", "From start to result.", _histogram(tally))
    yield from _family("alert_requests_total", "counter", "Requests to /alerts, by answer.", requests)


def _histogram(tally: Tally) -> _Samples:
    buckets = {f'_bucket{{le="{bucket}"}}': tally.within[bucket] for bucket in BUCKETS}
    total = tally.halts.total()
    return {**buckets, '_bucket{le="+Inf"}': total, "_sum": tally.seconds, "_count": total}


def _family(name: str, kind: str, about: str, samples: _Samples) -> Iterator[str]:
    yield f"# HELP killswitch_{name} {about}\n# TYPE killswitch_{name} {kind}\n"
    yield from (f"killswitch_{name}{rest} {value}\n" for rest, value in samples.items() if value is not None)
