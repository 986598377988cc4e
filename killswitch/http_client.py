"""One HTTP request, for hooks and notices.

It uses urllib, because aiohttp alone would take a third of a `before` hook's time to load.
"""

import base64
import http.client
import urllib.request
from collections.abc import Mapping
from email.message import Message
from typing import NamedTuple
from urllib.parse import unquote, urlsplit


class InvalidRequest(Exception):
    """Nothing was sent. The text never holds the address or a header, which are often secrets."""


class NoAnswer(Exception):
    """The server did not answer. Unless it `refused` the connection, it may have acted all the same."""

    def __init__(self, error: Exception) -> None:
        reason = getattr(error, "reason", error)
        super().__init__(getattr(reason, "strerror", None) or type(reason).__name__)
        self.refused = isinstance(reason, ConnectionRefusedError)


class Response(NamedTuple):
    status: int
    headers: Message
    body: bytes


def send(
    method: str, url: str, headers: Mapping[str, str], body: bytes | None, timeout: float, read: int = 0
) -> Response:
    """Send JSON, and `read` so many bytes of the answer at most. A login in the address becomes Basic auth.

    No redirect is followed: it would turn a POST into a GET of a login page, and that into a success.
    """
    try:
        parts = urlsplit(url.strip())
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise InvalidRequest("its address does not begin with https:// or http://; check it")
        sent = {"Content-Type": "application/json", "User-Agent": "killswitch"}
        login, _, host = parts.netloc.rpartition("@")
        if login:
            sent["Authorization"] = "Basic " + base64.b64encode(unquote(login).encode()).decode()
        sent |= {name: value.strip() for name, value in headers.items()}
        opener = urllib.request.OpenerDirector()
        opener.add_handler(urllib.request.ProxyHandler())
        secure = parts.scheme == "https"
        opener.add_handler(urllib.request.HTTPSHandler() if secure else urllib.request.HTTPHandler())
        request = urllib.request.Request(parts._replace(netloc=host).geturl(), body, sent, method=method)
        with opener.open(request, timeout=timeout) as answer:
            return Response(answer.status, answer.headers, answer.read(read))
    except (ValueError, http.client.InvalidURL):
        raise InvalidRequest("its address or a header is not valid; check them") from None
    except (OSError, http.client.HTTPException) as error:
        raise NoAnswer(error) from None
