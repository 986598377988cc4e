"""Reading a request's body, and answering in JSON whatever happens."""

from collections.abc import Callable
from typing import Any, TypeVar

from aiohttp import web
from aiohttp.typedefs import Handler
from pydantic import BaseModel, ConfigDict, ValidationError

from killswitch.model import SCHEMA, UsageError
from killswitch.serve.web.context import CONTEXT
from killswitch.text import printable

_LARGEST_FORM = 1024 * 1024
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
)
_HEADERS = {
    "Content-Security-Policy": _POLICY,
    "Cache-Control": "no-store",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "Server": "killswitch",
    "X-Content-Type-Options": "nosniff",
}


class Form(BaseModel):
    """A request's JSON. A misspelt key must not widen a halt or a resume, so it is refused."""

    model_config = ConfigDict(extra="forbid", strict=True)


F = TypeVar("F", bound=Form)


class Rejection(Exception):
    """Ends a request with this status."""

    def __init__(self, status: int, error: str, headers: dict[str, str] | None = None) -> None:
        super().__init__(error)
        self.status, self.headers = status, headers

    def response(self) -> web.Response:
        """The error as JSON."""
        return reply({"success": False, "error": str(self)}, self.status, self.headers)


def reply(document: dict[str, Any], status: int = 200, headers: dict[str, str] | None = None) -> web.Response:
    """JSON, with its schema number."""
    return web.json_response({"schema": SCHEMA, **document}, status=status, headers=headers)


async def read_body(
    request: web.Request, limit: int, on_growth: Callable[[int], None] | None = None
) -> bytes:
    """The whole body, or a 413 as soon as it is known to be too long."""
    body = bytearray()
    try:
        while max(request.content_length or 0, len(body)) <= limit:
            if not (chunk := await request.content.readany()):
                return bytes(body)
            body += chunk
            if on_growth:
                on_growth(len(body))
    except (OSError, web.RequestPayloadError):
        raise Rejection(400, "the body was cut short") from None
    finally:
        body.clear()  # A traceback would keep it until the next collection.
    size = f"{limit >> 20} MB" if limit >> 20 else f"{limit >> 10} KB"
    raise Rejection(413, f"the body is over {size}")


async def read_form(request: web.Request, form: type[F], limit: int = _LARGEST_FORM) -> F:
    """The body as `form`. Errors never quote a value: it may be a PIN."""
    try:
        return form.model_validate_json(await read_body(request, limit))
    except ValidationError as error:
        causes = (f"{one['loc'][0] if one['loc'] else 'body'}: {one['msg']}" for one in error.errors()[:5])
        raise Rejection(400, printable("; ".join(causes))) from None


@web.middleware
async def answering(request: web.Request, handler: Handler) -> web.StreamResponse:
    """The one error boundary, and the headers that every answer carries."""
    context = request.app[CONTEXT]
    try:
        response = await handler(request)
    except Rejection as rejection:
        response = rejection.response()
    except UsageError as error:
        response = Rejection(400, str(error)).response()
    except web.HTTPException as error:
        allow = {"Allow": error.headers["Allow"]} if "Allow" in error.headers else None
        response = Rejection(error.status, error.reason, allow).response()
    except Exception as error:
        context.host.say(printable(f"{request.method} {request.path} failed: {error!r}"))
        response = Rejection(500, "serve met an error of its own; the outcome is unknown").response()
    response.headers.update(_HEADERS)
    if context.secure:
        response.headers["Strict-Transport-Security"] = "max-age=31536000"
    if request.method != "GET":
        # Or an alert could be sent down an idle connection as it is dropped, and Grafana never retries.
        response.force_close()
    return response
