"""Hooks against real commands and a real HTTP server."""

import asyncio
import json
import os
from pathlib import Path

import pytest

from killswitch.actions import hooks
from killswitch.inventory import InventoryError, load
from killswitch.model import Halt, Level, Status
from tests.exchanges import StandIn

REASON = "$(touch pwned); `touch pwned` '\"\n"
HALT = Halt("h1", Level.ASSET, "test", assets=("BTC-USD", "ETH-*"), actor="ana@desk", reason=REASON)


class Bot(StandIn):
    """A bot's control routes."""

    paused = False

    def answer(self, request):
        if request.line in ("POST /pause", "POST /start"):
            self.paused = request.path == "/pause"
        return 200, {"state": {"paused": self.paused, "uptime": 5}}


@pytest.fixture
def bot():
    with Bot() as server:
        yield server


@pytest.fixture
def hook(tmp_path):
    def write(**keys):
        path = tmp_path / "killswitch.yaml"
        path.write_text(json.dumps({"version": 1, "name": "test", "hooks": {"pause": {"level": 1, **keys}}}))
        inventory = load(path)
        return inventory.hooks["pause"], inventory, HALT

    return write


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.01)


async def test_a_command_gets_the_halt_as_text_in_its_environment(hook, tmp_path):
    run = 'printf %s "$KILLSWITCH_ACTION|$KILLSWITCH_ASSETS|$KILLSWITCH_REASON" >seen'
    step = await hooks.run(*hook(run=run))
    assert (step.status, step.unverified) == (Status.DONE, True)
    assert (tmp_path / "seen").read_text() == f"halt|BTC-USD ETH-*|{REASON}"
    assert not (tmp_path / "pwned").exists()


async def test_verify_is_asked_until_the_effect_shows(hook):
    step = await hooks.run(*hook(run="true", verify='echo >>asked; [ "$(wc -l <asked)" -ge 3 ]'))
    assert (step.status, step.unverified, step.detail) == (Status.DONE, False, "")


async def test_a_command_that_exits_0_without_effect_fails(hook):
    step = await hooks.run(*hook(run="true", verify="echo still trading; exit 1", timeout="1s"))
    assert (step.status, step.detail) == (Status.FAILED, "ran, but verify exited 1: still trading")


@pytest.mark.parametrize(
    ("verify", "status"),
    [({}, Status.FAILED), ({"verify": "false"}, Status.FAILED), ({"verify": "true"}, Status.ALREADY)],
)
async def test_a_command_that_fails_counts_only_if_verify_passes(hook, verify, status):
    step = await hooks.run(*hook(run="echo no such bot; exit 4", **verify))
    assert (step.status, step.unverified, "exited 4: no such bot" in step.detail) == (status, False, True)


@pytest.mark.parametrize("slow", ["run", "verify"])
async def test_a_hook_that_hangs_is_unknown_and_is_not_waited_for(hook, tmp_path, slow):
    hang = "trap '' TERM; echo $$ >pid; exec sleep 600"
    step = await hooks.run(*hook(**{"when": "before", "run": "true", "verify": "true", slow: hang}))
    process = Path(f"/proc/{int((tmp_path / 'pid').read_text())}")
    assert (step.status, step.detail.endswith("did not finish within 1s")) == (Status.UNKNOWN, True)
    assert process.exists()
    await until(lambda: not process.exists() and not hooks._ending)


async def test_a_request_carries_the_halt_and_its_secret_header(hook, bot, monkeypatch):
    monkeypatch.setenv("TOKEN", "s3cret")
    run = {"url": f"{bot.url}/pause", "headers": {"Authorization": "Bearer ${TOKEN}"}}
    step = await hooks.run(
        *hook(run=run, verify={"url": f"{bot.url}/state", "expect": {"state": {"paused": True}}})
    )
    sent, read = bot.requests
    assert (step.status, bot.paused, sent.headers["Authorization"]) == (Status.DONE, True, "Bearer s3cret")
    assert (read.line, read.body) == ("GET /state", "")
    details = {
        "halt_id": "h1",
        "inventory": "test",
        "level": 1,
        "assets": ["BTC-USD", "ETH-*"],
        "started_at": "",
    }
    assert sent.params == {
        "schema": 1,
        "action": "halt",
        "hook": "pause",
        "actor": "ana@desk",
        "reason": REASON,
        **details,
    }


async def test_a_request_can_have_its_own_method_and_body(hook, bot):
    await hooks.run(*hook(run={"url": bot.url, "method": "patch", "body": {"on": False, "share": 0}}))
    assert [(one.method, one.params) for one in bot.requests] == [("PATCH", {"on": False, "share": 0})]


@pytest.mark.parametrize(
    ("answer", "expect", "fits"),
    [
        ("paused\n", "paused", True),
        ("not paused", "paused", False),
        ({"paused": False}, {"paused": True}, False),
        ({"paused": 0}, {"paused": False}, False),
        ({}, {"orders": None}, False),
        ("paused", {"paused": True}, False),
        ([], [], True),
        ("false", False, True),
    ],
)
async def test_expect_passes_only_the_answer_that_it_names(hook, bot, answer, expect, fits):
    bot.fail("", 200, answer)
    step = await hooks.run(*hook(run={"url": bot.url, "expect": expect}))
    assert step.status is (Status.DONE if fits else Status.FAILED)


@pytest.mark.parametrize("code", [302, 401, 500])
async def test_an_error_or_a_redirect_fails(hook, bot, code):
    bot.fail("/pause", code, "token s3cret is wrong", {"Location": f"{bot.url}/login"})
    step = await hooks.run(*hook(run={"url": f"{bot.url}/pause"}))
    assert (step.status, step.detail, len(bot.requests)) == (Status.FAILED, f"got HTTP {code}", 1)


async def test_a_server_that_hangs_is_unknown_and_one_that_is_down_has_failed(hook, bot):
    bot.hang()
    assert (await hooks.run(*hook(run={"url": bot.url}, timeout="200ms"))).status is Status.UNKNOWN
    bot.__exit__()
    step = await hooks.run(*hook(run={"url": bot.url.replace("http", "https") + "/s3cret"}))
    assert (step.status, step.detail) == (Status.FAILED, "got no answer (Connection refused)")


@pytest.mark.parametrize(
    ("url", "token"),
    [
        ("file:///s3cret", "x"),
        ("{}/s3cret path", "x"),
        ("{}", "s3cret\r\nX: y"),
        ("{}", "s3cret\N{EURO SIGN}"),
    ],
)
async def test_a_request_that_cannot_be_sent_fails_without_showing_its_secrets(
    hook, bot, monkeypatch, url, token
):
    monkeypatch.setenv("ADDRESS", url.format(bot.url))
    monkeypatch.setenv("TOKEN", token)
    step = await hooks.run(*hook(run={"url": "${ADDRESS}", "headers": {"X-Token": "${TOKEN}"}}))
    assert (step.status, "s3cret" in step.detail, bot.requests) == (Status.FAILED, False, [])


async def test_a_missing_variable_fails_the_step_and_check_says_so(hook, monkeypatch):
    arguments = hook(run={"url": "${ADDRESS}"}, undo={"url": "${ADDRESS}"}, verify="false")
    step = await hooks.run(*arguments)
    remedy = "ADDRESS is not set; export it where killswitch runs"
    assert (step.status, step.detail) == (Status.FAILED, f"was not sent: {remedy}")
    assert hooks.problems(arguments[1]) == [f"hook pause: {remedy}"]
    monkeypatch.setitem(os.environ, "ADDRESS", "http://127.0.0.1")
    assert hooks.problems(arguments[1]) == []


@pytest.mark.parametrize("verified", [True, False])
async def test_undo_reverses_the_hook(hook, bot, verified):
    bot.paused = True
    check = {"verify_undo": {"url": bot.url, "expect": {"state": {"paused": False}}}} if verified else {}
    step = await hooks.undo(*hook(run="true", undo={"url": f"{bot.url}/start"}, **check))
    assert (step.status, step.unverified, bot.paused) == (Status.DONE, not verified, False)
    assert bot.requests[0].params["action"] == "resume"


async def test_undo_is_not_held_to_a_before_hooks_short_timeout(hook):
    step = await hooks.undo(*hook(when="before", timeout="1ms", run="true", undo="sleep 0.1"))
    assert step.status is Status.DONE


async def test_a_hook_without_undo_does_nothing_at_resume(hook, tmp_path):
    step = await hooks.undo(*hook(run="touch ran"))
    assert (step.status, (tmp_path / "ran").exists()) == (Status.ALREADY, False)


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"run": {"command": "true", "url": "http://bot"}}, "exactly one of command and url"),
        ({"run": "http://bot/pause"}, "an address, not a command"),
        ({"run": {"command": "true", "expect": "ok"}}, "only a request takes this key"),
        ({"run": {"url": "bot/pause"}}, "not a web address"),
        ({"run": {"url": "http://bot", "headers": {"X Y": "1"}}}, "not a header's name"),
        ({"run": "true", "verify_undo": "true"}, "no undo to verify"),
        ({"run": "true", "timeout": "0s"}, "above zero"),
    ],
)
def test_a_bad_hook_is_refused(hook, keys, words):
    with pytest.raises(InventoryError, match=words):
        hook(**keys)


def test_a_verify_that_any_answer_would_pass_draws_a_warning(hook):
    assert any("add `expect`" in one for one in hook(run="true", verify={"url": "http://bot"})[1].warnings)


async def test_a_login_in_the_address_is_sent_as_basic_auth(hook, bot, monkeypatch):
    seen, answer = [], bot.answer
    monkeypatch.setattr(bot, "answer", lambda request: seen.append(request) or answer(request))
    url = bot.url.replace("//", "//ops:p%40ss@") + "/pause"
    assert (await hooks.run(*hook(run={"url": url}))).status is Status.DONE
    assert (bot.paused, seen[0].headers["Authorization"]) == (True, "Basic b3BzOnBAc3M=")
