"""The PIN, as a salted scrypt hash. It guards against mistakes; the SSH key is the authority."""

import hashlib
import hmac
import os
import unicodedata

from killswitch.model import UsageError

MIN_LENGTH = 4
_COST, _BLOCK, _LANES = 14, 8, 1
_MOST_MEMORY = 256 * 2**20


def hash_pin(pin: str) -> str:
    """The text for an inventory's `pin_hash`."""
    if len(pin) < MIN_LENGTH:
        raise UsageError(f"the PIN is too short; use at least {MIN_LENGTH} characters")
    salt = os.urandom(16)
    return f"scrypt${_COST}${_BLOCK}${_LANES}${salt.hex()}${_derive(pin, salt, _COST, _BLOCK, _LANES).hex()}"


def verify_pin(pin: str, hashed: str) -> bool:
    """Whether this is the PIN. No PIN fits a hash that is damaged."""
    try:
        scheme, cost, block, lanes, salt, expected = hashed.split("$")
        derived = _derive(pin, bytes.fromhex(salt), int(cost), int(block), int(lanes))
        return scheme == "scrypt" and hmac.compare_digest(derived, bytes.fromhex(expected))
    except (ValueError, TypeError, OverflowError):
        return False


def _derive(pin: str, salt: bytes, cost: int, block: int, lanes: int) -> bytes:
    # A phone and a laptop may send the same letter as different code points.
    typed = unicodedata.normalize("NFKC", pin).encode(errors="surrogatepass")
    return hashlib.scrypt(typed, salt=salt, n=2**cost, r=block, p=lanes, maxmem=_MOST_MEMORY, dklen=32)
