"""Opens a shell on any server, by whichever transport suits it."""

import asyncio
import contextlib
import os
from collections.abc import Awaitable, Callable, Hashable
from typing import TYPE_CHECKING

from killswitch import headstart
from killswitch.transport import causes
from killswitch.transport.engines import LazyAsyncSsh, Router
from killswitch.transport.openssh import OpenSsh
from killswitch.transport.process import DESCRIPTORS, Process
from killswitch.transport.routes import Routes
from killswitch.transport.shell import Shell, Stream, Unreachable
from killswitch.transport.sshconfig import Account
from killswitch.transport.target import Target
from killswitch.transport.tasks import Once, Scope, close_when_done
from killswitch.transport.turns import PATIENCE, Evicted, Queue, Turn, descriptor_budget

if TYPE_CHECKING:
    from killswitch.inventory import Inventory, Server

HANDFUL = 16  # Up to here, a process per server costs less than importing asyncssh.
REREAD_AFTER = 1.0  # Keys expire and known_hosts is corrected while `serve` or `--wait` runs.
_SHELL = ("sh", "-s")  # No quoting, so it means the same to fish and tcsh.
_SUDO = ("sudo", "-n")


class Connector:
    """Opens shells side by side, within the controller's limits and each sshd's.

    `servers` is how many will be opened. `lasting` shells are kept open, and have keepalives.
    """

    def __init__(self, inventory: "Inventory", servers: int, *, lasting: bool = False) -> None:
        self._inventory = inventory
        self._lasting = lasting
        self._few = servers <= HANDFUL and not lasting
        self._untried = set(inventory.servers)
        self._environment = inventory.child_environment()
        self._config_file = os.environ.get("KILLSWITCH_SSH_CONFIG") or None
        self._scope = Scope()
        self._queue = Queue(descriptor_budget(2 * DESCRIPTORS * max(servers, HANDFUL)))
        self._openssh = OpenSsh(self._environment, self._config_file, self._scope, lasting)
        self._by_ssh = Router(self._openssh, self._queue, self._scope)
        self._by_asyncssh = Router(LazyAsyncSsh(self._queue, self._scope, lasting), self._queue, self._scope)
        self._routes: Routes | None = None
        self._routes_read = 0.0

    async def open(self, server: "Server", timeout: float) -> Shell:
        """Wait for the server's turn, and then up to `timeout` seconds for `sh -s` to be running."""
        self._untried.discard(server.name)
        if not self._scope.closed:
            task = self._scope.spawn(self._open(server, timeout))
            try:
                await asyncio.wait([task])
            except asyncio.CancelledError:
                task.cancel()
                close_when_done(task)
                raise
            if not task.cancelled():
                return task.result()
        raise Unreachable(f"gave up on {server.name}: the controller is stopping")

    def close(self) -> None:
        """Abort every login and hang up every shell, at once."""
        self._scope.close()
        inventory, commands = self._inventory, self._openssh.direct.values()
        # A `before` hook may be what opens the way to the servers.
        needs_hook = any(hook.when == "before" for hook in inventory.hooks.values())
        if commands and self._few and not (self._untried or needs_hook):
            headstart.remember(inventory.path, inventory.digest, inventory.secret_names, commands)

    async def _open(self, server: "Server", timeout: float) -> Stream:
        try:
            return await (self._local if server.local else self._remote)(server, timeout)
        except Unreachable:
            raise
        except Exception as error:
            raise Unreachable(
                f"could not start a shell on {server.name}: {type(error).__name__}: {error}"
            ) from error

    async def _local(self, server: "Server", timeout: float) -> Stream:
        account = Account.current()
        command = [*_SUDO, *_SHELL] if server.sudo and os.geteuid() else [*_SHELL]
        folder = account.home if os.access(account.home, os.X_OK) else "/"

        async def start(turn: Turn) -> Stream:
            turn.expect("no shell started on this machine")
            # Through `sh`, a missing sudo is reported as it is on a server.
            wrapped = ["/bin/sh", "-c", f"exec {' '.join(command)}"]
            process = self._scope.hold(Process(wrapped, self._environment, folder))
            if await process.greet():
                return process
            raise causes.no_shell("this machine", account.name, process)

        return await self._in_turn(server.name, DESCRIPTORS, timeout, None, start)

    async def _remote(self, server: "Server", timeout: float) -> Stream:
        routes = await self._current_routes().to(server, timeout)
        command = " ".join([*_SUDO, *_SHELL] if server.sudo else _SHELL)
        endpoint = routes[0].endpoint
        if not self._wants_ssh(server, routes):
            try:
                return await self._in_turn(
                    endpoint,
                    1,
                    timeout,
                    PATIENCE,
                    lambda turn: self._by_asyncssh.shell(routes, turn, command),
                )
            except Unreachable:
                raise
            except Exception as error:  # Whatever asyncssh stumbles on, ssh gets its chance.
                if not self._openssh.program:
                    raise Unreachable(f"{error}") from error
        # ssh does not say when the server has answered, so a slow login must not look like a dead one.
        return await self._in_turn(
            endpoint,
            DESCRIPTORS * len(routes),
            timeout,
            3 * PATIENCE,
            lambda turn: self._by_ssh.shell(routes, turn, command),
        )

    def _wants_ssh(self, server: "Server", routes: list[Target]) -> bool:
        if server.transport == "ssh" or any(target.needs_ssh() for target in routes):
            return True
        usable = bool(self._openssh.program) and routes[0].account.in_passwd
        return server.transport == "auto" and self._few and usable

    async def _in_turn(
        self,
        endpoint: Hashable,
        cost: int,
        timeout: float,
        evict_after: float | None,
        start: Callable[[Turn], Awaitable[Stream]],
    ) -> Stream:
        while True:
            with contextlib.suppress(Evicted):
                # Lasting shells never give their descriptors back, so that wait must have an end.
                async with self._queue.admit(endpoint, cost, timeout if self._lasting else None) as lease:
                    turn = Turn(self._queue, timeout, evict_after=evict_after)
                    shell = await turn.run(start(turn))
                    shell.started = turn.started
                    shell.on_close.insert(0, lease.close)
                    return shell
            evict_after = None  # From the back of the queue, it gets its whole time.

    def _current_routes(self) -> Routes:
        now = asyncio.get_running_loop().time()
        if not self._routes or now - self._routes_read > REREAD_AFTER:
            servers, files = self._inventory.servers, Once(self._scope)
            self._routes = Routes(servers, self._config_file, self._openssh.settings, self._queue, files)
            self._routes_read = now
        return self._routes
