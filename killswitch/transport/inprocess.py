"""Logins through asyncssh. Importing this takes a quarter of a second: see `LazyAsyncSsh`."""

import asyncio
import contextlib
import socket
from collections.abc import Callable
from typing import Any, cast

import asyncssh

from killswitch.threads import in_thread
from killswitch.transport import causes
from killswitch.transport.handshake import Connection, OtherKeyType
from killswitch.transport.hostkeys import KnownHosts
from killswitch.transport.shell import Stream, Unreachable
from killswitch.transport.target import Target
from killswitch.transport.tasks import Scope, close_when_done, shared
from killswitch.transport.turns import Turn


class Link(Stream):
    """A connection: to a server, with one shell on it, or to a bastion, with none."""

    def __init__(self, connection: Connection) -> None:
        super().__init__()
        self.connection = connection
        self.channel: asyncssh.SSHClientChannel[bytes] | None = None
        self.on_close += [connection.abort, connection.logged_in.cancel]
        connection.login.on_lost.append(lambda: self.finish("connection lost"))

    def finish(self, why: str) -> None:
        self.end(why)
        self.close()

    def write(self, data: bytes) -> None:
        if self.channel and self.alive:
            with contextlib.suppress(OSError):  # The channel is closing; the reader will hear why.
                self.channel.write(data)


class _Session(asyncssh.SSHClientSession[bytes]):
    def __init__(self, link: Link) -> None:
        self._link = link
        self._ending = "connection lost"

    def data_received(self, data: bytes, datatype: asyncssh.DataType) -> None:
        (self._link.feed_errors if datatype else self._link.feed)(data)

    def eof_received(self) -> bool:
        return True

    def exit_status_received(self, status: int) -> None:
        self._ending = f"exit status {status}"

    def exit_signal_received(self, signal: str, core_dumped: bool, msg: str, lang: str) -> None:
        self._ending = f"killed by signal {signal}"

    def connection_lost(self, exc: Exception | None) -> None:
        self._link.finish(self._ending)


class AsyncSsh:
    def __init__(self, scope: Scope, lasting: bool) -> None:
        self._scope = scope
        self._lasting = lasting

    async def login(self, target: Target, way: socket.socket | Link, turn: Turn) -> Link | None:
        """Log in over a socket or through a bastion. None asks for another go, on a new one."""
        files = target.user_known_hosts + target.paths("globalknownhostsfile")
        known = await target.files.get(("hosts", files), lambda: in_thread(lambda: KnownHosts(files)))
        connection = Connection(target, known, turn, self._lasting or target.request.is_bastion)
        link = self._scope.hold(Link(connection))
        with contextlib.ExitStack() as failure:
            failure.callback(link.close)
            turn.expect(causes.no_answer(target))
            await self._attach(target, connection, way)
            try:
                await connection.logged_in
            except Exception as error:
                meaning = await connection.login.failure(error)
                if isinstance(meaning, OtherKeyType):
                    return None
                raise meaning from None
            failure.pop_all()
        return link

    async def start(self, target: Target, link: Link, turn: Turn, command: str) -> Stream:
        turn.expect(f"no shell started on {target.place}", f"check the login scripts of {target.user}")
        with contextlib.ExitStack() as failure:
            failure.callback(link.close)
            try:
                link.channel, _ = await link.connection.create_session(
                    lambda: _Session(link), command, encoding=None, request_pty=False
                )
            except (asyncssh.Error, OSError) as error:
                link.end(str(error))
            if not await link.greet():
                raise causes.no_shell(target.place, target.user, link)
            failure.pop_all()
        return link

    async def _attach(self, target: Target, connection: Connection, way: socket.socket | Link) -> None:
        if isinstance(way, socket.socket):
            await asyncio.get_running_loop().create_connection(lambda: connection, sock=way)
            return
        # A forward cannot be called off, and one that nobody closes would stay on the bastion.
        forward = self._scope.spawn(_forward(target, way, lambda: connection))
        try:
            await shared(forward)
        except asyncio.CancelledError:
            close_when_done(forward)
            raise


async def _forward(target: Target, bastion: Link, session: Callable[[], Connection]) -> Connection:
    try:
        _, connection = await bastion.connection.create_connection(
            cast(Any, session), target.host, target.port
        )
    except asyncssh.ChannelOpenError:
        failure: Unreachable = causes.not_forwarded(target) if bastion.alive else causes.Dropped(target)
        raise failure from None
    return cast(Connection, connection)
