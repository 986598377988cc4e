import base64
import hmac

import pytest

from killswitch.alerts.senders import is_signed, shows_secret
from killswitch.inventory import Secret
from killswitch.inventory.sections.serve import AlertSource

BODY, NOW = b'{"a": 1}', 1_800_000_000


def passes(kind, headers, **settings):
    source = AlertSource(name="s", kind=kind, secret=Secret("right\n"), **settings)
    return shows_secret(source, headers) or is_signed(source, headers, BODY, NOW)


def digest(key, body=BODY):
    return hmac.digest(key.encode(), body, "sha256").hex()


PROOFS = {
    "bearer": lambda key: {"Authorization": f"bearer {key}"},
    "basic": lambda key: {"Authorization": "Basic " + base64.b64encode(f"any:{key}".encode()).decode()},
    "header": lambda key: {"X-Killswitch-Token": key},
    "grafana": lambda key: {"X-Grafana-Alerting-Signature": digest(key)},
    "pagerduty": lambda key: {"X-PagerDuty-Signature": f"v1={digest('old')}, v1={digest(key)}"},
    "ours": lambda key: {"X-Killswitch-Signature": f"v1={digest(key)}"},
}
ABLE = {
    "alertmanager": {"bearer", "basic"},
    "grafana": {"bearer", "basic", "grafana"},
    "pagerduty": {"pagerduty"},
    "generic": {"bearer", "basic", "header", "ours"},
}


@pytest.mark.parametrize("kind", ABLE)
def test_a_source_passes_in_its_senders_ways_with_its_own_secret_only(kind):
    assert {way for way, proof in PROOFS.items() if passes(kind, proof("right"))} == ABLE[kind]
    for wrong in ("wrong", "", "righ", "right1", "ríght"):
        assert not any(passes(kind, proof(wrong)) for proof in PROOFS.values())


@pytest.mark.parametrize("header", ["", "right", "Basic !", "Basic é", "Basic cmlnaHQ=", "Digest right"])
def test_a_malformed_header_fails(header):
    assert not passes("generic", {"Authorization": header, "X-Killswitch-Signature": "\udcff"})


def test_a_signature_of_another_body_fails():
    assert not passes("pagerduty", {"X-PagerDuty-Signature": f"v1={digest('right', b'{}')}"})


@pytest.mark.parametrize(
    ("signed", "sent", "good"),
    [(NOW - 5, NOW - 5, True), (NOW - 301, NOW - 301, False), (NOW - 301, NOW, False), ("nan", "nan", False)],
)
def test_a_signed_timestamp_must_be_recent_and_the_one_that_was_signed(signed, sent, good):
    headers = {
        "X-Grafana-Alerting-Signature": digest("right", f"{signed}:".encode() + BODY),
        "X-At": str(sent),
    }
    assert passes("grafana", headers, timestamp_header="X-At") is good
