"""Operators' tokens. They are 256 random bits, so a fast hash is enough, and checking one costs nothing."""

import hashlib
import hmac
import secrets
from collections.abc import Mapping


def new_token() -> str:
    """A token that a double tap selects whole."""
    return f"ks_{secrets.token_hex(32)}"


def hash_token(token: str) -> str:
    """What `serve.operators` holds."""
    return f"sha256${hashlib.sha256(token.strip().encode(errors='replace')).hexdigest()}"


def holder(operators: Mapping[str, str], token: str) -> str | None:
    """Whose token this is."""
    hashed = hash_token(token)
    return next((name for name, kept in operators.items() if hmac.compare_digest(kept, hashed)), None)
