"""What every shell does, however it was reached."""

import asyncio
import gc
import hashlib
import os
import pwd
import signal
import subprocess
import sys

import pytest

from killswitch.transport import Unreachable
from tests.fleet import needs
from tests.fleet.sandbox import next_number


@pytest.fixture(params=["ssh", "asyncssh", "local"])
def way(request):
    return request.param


@pytest.fixture
def transport(way):
    return "auto" if way == "local" else way


@pytest.fixture
def start(client, server, way):
    return lambda **settings: client.open(server, local=way == "local", **settings)


@pytest.fixture
def disk(server, way, tmp_path):
    """A folder as the shell names it, and as the test does."""
    return (tmp_path, tmp_path) if way == "local" else ("/tmp", server.path("/tmp"))


async def test_a_shell_runs_where_it_should(client, start, way):
    before = asyncio.get_running_loop().time()
    shell = await start()
    assert before <= shell.started <= asyncio.get_running_loop().time()
    assert await client.finish(shell, "uname -n") == (os.uname().nodename if way == "local" else "plain")


async def test_output_is_bytes_and_errors_stay_out_of_it(start):
    shell = await start()
    shell.write(b"echo first >&2; echo '\033[2Jlast' >&2; printf '\\377\\0ok'; exit 7\n")
    assert await shell.read() == b"\xff\0ok"
    assert await shell.read() == b""
    assert shell.explain() == "exit status 7: first \\x1b[2Jlast"
    shell.write(b"too late\n")
    assert await shell.read() == b""


async def test_megabytes_pass_both_ways(client, start):
    text = "0123456789" * 200_000
    shell = await start()
    shell.write(b"sleep 0.1\n")
    shell.write(f"text={text}\n".encode())
    shell.write(b"")
    output = await client.finish(shell, 'echo "$text"')
    assert hashlib.sha256(output.encode()).digest() == hashlib.sha256(text.encode()).digest()


async def test_writing_to_a_shell_that_has_stopped_reading_does_not_raise(start):
    shell = await start()
    shell.write(b"exec <&-; echo deaf; sleep 0.1; exit 3\n")
    assert await shell.read() == b"deaf\n"
    reading = asyncio.ensure_future(shell.read())
    while not reading.done():
        shell.write(b"#" * 100)
        await asyncio.sleep(0)
    assert (reading.result(), shell.explain()) == (b"", "exit status 3")


async def test_a_cancelled_read_loses_nothing(client, start):
    shell = await start()
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(shell.read(), 0.01)
    assert await client.finish(shell, "echo kept") == "kept"


async def test_a_killed_shell_says_so(start, way):
    shell = await start()
    shell.write(b"kill -9 0\n")
    assert await shell.read() == b""
    assert shell.explain().startswith(("killed by signal", "connection lost"))


async def test_a_script_that_has_arrived_carries_on_after_close(client, start, disk):
    inside, outside = disk
    name = f"carried-{next_number()}"
    shell = await start()
    shell.write(
        f"echo in; until [ -e {inside}/{name}.go ]; do sleep 0.02; done; touch {inside}/{name}\n".encode()
    )
    await shell.read()
    reading = asyncio.ensure_future(shell.read())
    shell.close()
    shell.close()
    assert await reading == b""
    (outside / f"{name}.go").touch()
    await client.until((outside / name).exists)


async def test_closing_the_connector_ends_every_shell_and_descriptor(client, server, way):
    gc.collect()
    before = len(os.listdir("/proc/self/fd"))
    connector = client.connector()
    entry = client.entry(server, local=way == "local")
    shells = await asyncio.gather(*(connector.open(entry, 30) for _ in range(3)))
    connector.close()
    assert [await shell.read() for shell in shells] == [b""] * 3
    await client.until(lambda: len(os.listdir("/proc/self/fd")) <= before and not client.children())
    with pytest.raises(Unreachable, match="the controller is stopping"):
        await connector.open(entry, 30)


@needs("sudo")
async def test_sudo_gives_root(client, start):
    assert await client.finish(await start(user="ops", sudo=True), "id -un") == "root"


def test_ctrl_c_reaches_no_shell_and_the_exit_is_quiet(client, server, way):
    program = f"""
import asyncio, os, signal, sys
from killswitch.inventory import Inventory, Server
from killswitch.transport import Connector

async def main():
    connector = Connector(Inventory(name="t"), 1)
    server = Server(
        name="s", address="{server.address}", transport="{client.transport}", local={way == "local"}
    )
    shell = await connector.open(server, 60)
    signal.signal(signal.SIGINT, lambda *_: None)
    os.killpg(0, signal.SIGINT)
    shell.write(b"sleep 0.05; echo alive\\n")
    print(await shell.read(), "asyncssh" in sys.modules)
    connector.close()

asyncio.run(main())
"""
    done = subprocess.run(
        [sys.executable, "-W", "default", "-c", program],
        capture_output=True,
        text=True,
        start_new_session=True,
    )
    assert (done.stdout, done.stderr) == (f"b'alive\\n' {way == 'asyncssh'}\n", "")


@pytest.mark.parametrize("way", ["local"])
class TestLocal:
    async def test_secrets_stay_out_of_the_environment(self, client, monkeypatch):
        monkeypatch.setenv("VENUE_KEY", "hidden")
        monkeypatch.setenv("OTHER", "shown")
        connector = client.connector(secret_names=frozenset({"VENUE_KEY"}))
        shell = await connector.open(client.entry("here", local=True), 30)
        assert await client.finish(shell, 'echo "$VENUE_KEY/$OTHER"') == "/shown"

    async def test_a_daemon_that_keeps_the_pipes_does_not_hide_the_end(self, client, start):
        pid = int(await client.finish(await start(), "sleep 100 & echo $!"))
        assert os.path.exists(f"/proc/{pid}/fd/1")
        os.kill(pid, signal.SIGKILL)

    async def test_only_a_user_who_is_not_root_needs_sudo(self, client, start, monkeypatch, tmp_path):
        (tmp_path / "sh").symlink_to("/bin/sh")
        monkeypatch.setenv("PATH", str(tmp_path))
        assert await client.finish(await start(sudo=True), "echo root") == "root"
        monkeypatch.setattr(os, "geteuid", lambda: 1000)
        with pytest.raises(Unreachable, match="on this machine, sudo is not installed"):
            await start(sudo=True)

    async def test_it_starts_at_home_or_else_at_the_root(self, client, start, monkeypatch):
        assert await client.finish(await start(), "pwd") == pwd.getpwuid(0).pw_dir
        monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
        monkeypatch.setenv("HOME", "/nowhere")
        assert await client.finish(await start(), "pwd") == "/"

    async def test_a_failure_to_fork_is_that_servers_result(self, start, monkeypatch):
        def refuse(*_, **__):
            raise BlockingIOError(11, "Resource temporarily unavailable")

        monkeypatch.setattr(subprocess, "Popen", refuse)
        with pytest.raises(Unreachable, match=r"could not start a shell on .*temporarily unavailable"):
            await start()
