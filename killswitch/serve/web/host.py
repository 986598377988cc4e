"""What the web side needs from `serve`, and how `serve` starts it."""

import contextlib
import ssl
from collections.abc import AsyncIterator, Iterator
from typing import TYPE_CHECKING, Protocol

from killswitch.inventory import Inventory, MissingSecret, Secret
from killswitch.inventory.sections.serve import Tls
from killswitch.model import UsageError
from killswitch.serve.web.activity import Activity

if TYPE_CHECKING:
    from killswitch.switch import KillSwitch


class SetupError(UsageError):
    """`serve` must not run like this."""


class Host(Protocol):
    """The running `serve`."""

    @property
    def switch(self) -> "KillSwitch":
        """The current one, which a reload replaces."""

    @property
    def activity(self) -> Activity:
        """Every front end's halts and resumes go through this."""

    def armed(self) -> tuple[int, int]:
        """The servers that are armed, and all of them."""

    def say(self, text: str) -> None:
        """Print one line, without blocking."""


def check(inventory: Inventory) -> None:
    """Raise SetupError for a missing secret, an unsafe address or a certificate that does not load."""
    problems = [f"{place}: {cause}" for place, secret in _secrets(inventory) if (cause := _lack(secret))]
    if inventory.serve.exposure:
        problems.append(f"serve.listen: {inventory.serve.exposure}")
    if problems:
        raise SetupError("; and ".join(problems))
    if inventory.serve.listen:
        _tls_context(inventory.serve.tls)


def needs_rebind(old: Inventory, new: Inventory) -> bool:
    """Whether a reload changed what `serving` reads only once."""
    return any(
        getattr(old.serve, key) != getattr(new.serve, key) for key in ("listen", "tls", "behind_proxy")
    )


@contextlib.asynccontextmanager
async def serving(host: Host) -> AsyncIterator[str | None]:
    """Serve on `serve.listen` and yield the URL. Without one, open no port and yield None."""
    check(host.switch.inventory)
    settings = host.switch.inventory.serve
    if settings.listen is None:
        yield None
        return
    from killswitch.serve.web.application import running
    from killswitch.serve.web.door import listening

    tls = _tls_context(settings.tls)
    try:
        listener = listening(settings.listen)
    except OSError as error:
        remedy = "stop what holds the port, or choose another address"
        raise SetupError(f"serve.listen: cannot use {settings.listen} ({error.strerror}); {remedy}") from None
    with listener:
        async with running(host, listener, tls):
            yield f"{'https' if tls else 'http'}://{settings.listen._replace(port=listener.getsockname()[1])}"


def _secrets(inventory: Inventory) -> Iterator[tuple[str, Secret]]:
    for name, source in inventory.alerts.sources.items():
        yield f"alerts.sources.{name}.secret", source.secret
    for name, one in inventory.notify.items():
        keys = (one.slack, one.pagerduty, one.webhook, one.url, one.secret, *one.headers.values())
        yield from ((f"notify.{name}", secret) for secret in keys if secret)


def _lack(secret: Secret) -> str:
    try:
        return "" if secret.reveal().strip() else "it is blank; give it a long random value"
    except MissingSecret as error:
        return str(error)


def _tls_context(tls: Tls | None) -> ssl.SSLContext | None:
    if tls is None:
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(tls.cert, tls.key, password="")  # With no password, OpenSSL would prompt.
    except OSError as error:
        files = " and ".join(filter(None, (tls.cert, tls.key)))
        remedy = "give a PEM certificate and its key, with no passphrase"
        raise SetupError(f"serve.tls: cannot load {files} ({error.strerror}); {remedy}") from None
    return context
