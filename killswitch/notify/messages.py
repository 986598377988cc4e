"""What each service is sent."""

import hmac
import json
from dataclasses import dataclass
from typing import Any

from killswitch.inventory.sections.serve import Notifier
from killswitch.model import SCHEMA, HaltResult, Level
from killswitch.notify.delivery import Request
from killswitch.notify.marks import INCIDENT_PREFIX, SENDER, TITLE_PREFIX
from killswitch.report.lines import plain
from killswitch.report.result import failure_lines, result_lines, verdict
from killswitch.text import printable

_EVENTS_API = "https://events.pagerduty.com/v2/enqueue"
_LONGEST_SUMMARY = 1024
_LONGEST_KEY = 255
_LONGEST_DETAILS = 3000  # Slack splits a message at about 4,000 characters.


@dataclass(frozen=True, slots=True)
class Notice:
    """Something to say, before it is put into any service's form."""

    inventory: str
    level: Level
    headline: str
    details: str = ""
    result: HaltResult | None = None


def of_result(result: HaltResult) -> Notice:
    """The verdict first, since a phone's banner shows one line, and then the failures."""
    if result.action == "drill":
        outcome = "passed" if result.success else f"FAILED: {result.error or 'see below'}"
        headline, lines = f"DRILL, not an incident: it {outcome}", failure_lines(result.steps)
    else:
        subject = f"{result.level.title} {', '.join(result.assets)}".strip()
        said = verdict(result)
        headline = f"{said.text} ({subject})"
        lines = [line for line in result_lines(result) if line != said]
    who = " ".join(
        filter(None, (result.actor and f"by {result.actor}", result.reason and f"- {result.reason}"))
    )
    headline = f"{result.inventory}: {printable(headline, 500)} {printable(who, 500)}".strip()
    return Notice(
        result.inventory, result.level, printable(headline), _shortened(plain(lines).strip()), result
    )


def of_remark(inventory: str, level: Level, text: str) -> Notice:
    """A notice with no result behind it."""
    return Notice(inventory, level, printable(f"{inventory}: {text}"))


def request_for(notifier: Notifier, notice: Notice) -> Request | None:
    """The request that tells this notifier, or None if the notice is not for it."""
    # A resume goes to all: what it ends may have begun at a higher level than it has now.
    if notice.level < notifier.level and not (notice.result and notice.result.action != "halt"):
        return None
    if notifier.pagerduty:
        if not (event := _pagerduty(notice)):
            return None
        url = notifier.url.reveal() if notifier.url else _EVENTS_API
        document = {"routing_key": notifier.pagerduty.reveal().strip(), **event}
    elif notifier.slack:
        url, document = notifier.slack.reveal(), _slack(notice)
    else:
        assert notifier.webhook
        url, document = notifier.webhook.reveal(), _webhook(notice)
    body = json.dumps(document).encode()
    headers = {name: value.reveal() for name, value in notifier.headers.items()}
    if notifier.secret:
        signature = hmac.digest(notifier.secret.reveal().encode(), body, "sha256").hex()
        headers["X-Killswitch-Signature"] = f"v1={signature}"
    return Request(url, body, headers)


def _slack(notice: Notice) -> dict[str, Any]:
    text = f"{notice.headline}\n{notice.details}".strip()
    # With no markup and no parsing, `*`, backquotes and bare addresses stay text too.
    escaped = text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return {"text": escaped, "mrkdwn": False, "parse": "none", "unfurl_links": False, "unfurl_media": False}


def _pagerduty(notice: Notice) -> dict[str, Any] | None:
    """One incident per inventory, so that any controller's resume can resolve it."""
    result = notice.result
    if result is None or result.action == "drill":
        return None
    key = (INCIDENT_PREFIX + notice.inventory)[:_LONGEST_KEY]
    if result.action == "resume":
        over = result.success and result.active_level is Level.NONE
        return {"event_action": "resolve", "dedup_key": key} if over else None
    payload = {
        "summary": printable(f"{TITLE_PREFIX} {notice.headline}", _LONGEST_SUMMARY),
        "source": printable(notice.inventory, _LONGEST_KEY),
        "severity": "error" if result.success and result.level is Level.ASSET else "critical",
        "class": result.level.title,
        "custom_details": {"report": notice.details, "halt_id": result.halt_id, "success": result.success},
    }
    return {"event_action": "trigger", "dedup_key": key, "client": SENDER, "payload": payload}


def _webhook(notice: Notice) -> dict[str, Any]:
    result = notice.result
    return {
        "schema": SCHEMA,
        "sender": SENDER,
        "event": result.action if result else "remark",
        "inventory": notice.inventory,
        "text": f"{notice.headline}\n{notice.details}".strip(),
        "failures": [step.to_dict() for step in result.failures] if result else [],
        "result": result.to_dict() if result else None,
    }


def _shortened(details: str) -> str:
    if len(details) <= _LONGEST_DETAILS:
        return details
    return details[:_LONGEST_DETAILS] + "...\nThe rest: killswitch log"
