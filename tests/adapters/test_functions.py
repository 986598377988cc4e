import inspect

import pytest

from killswitch.adapters import gated
from killswitch.gate import HandsOffError, StopInterrupt
from killswitch.session import Policy, PolicyError, Session
from tests.safety.gate.world import record


def test_a_function_runs_until_its_session_is_stopped(protocol):
    sent = []

    @gated("scribe")
    def send(to: str) -> str:
        """Send a mail."""
        sent.append(to)
        return "sent"

    assert (send("a"), send.__doc__, str(inspect.signature(send))) == (
        "sent",
        "Send a mail.",
        "(to: str) -> str",
    )
    protocol.acknowledge_stop("ana", "scribe")
    with pytest.raises(StopInterrupt):
        send("b")
    assert sent == ["a"]


async def test_a_coroutine_is_checked_when_it_runs():
    sent = []

    @gated
    async def send(to):
        sent.append(to)

    await send("a")
    made_before_the_halt = send("b")
    record(3)
    with pytest.raises(StopInterrupt):
        await made_before_the_halt
    assert (sent, inspect.iscoroutinefunction(send)) == (["a"], True)


def test_with_no_session_a_call_belongs_to_the_calling_one_or_to_default(protocol):
    send = gated(lambda: "sent")
    with Session("strict", Policy(default="deny")).calling(), pytest.raises(PolicyError):
        send()
    assert send() == "sent"
    protocol.acknowledge_stop("ana", "default")
    with pytest.raises(StopInterrupt):
        send()


@pytest.mark.parametrize("entity", ["to", lambda tool, arguments: arguments["to"]])
def test_the_entity_is_found_however_it_is_passed(protocol, entity):
    @gated("scribe", entity=entity)
    def send(to="acme"):
        return "sent"

    protocol.add_hands_off("acme")
    for call in (send, lambda: send("acme"), lambda: send(to=["other", "acme"])):
        with pytest.raises(HandsOffError):
            call()
    assert send("other") == "sent"
    protocol.add_hands_off("send")
    with pytest.raises(HandsOffError):
        send("other")


def test_a_misspelt_entity_argument_is_an_error():
    with pytest.raises(ValueError, match="has no argument 'too'"):
        gated(entity="too")(lambda to: None)
