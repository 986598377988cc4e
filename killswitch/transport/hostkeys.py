"""known_hosts, read once and indexed. A line that makes no sense is skipped, as OpenSSH does."""

import contextlib
import hmac
from collections.abc import Iterable

from killswitch.transport.keyfiles import decode, key_type
from killswitch.transport.patterns import is_literal, matches

AUTHORITY = "@cert-authority"
REVOKED = "@revoked"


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
