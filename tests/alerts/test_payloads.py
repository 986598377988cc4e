import contextlib
import json
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from killswitch.alerts.senders import BadPayload, parse
from killswitch.inventory import Secret
from killswitch.inventory.sections.serve import AlertSource
from tests.alerts.samples import alert, datadog, group, pagerduty


def read(kind, document, **settings):
    body = document if isinstance(document, bytes) else json.dumps(document).encode()
    return parse(AlertSource(name="s", kind=kind, secret=Secret("x"), **settings), body, time.time()).alerts


@pytest.mark.parametrize(
    ("kind", "document"),
    [
        ("alertmanager", group(alert())),
        ("grafana", group(alert(annotations={"grafana_state_reason": "Updated"}), orgId=1)),
        ("pagerduty", pagerduty()),
        ("pagerduty", pagerduty(kind="incident.reopened", priority=None, incident_key=None)),
        ("generic", {"action": "halt"}),
        ("generic", {"name": "x", "status": "FIRING", "test": False}),
        ("generic", datadog()),
        ("generic", datadog("Re-Triggered")),
    ],
)
def test_a_real_firing_may_halt(kind, document):
    assert [one.harmless for one in read(kind, document)] == [""]


@pytest.mark.parametrize(
    ("kind", "document", "why"),
    [
        ("alertmanager", group(alert(status="resolved")), "resolved"),
        ("grafana", group(alert("TestAlert")), "test"),
        ("grafana", group(alert("DatasourceNoData")), "missing data"),
        ("alertmanager", group(alert("DatasourceError")), "missing data"),
        ("grafana", group(alert(annotations={"grafana_state_reason": "NoData"})), "missing data"),
        ("pagerduty", pagerduty(kind="incident.resolved"), "resolved"),
        ("pagerduty", pagerduty(kind="incident.acknowledged"), "does not open"),
        ("pagerduty", pagerduty(kind="pagey.ping"), "test"),
        ("pagerduty", pagerduty(at="2020-01-01T00:00:00Z"), "max_age"),
        ("pagerduty", pagerduty(at="2999-01-01T00:00:00"), "max_age"),
        ("pagerduty", pagerduty(incident_key="killswitch/prod"), "own notice"),
        ("pagerduty", pagerduty(title="[killswitch] prod: HALT COMPLETE"), "own notice"),
        ("generic", {"sender": "killswitch", "event": "halt"}, "own notice"),
        ("generic", {"name": "x", "test": True}, "test"),
        ("generic", {"name": "x", "Status": "Resolved"}, "resolved"),
        ("generic", {"name": "x", "status": None}, "does not say"),
        ("generic", datadog("Recovered"), "resolved"),
        ("generic", datadog("No Data"), "missing data"),
        ("generic", datadog("Re-No Data"), "missing data"),
        ("generic", datadog("Warn"), "warning"),
        ("generic", datadog(""), "does not say"),
        ("generic", datadog(title="[Triggered] [TEST] Spread"), "test"),
    ],
)
def test_what_is_not_a_real_firing_never_halts(kind, document, why):
    [one] = read(kind, document)
    assert why in one.harmless


def test_an_odd_entry_does_not_cost_its_group_the_halt():
    assert [bool(one.harmless) for one in read("alertmanager", group(7, {}, alert()))] == [True, True, False]


def test_a_firing_is_told_from_the_next_by_its_start_and_from_others_by_its_labels():
    alerts = (alert(), alert(annotations={"value": "9"}), alert(started="2026-03-02T00:00:00Z"), alert(a="b"))
    first, repeat, later, other = (one.firing for one in read("alertmanager", group(*alerts)))
    assert first == repeat
    assert len({first, later, other}) == 3


def test_each_senders_fields_become_labels():
    [incident] = read("pagerduty", pagerduty(priority={"summary": "P1"}))
    assert incident.labels.items() >= {"alertname": "Runaway", "service": "Trading", "priority": "P1"}.items()
    [monitor] = read("generic", datadog(tags="monitor, symbol:btc/usdt:usdt"))
    assert monitor.labels.items() >= {"symbol": "btc/usdt:usdt", "monitor_id": "1234"}.items()
    [plain] = read("generic", {"tags": ["a:b"], "labels": {"shard": 3, "live": True}})
    assert plain.labels == {"a": "b", "shard": "3", "live": "true"}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_payload_saved_on_windows_reads_the_same(encoding):
    text = json.dumps(group(alert()), indent=2).replace("\n", "\r\n")
    assert read("alertmanager", text.encode(encoding)) == read("alertmanager", group(alert()))


@pytest.mark.parametrize(
    ("kind", "document", "cause"),
    [
        ("generic", b"", "not JSON"),
        ("generic", b'{"a": "\xff"}', "UTF-8"),
        ("generic", b"[" * 100_000, "too deep"),
        ("generic", [], "object"),
        ("generic", {}, "no fields"),
        ("generic", {"labels": []}, "labels"),
        ("generic", {"status": "closed"}, "firing or resolved"),
        ("generic", {"name": "x", "status": 0}, "firing or resolved"),
        ("alertmanager", pagerduty(), "kind"),
        ("alertmanager", group({"labels": {}}), "status"),
        ("pagerduty", {"messages": []}, "v3"),
        ("pagerduty", pagerduty(at="yesterday"), "occurred_at"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_body_is_refused_with_its_cause(kind, document, cause):
    with pytest.raises(BadPayload, match=cause):
        read(kind, document)


KEYS = st.sampled_from(["alerts", "labels", "status", "event", "id", "event_type", "data", "tags", "name"])
JSON = st.recursive(
    st.none() | st.booleans() | st.floats() | st.sampled_from(["firing", "\ud800", "\x1b[2J"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=4),
    max_leaves=12,
)


@given(st.sampled_from(["alertmanager", "pagerduty", "generic"]), st.dictionaries(KEYS, JSON, max_size=4))
def test_any_json_is_either_read_as_text_or_refused(kind, document):
    with contextlib.suppress(BadPayload):
        for one in read(kind, document):
            assert one.name.isprintable()
            assert all(isinstance(value, str) for value in one.labels.values())
