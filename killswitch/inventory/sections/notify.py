"""`notify`: who is told of halts and resumes."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from killswitch.inventory.fields import AnyLevel, Finding, Name, Section
from killswitch.inventory.secret import Secret
from killswitch.model import Level

_SERVICES = ("slack", "pagerduty", "webhook")


@dataclass(frozen=True, slots=True, kw_only=True)
class Notifier(Section):
    """A place to send notices, with exactly one of `slack`, `pagerduty` and `webhook`."""

    name: Name = ""
    slack: Secret | None = None
    """The address of an incoming webhook, usually "${NAME}"."""
    pagerduty: Secret | None = None
    """An Events API v2 routing key, usually "${NAME}"."""
    webhook: Secret | None = None
    """An address that takes the result as JSON."""
    url: Secret | None = None
    """For `pagerduty`: another address of the Events API, such as the EU one."""
    headers: dict[str, Secret] = field(default_factory=dict, hash=False)
    """Extra HTTP headers, such as Authorization."""
    secret: Secret | None = None
    """For `webhook`: the key that signs each body, in X-Killswitch-Signature."""
    level: AnyLevel = Level.ASSET
    """The lowest level of halt that it is told of."""

    def problems(self) -> Iterator[Finding]:
        given = [key for key in _SERVICES if getattr(self, key)]
        if len(given) != 1:
            cause = f"it has {' and '.join(given)}" if given else "it names no service"
            yield "", f"{cause}; give exactly one of slack, pagerduty and webhook"
            return
        if self.url and not self.pagerduty:
            yield "url", f"only pagerduty takes a url; write the address after `{given[0]}:`"
        if self.secret and not self.webhook:
            yield "secret", "only a webhook is signed; remove this key"
        key = "url" if self.pagerduty else given[0]
        address = getattr(self, key)
        if address and not address.names and not address.reveal().lower().startswith(("http://", "https://")):
            yield key, 'this is not a web address; begin it with https://, or write "${NAME}"'
