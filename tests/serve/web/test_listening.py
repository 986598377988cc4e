import contextlib
import select
import socket
import subprocess
from pathlib import Path

import pytest

from killswitch import UsageError
from killswitch.serve.runs import Activity
from killswitch.serve.web import listener
from killswitch.serve.web.server import check, needs_rebind, serving
from tests.alerts.samples import alert, group
from tests.fleet import needs, wait_until
from tests.serve.web.rig import EVERYONE, TOKENS, TRADERS


@pytest.fixture
def tls(tmp_path):
    files = {"cert": str(tmp_path / "cert.pem"), "key": str(tmp_path / "key.pem")}
    words = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test -days 1"
    more = ["-addext", "subjectAltName=IP:127.0.0.1", "-out", files["cert"], "-keyout", files["key"]]
    subprocess.run([*words.split(), *more], check=True, capture_output=True)
    return files


@pytest.fixture
def connect(rig):
    with contextlib.ExitStack() as stack:

        def connected(data=b""):
            end = stack.enter_context(socket.create_connection(("127.0.0.1", rig.port)))
            with contextlib.suppress(ConnectionError):
                end.sendall(data)
            return end

        yield connected


def still_open(ends):
    return [end for end in ends if not select.select([end], [], [], 0)[0]]


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        (
            {"alerts": {"sources": {"p": {"kind": "generic", "secret": "${UNSET}"}}}},
            "p.secret: UNSET is not set",
        ),
        ({"alerts": {"sources": {"p": {"kind": "generic", "secret": "${BLANK}"}}}}, "blank"),
        ({"notify": {"chat": {"slack": "${UNSET}"}}}, "notify.chat: UNSET"),
        ({"serve": {"listen": "0.0.0.0:8710"}}, "behind_proxy"),
        ({"serve": {"tls": {"cert": "missing.pem"}}}, "serve.tls: cannot load .*missing.pem"),
    ],
)
def test_it_refuses_to_start_unsafely(rig, monkeypatch, keys, cause):
    monkeypatch.setenv("BLANK", " \n")
    with pytest.raises(UsageError, match=cause):
        check(rig.write(**keys).switch.inventory)


def test_a_proxy_allows_any_address_and_changing_it_needs_a_new_socket(rig):
    before, same = rig.write().switch.inventory, rig.write(rules=[]).switch.inventory
    after = rig.write(serve={"listen": "0.0.0.0:8710", "behind_proxy": True}).switch.inventory
    check(after)
    assert (needs_rebind(before, same), needs_rebind(before, after)) == (False, True)


async def test_a_port_in_use_is_a_clear_error(rig):
    with socket.create_server(("127.0.0.1", 0)) as holder:
        rig.write(serve={"listen": holder.getsockname()[1]})
        with pytest.raises(UsageError, match="already in use"):
            await serving(rig).__aenter__()


@needs("sandbox")
async def test_without_listen_no_port_is_opened(rig):
    def listeners():
        """Those of this process: other tests open their own meanwhile."""
        rows = [row.split() for row in Path("/proc/net/tcp").read_text().splitlines()]
        ours = {descriptor.resolve().name for descriptor in Path("/proc/self/fd").iterdir()}
        return {row[1] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in ours}

    before = listeners()
    rig.activity = Activity()
    async with serving(rig.write()):
        assert len(listeners() - before) == 1
    rig.path.write_text(rig.write().path.read_text().replace("  listen: 127.0.0.1:0\n", ""))
    rig.switch = rig.switch.from_file(str(rig.path))
    async with serving(rig) as url:
        assert (url, listeners()) == (None, before)


@needs("openssl")
@pytest.mark.parametrize("way", ["plain", "tls", "proxy"])
def test_cookies_and_headers_are_as_strict_as_the_connection_allows(rig, tls, way):
    rig.start(serve={"plain": {}, "tls": {"tls": tls}, "proxy": {"behind_proxy": True}}[way])
    cookie = rig.request("POST", "/api/session", {"token": TOKENS["ana"]}).headers["Set-Cookie"]
    assert {"HttpOnly", "SameSite=Strict"} <= set(cookie.split("; "))
    assert ("Secure" in cookie.split("; ")) == cookie.startswith("__Host-") == (way != "plain")
    for path in ("/", "/api/state", "/nothing"):
        headers = rig.request("GET", path).headers
        assert headers["Content-Security-Policy"].startswith("default-src 'none'; script-src 'self';")
        assert ("Strict-Transport-Security" in headers) == (way != "plain")


@needs("openssl")
@pytest.mark.parametrize("secure", [False, True], ids=["half-a-request", "no-handshake"])
def test_slow_clients_make_room_for_a_real_alert(rig, tls, connect, monkeypatch, secure):
    monkeypatch.setattr(listener, "MOST_CONNECTIONS", 16)
    rig.start(serve={"tls": tls} if secure else {})
    slow = [connect(b"" if secure else b"POST /alerts/prom HTTP/1.1\r\nHost:") for _ in range(60)]
    assert rig.alert(group(alert())).status == 202
    assert still_open(slow) == slow[-15:]
    rig.stop()
    assert (rig.running(), still_open(slow)) == (EVERYONE - TRADERS, [])


def test_a_silent_client_is_dropped_in_time_but_an_operators_slow_halt_is_not(rig, connect, monkeypatch):
    monkeypatch.setattr(listener, "PROBATION", 0.5)
    rig.start(hooks={"slow": {"level": "trading", "run": "sleep 1"}})
    silent = connect()
    assert rig.api("halt", {"level": 2}).status == 200
    wait_until(lambda: not still_open([silent]), "the silent client to go")


def test_bodies_that_await_their_signature_share_a_budget_and_the_largest_goes(rig, connect, monkeypatch):
    monkeypatch.setattr(listener, "MOST_UNPROVEN_BYTES", 100_000)
    head = b"POST /alerts/pd HTTP/1.0\r\nX-PagerDuty-Signature: v1=0\r\nContent-Length: 999999\r\n\r\n"
    rig.start()
    large, small = connect(head + b" " * 90_000), connect(head + b" " * 20_000)
    assert wait_until(lambda: len(left := still_open([large, small])) == 1 and left, "one to go") == [small]
    assert rig.said == []


@pytest.mark.parametrize("stays", [True, False], ids=["client-stays", "client-leaves"])
def test_a_halt_runs_to_its_end_when_serve_is_stopped(rig, connect, stays):
    hook = {"level": "trading", "when": "before", "run": "sleep 0.3", "timeout": "30s"}
    head = f"POST /api/halt HTTP/1.0\r\nAuthorization: Bearer {TOKENS['ana']}\r\nContent-Length: 12\r\n\r\n"
    rig.start(hooks={"first": hook})
    client = connect(head.encode() + b'{"level": 2}')
    wait_until(lambda: rig.activity.runs, "the halt to begin")
    if not stays:
        client.close()
    rig.stop()
    assert not stays or client.recv(100).startswith(b"HTTP/1.0 200")
    assert (rig.running(), rig.activity.runs[0].result.success) == (EVERYONE - TRADERS, True)
