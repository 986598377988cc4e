"""What each kind of sender does: how it proves who it is, and how its JSON is read into one shape."""

import base64
import hmac
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from killswitch.inventory.sections.serve import AlertSource
from killswitch.notify import INCIDENT_PREFIX, SENDER, TITLE_PREFIX
from killswitch.text import printable, seconds

LARGEST_BODY = 4 * 1024 * 1024

RESOLVED = "it is resolved, and only a person resumes"
_TEST = "it is a test alert"
_NO_DATA = "it reports missing data or a failed query"
_OURS = "it is killswitch's own notice"
_PAGERDUTY_AGE = 3600.0

_HARMLESS_NAMES = {"TestAlert": _TEST, "DatasourceNoData": _NO_DATA, "DatasourceError": _NO_DATA}
# Ours, and the values of Datadog's $ALERT_TRANSITION, without their spaces and hyphens.
_STATUSES = {
    **dict.fromkeys(("firing", "triggered", "retriggered", "alerting"), ""),
    **dict.fromkeys(("resolved", "recovered", "ok"), RESOLVED),
    **dict.fromkeys(("nodata", "renodata"), _NO_DATA),
    **dict.fromkeys(("warn", "rewarn", "warning", "pending"), "it is only a warning"),
    **dict.fromkeys(("renotify", "null", ""), "its status does not say that it is firing"),
    "test": _TEST,
}


class BadPayload(ValueError):
    """The body is not what this kind of source sends."""


@dataclass(frozen=True, slots=True)
class Alert:
    """One alert of a delivery."""

    labels: dict[str, str] = field(default_factory=dict)
    firing: str | None = None
    """The same for each repeat of this firing, and different for the next. None if the sender gives none."""
    summary: str = ""
    harmless: str = ""
    """Why it can never halt, whatever the rules say."""
    repeated: dict[str, list[str]] = field(default_factory=dict)
    """Every value of each label that the sender gave more than once."""

    def values(self, label: str) -> list[str]:
        """What it says under this label."""
        return self.repeated.get(label) or ([self.labels[label]] if label in self.labels else [])

    @property
    def name(self) -> str:
        """What to call it, safe to print."""
        return printable(self.labels.get("alertname") or "unnamed alert", 200)


@dataclass(frozen=True, slots=True)
class Delivery:
    """One request's alerts."""

    alerts: tuple[Alert, ...]
    truncated: int = 0
    """How many more the sender left out."""


def parse(source: AlertSource, body: bytes, now: float | None) -> Delivery:
    """Read a body. With no `now`, an event's age does not count against it."""
    document = decode(body)
    if source.kind == "pagerduty":
        return Delivery((_pagerduty(document, source.max_age or _PAGERDUTY_AGE, now),))
    if source.kind == "generic":
        return Delivery((_generic(document),))
    return _group(document)


def decode(body: bytes) -> dict[str, Any]:
    """A JSON object, in any of JSON's encodings."""
    try:
        document = json.loads(body)
    except json.JSONDecodeError as error:
        raise BadPayload(f"the body is not JSON (line {error.lineno}: {error.msg})") from None
    except (ValueError, RecursionError):
        raise BadPayload("the body is not JSON in UTF-8, or is nested too deep") from None
    if not isinstance(document, dict):
        raise BadPayload("the body must be a JSON object")
    return document


def kinds_of(document: dict[str, Any]) -> tuple[str, ...]:
    """The kinds of source that could have sent this, the likeliest first."""
    if isinstance(document.get("alerts"), list):
        return ("grafana", "alertmanager") if "orgId" in document else ("alertmanager", "grafana")
    return ("pagerduty",) if "event_type" in _mapping(document.get("event")) else ("generic",)


def _group(document: dict[str, Any]) -> Delivery:
    entries = document.get("alerts")
    if not isinstance(entries, list):
        raise BadPayload('the body has no "alerts" list; is the source\'s kind right?')
    # One odd entry must not cost the others their halt.
    members = [_member(entry) for entry in entries]
    if members and not any(members):
        raise BadPayload('no alert has "labels" and a "status" of firing or resolved')
    alerts = tuple(member or Alert(harmless="it has no labels or no valid status") for member in members)
    truncated = document.get("truncatedAlerts")
    return Delivery(alerts, truncated if isinstance(truncated, int) and truncated > 0 else 0)


def _member(entry: Any) -> Alert | None:
    # The group's own status says only that one of its alerts is firing.
    status = _text(_mapping(entry).get("status")).lower()
    if status not in ("firing", "resolved") or not isinstance(entry.get("labels"), dict):
        return None
    labels, notes = _texts(entry["labels"]), _texts(entry.get("annotations"))
    # Grafana may be set to fire on missing data under the rule's own name, and may send through Alertmanager.
    blind = any(word in notes.get("grafana_state_reason", "") for word in ("NoData", "Error"))
    harmless = _STATUSES[status] or _HARMLESS_NAMES.get(
        labels.get("alertname", ""), _NO_DATA if blind else ""
    )
    started = _text(entry.get("startsAt"))
    firing = json.dumps([labels, started], sort_keys=True) if started else None
    return Alert(labels, firing, notes.get("summary", ""), harmless)


def _pagerduty(document: dict[str, Any], max_age: float, now: float | None) -> Alert:
    event = _mapping(document.get("event"))
    if not _text(event.get("id")) or not _text(event.get("event_type")):
        raise BadPayload('the body has no "event" with an id and an event_type; use a v3 webhook')
    data = _mapping(event.get("data"))
    service = _mapping(data.get("service"))
    labels = _texts(
        {
            "alertname": data.get("title"),
            "event_type": event["event_type"],
            "service": service.get("summary"),
            "service_id": service.get("id"),
            "priority": _mapping(data.get("priority")).get("summary"),
            **{key: data.get(key) for key in ("title", "urgency", "incident_key")},
        }
    )
    harmless = _harmless_event(labels) or _staleness(_text(event.get("occurred_at")), max_age, now)
    return Alert(labels, _text(event["id"]), harmless=harmless)


def _harmless_event(labels: dict[str, str]) -> str:
    if labels["event_type"] not in ("incident.triggered", "incident.reopened"):
        known = {"incident.resolved": RESOLVED, "pagey.ping": _TEST}
        return known.get(labels["event_type"], "it does not open an incident")
    # An incident that PagerDuty made from an alert often has no key, so the title is marked too.
    ours = labels.get("incident_key", "").startswith(INCIDENT_PREFIX) or TITLE_PREFIX in labels.get(
        "title", ""
    )
    return _OURS if ours else ""


def _staleness(occurred_at: str, max_age: float, now: float | None) -> str:
    """PagerDuty signs no time of sending, so this is all that bounds a replay."""
    try:
        moment = datetime.fromisoformat(occurred_at)
    except ValueError:
        raise BadPayload("event.occurred_at is not an ISO 8601 time") from None
    if now is None or abs(now - moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()) <= max_age:
        return ""
    return f"it occurred more than {seconds(max_age)} from now (max_age)"


def _generic(document: dict[str, Any]) -> Alert:
    if document.get("sender") == SENDER:
        return Alert(harmless=_OURS)
    if not isinstance(document.get("labels", {}), dict):
        raise BadPayload('"labels" must be an object')
    fields = {key.lower(): _text(value) for key, value in document.items()}
    tags, explicit = _tags(document.get("tags")), _texts(document.get("labels"))
    labels = _texts(document) | {name: values[-1] for name, values in tags.items()} | explicit
    repeated = {name: values for name, values in tags.items() if values[1:] and name not in explicit}
    if fields.get("name"):
        labels.setdefault("alertname", fields["name"])
    if not labels:
        raise BadPayload('the body has no fields to match; send {"labels": {"alertname": ...}}')
    status = "".join(filter(str.isalnum, fields.get("status", "firing").lower()))
    if status not in _STATUSES:
        raise BadPayload(f'"status" is {printable(fields["status"], 50)!r}; send firing or resolved')
    # Datadog's test button changes nothing but the title.
    test = fields.get("test", "").lower() not in ("", "false", "0", "no") or "[TEST]" in fields.get(
        "name", ""
    )
    harmless = _TEST if test else _STATUSES[status] or _HARMLESS_NAMES.get(labels.get("alertname", ""), "")
    return Alert(labels, fields.get("id") or None, fields.get("summary", ""), harmless, repeated)


def _tags(tags: Any) -> dict[str, list[str]]:
    """Datadog's `env:prod,symbol:btc-usd`, or a list of such pairs."""
    listed = tags if isinstance(tags, list) else _text(tags).split(",")
    found: dict[str, dict[str, None]] = {}
    for name, _, value in (_text(tag).strip().partition(":") for tag in listed):
        if value:
            found.setdefault(name, {})[value] = None
    return {name: list(values) for name, values in found.items()}


def _mapping(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _texts(value: Any) -> dict[str, str]:
    """The mapping's plain values as text, as the inventory holds them."""
    return {key: _text(item) for key, item in _mapping(value).items() if isinstance(item, str | int | float)}


def _text(value: Any) -> str:
    if isinstance(value, int | float):
        return json.dumps(value)
    return value if isinstance(value, str) else ""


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
