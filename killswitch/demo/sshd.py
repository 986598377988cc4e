"""SSH servers inside this process, on loopback. A login runs real commands, as the user of this process."""

import asyncio
import contextlib
import os
import signal
import subprocess
import warnings
import weakref
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Self

with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # It imports ciphers that cryptography has deprecated.
    import asyncssh

ADDRESS = "127.0.0.1"
_CHUNK = 1 << 16


class EmbeddedServers:
    """Any number of servers, which share one new host key and let in one new client key.

    Each costs a descriptor, and each login four more, so a large fleet needs a higher `ulimit -n`.
    """

    def __init__(self, folder: Path) -> None:
        self.identity_file = folder / "id_ed25519"
        self.known_hosts = folder / "known_hosts"
        host_key, client_key = (asyncssh.generate_private_key("ssh-ed25519") for _ in range(2))
        self.identity_file.touch(0o600, exist_ok=False)
        self.identity_file.write_bytes(client_key.export_private_key())
        self.known_hosts.write_bytes(f"[{ADDRESS}]:* ".encode() + host_key.export_public_key())
        self._options = asyncssh.SSHServerConnectionOptions(
            server_host_keys=[host_key],
            authorized_client_keys=asyncssh.import_authorized_keys(client_key.export_public_key().decode()),
            x509_trusted_certs=None,
            gss_host=None,
            agent_forwarding=False,
            allow_pty=False,
            encoding=None,
        )
        self._listeners: dict[int, asyncssh.SSHAcceptor] = {}
        self._connections: weakref.WeakSet[asyncssh.SSHServerConnection] = weakref.WeakSet()
        self._shells: set[asyncio.subprocess.Process] = set()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        for port in list(self._listeners):
            self.stop(port)
        for connection in list(self._connections):
            connection.abort()
        for shell in self._shells:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(shell.pid, signal.SIGKILL)
        if self._shells:
            await asyncio.wait([asyncio.ensure_future(shell.wait()) for shell in self._shells], timeout=5)

    async def start(self, home: Path, environment: Mapping[str, str], port: int = 0) -> int:
        """Start a server whose logins begin in `home`, and return its port."""
        run = partial(self._run, home, environment)
        listener = await asyncssh.listen(
            ADDRESS, port, options=self._options, acceptor=self._connections.add, process_factory=run
        )
        self._listeners[listener.get_port()] = listener
        return listener.get_port()

    def stop(self, port: int) -> None:
        """Refuse new connections. `start` with the same port brings the server back."""
        self._listeners.pop(port).close()

    async def _run(
        self, home: Path, environment: Mapping[str, str], login: "asyncssh.SSHServerProcess[bytes]"
    ) -> None:
        shell = await asyncio.create_subprocess_shell(
            login.command or "sh",
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            cwd=home,
            env=environment,
            start_new_session=True,
        )
        self._shells.add(shell)
        feeding = asyncio.create_task(_feed(login.stdin, shell.stdin))
        try:
            await asyncio.gather(_relay(shell.stdout, login.stdout), _relay(shell.stderr, login.stderr))
            login.exit(await shell.wait() & 0xFF)
        finally:
            feeding.cancel()
            self._shells.remove(shell)


async def _feed(source: "asyncssh.SSHReader[bytes]", sink: asyncio.StreamWriter | None) -> None:
    assert sink
    with contextlib.closing(sink), contextlib.suppress(OSError, asyncssh.Error):
        while data := await source.read(_CHUNK):
            sink.write(data)
            await sink.drain()


async def _relay(source: asyncio.StreamReader | None, sink: "asyncssh.SSHWriter[bytes]") -> None:
    assert source
    while data := await source.read(_CHUNK):
        # As under sshd, the command carries on after its client has gone.
        with contextlib.suppress(OSError, asyncssh.Error):
            sink.write(data)
            await sink.drain()
