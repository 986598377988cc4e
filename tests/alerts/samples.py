"""Payloads in the shape that each sender documents."""

import json
from datetime import UTC, datetime
from pathlib import Path
from string import Template

PLAYBOOKS = Path(__file__).parents[2] / "playbooks" / "alerting"


def alert(name="Runaway", status="firing", started="2026-03-01T02:03:04.5Z", annotations=None, **labels):
    labels = {"alertname": name, **labels}
    return {"status": status, "labels": labels, "annotations": annotations or {}, "startsAt": started}


def group(*alerts, **extra):
    return {"version": "4", "status": "firing", "truncatedAlerts": 0, "alerts": list(alerts), **extra}


def pagerduty(event_id="E1", kind="incident.triggered", at=None, **data):
    incident = {"title": "Runaway", "urgency": "high", "service": {"id": "P1", "summary": "Trading"}, **data}
    at = at or datetime.now(UTC).isoformat().replace("+00:00", "Z")
    return {"event": {"id": event_id, "event_type": kind, "occurred_at": at, "data": incident}}


def datadog(
    transition="Triggered", title="[Triggered] Spread", tags="env:prod,killswitch:trading", cycle="c1"
):
    """The shipped template, filled in as Datadog would."""
    values = {"ALERT_CYCLE_KEY": cycle, "EVENT_TITLE": title, "ALERT_TRANSITION": transition, "TAGS": tags}
    template = Template((PLAYBOOKS / "datadog-payload.json").read_text())
    return json.loads(template.substitute(values, ALERT_ID="1234", ALERT_PRIORITY="P1"))
