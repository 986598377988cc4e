"""What can be told of a private key without loading it, or asyncssh."""

import binascii
import os
import re
from dataclasses import dataclass

_OPENSSH_KEY = re.compile(rb"-----BEGIN OPENSSH PRIVATE KEY-----(.*?)-----END", re.DOTALL)
_MAGIC = b"openssh-key-v1\0"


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
