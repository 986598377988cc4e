"""Key files and known_hosts, read without asyncssh, which refuses a whole file for one bad line."""

import binascii
import contextlib
import hmac
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass

from killswitch.transport.sshconfig import is_literal, matches

_OPENSSH_KEY = re.compile(rb"-----BEGIN OPENSSH PRIVATE KEY-----(.*?)-----END", re.DOTALL)
_MAGIC = b"openssh-key-v1\0"

AUTHORITY = "@cert-authority"
REVOKED = "@revoked"


@dataclass(frozen=True)
class KeyFile:
    path: str
    data: bytes = b""
    public: bytes = b""
    encrypted: bool = False
    error: str = ""

    @classmethod
    def read(cls, path: str) -> "KeyFile":
        try:
            with open(path, "rb") as file:
                data = file.read(1 << 20)
        except OSError as error:
            return cls(path, public=read_public(path + ".pub"), error=os.strerror(error.errno or 0))
        if found := _OPENSSH_KEY.search(data):
            cipher, rest = _string(decode(found[1]).removeprefix(_MAGIC))
            _, rest = _string(rest)  # The key derivation,
            _, rest = _string(rest)  # its options, and then the number of keys.
            return cls(path, data, _string(rest[4:])[0], encrypted=cipher not in (b"none", b""))
        # A password manager's agent is told which key to use by naming the public half.
        return cls(path, data, read_public(path + ".pub") or read_public(path), b"ENCRYPTED" in data)


def read_public(path: str) -> bytes:
    """The key in a `.pub` file, as it goes over the wire, or nothing."""
    try:
        with open(path, "rb") as file:
            kind, key = file.readline(1 << 16).split()[:2]
    except (OSError, ValueError):
        return b""
    return decode(key) if key_type(decode(key)).encode() == kind else b""


def key_type(key: bytes) -> str:
    return _string(key)[0].decode(errors="replace")


def decode(text: bytes) -> bytes:
    """Base64, or nothing if it is damaged."""
    try:
        return binascii.a2b_base64(text)
    except binascii.Error:
        return b""


def _string(data: bytes) -> tuple[bytes, bytes]:
    end = 4 + int.from_bytes(data[:4], "big")
    return data[4:end], data[end:]


class KnownHosts:
    def __init__(self, paths: Iterable[str]) -> None:
        self._named: dict[str, list[bytes]] = {}
        self._patterned: list[tuple[str, str, bytes]] = []
        # A hashed name cannot be looked up, and trying every line for every server is quadratic.
        # The key that the server presents can be.
        self._hashed: dict[bytes, dict[str, None]] = {}
        for path in paths:
            with contextlib.suppress(OSError), open(path, "rb") as file:
                for line in file:
                    self._add(line.decode(errors="replace").split())
        self.hashed_types = {key_type(key) for key in self._hashed}

    def keys(self, name: str, marker: str = "") -> list[bytes]:
        """Its keys, less those under a hashed name that has not been recognised yet."""
        found = [key for mark, hosts, key in self._patterned if mark == marker and _covers(hosts, name)]
        return found if marker else self._named.get(name, []) + found

    def trusts(self, name: str, key: bytes) -> bool:
        return key in self.keys(name) or self._recognise(name, key)

    def every_key(self, name: str) -> list[bytes]:
        """Slow, because it tries every hashed line."""
        for key in self._hashed:
            self._recognise(name, key)
        return self.keys(name)

    def _recognise(self, name: str, key: bytes) -> bool:
        lines = self._hashed.get(key, {})
        line = next((hosts for hosts in lines if _covers(hosts, name)), None)
        if line:
            del lines[line]  # Clones of one image share a key, and need not try this line again.
            self._named.setdefault(name, []).append(key)
        return bool(line)

    def _add(self, words: list[str]) -> None:
        marker = words.pop(0) if words and words[0].startswith("@") else ""
        if len(words) < 3 or words[0].startswith("#"):
            return
        hosts, key = words[0], decode(words[2].encode())
        if key_type(key) != words[1]:
            return
        if marker or not all(map(is_literal, hosts.split(","))):
            self._patterned.append((marker, hosts, key))
        elif hosts.startswith("|"):
            self._hashed.setdefault(key, {})[hosts] = None
        else:
            for name in hosts.lower().split(","):
                self._named.setdefault(name, []).append(key)


def _covers(hosts: str, name: str) -> bool:
    if not hosts.startswith("|1|"):
        return matches(name, hosts.lower().split(","))
    salt, _, digest = hosts[3:].encode().partition(b"|")
    return hmac.digest(decode(salt), name.encode(), "sha1") == decode(digest)
