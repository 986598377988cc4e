"""A ccxt client that stays within rate limits, retries what may pass, and doubts odd answers."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, ClassVar
from urllib.parse import urlsplit

import ccxt.async_support as ccxt

from killswitch.actions.venues.account import Account
from killswitch.actions.venues.pace import Pace

_ATTEMPTS = 3
_BACKOFF = 0.2
_LIMITED_PAUSE = 1.0
_INVENTORY_KEYS = {"apiKey": "api_key", "secret": "secret", "password": "password"}

_hints: ContextVar[tuple[tuple[str, str], ...]] = ContextVar("hints", default=())


class Unusable(Exception):
    """Asking again will not help. The text gives the cause and the remedy."""


@contextmanager
def hinting(where: Mapping[str, str]) -> Iterator[None]:
    """Let ccxt choose a route by the market type in `where`, but not send it.

    Where one list holds every type, ccxt passes it on, and a venue may take it for a filter.
    """
    token = _hints.set(tuple((key, where[key]) for key in ("type", "subType") if key in where))
    try:
        yield
    finally:
        _hints.reset(token)


def may_pass(error: Exception) -> bool:
    """Whether `error` is the venue's trouble of the moment, and not its considered answer."""
    return isinstance(error, ccxt.OperationFailed)


class Client:
    """One account's connection. Building it sends nothing."""

    burst: ClassVar[float] = 0
    """The cost that may be spent at once, on top of ccxt's steady rate."""
    lanes: ClassVar[int] = 1
    """Requests in flight. A venue that wants rising nonces refuses one that was overtaken."""

    def __init__(self, account: Account) -> None:
        if account.ccxt not in ccxt.exchanges:
            raise Unusable(f"ccxt {ccxt.__version__} has no venue {account.ccxt!r}; correct the `ccxt` key")
        self.account = account
        # A third, so that one book that hangs leaves time for the others.
        settings = {"options": self.options(), "timeout": account.timeout * 1000 / 3, "timeout_on_exit": 0}
        self.api: Any = getattr(ccxt, account.ccxt)({**account.credentials, **settings})
        self._check_fit()
        if account.sandbox:
            self.enter_sandbox()
        if account.url:
            self.api.urls["api"] = _rebased(self.api.urls["api"], account.url.rstrip("/"))
        self._pace = Pace(self.api.rateLimit / 1000, self.burst)
        self._lanes = asyncio.Semaphore(self.lanes)
        self._fetch, self._sign = self.api.fetch, self.api.sign
        self.api.throttle, self.api.fetch, self.api.sign = (
            self._pace.take,
            self._checked_fetch,
            self._unhinted,
        )

    def options(self) -> dict[str, Any]:
        """ccxt's `options` for this account."""
        return dict(self.account.options)

    def enter_sandbox(self) -> None:
        """Point the client at the venue's practice service."""
        if not self.api.urls.get("test"):
            raise Unusable(f"{self.account.ccxt} has no sandbox; remove `sandbox`, or give a `url`")
        self.api.set_sandbox_mode(True)

    def is_sound(self, path: str, answer: object) -> bool:
        """Whether `answer` has the shape that a question to `path` gets."""
        return isinstance(answer, dict | list)

    async def call(self, request: Callable[..., Awaitable[Any]], *arguments: object) -> Any:
        """Send a request, and again after a 429 or a 5xx."""
        attempt = 0
        while True:
            attempt += 1
            try:
                async with self._lanes:
                    return await request(*arguments)
            except ccxt.OperationFailed as error:
                if isinstance(error, ccxt.DDoSProtection | ccxt.RateLimitExceeded):
                    self._pace.pause(self._retry_after())
                if attempt == _ATTEMPTS or isinstance(error, ccxt.RequestTimeout):
                    raise
            await asyncio.sleep(_BACKOFF * attempt)

    def explain(self, error: Exception) -> str:
        """`error` for a step's detail."""
        if isinstance(error, ccxt.RequestTimeout):
            return "no answer"
        cause = f" ({error.__cause__})" if error.__cause__ else ""
        words = self.account.scrub(f"{error}{cause}".removeprefix(self.account.ccxt))
        if isinstance(error, ccxt.AuthenticationError):
            return f"the key was refused: {words}; check it, and that it may list and cancel orders"
        return words if isinstance(error, Unusable | ccxt.BaseError) else f"{type(error).__name__}: {words}"

    async def close(self) -> None:
        """Drop its connections."""
        await self.api.close()

    def _check_fit(self) -> None:
        name, needs = self.account.ccxt, self.api.requiredCredentials
        lacking = [key for key, needed in needs.items() if needed and not getattr(self.api, key)]
        if unoffered := [key for key in lacking if key not in _INVENTORY_KEYS]:
            raise Unusable(f"{name} signs in with {unoffered[0]}, which `venues` cannot give; use a hook")
        if lacking:
            raise Unusable(f"{name} needs `{_INVENTORY_KEYS[lacking[0]]}`; add it to the venue")
        if not (self.api.has.get("fetchOpenOrders") and self.api.has.get("cancelOrder")):
            raise Unusable(f"ccxt cannot list and cancel open orders on {name}; use a hook")

    def _unhinted(self, path: str, api: object, method: str, params: Any, *rest: Any) -> Any:
        hints = [key for key, value in _hints.get() if key in params and params[key] == value]
        return self._sign(path, api, method, self.api.omit(params, hints) if hints else params, *rest)

    async def _checked_fetch(self, url: str, method: str = "GET", *rest: Any) -> Any:
        if self.account.url and not url.startswith(self.account.url.rstrip("/") + "/"):
            raise Unusable(f"ccxt would go round `url` to {urlsplit(url).hostname}; remove `url`")
        answer = await self._fetch(url, method, *rest)
        # ccxt reads a maintenance page, or any body that it does not expect, as "no orders".
        if method != "DELETE" and not self.is_sound(urlsplit(url).path, answer):
            raise ccxt.BadResponse(f"an unreadable answer from {url}")
        return answer

    def _retry_after(self) -> float:
        headers = {name.lower(): value for name, value in (self.api.last_response_headers or {}).items()}
        asked = headers.get("retry-after", "")
        return min(float(asked), 3600) if asked.isdecimal() else _LIMITED_PAUSE


def _rebased(addresses: Any, base: str) -> Any:
    """Every address in ccxt's tree of them, with `base` for its scheme and host."""
    if isinstance(addresses, dict):
        return {key: _rebased(value, base) for key, value in addresses.items()}
    return base + urlsplit(str(addresses)).path
