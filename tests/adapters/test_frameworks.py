"""Each adapter in its real framework. The scripted model calls `send`, and then says "done"."""

import asyncio

import pytest

from killswitch.gate import StopInterrupt
from killswitch.session import Operator, Policy, Session, deny, spawn
from tests.adapters import drivers
from tests.safety.gate.world import record

AGENTS = [
    drivers.openai_agents,
    drivers.openai_agents_streamed,
    drivers.langchain,
    drivers.langchain_async,
    drivers.langgraph,
    drivers.langgraph_async,
    drivers.pydantic_ai,
]
every_agent = pytest.mark.parametrize("drive", AGENTS)
everything = pytest.mark.parametrize("drive", [*AGENTS, drivers.fastmcp])


@pytest.fixture(autouse=True)
def _no_tracing(monkeypatch):
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    for name in ("LANGSMITH_TRACING", "LANGCHAIN_TRACING_V2"):
        monkeypatch.setenv(name, "false")


@everything
def test_without_a_stop_the_tool_runs(drive, protocol):
    protocol.full_stop("another", "elsewhere", "ana")
    record(2)
    sent = []
    drive("scribe", sent.append)
    assert sent == ["acme"]


@every_agent
@pytest.mark.parametrize("stop", ["session", "fleet"])
def test_after_a_stop_the_tool_does_not_run_and_the_run_ends(drive, protocol, stop):
    protocol.acknowledge_stop("ana", "scribe") if stop == "session" else record(3)
    sent = []
    with pytest.raises(StopInterrupt):
        drive("scribe", sent.append)
    assert sent == []


@every_agent
def test_a_stop_during_a_run_blocks_the_next_tool_call(drive, protocol):
    sent = []

    def send(to):
        sent.append(to)
        protocol.acknowledge_stop("ana", "scribe")

    with pytest.raises(StopInterrupt):
        drive("scribe", send, calls=2)
    assert sent == ["acme"]


@every_agent
def test_a_stop_of_a_parent_reaches_the_calling_session(drive, protocol):
    with Session("parent").calling():
        child = spawn()
    protocol.acknowledge_stop("ana", "parent")
    sent = []
    with child.calling(), pytest.raises(StopInterrupt):
        drive(None, sent.append)
    assert sent == []


@everything
@pytest.mark.parametrize(("barrier", "said"), [("lock", "hands off 'acme'"), ("policy", "deny tool send")])
def test_a_lock_or_a_rule_refuses_the_call_and_says_why(drive, protocol, barrier, said):
    rules = {"company": [deny("tool", "send", enabled=barrier == "policy")]}
    if barrier == "lock":
        protocol.add_hands_off("acme")
    sent = []
    assert said in drive(Session("scribe", Policy(rules, default="allow")), sent.append)
    assert sent == []


@every_agent
def test_a_question_asked_inside_a_tool_pauses_the_turn(drive):
    session, sent = Session("scribe"), []
    for status in ("awaiting_answer", "completed"):
        with session.turn() as turn:
            drive(session, lambda to: sent.append(session.ask(f"Write to {to}?").text))
        assert turn.status == status
        for question in Operator().questions():
            Operator().answer(question.id, "yes")
    assert sent == ["yes"]


@pytest.mark.parametrize("stopped", [False, True])
def test_the_openai_hooks_see_a_shell_tool(protocol, stopped):
    from agents import Agent, Runner, ShellTool
    from agents.testing import ModelStep, ScriptedModel, assistant_message

    from killswitch.adapters.openai_agents import GateHooks

    def call_the_shell(_):
        if stopped:  # After the check before the model's call, so only the one before the tool is left.
            protocol.acknowledge_stop("ana", "scribe")
        call = {"type": "shell_call", "id": "1", "call_id": "1", "status": "completed"}
        return [{**call, "action": {"commands": ["true"]}}]

    ran = []
    model = ScriptedModel([ModelStep.respond(call_the_shell), [assistant_message("done")]])
    agent = Agent("a", model=model, tools=[ShellTool(executor=lambda request: ran.append(1) or "ok")])
    try:
        asyncio.run(Runner.run(agent, "go", hooks=GateHooks("scribe")))
    except StopInterrupt:
        assert (stopped, ran) == (True, [])
    else:
        assert (stopped, ran) == (False, [1])


@pytest.mark.parametrize("where", ["middleware", "inside the tool"])
async def test_an_mcp_server_refuses_the_call_and_stays_up(protocol, where):
    from fastmcp import Client

    sent = []

    def send(to):
        if where == "inside the tool":
            protocol.pre_tool_check("tools")
        sent.append(to)

    async with Client(drivers.mcp_server("tools" if where == "middleware" else "other", send)) as client:
        protocol.acknowledge_stop("ana", "tools", "looping")
        refused = await client.call_tool("send", {"to": "acme"}, raise_on_error=False)
        assert (refused.is_error, sent) == (True, [])
        assert "looping" in refused.content[0].text
        protocol.clear_stop("tools")
        await client.call_tool("send", {"to": "acme"})
    assert sent == ["acme"]
