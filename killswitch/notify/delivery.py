"""One HTTP POST, retried as the service asks.

This uses urllib on a thread of its own: it honours HTTPS_PROXY, costs a cold halt little to
import, and a hung name lookup cannot keep the command from exiting.
"""

import asyncio
import base64
import http.client
import time
import urllib.error
import urllib.request
from dataclasses import dataclass, field
from email.utils import parsedate_to_datetime
from functools import partial
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from killswitch.threads import in_thread

_FIRST_PAUSE = 0.25
_LONGEST_PAUSE = 30.0
_LONGEST_TRY = 10.0


class Undelivered(Exception):
    """The notice did not arrive. The text never holds the address, which is often the secret."""


@dataclass(frozen=True, slots=True, repr=False)
class Request:
    """What to post, and where."""

    url: str
    body: bytes
    headers: dict[str, str] = field(default_factory=dict)


class _Setback(NamedTuple):
    cause: str
    final: bool = False
    wait: float = 0.0


class _Stay(urllib.request.HTTPRedirectHandler):
    """urllib would follow a redirect with a GET, drop the notice, and call that a success."""

    def redirect_request(self, *_: object, **__: object) -> None:
        return None


async def deliver(request: Request, until: float) -> None:
    """Post until it is taken or refused for good, or until the next try would start after `until`."""
    loop = asyncio.get_running_loop()
    pause = _FIRST_PAUSE
    while setback := await in_thread(partial(_post, request)):
        wait = max(pause, setback.wait)
        if setback.final or loop.time() + wait >= until:
            raise Undelivered(setback.cause)
        await asyncio.sleep(wait)
        pause = min(pause * 2, _LONGEST_PAUSE)


def _post(request: Request) -> _Setback | None:
    try:
        with urllib.request.build_opener(_Stay).open(_prepared(request), timeout=_LONGEST_TRY):
            return None
    except urllib.error.HTTPError as answer:
        with answer:
            return _refusal(answer.code, answer.headers.get("Retry-After", ""))
    except http.client.InvalidURL:
        return _Setback("its address is not a valid URL; check it", final=True)
    except (OSError, http.client.HTTPException) as error:
        reason = error.reason if isinstance(error, urllib.error.URLError) else error
        return _Setback(getattr(reason, "strerror", None) or f"no valid answer ({type(reason).__name__})")


def _prepared(request: Request) -> urllib.request.Request:
    parts = urlsplit(request.url.strip())
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise Undelivered("its address does not begin with https:// or http://; check it")
    headers = {"Content-Type": "application/json", "User-Agent": "killswitch"}
    login, _, host = parts.netloc.rpartition("@")
    if login:
        headers["Authorization"] = "Basic " + base64.b64encode(unquote(login).encode()).decode()
    return urllib.request.Request(
        parts._replace(netloc=host).geturl(), request.body, headers | request.headers
    )


def _refusal(status: int, retry_after: str) -> _Setback:
    if status in (408, 429) or status >= 500:
        return _Setback(f"it answered HTTP {status}", wait=_delay(retry_after.strip()))
    return _Setback(f"it answered HTTP {status}; check its address and key", final=True)


def _delay(retry_after: str) -> float:
    """Retry-After holds seconds or a date."""
    if retry_after.isdecimal():
        return float(retry_after)
    try:
        return parsedate_to_datetime(retry_after).timestamp() - time.time()
    except ValueError:
        return 0.0
