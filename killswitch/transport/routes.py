"""From a server in the inventory to the ways of reaching it."""

import contextlib
import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from killswitch.threads import in_thread
from killswitch.transport.shell import Unreachable
from killswitch.transport.sshconfig import Account, Config, Options, Unsure
from killswitch.transport.target import Request, Target, with_tokens_expanded
from killswitch.transport.tasks import Once
from killswitch.transport.turns import Queue, Slots, Turn

if TYPE_CHECKING:
    from killswitch.inventory import Server

_HOP = re.compile(r"(?:ssh://)?(?:(.+)@)?(?:\[([^]]+)\]|([^:@]+))(?::([0-9]{1,5}))?/?")
# The way to write ProxyJump before it existed. Taken for one, it shares the bastion and checks its key.
_PLAIN_PROXY = re.compile(r"ssh(?: -q)?(?: (\w[\w.@-]*))? -W (?:%h|\[%h\]):%p(?: -q)?(?(1)| (\w[\w.@-]*))")
_MOST_HOPS = 8
_LEAST_READING_TIME = 5.0  # Every server waits on this one reading, so no short deadline may fail it.


class Routes:
    """One reading of ssh_config, and of the key files that it names."""

    def __init__(
        self,
        servers: "Mapping[str, Server]",
        config_file: str | None,
        ask_ssh: Callable[[Request], Awaitable[Options]],
        queue: Queue,
        files: Once,
    ) -> None:
        self._servers = servers
        self._config_file = config_file
        self._ask_ssh = ask_ssh
        self._queue = queue
        self._files = files
        self._askers = Slots(8)

    async def to(self, server: "Server", timeout: float) -> list[Target]:
        """One target for each of its `jump` alternatives, each leading back through its bastions."""
        request = _request(server)
        return [await self._target(request, _hops(jump), timeout, listed=True) for jump in server.jump] or [
            await self._target(request, None, timeout)
        ]

    async def _target(
        self,
        request: Request,
        hops: Sequence[str] | None,
        timeout: float,
        listed: bool = False,
        depth: int = 0,
    ) -> Target:
        """`hops` overrides ssh_config's proxy. They are `listed` if they come from the inventory."""
        if depth > _MOST_HOPS:
            raise Unreachable(
                f"the jump to {request.alias} goes round in a loop; give that bastion `ProxyJump none`"
            )
        target = await self._settings(request, timeout)
        if hops is None:
            hops, listed = _configured_hops(target), False
            if not hops:
                return target
        options = {**target.options, "proxycommand": ("none",)}
        if not hops:
            return replace(target, options=options)
        bastion = await self._bastion(hops[-1], request, timeout, listed)
        via = await self._target(bastion, hops[:-1] or None, timeout, listed, depth + 1)
        return replace(target, options=options, via=via)

    async def _bastion(self, hop: str, behind: Request, timeout: float, listed: bool) -> Request:
        found = _HOP.fullmatch(hop)
        if not found:
            raise Unreachable(f"cannot read the jump host {hop!r}; write it as [user@]host[:port]")
        user, alias, port = found[1], found[2] or found[3], int(found[4]) if found[4] else None
        if listed and alias in self._servers:
            known = _request(self._servers[alias])
            return replace(known, user=user or known.user, port=port or known.port, is_bastion=True)
        request = Request(alias, user, port, behind.identity_file, behind.known_hosts, is_bastion=True)
        if listed and "user" not in (await self._settings(request, timeout)).options:
            return replace(request, user=behind.user)
        return request

    async def _settings(self, request: Request, timeout: float) -> Target:
        config = await self._files.get("config", lambda: self._read_config(timeout))
        given: Options = {
            key: (str(value),) for key, value in (("user", request.user), ("port", request.port)) if value
        }
        try:
            options = with_tokens_expanded(config.lookup(request.alias, given), request.alias, config.account)
        except Unsure:
            options = await self._files.get(request, lambda: self._ask(request, config.account, timeout))
            return Target(request, None, options, config.account, self._files, read_by_ssh=True)
        return Target(request, None, options, config.account, self._files)

    async def _read_config(self, timeout: float) -> Config:
        turn = Turn(self._queue, max(timeout, _LEAST_READING_TIME))
        turn.expect("ssh_config could not be read", "is the home folder on a disk that hangs?")
        return await turn.run(in_thread(lambda: Config(Account.current(), self._config_file)))

    async def _ask(self, request: Request, account: Account, timeout: float) -> Options:
        with contextlib.closing(await self._askers.take()) as lease:
            lease.expire(0.25)
            turn = Turn(self._queue, timeout)
            turn.expect(f"`ssh -G {request.alias}` did not finish", "check ssh_config's `Match exec` lines")
            options = await turn.run(self._ask_ssh(request))
        if not request.user and options["user"] == (account.name,):
            del options["user"]  # `ssh -G` prints the default as if it had been set.
        return options


def _request(server: "Server") -> Request:
    identity, known = (str(path) if path else None for path in (server.identity_file, server.known_hosts))
    return Request(server.address, server.user, server.port, identity, known)


def _hops(jump: str) -> list[str]:
    return [] if jump.lower() in ("", "none") else [hop.strip() for hop in jump.split(",")]


def _configured_hops(target: Target) -> list[str]:
    plain = _PLAIN_PROXY.fullmatch(target.get("proxycommand"))
    return _hops(plain[1] or plain[2] if plain else target.get("proxyjump"))
