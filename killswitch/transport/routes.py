"""From a server in the inventory to the SSH logins that reach it, with all that ssh_config says of them."""

import contextlib
import os
import re
from collections.abc import Awaitable, Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from killswitch.threads import in_thread
from killswitch.transport.admission import LoginQueue, LoginTurn, Slots
from killswitch.transport.shell import Unreachable
from killswitch.transport.sshconfig import LocalUser, Options, SshConfig, Unsure, expand_tokens
from killswitch.transport.tasks import Once

if TYPE_CHECKING:
    from killswitch.inventory import Server

_DEFAULT_PATHS = {
    "identityfile": tuple(
        f"~/.ssh/id_{kind}" for kind in ("rsa", "ecdsa", "ecdsa_sk", "ed25519", "ed25519_sk")
    ),
    "userknownhostsfile": ("~/.ssh/known_hosts", "~/.ssh/known_hosts2"),
    "globalknownhostsfile": ("/etc/ssh/ssh_known_hosts", "/etc/ssh/ssh_known_hosts2"),
}
_PATHS = (*_DEFAULT_PATHS, "certificatefile", "identityagent")

# A server whose settings include any other keyword goes to the system `ssh`.
_HONOURED = """
    addressfamily certificatefile ciphers globalknownhostsfile gssapiauthentication hostkeyalgorithms
    hostkeyalias hostname identitiesonly identityagent identityfile kexalgorithms macs port proxyjump user
    userknownhostsfile
"""
_BESIDE_THE_POINT = """
    addkeystoagent batchmode canonicalizehostname casignaturealgorithms challengeresponseauthentication
    checkhostip clearallforwardings compression connectionattempts connecttimeout controlmaster controlpath
    controlpersist dynamicforward enableescapecommandline escapechar exitonforwardfailure fingerprinthash
    forkafterauthentication forwardagent forwardx11 forwardx11timeout forwardx11trusted gatewayports
    gssapidelegatecredentials gssapikexalgorithms hashknownhosts hostbasedacceptedalgorithms ignoreunknown
    ipqos kbdinteractiveauthentication localcommand localforward loglevel nohostauthenticationforlocalhost
    numberofpasswordprompts obscurekeystroketiming passwordauthentication permitlocalcommand protocol
    pubkeyacceptedalgorithms pubkeyacceptedkeytypes rekeylimit remotecommand remoteforward requesttty
    requiredrsasize sendenv serveralivecountmax serveraliveinterval sessiontype stdinnull
    streamlocalbindunlink stricthostkeychecking tcpkeepalive updatehostkeys usekeychain useroaming
    visualhostkey warnweakcrypto xauthlocation
"""
_UNDERSTOOD = frozenset((_HONOURED + _BESIDE_THE_POINT).split())
_HARMLESS = {
    "gssapikeyexchange": "no",
    "hostbasedauthentication": "no",
    "preferredauthentications": "publickey",
    "proxycommand": "none",
    "pubkeyauthentication": "yes",
    "verifyhostkeydns": "no",
}

_HOP = re.compile(r"(?:ssh://)?(?:(.+)@)?(?:\[([^]]+)\]|([^:@]+))(?::([0-9]{1,5}))?/?")
# The way to write ProxyJump before it existed. Taken for one, it shares the bastion and checks its key.
_PLAIN_PROXY = re.compile(r"ssh(?: -q)?(?: (\w[\w.@-]*))? -W (?:%h|\[%h\]):%p(?: -q)?(?(1)| (\w[\w.@-]*))")
_MOST_HOPS = 8
LEAST_READING_TIME = 5.0  # Every server waits on this one reading, so no short deadline may fail it.


@dataclass(frozen=True)
class SshRequest:
    """What would stand on the command line of `ssh`."""

    alias: str
    user: str | None = None
    port: int | None = None
    identity_file: str | None = None
    known_hosts: str | None = None
    is_bastion: bool = False


@dataclass(frozen=True)
class SshTarget:
    request: SshRequest
    via: "SshTarget | None"
    options: Options = field(compare=False)
    account: LocalUser = field(compare=False)
    files: Once = field(compare=False)
    read_by_ssh: bool = field(compare=False, default=False)

    def get(self, keyword: str, default: str = "") -> str:
        return self.options.get(keyword, (default,))[0]

    def enabled(self, keyword: str) -> bool:
        return self.get(keyword).lower() in ("yes", "true")

    @property
    def host(self) -> str:
        return self.get("hostname")

    @property
    def port(self) -> int:
        return int(self.get("port", "22"))

    @property
    def user(self) -> str:
        return self.get("user", self.account.name)

    @property
    def place(self) -> str:
        """For messages: `trade03:22`, `bastion gate:22`, `trade03:22 via gate`."""
        host = f"[{self.host}]" if ":" in self.host else self.host
        role = "bastion " if self.request.is_bastion else ""
        return f"{role}{host}:{self.port}" + (f" via {self.via.host}" if self.via else "")

    @property
    def endpoint(self) -> Hashable:
        """Equal for logins that count against the same sshd's MaxStartups."""
        command = self.get("proxycommand")
        return command if re.search(r"(^|[ /])ssh ", command) else (self.host, self.port, self.via)

    @property
    def key_name(self) -> str:
        """Its name in known_hosts."""
        return self.get("hostkeyalias").lower() or (
            self.host if self.port == 22 else f"[{self.host}]:{self.port}"
        )

    @property
    def user_known_hosts(self) -> tuple[str, ...]:
        """The inventory's file replaces the user's for a server, and joins them for its bastion."""
        named = (self.request.known_hosts,) if self.request.known_hosts else ()
        return named if named and not self.request.is_bastion else named + self.paths("userknownhostsfile")

    @property
    def named_keys(self) -> tuple[str, ...]:
        named = (self.request.identity_file,) if self.request.identity_file else ()
        return named + (self.paths("identityfile") if "identityfile" in self.options else ())

    @property
    def agent(self) -> str:
        """The path of the agent's socket, if there is one."""
        setting = self.get("identityagent", "SSH_AUTH_SOCK")
        if re.fullmatch(r"SSH_AUTH_SOCK|\$\w+", setting):
            return os.environ.get(setting.removeprefix("$"), "")
        return "".join(self.paths("identityagent"))

    def paths(self, keyword: str) -> tuple[str, ...]:
        values = self.options.get(keyword, _DEFAULT_PATHS.get(keyword, ()))
        return tuple(self.account.expand(value) for value in values if value.lower() != "none")

    def needs_ssh(self) -> bool:
        """Whether it, or a bastion before it, has a setting that only the system `ssh` can honour."""
        foreign = any(
            self.get(keyword).lower().split(",")[0] != _HARMLESS.get(keyword)
            for keyword in self.options.keys() - _UNDERSTOOD
        )
        return foreign or self.read_by_ssh or bool(self.via and self.via.needs_ssh())


def _with_tokens_expanded(options: Options, alias: str, account: LocalUser) -> Options:
    """Raises `Unsure` at a token, or a port, that it does not know."""
    port = options.get("port", ("22",))[0]
    if not port.isdecimal():
        raise Unsure(f"Port {port}")
    tokens = {"h": options["hostname"][0], "n": alias, "p": port, "u": account.name, "d": account.home}
    tokens |= {"r": options.get("user", (account.name,))[0], "i": str(os.getuid())}
    return options | {
        keyword: tuple(expand_tokens(value, tokens) for value in options[keyword])
        for keyword in (*_PATHS, "proxyjump")
        if keyword in options
    }


class Routes:
    """One reading of ssh_config, and of the key files that it names."""

    def __init__(
        self,
        servers: "Mapping[str, Server]",
        config_file: str | None,
        ask_ssh: Callable[[SshRequest], Awaitable[Options]],
        queue: LoginQueue,
        files: Once,
    ) -> None:
        self._servers = servers
        self._config_file = config_file
        self._ask_ssh = ask_ssh
        self._queue = queue
        self._files = files
        self._askers = Slots(8)

    async def to(self, server: "Server", timeout: float) -> list[SshTarget]:
        """One target for each of its `jump` alternatives, each leading back through its bastions."""
        request = _request(server)
        return [await self._target(request, _hops(jump), timeout, listed=True) for jump in server.jump] or [
            await self._target(request, None, timeout)
        ]

    async def _target(
        self,
        request: SshRequest,
        hops: Sequence[str] | None,
        timeout: float,
        listed: bool = False,
        depth: int = 0,
    ) -> SshTarget:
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

    async def _bastion(self, hop: str, behind: SshRequest, timeout: float, listed: bool) -> SshRequest:
        found = _HOP.fullmatch(hop)
        if not found:
            raise Unreachable(f"cannot read the jump host {hop!r}; write it as [user@]host[:port]")
        user, alias, port = found[1], found[2] or found[3], int(found[4]) if found[4] else None
        if listed and alias in self._servers:
            known = _request(self._servers[alias])
            return replace(known, user=user or known.user, port=port or known.port, is_bastion=True)
        request = SshRequest(alias, user, port, behind.identity_file, behind.known_hosts, is_bastion=True)
        if listed and "user" not in (await self._settings(request, timeout)).options:
            return replace(request, user=behind.user)
        return request

    async def _settings(self, request: SshRequest, timeout: float) -> SshTarget:
        config = await self._files.get("config", lambda: self._read_config(timeout))
        given: Options = {
            key: (str(value),) for key, value in (("user", request.user), ("port", request.port)) if value
        }
        try:
            options = _with_tokens_expanded(
                config.lookup(request.alias, given), request.alias, config.account
            )
        except Unsure:
            options = await self._files.get(request, lambda: self._ask(request, config.account, timeout))
            return SshTarget(request, None, options, config.account, self._files, read_by_ssh=True)
        return SshTarget(request, None, options, config.account, self._files)

    async def _read_config(self, timeout: float) -> SshConfig:
        turn = LoginTurn(self._queue, max(timeout, LEAST_READING_TIME))
        turn.expect("ssh_config could not be read", "is the home folder on a disk that hangs?")
        return await turn.run(in_thread(lambda: SshConfig(LocalUser.current(), self._config_file)))

    async def _ask(self, request: SshRequest, account: LocalUser, timeout: float) -> Options:
        with contextlib.closing(await self._askers.take()) as lease:
            lease.expire(0.25)
            turn = LoginTurn(self._queue, timeout)
            turn.expect(f"`ssh -G {request.alias}` did not finish", "check ssh_config's `Match exec` lines")
            options = await turn.run(self._ask_ssh(request))
        if not request.user and options["user"] == (account.name,):
            del options["user"]  # `ssh -G` prints the default as if it had been set.
        return options


def _request(server: "Server") -> SshRequest:
    identity, known = (str(path) if path else None for path in (server.identity_file, server.known_hosts))
    return SshRequest(server.address, server.user, server.port, identity, known)


def _hops(jump: str) -> list[str]:
    return [] if jump.lower() in ("", "none") else [hop.strip() for hop in jump.split(",")]


def _configured_hops(target: SshTarget) -> list[str]:
    plain = _PLAIN_PROXY.fullmatch(target.get("proxycommand"))
    return _hops(plain[1] or plain[2] if plain else target.get("proxyjump"))
