import json

import pytest

from killswitch.agents import operate, replies
from killswitch.inventory import load
from killswitch.journal import Journal
from killswitch.model import UsageError
from tests.agents.users import install, python

ASK = "s = Session({!r})\nwith s.turn(): print(s.ask('Deploy?', 'é%\\t' * 2000))"
WORDS = "it's $(touch /srv/ran) `id` 100%\n\\ é"


def boot(fleet, **options):
    server = fleet.server("a", **{"login": "ops", **options})
    install(server)
    idle = {"servers": "a", "role": "agent", "process": {"match": "^/srv/agent$"}}
    inventory = load(fleet.inventory(daemons={"agent": idle}))

    def put(operation, user=None, gate_dir=None, **arguments):
        where = {"inventory": inventory, "server": "a", "user": user, "gate_dir": gate_dir}
        return operate(operation, arguments, actor="ana", journal=Journal("test"), **where)

    return server, put


def test_the_command_stops_an_unprivileged_agent_over_ssh_and_leaves_no_file_of_roots(fleet, controller):
    server, _ = boot(fleet)
    assert python(server, "trader", "print(StopProtocol().pre_tool_check('scribe'))") == "None"
    result = controller.run("agent", "stop", "scribe", "--server", "a", "--json").expect(0).json
    assert result["folders"] == [
        {"user": "trader", "gate_dir": "/srv/home/trader/.local/state/killswitch/gate"}
    ]
    assert python(server, "trader", "print(StopProtocol().is_stopped('scribe'))") == "True"
    assert {path.stat().st_uid for path in server.path("/srv/home/trader/.local").rglob("*")} == {2002}
    entry = json.loads((controller.state / "test/audit.jsonl").read_text().splitlines()[-1])
    assert (entry["operation"], entry["server"], entry["success"]) == ("stop", "a", True)


@pytest.mark.parametrize(
    "options", [{}, {"sh": "busybox", "busybox": True}, {"login": "trader", "sh": "bash"}]
)
async def test_a_question_and_its_answer_cross_as_text(fleet, options):
    server, put = boot(fleet, **options)
    python(server, "trader", ASK.format("scribe"))
    (question,) = (await put("questions"))["questions"]
    assert question["context"] == "é%\t" * 2000
    assert (await put("answer", question_id=question["id"], text=WORDS))["success"]
    assert python(server, "trader", ASK.format("scribe")) == WORDS
    assert not server.path("/srv/ran").exists()


async def test_among_several_users_a_stop_goes_to_the_one_whose_session_it_is(fleet):
    server, put = boot(fleet)
    python(server, "trader", "[StopProtocol().pre_tool_check(name) for name in ('scribe', 'main')]")
    python(server, "guest", "StopProtocol().pre_tool_check('main')")
    assert [folder["user"] for folder in (await put("stop", session_id="scribe"))["folders"]] == ["trader"]
    assert "choose with --user" in (await put("stop", session_id="main"))["error"]
    assert (await put("stop", user="guest", session_id="main"))["success"]
    stopped = {(row["user"], row["session_id"]): row["stopped"] for row in (await put("list"))["sessions"]}
    assert stopped == {("trader", "scribe"): True, ("trader", "main"): False, ("guest", "main"): True}


async def test_a_folder_elsewhere_is_reached_as_its_owner(fleet):
    server, put = boot(fleet)
    elsewhere = {"KILLSWITCH_GATE_DIR": "/srv/home/trader/gate"}
    python(server, "trader", "StopProtocol().pre_tool_check('scribe')", env=elsewhere)
    assert "found no gate folder" in (await put("stop", session_id="scribe"))["error"]
    assert "found no gate folder" in (await put("questions"))["warnings"][0]
    assert (await put("lock", gate_dir="/srv/home/trader/gate", entity="acme"))["success"]
    assert python(server, "trader", "print(StopProtocol().is_hands_off('acme'))", env=elsewhere) == "True"


async def test_what_keeps_a_request_from_its_folder_is_a_failure_with_the_cause(fleet):
    server, put = boot(fleet)
    assert "no user nobody-here" in (await put("list", user="nobody-here"))["error"]
    assert "no folder /srv/none" in (await put("list", gate_dir="/srv/none"))["error"]
    assert "not installed" in (await put("stop", user="trader", session_id="scribe"))["error"]
    server.power_off()
    result = await put("stop", session_id="scribe")
    assert (result["success"], Journal("test").read_log(1)[0]["error"]) == (False, result["error"])
    with pytest.raises(UsageError, match="no server 'b'"):
        await operate("list", actor="ana", journal=None, server="b")


@pytest.mark.parametrize(
    "text",
    [
        "",
        "Segmentation fault",
        "[]",
        '{"version": 1}',
        '{"version": 2, "message": "Stopped"}',
        '{"version": 1, "questions": [{"id": 7}]}',
        '{"version": 1, "questions": 7}',
        '{"version": 1, "locks": [{"entity": "a", "reason": "", "locked_at": 0, "locked_until": NaN}]}',
    ],
)
def test_a_reply_that_is_not_understood_is_no_success(text):
    assert replies.parse_reply(text)["error"].startswith("no usable reply")
