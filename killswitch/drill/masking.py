"""A command line that is fit for a report: bots are often started with a key among their arguments."""

import re
from collections.abc import Iterable

from killswitch.text import printable

_MASK = "***"
_LONGEST = 200
_SECRET_NAME = re.compile(r"(?i)key|secret|token|pass|pwd|pin\b|auth|cred|dsn|bearer|seed|mnemonic|^-[kpt]$")
_URL = re.compile(r"([a-z][a-z0-9+.-]*://).*", re.IGNORECASE)
_RANDOM = re.compile(r"(?=.*[0-9]|(?:.*?[a-z][A-Z]){2})[A-Za-z0-9+_=:-][A-Za-z0-9+/_=:-]{15,}")


def masked(command: str, secrets: Iterable[str]) -> str:
    """Hide these secrets, addresses, long random words, and all after an option that names a secret."""
    for secret in filter(None, secrets):
        command = command.replace(secret, _MASK)
    shown, hiding = [], False
    for word in command.split():
        name, equals, value = word.partition("=")
        named = bool(_SECRET_NAME.search(name)) and (name.startswith("-") or bool(equals))
        if hiding and not word.startswith("--"):
            shown.append(_MASK)
            continue
        hiding = named
        if equals and re.fullmatch(r"[\w.-]{1,40}", name) and value.strip("="):
            shown.append(f"{name}={_MASK if named else _plain(value)}")
        else:
            shown.append(word if re.fullmatch(r"--[a-z][a-z-]*", word) else _plain(word))
    return printable(" ".join(shown), _LONGEST)


def _plain(word: str) -> str:
    return _MASK if _RANDOM.fullmatch(word) else _URL.sub(rf"\1{_MASK}", word)
