"""The JSON API: what the page does, open to scripts too."""

import asyncio
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Annotated, Any

from aiohttp import web
from pydantic import Field

from killswitch.model import HaltResult, Level
from killswitch.report.result import plan_lines
from killswitch.serve.web import questions
from killswitch.serve.web.access import actor, for_operators
from killswitch.serve.web.context import CONTEXT, Context
from killswitch.serve.web.replies import Form, Rejection, read_form, reply
from killswitch.serve.web.views import report, shown
from killswitch.threads import in_thread

routes = web.RouteTableDef()

_LONG_POLL = 2.0
_MOST_ENTRIES = 1000

_Text = Annotated[str, Field(max_length=2000)]


class Scope(Form):
    assets: tuple[str, ...] = ()
    only: tuple[str, ...] = ()


class Plan(Scope):
    level: int | str


class Act(Scope):
    reason: _Text = ""
    pin: _Text | None = None
    dry_run: bool = False


class Halt(Plan, Act):
    confirmation: _Text | None = None


class Resume(Act):
    to: int | str | None = None
    restore_tokens: bool = False
    ids: tuple[str, ...] | None = None


class Answer(Form):
    id: str
    server: str | None = None
    answer: _Text


@routes.get("/api/state")
@for_operators
async def state(request: web.Request, operator: str) -> web.Response:
    """All that the page shows. With `after`, wait a little for news."""
    context = request.app[CONTEXT]
    context.overview.refresh()
    if "after" in request.query:
        await context.host.activity.news(_number(request, "after", 0), _LONG_POLL)
    return reply({"operator": operator, **await context.overview.document()})


@routes.get("/api/status")
@for_operators
async def status(request: web.Request, operator: str) -> web.Response:
    """Ask the servers now."""
    found = await request.app[CONTEXT].host.switch.status_async(only=tuple(request.query.getall("only", ())))
    return reply(found.to_dict())


@routes.get("/api/log")
@for_operators
async def log(request: web.Request, operator: str) -> web.Response:
    """The end of this controller's audit log."""
    read = request.app[CONTEXT].host.switch.journal.read_log
    limit = min(_number(request, "limit", 50), _MOST_ENTRIES)
    return reply({"entries": await in_thread(partial(read, limit, request.query.get("halt_id")))})


@routes.post("/api/plan")
@for_operators
async def plan(request: web.Request, operator: str) -> web.Response:
    """What a halt would stop, and what it will ask for."""
    form, switch = await read_form(request, Plan), request.app[CONTEXT].host.switch
    level = Level.parse(form.level)
    steps = switch.plan(level, assets=form.assets, only=form.only)
    return reply(
        {
            "level": int(level),
            "needs_pin": switch.needs_pin(level),
            "confirmation": switch.inventory.confirmation if level is Level.ALL else None,
            "steps": [step.to_dict() for step in steps],
            "lines": shown(plan_lines(steps)),
        }
    )


@routes.post("/api/halt")
@for_operators
async def halt(request: web.Request, operator: str) -> web.Response:
    """Halt, and answer with the result."""
    form, context = await read_form(request, Halt), request.app[CONTEXT]
    keywords = form.model_dump(exclude={"level", "pin"})
    act = partial(context.host.activity.halt, context.host.switch, Level.parse(form.level), **keywords)
    return _answer(await _attempt(context, operator, form.pin, act))


@routes.post("/api/resume")
@for_operators
async def resume(request: web.Request, operator: str) -> web.Response:
    """Resume. A dry run says what would start, and whether the PIN is due."""
    form, context = await read_form(request, Resume), request.app[CONTEXT]
    switch = context.host.switch
    to = None if form.to is None else Level.parse(form.to)
    act = partial(context.host.activity.resume, switch, to=to, **form.model_dump(exclude={"to", "pin"}))
    result = await _attempt(context, operator, form.pin, act)
    due = switch.needs_pin(result.level) or (form.restore_tokens and switch.needs_pin(Level.ALL))
    return _answer(result, needs_pin=due)


@routes.get("/api/questions")
@for_operators
async def open_questions(request: web.Request, operator: str) -> web.Response:
    """Ask for agents' open questions now."""
    return reply(await questions.read(request.app[CONTEXT].host.switch))


@routes.post("/api/answer")
@for_operators
async def answer(request: web.Request, operator: str) -> web.Response:
    """Answer an agent's question."""
    form, host = await read_form(request, Answer), request.app[CONTEXT].host
    if not form.answer.strip():
        raise Rejection(400, "The answer is blank")
    error = await questions.answer(host.switch, form.server, form.id, form.answer, actor(operator))
    host.activity.touch()
    return reply({"success": error is None, "error": error}, 409 if error else 200)


async def _attempt(
    context: Context, operator: str, pin: str | None, act: Callable[..., Coroutine[Any, Any, HaltResult]]
) -> HaltResult:
    """Run it to its end whatever becomes of the request, and count a wrong PIN against this operator alone.

    Past the limit the PIN is left out rather than the request refused, so what needs none still works.
    """
    # Counted beforehand, or guesses sent side by side would all be tried.
    wait = context.wrong_pins.guess(operator) if pin else 0
    wrong = False
    try:
        result = await asyncio.shield(
            context.spawn(act(pin=None if wait else pin, actor=actor(operator)), True)
        )
        wrong = result.refused and "PIN" in (result.error or "")
    finally:
        if pin and not wait and not wrong:
            context.wrong_pins.pardon(operator)
    if wait and result.refused:
        error = f"Too many wrong PINs; try again in {wait}s. Asset and trading halts need none"
        raise Rejection(429, error, {"Retry-After": str(wait)})
    return result


def _answer(result: HaltResult, **extra: Any) -> web.Response:
    """Only a verified result is a 200, so that `curl --fail` cannot take an incomplete halt for a stop."""
    code = 403 if result.refused else 200 if result.success else 424
    return reply({**result.to_dict(), "lines": report(result), **extra}, code)


def _number(request: web.Request, name: str, default: int) -> int:
    text = request.query.get(name, str(default))
    if not text.isdecimal() or len(text) > 18:
        raise Rejection(400, f"{name} must be a whole number")
    return int(text)
