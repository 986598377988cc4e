"""One asyncssh connection, from its first byte to a finished login."""

import asyncio
import copy
import functools
from collections.abc import Callable, Sequence

import asyncssh
from asyncssh import encryption, kex, mac, public_key

from killswitch.transport import causes
from killswitch.transport.hostkeys import AUTHORITY, REVOKED, KnownHosts
from killswitch.transport.identities import Keyring
from killswitch.transport.keyfiles import key_type
from killswitch.transport.openssh import KEEPALIVE_INTERVAL, KEEPALIVES_MISSED
from killswitch.transport.patterns import algorithms
from killswitch.transport.target import Target
from killswitch.transport.turns import Turn

_QUICKEST = ("curve25519-sha256", "aes128-gcm@openssh.com", "aes256-gcm@openssh.com", "aes128-ctr")
_HOST_KEYS = (
    *("ssh-ed25519", "ecdsa-sha2-nistp256", "ecdsa-sha2-nistp384", "ecdsa-sha2-nistp521"),
    *("rsa-sha2-512", "rsa-sha2-256"),
)


class OtherKeyType(Exception):
    """The server's key is known, under a hashed name, but is not of the type that was asked for."""


class Connection(asyncssh.SSHClientConnection):
    """Built directly, since `asyncssh.connect` reads every file again, in asyncio's shared threads."""

    def __init__(self, target: Target, known: KnownHosts, turn: Turn, keepalive: bool) -> None:
        loop = asyncio.get_running_loop()
        self.login = _Login(target, known)
        self.turn = turn
        self.logged_in: asyncio.Future[None] = loop.create_future()
        settings = (target.get(keyword) for keyword in ("kexalgorithms", "ciphers", "macs"))
        options = copy.copy(_options(*settings, keepalive))
        options.host, options.port, options.username = target.host, target.port, target.user
        options.host_key_alias = target.get("hostkeyalias").lower() or None
        options.server_host_key_algs = self.login.host_key_algorithms()
        options.protocol_factory = lambda: self.login
        options.waiter = self.logged_in
        super().__init__(loop, options, wait="auth")

    def data_received(self, data: bytes, datatype: asyncssh.DataType = None) -> None:
        self.turn.heard()
        super().data_received(data, datatype)

    def validate_server_host_key(self, key_data: bytes) -> asyncssh.SSHKey:
        self.login.presented = key_data
        key = super().validate_server_host_key(key_data)
        if key.public_data in self.login.revoked:  # Even inside a good certificate.
            self.login.presented = key.public_data
            raise asyncssh.HostKeyNotVerifiable("revoked")
        return key

    def gss_mic_auth_requested(self) -> bool:
        """Called when the server takes Kerberos tickets, which are left to the system `ssh`."""
        self.login.keys.ssh_has_more |= self.login.target.enabled("gssapiauthentication")
        return False


class _Login(asyncssh.SSHClient):
    def __init__(self, target: Target, known: KnownHosts) -> None:
        self.target = target
        self.keys = Keyring(target)
        self.presented = b""
        self.on_lost: list[Callable[[], None]] = []
        self._known = known
        self._authenticating = False
        # For another port, ssh also accepts a key that is listed under the bare name.
        self._names = list(
            dict.fromkeys([target.key_name, target.get("hostkeyalias").lower() or target.host])
        )
        self._authorities = self._listed(AUTHORITY)
        self.revoked = self._listed(REVOKED)
        self._types = {key_type(key) for key in self._listed("")}

    def host_key_algorithms(self) -> list[str]:
        """Those that can be checked come first, or a known server could show a key that is not."""
        types = self._types or self._known.hashed_types
        ours = sorted(_HOST_KEYS, key=lambda name: ("ssh-rsa" if "rsa" in name else name) not in types)
        if self._authorities:
            ours[:0] = [f"{name}-cert-v01@openssh.com" for name in _HOST_KEYS]
        supported = _names([*public_key.get_certificate_algs(), *public_key.get_public_key_algs()])
        allowed = _choose(self.target.get("hostkeyalgorithms"), ours, supported)
        return sorted(allowed, key=lambda name: ours.index(name) if name in ours else len(ours))

    def validate_host_public_key(self, host: str, addr: str, port: int, key: asyncssh.SSHKey) -> bool:
        name, *bare = self._names
        return self._known.trusts(name, key.public_data) or any(
            self._known.trusts(other, key.public_data) and not self._known.every_key(name) for other in bare
        )

    def validate_host_ca_key(self, host: str, addr: str, port: int, key: asyncssh.SSHKey) -> bool:
        return key.public_data in self._authorities and key.public_data not in self.revoked

    def begin_auth(self, username: str) -> None:
        self._authenticating = True

    async def public_key_auth_requested(self) -> asyncssh.SSHKeyPair | None:
        return await self.keys.next()

    def connection_lost(self, exc: Exception | None) -> None:
        while self.on_lost:
            self.on_lost.pop()()

    async def failure(self, error: Exception) -> Exception:
        """What the error that ended the login means."""
        if isinstance(error, asyncssh.HostKeyNotVerifiable):
            return self._bad_host_key()
        cut_short = "Too many authentication failures" in str(error)
        if cut_short or isinstance(error, asyncssh.PermissionDenied):
            denial = await causes.denied(self.target)
            # ssh offers the agent's keys before the files in ssh_config, so it may get further.
            other_order = cut_short and "identityfile" in self.target.options
            more = other_order or self.keys.ssh_has_more or self.target.paths("controlpath")
            return causes.NeedsSsh(denial) if more else denial
        if isinstance(error, asyncssh.ConnectionLost | OSError) and not self._authenticating:
            return causes.Dropped(self.target)
        return causes.NeedsSsh(f"the login to {self.target.place} failed: {error}; try `ssh` by hand")

    def _bad_host_key(self) -> Exception:
        if self.presented in self.revoked:
            return causes.revoked_key(self.target)
        if "-cert-" in key_type(self.presented):  # ssh may know the key inside it.
            return causes.NeedsSsh(f"the host certificate of {self.target.place} is not valid; renew it")
        types = {key_type(key) for name in self._names for key in self._known.every_key(name)}
        if not types:
            return causes.unknown_key(self.target)
        if types != self._types and key_type(self.presented) not in types:
            return OtherKeyType()
        return causes.changed_key(self.target)

    def _listed(self, marker: str) -> list[bytes]:
        return [key for name in self._names for key in self._known.keys(name, marker)]


@functools.lru_cache(maxsize=64)
def _options(exchanges: str, ciphers: str, macs: str, keepalive: bool) -> asyncssh.SSHClientConnectionOptions:
    def offer(setting: str, default: Sequence[bytes], supported: Sequence[bytes]) -> list[str]:
        ours = sorted(_names(default), key=lambda name: name not in _QUICKEST)
        return _choose(setting, ours, _names(supported))

    return asyncssh.SSHClientConnectionOptions(
        config=None,
        known_hosts=([], [], []),  # Nothing is trusted but what `_Login` accepts.
        x509_trusted_certs=None,
        x509_trusted_cert_paths=[],
        client_keys=None,
        gss_host=None,
        preferred_auth=["publickey", "gssapi-with-mic"],
        kex_algs=offer(exchanges, kex.get_default_kex_algs(), kex.get_kex_algs()),
        encryption_algs=offer(
            ciphers, encryption.get_default_encryption_algs(), encryption.get_encryption_algs()
        ),
        mac_algs=offer(macs, mac.get_default_mac_algs(), mac.get_mac_algs()),
        compression_algs=None,
        login_timeout=0,
        keepalive_interval=KEEPALIVE_INTERVAL if keepalive else 0,
        keepalive_count_max=KEEPALIVES_MISSED,
        utf8_decode_errors="replace",
    )


def _choose(setting: str, ours: Sequence[str], supported: Sequence[str]) -> list[str]:
    if chosen := algorithms(setting, ours, supported):
        return chosen
    raise causes.NeedsSsh(f"asyncssh has none of {setting}; install OpenSSH's client")


def _names(names: Sequence[bytes]) -> list[str]:
    return [name.decode() for name in names if not name.startswith(b"gss-")]
