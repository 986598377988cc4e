"""One SSH login, with everything that the inventory and ssh_config say about it."""

import os
import re
from collections.abc import Hashable
from dataclasses import dataclass, field

from killswitch.transport.sshconfig import Account, Options, Unsure, expand_tokens
from killswitch.transport.tasks import Once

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


@dataclass(frozen=True)
class Request:
    """What would stand on the command line of `ssh`."""

    alias: str
    user: str | None = None
    port: int | None = None
    identity_file: str | None = None
    known_hosts: str | None = None
    is_bastion: bool = False


@dataclass(frozen=True)
class Target:
    request: Request
    via: "Target | None"
    options: Options = field(compare=False)
    account: Account = field(compare=False)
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


def with_tokens_expanded(options: Options, alias: str, account: Account) -> Options:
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
