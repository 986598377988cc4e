"""One small agent for each framework. Each returns what its model, or its client, was told."""

import asyncio


def _send(effect):
    def send(to: str) -> str:
        """Send a mail."""
        effect(to)
        return "sent"

    return send


def openai_agents(session, effect, calls=1, streamed=False):
    from agents import Agent, RunConfig, Runner, UserError, function_tool
    from agents.testing import ScriptedModel, assistant_message, function_call

    from killswitch.adapters.openai_agents import GateHooks

    steps = [[function_call("send", {"to": "acme"}, call_id=str(number))] for number in range(calls)]
    model = ScriptedModel([*steps, [assistant_message("done")]])
    agent = Agent("scribe", model=model, tools=[function_tool(_send(effect))])
    options = {"hooks": GateHooks(session, entity="to"), "run_config": RunConfig(tracing_disabled=True)}

    async def stream():
        async for _ in Runner.run_streamed(agent, "go", **options).stream_events():
            pass

    try:
        asyncio.run(stream() if streamed else Runner.run(agent, "go", **options))
    except UserError as error:
        return str(error)
    return str(model.last_call.input)


def openai_agents_streamed(session, effect, calls=1):
    return openai_agents(session, effect, calls, streamed=True)


def _chat_model(calls):
    from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
    from langchain_core.messages import AIMessage

    class Scripted(GenericFakeChatModel):
        def bind_tools(self, *_, **__):
            return self

    wanted = [{"name": "send", "args": {"to": "acme"}, "id": str(number)} for number in range(calls)]
    return Scripted(messages=iter([*(AIMessage("", tool_calls=[call]) for call in wanted), "done"]))


def _invoke(graph, asynchronous):
    start = {"messages": ["go"]}
    return str(asyncio.run(graph.ainvoke(start)) if asynchronous else graph.invoke(start))


def langchain(session, effect, calls=1, asynchronous=False):
    from langchain.agents import create_agent
    from langchain.agents.middleware import ToolRetryMiddleware

    from killswitch.adapters.langchain import GateMiddleware

    middleware = [ToolRetryMiddleware(initial_delay=0), GateMiddleware(session, entity="to")]
    return _invoke(create_agent(_chat_model(calls), [_send(effect)], middleware=middleware), asynchronous)


def langchain_async(session, effect, calls=1):
    return langchain(session, effect, calls, asynchronous=True)


def langgraph(session, effect, calls=1, asynchronous=False):
    from langgraph.graph import START, MessagesState, StateGraph
    from langgraph.prebuilt import tools_condition

    from killswitch.adapters.langgraph import gated_tool_node

    model, graph = _chat_model(calls), StateGraph(MessagesState)
    graph.add_node("model", lambda state: {"messages": [model.invoke(state["messages"])]})
    graph.add_node("tools", gated_tool_node([_send(effect)], session, entity="to", handle_tool_errors=True))
    graph.add_edge(START, "model").add_conditional_edges("model", tools_condition).add_edge("tools", "model")
    return _invoke(graph.compile(), asynchronous)


def langgraph_async(session, effect, calls=1):
    return langgraph(session, effect, calls, asynchronous=True)


def pydantic_ai(session, effect, calls=1):
    from pydantic_ai import Agent, ModelResponse, TextPart, ToolCallPart
    from pydantic_ai.models.function import FunctionModel

    from killswitch.adapters.pydantic_ai import Gate

    parts = iter([*(ToolCallPart("send", {"to": "acme"}) for _ in range(calls)), TextPart("done")])
    model = FunctionModel(lambda *_: ModelResponse([next(parts)]))
    agent = Agent(model, tools=[_send(effect)], capabilities=[Gate(session, entity="to")])
    return str(asyncio.run(agent.run("go")).all_messages()[-2].parts[0].content)


def mcp_server(session, effect):
    from fastmcp import FastMCP

    from killswitch.adapters.fastmcp import GateMiddleware

    server = FastMCP("tools")
    server.tool(_send(effect))
    server.add_middleware(GateMiddleware(session, entity="to"))
    return server


def fastmcp(session, effect):
    from fastmcp import Client

    async def call():
        async with Client(mcp_server(session, effect)) as client:
            return (await client.call_tool("send", {"to": "acme"}, raise_on_error=False)).content[0].text

    return asyncio.run(call())
