import asyncio
import contextlib
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from killswitch.inventory import Inventory, Server
from killswitch.transport import Connector, Unreachable
from tests.fleet import wait_until
from tests.fleet.sandbox import next_number


class Client:
    """A controller with its own ssh_config, which closes what it opened."""

    def __init__(self, fleet, folder, transport):
        self.strict = transport == "asyncssh"
        self.fleet, self.folder, self.transport = fleet, folder, transport
        self.config = folder / "ssh_config"
        self.configure("")
        self.cleanup = contextlib.ExitStack()

    def configure(self, text, keys=True):
        """ssh_config. The fleet's key and known hosts follow `text`, unless `keys` is false."""
        rest = f"Host *\nIdentityFile {self.fleet.key}\n" if keys else "Host *\n"
        self.config.write_text(f"{text}\n{rest}UserKnownHostsFile {self.fleet.known_hosts}\n")

    def entry(self, where, **settings):
        address = getattr(where, "address", where)
        return Server(**{"name": address, "address": address, "transport": self.transport, **settings})

    def connector(self, servers=1, lasting=False, known=(), **inventory):
        inventory = Inventory(name="test", servers={server.name: server for server in known}, **inventory)
        # Unless a test allows the handover, `ssh` is hidden, or it could cover for a broken asyncssh.
        with pytest.MonkeyPatch.context() as patch:
            if self.strict:
                patch.setenv("PATH", str(self.folder))
            connector = Connector(inventory, servers, lasting=lasting)
        self.cleanup.callback(connector.close)
        return connector

    async def open(self, where, timeout=30, **settings):
        return await self.connector().open(self.entry(where, **settings), timeout)

    async def run(self, where, script="id -un", **settings):
        return await self.finish(await self.open(where, **settings), script)

    async def failure(self, where, **settings):
        with pytest.raises(Unreachable) as caught:
            await self.open(where, **settings)
        return str(caught.value)

    def keygen(self, name, *options, kind="ed25519", passphrase=""):
        path = self.folder / name
        subprocess.run(["ssh-keygen", "-q", "-t", kind, "-N", passphrase, "-f", path, *options], check=True)
        return path

    def passphrase(self, key, *options):
        subprocess.run(["ssh-keygen", "-qp", "-P", "", "-N", "secret", "-f", key, *options], check=True)

    def copy_of_key(self, name="key"):
        return Path(shutil.copy(self.fleet.key, self.folder / name))

    def sign(self, authority, key, *options):
        subprocess.run(
            ["ssh-keygen", "-q", "-s", authority, "-I", "test", *options, f"{key}.pub"], check=True
        )

    @staticmethod
    def logins(server):
        return server.log.read_text().count("Accepted publickey")

    @staticmethod
    def children():
        """The command lines of this process's live children."""
        lines = subprocess.run(
            ["ps", "-ww", "-o", "args=", "--ppid", str(os.getpid())], capture_output=True, text=True
        ).stdout.splitlines()
        return [line for line in lines if not line.startswith(("ps ", "unshare ", "["))]

    @staticmethod
    async def finish(shell, script):
        shell.write(f"{script}\nexit\n".encode())
        output = b""
        while chunk := await shell.read():
            output += chunk
        shell.close()
        return output.decode().strip()

    @staticmethod
    async def until(condition):
        async with asyncio.timeout(30):
            while not condition():
                await asyncio.sleep(0.01)


@pytest.fixture(params=["ssh", "asyncssh"])
def transport(request):
    return request.param


@pytest.fixture
async def client(module_fleet, tmp_path, monkeypatch, transport):
    client = Client(module_fleet, tmp_path, transport)
    monkeypatch.setenv("KILLSWITCH_SSH_CONFIG", str(client.config))
    with client.cleanup:
        yield client


@pytest.fixture(scope="module")
def server(module_fleet):
    return module_fleet.server("plain")


@pytest.fixture
def boot(module_fleet):
    """Start a server for this test alone."""
    servers = []

    def boot(**options):
        servers.append(module_fleet.server(f"s{len(module_fleet.servers)}", **options))
        return servers[-1]

    yield boot
    for server in servers:
        server.power_off()


@pytest.fixture
def agent(client, monkeypatch):
    """An ssh-agent. Call it with the keys to add."""
    socket = client.fleet.folder / f"agent-{next_number()}"
    with subprocess.Popen(["ssh-agent", "-D", "-a", socket], stdout=subprocess.DEVNULL) as process:
        wait_until(socket.exists, "the agent")
        monkeypatch.setenv("SSH_AUTH_SOCK", str(socket))

        def add(*keys):
            subprocess.run(["ssh-add", "-q", *keys], check=True)

        add.socket, add.process = socket, process
        yield add
        process.kill()
