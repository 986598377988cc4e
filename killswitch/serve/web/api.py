"""The JSON API, for the page and for scripts. An operator shows a Bearer token or a browser's cookie."""

import asyncio
import functools
import hmac
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from typing import Annotated, Any

from aiohttp import web
from aiohttp.typedefs import Handler
from pydantic import Field

from killswitch.model import HaltResult, Level
from killswitch.plan import suggestions
from killswitch.report.result import failure_lines, plan_lines
from killswitch.serve.web import auth
from killswitch.serve.web.auth import holder
from killswitch.serve.web.context import DISK_PATIENCE, STATE, AppState, Form, Rejection, read_form, reply
from killswitch.serve.web.questions import answer_question, read_questions
from killswitch.serve.web.wording import report, shown
from killswitch.switch import guards
from killswitch.threads import in_thread

routes = web.RouteTableDef()

_CHALLENGE = {"WWW-Authenticate": "Bearer"}
_LARGEST_SIGN_IN = 4096


class SignInForm(Form):
    token: str


def for_operators(handler: Callable[[web.Request, str], Awaitable[web.Response]]) -> Handler:
    """Admit only an operator, and pass their name on."""

    @functools.wraps(handler)
    async def guarded(request: web.Request) -> web.Response:
        operator = await _operator(request)
        listener = request.app[STATE].listener
        with listener.trusting(listener.peer(request.transport)):
            return await handler(request, operator)

    return guarded


def actor(operator: str) -> str:
    """What the audit log calls an operator."""
    return f"{operator}@web"


@routes.post("/api/session")
async def sign_in(request: web.Request) -> web.Response:
    """Trade a token for a cookie."""
    context = request.app[STATE]
    _refuse_other_sites(request)
    if request.content_type != "application/json":  # A form on another site cannot send this.
        raise Rejection(415, "send Content-Type: application/json")
    operator = _holder(request, (await read_form(request, SignInForm, _LARGEST_SIGN_IN)).token)
    switch = context.service.switch
    with context.listener.trusting(context.listener.peer(request.transport)):
        known = (await context.memory(switch)).sessions
        cookie, changed = known.begin(operator, switch.inventory.serve.operators[operator])
        await _save(context, known, changed)
        await context.audit("sign_in", actor=actor(operator), detail=f"from {request.remote}")
    response = reply({"operator": operator, "csrf": auth.csrf_token(cookie)})
    _set_cookie(context, response, cookie, auth.SESSION_LIFETIME)
    return response


@routes.get("/api/session")
@for_operators
async def whoami(request: web.Request, operator: str) -> web.Response:
    """The operator's name, and the CSRF token that goes with the cookie."""
    cookie = _cookie(request)
    return reply({"operator": operator, "csrf": auth.csrf_token(cookie) if cookie else None})


@routes.delete("/api/session")
@for_operators
async def sign_out(request: web.Request, operator: str) -> web.Response:
    """End the session here too, so that a copy of the cookie is worth nothing."""
    context = request.app[STATE]
    known = (await context.memory(context.service.switch)).sessions
    await _save(context, known, known.end(_cookie(request)))
    response = reply({"operator": None})
    _set_cookie(context, response, "", 0)
    return response


async def _operator(request: web.Request) -> str:
    context = request.app[STATE]
    scheme, _, token = request.headers.get("Authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        return _holder(request, token)
    switch, cookie = context.service.switch, _cookie(request)
    operator = (await context.memory(switch)).sessions.operator(cookie, switch.inventory.serve.operators)
    if operator is None:
        raise Rejection(401, "sign in, or send Authorization: Bearer and an operator's token", _CHALLENGE)
    if request.method not in ("GET", "HEAD"):
        _refuse_other_sites(request)
        offered = request.headers.get("X-CSRF-Token", "").encode(errors="replace")
        if not hmac.compare_digest(offered, auth.csrf_token(cookie).encode()):
            raise Rejection(403, "the X-CSRF-Token header is missing or wrong; reload the page")
    return operator


def _holder(request: web.Request, token: str) -> str:
    """A right token always passes: behind a proxy, a guesser and an operator share one address."""
    context = request.app[STATE]
    operators = context.service.switch.inventory.serve.operators
    if operator := holder(operators, token):
        return operator
    if wait := context.wrong_tokens.guess(request.remote or ""):
        raise Rejection(429, "Wrong token, and too many of them", {"Retry-After": str(wait)})
    hint = "" if operators else ": serve.operators names nobody; run `killswitch token NAME`"
    raise Rejection(401, f"Wrong token{hint}", _CHALLENGE)


def _refuse_other_sites(request: web.Request) -> None:
    if request.headers.get("Sec-Fetch-Site", "same-origin") != "same-origin":
        raise Rejection(403, "this request came from another site")


def _cookie(request: web.Request) -> str:
    return request.cookies.get(request.app[STATE].cookie, "")


def _set_cookie(context: AppState, response: web.Response, value: str, age: int) -> None:
    response.set_cookie(
        context.cookie, value, max_age=age, secure=context.secure, httponly=True, samesite="Strict"
    )


async def _save(context: AppState, known: auth.Sessions, keys: list[str]) -> None:
    journal = context.service.switch.journal

    def write() -> None:
        for key in keys:
            if session := known.open.get(key):
                journal.put(auth.SESSIONS_SPACE, key, session.record())
            else:
                journal.delete(auth.SESSIONS_SPACE, key)

    await asyncio.wait([in_thread(write)], timeout=DISK_PATIENCE)


_LONG_POLL = 2.0
_MOST_ENTRIES = 1000

_Text = Annotated[str, Field(max_length=2000)]


class ScopeForm(Form):
    assets: tuple[str, ...] = ()
    only: tuple[str, ...] = ()


class PlanForm(ScopeForm):
    level: int | str


class ActForm(ScopeForm):
    reason: _Text = ""
    pin: _Text | None = None
    dry_run: bool = False


class HaltForm(PlanForm, ActForm):
    confirmation: _Text | None = None
    now: bool = False


class ResumeForm(ActForm):
    to: int | str | None = None
    restore_tokens: bool = False
    ids: tuple[str, ...] | None = None
    skip_missed: bool = False


class AnswerForm(Form):
    id: str
    server: str | None = None
    answer: _Text


@routes.get("/api/state")
@for_operators
async def overview(request: web.Request, operator: str) -> web.Response:
    """All that the page shows. With `after`, wait a little for news."""
    context = request.app[STATE]
    context.overview.refresh()
    if "after" in request.query:
        await context.service.activity.news(_number(request, "after", 0), _LONG_POLL)
    return reply({"operator": operator, **await context.overview.document()})


@routes.get("/api/status")
@for_operators
async def status(request: web.Request, operator: str) -> web.Response:
    """Ask the servers now."""
    found = await request.app[STATE].service.switch.status_async(only=tuple(request.query.getall("only", ())))
    return reply(found.to_dict())


@routes.get("/api/log")
@for_operators
async def log(request: web.Request, operator: str) -> web.Response:
    """The end of this controller's audit log."""
    read = request.app[STATE].service.switch.journal.read_log
    limit = min(_number(request, "limit", 50), _MOST_ENTRIES)
    return reply({"entries": await in_thread(partial(read, limit, request.query.get("halt_id")))})


@routes.post("/api/plan")
@for_operators
async def plan(request: web.Request, operator: str) -> web.Response:
    """What a halt would stop, and what it will ask for."""
    form, switch = await read_form(request, PlanForm), request.app[STATE].service.switch
    level = Level.parse(form.level)
    steps = switch.plan(level, assets=form.assets, only=form.only)
    return reply(
        {
            "level": int(level),
            "needs_pin": switch.needs_pin(level),
            "confirmation": switch.inventory.confirmation if level is Level.ALL else None,
            "steps": [step.to_dict() for step in steps],
            "lines": shown([*failure_lines(steps), *plan_lines(steps)]),
            "suggestions": suggestions(switch.inventory, form.assets),
        }
    )


@routes.post("/api/halt")
@for_operators
async def halt(request: web.Request, operator: str) -> web.Response:
    """Halt, and answer with the result."""
    form, context = await read_form(request, HaltForm), request.app[STATE]
    keywords = form.model_dump(exclude={"level", "pin"})
    keywords["confirmation"] = (
        form.confirmation and form.confirmation.strip()
    )  # A phone's keyboard adds a space.
    act = partial(context.service.activity.halt, context.service.switch, Level.parse(form.level), **keywords)
    return _answer(await _attempt(context, operator, form.pin, act))


@routes.post("/api/resume")
@for_operators
async def resume(request: web.Request, operator: str) -> web.Response:
    """Resume. A dry run says what would start, and whether the PIN is due."""
    form, context = await read_form(request, ResumeForm), request.app[STATE]
    switch = context.service.switch
    to = None if form.to is None else Level.parse(form.to)
    act = partial(context.service.activity.resume, switch, to=to, **form.model_dump(exclude={"to", "pin"}))
    result = await _attempt(context, operator, form.pin, act)
    due = switch.needs_pin(guards.resume_level(result.level, form.restore_tokens))
    return _answer(result, needs_pin=due)


@routes.get("/api/questions")
@for_operators
async def open_questions(request: web.Request, operator: str) -> web.Response:
    """Ask for agents' open questions now."""
    return reply(await read_questions(request.app[STATE].service.switch))


@routes.post("/api/answer")
@for_operators
async def answer(request: web.Request, operator: str) -> web.Response:
    """Answer an agent's question."""
    form, service = await read_form(request, AnswerForm), request.app[STATE].service
    if not form.answer.strip():
        raise Rejection(400, "The answer is blank")
    error = await answer_question(service.switch, form.server, form.id, form.answer, actor(operator))
    service.activity.touch()
    return reply({"success": error is None, "error": error}, 409 if error else 200)


async def _attempt(
    context: AppState, operator: str, pin: str | None, act: Callable[..., Coroutine[Any, Any, HaltResult]]
) -> HaltResult:
    """Run it to its end whatever becomes of the request, and count a wrong PIN against this operator alone.

    Past the limit the PIN is left out rather than the request refused, so what needs none still works.
    """
    # Counted beforehand, or guesses sent side by side would all be tried.
    wait = context.wrong_pins.guess(operator) if pin else 0
    wrong = False
    try:
        result = await asyncio.shield(
            context.tasks.spawn(act(pin=None if wait else pin, actor=actor(operator)), True)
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
