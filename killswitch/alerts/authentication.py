"""Whether a request comes from its source, in the ways that each kind of sender can show it."""

import base64
import hmac
from collections.abc import Mapping

from killswitch.inventory.sections.serve import AlertSource

_SIGNATURE_HEADERS = {
    "grafana": "X-Grafana-Alerting-Signature",
    "pagerduty": "X-PagerDuty-Signature",
    "generic": "X-Killswitch-Signature",
}
_TIMESTAMP_AGE = 300.0


def key_of(source: AlertSource) -> bytes:
    """The source's secret. Raises MissingSecret. A secret read from a file often ends in a newline."""
    return _raw(source.secret.reveal().strip())


def shows_secret(source: AlertSource, headers: Mapping[str, str]) -> bool:
    """Whether the headers hold the secret itself, so that the body need not be read to decide."""
    if source.kind == "pagerduty":
        return False
    offered = [_authorization(headers.get("Authorization", ""))]
    if source.kind == "generic":
        offered.append(_raw(headers.get("X-Killswitch-Token", "")))
    return any(token and hmac.compare_digest(token, key_of(source)) for token in offered)


def claims_signature(source: AlertSource, headers: Mapping[str, str]) -> bool:
    """Whether there is a signature to check the body against."""
    return source.kind in _SIGNATURE_HEADERS and _SIGNATURE_HEADERS[source.kind] in headers


def is_signed(source: AlertSource, headers: Mapping[str, str], body: bytes, now: float) -> bool:
    """Whether any one of the signatures fits the body. PagerDuty sends several while a key is replaced."""
    if not claims_signature(source, headers):
        return False
    if source.timestamp_header:
        stamp = headers.get(source.timestamp_header, "")
        if not stamp.isdecimal() or abs(now - float(stamp)) > (source.max_age or _TIMESTAMP_AGE):
            return False
        body = _raw(stamp) + b":" + body
    expected = hmac.digest(key_of(source), body, "sha256").hex()
    expected = expected if source.kind == "grafana" else f"v1={expected}"
    offered = headers[_SIGNATURE_HEADERS[source.kind]].lower().split(",")
    return any(hmac.compare_digest(_raw(one.strip()), _raw(expected)) for one in offered)


def _authorization(header: str) -> bytes:
    """A Bearer token, or a Basic password under any user name."""
    scheme, _, value = header.partition(" ")
    if scheme.lower() == "bearer":
        return _raw(value.strip())
    try:
        return base64.b64decode(value).partition(b":")[2] if scheme.lower() == "basic" else b""
    except ValueError:
        return b""


def _raw(text: str) -> bytes:
    return text.encode(errors="surrogateescape")
