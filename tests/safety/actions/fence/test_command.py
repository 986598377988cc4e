import asyncio
import os
import select
from dataclasses import replace

import pytest

from killswitch.actions.command import halt_variables, run_command
from killswitch.model import Halt, Level


@pytest.fixture
def child(tmp_path):
    """The pipe `alive`, which ends when every process that opened it has."""
    os.mkfifo(tmp_path / "alive")
    with open(os.open(tmp_path / "alive", os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as pipe:
        yield pipe


async def read(pipe):
    assert (await asyncio.to_thread(select.select, [pipe], [], [], 30))[0]
    return pipe.read(100)


async def test_it_runs_in_the_inventorys_folder_with_no_input_and_no_secret(inventory, tmp_path, monkeypatch):
    monkeypatch.setenv("API_KEY", "s3cret")
    monkeypatch.setenv("REGION", "eu")
    assert (await run_command("cat; env >seen", inventory, 30)).ok
    seen = (tmp_path / "seen").read_text()
    assert "REGION=eu" in seen
    assert "s3cret" not in seen
    assert "KILLSWITCH_COMMAND" not in seen


async def test_its_text_is_not_on_a_command_line(inventory):
    ran = await run_command("ps -o args= -p $$ # needle", inventory, 30)
    assert "sh -c" in ran.output
    assert "needle" not in ran.output


@pytest.mark.parametrize(
    ("reason", "seen"),
    [("'\"\n$(touch x)", "'\"\n$(touch x)"), ("a\0b\ud800", "ab?"), ("é" * 200_000, "é" * 50_000)],
    ids=["shell", "unencodable", "huge"],
)
async def test_any_reason_arrives_as_text(inventory, tmp_path, reason, seen):
    halt = Halt("h1", Level.ASSET, "test", assets=("BTC-USD", "ETH-*"), actor="ana", reason=reason)
    command = 'printf %s "$KILLSWITCH_LEVEL|$KILLSWITCH_ASSETS|$KILLSWITCH_ACTOR|$KILLSWITCH_REASON" >seen'
    await run_command(command, inventory, 30, halt_variables(halt))
    assert (tmp_path / "seen").read_text() == f"1|BTC-USD ETH-*|ana|{seen}"


async def test_a_failure_is_explained_with_the_printable_end_of_its_output(inventory):
    ran = await run_command("seq 200000; printf '\\033[2J\\377 last' >&2; exit 3", inventory, 30)
    assert not ran.ok
    assert ran.explain().startswith("exited 3: ...")
    assert ran.explain().endswith("200000 \\x1b[2J\ufffd last")
    assert len(ran.explain()) < 400


async def test_a_missing_folder_is_a_result(inventory, tmp_path):
    ran = await run_command("true", replace(inventory, path=tmp_path / "gone/killswitch.yaml"), 30)
    assert (ran.ok, ran.timed_out) == (False, False)
    assert "could not start" in ran.explain()


async def test_a_timeout_ends_every_process_even_one_that_ignores_term(inventory, child):
    ran = await run_command("trap '' TERM; exec 3>alive; sleep 600 & sleep 600", inventory, 1)
    assert (ran.ok, ran.timed_out, ran.explain()) == (False, True, "did not finish within 1s")
    assert await read(child) == b""


async def test_a_cancellation_ends_every_process(inventory, child):
    running = asyncio.create_task(run_command("exec 3>alive; sleep 600 & echo up >&3; wait", inventory, 600))
    assert await read(child) == b"up\n"
    running.cancel()
    with pytest.raises(asyncio.CancelledError):
        await running
    assert await read(child) == b""


async def test_a_background_child_is_not_waited_for_and_can_go_on_printing(inventory, tmp_path, child):
    command = "(until test -e go; do sleep 0.02; done; seq 100000 && echo survived >&3) 3>alive &"
    assert (await run_command(command, inventory, 30)).ok
    (tmp_path / "go").touch()
    assert await read(child) == b"survived\n"
