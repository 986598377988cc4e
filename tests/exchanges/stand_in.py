"""What the stand-ins share: an order book, an HTTP server on loopback, and faults to order."""

import base64
import contextlib
import itertools
import json
import re
import threading
import time
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

KEY = "stand-in-key-7f3a"
SECRET = base64.b64encode(b"stand-in-secret-91c2").decode()
PASSWORD = "stand-in-passphrase"
ENVIRONMENT = {"VENUE_KEY": KEY, "VENUE_SECRET": SECRET}


@dataclass
class Order:
    id: str
    symbol: str
    side: str = "buy"
    kind: str = "limit"
    """limit, stop, trailing or take-profit."""
    status: str = "open"
    """open, cancelling, cancelled or filled."""
    on_cancel: str = "cancel"
    """cancel; refuse; fill (just before the cancel); ignore (accept, stay open); linger (as cancelling)."""
    extra: dict = field(default_factory=dict)
    """Fields in the venue's own words, such as reduceOnly."""
    at: float = 0.0
    book: str = ""
    """Which of the venue's lists has it, where that does not follow from the rest."""
    size: float = 1


@dataclass
class Request:
    method: str
    path: str
    query: str
    body: str
    headers: object
    at: float = field(default_factory=time.time)

    @property
    def line(self):
        """Where one path serves everything, the body's type is added."""
        kind = self.params.get("type", "") if self.path == "/info" else ""
        return f"{self.method} {self.path} {kind}".strip()

    @property
    def params(self):
        form = json.loads(self.body) if self.body.startswith(("{", "[")) else dict(parse_qsl(self.body))
        return dict(parse_qsl(self.query)) | (form if isinstance(form, dict) else {"list": form})

    @property
    def target(self):
        return self.path + (f"?{self.query}" if self.query else "")


class StandIn:
    """Use it as a context manager. Subclasses give `ccxt`, `coins` and `answer`.

    `every_kind` has the arguments of `place` for each list that the venue keeps.
    """

    every_kind = ({}, {"kind": "stop"})
    page = 100
    credentials = (("apiKey", KEY), ("secret", SECRET))

    def __init__(self):
        self.orders = {}
        self.positions = {}
        """The venue's symbol to a size, negative when short."""
        self.requests = []
        self.first_cancel_at = None
        self.skew = 0.0
        """How far its clock is ahead of the controller's."""
        self._rules = []
        self._numbers = itertools.count(1001)
        self._lock = threading.RLock()
        self._closed = threading.Event()
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.stand_in = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._closed.set()
        self._server.shutdown()
        self._server.server_close()

    def entry(self, orders="all", **keys):
        """Its mapping under `venues`. The controller needs ENVIRONMENT."""
        secrets = {"api_key": "${VENUE_KEY}", "secret": "${VENUE_SECRET}"}
        return {"ccxt": self.ccxt, **secrets, "orders": orders, "url": self.url, **keys}

    def place(self, symbol="BTC", side="buy", kind="limit", on_cancel="cancel", book="", size=1, **extra):
        """Rest an order and return its id. `symbol` is a key of `coins`, or the venue's own symbol."""
        with self._lock:
            number = next(self._numbers)
            symbol = self.coins.get(symbol, symbol)
            order = Order(
                self.new_id(number),
                symbol,
                side,
                kind,
                "open",
                on_cancel,
                extra,
                1.8e9 + number / 2e3,
                book,
                size,
            )
            self.orders[order.id] = order
        return order.id

    def new_id(self, number):
        return str(number)

    def is_timely(self, milliseconds, ahead=30, behind=30):
        return -behind <= float(milliseconds) / 1000 - time.time() - self.skew < ahead

    def newest(self, wanted, before=None):
        """The resting orders that `wanted` passes, newest first, from below an id."""
        found = [one for one in self.resting() if wanted(one) and (not before or int(one.id) < int(before))]
        return found[::-1]

    def outcome(self, order):
        """`cancelled`, `refused` or `gone`."""
        return (
            "cancelled" if self.cancel(order) else "refused" if order and order.status == "open" else "gone"
        )

    def hold(self, symbol, size):
        self.positions[self.coins.get(symbol, symbol)] = size

    def resting(self):
        with self._lock:
            return [order for order in self.orders.values() if order.status in ("open", "cancelling")]

    @property
    def open(self):
        """The ids of the orders that could still fill."""
        return {order.id for order in self.resting()}

    def asked(self, pattern):
        """The requests whose `METHOD /path` matches."""
        return [request for request in self.requests if re.search(pattern, request.line)]

    def on(self, pattern, act, times=None, skip=0):
        """Call `act(request)` first on matching requests. What it returns, if anything, is the answer."""
        self._rules.append({"pattern": pattern, "act": act, "times": times, "skip": skip})

    def fail(self, pattern, status, body="", headers=None, **when):
        self.on(pattern, lambda _: (status, body, headers or {}), **when)

    def hang(self, pattern="", **when):
        """Accept matching requests, and never answer."""
        self.on(pattern, lambda _: self._closed.wait() and (503, ""), **when)

    def cancel(self, order):
        """Whether the venue accepts a cancel of `order`."""
        self.first_cancel_at = self.first_cancel_at or time.time()
        if order is None or order.status != "open" or order.on_cancel == "refuse":
            return False
        if order.on_cancel == "fill":
            self.fill(order.id)
            return False
        order.status = {"cancel": "cancelled", "ignore": "open", "linger": "cancelling"}[order.on_cancel]
        return True

    def fill(self, order_id):
        order = self.orders[order_id]
        order.status = "filled"
        self.positions[order.symbol] = self.positions.get(order.symbol, 0) + (
            1 if order.side == "buy" else -1
        )

    def serve(self, request):
        if request.line == "POST /stand-in/orders":  # For bots, so that one bot fits every venue.
            return 200, self.place(**request.params)
        self.requests.append(request)
        for rule in self._rules:
            if self._applies(rule, request) and isinstance(answer := rule["act"](request), tuple):
                return answer
        with self._lock:
            return self.answer(request) or (404, {"message": f"no route {request.line}"})

    def _applies(self, rule, request):
        with self._lock:
            if not re.search(rule["pattern"], request.line):
                return False
            rule["skip"] -= 1
            return rule["skip"] < 0 and (rule["times"] is None or -rule["skip"] <= rule["times"])


class _Server(ThreadingHTTPServer):
    request_queue_size = 128


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        address = urlsplit(self.path)
        request = Request(self.command, address.path, address.query, body, self.headers)
        status, answer, *headers = self.server.stand_in.serve(request)
        data = (answer if isinstance(answer, str) else json.dumps(answer)).encode()
        kind = "text/html" if isinstance(answer, str) else "application/json"
        with contextlib.suppress(ConnectionError):
            self.send_response_only(status)
            date = self.date_time_string(time.time() + self.server.stand_in.skew)
            usual = {"Content-Type": kind, "Content-Length": len(data), "Date": date}
            for name, value in {**usual, **dict(*headers)}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(data)

    do_POST = do_PUT = do_PATCH = do_DELETE = do_GET

    def log_message(self, *_):
        pass
