"""`hooks`: a command or an HTTP request of the user's own, before or after the stops."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import ClassVar, Literal

from killswitch.inventory.fields import AnyLevel, Command, Finding, FreeForm, Name, Section, Timeout
from killswitch.inventory.secret import Secret

_DEFAULT_TIMEOUTS = {"before": 1.0, "after": 10.0}
_HEADER_NAME = re.compile(r"[A-Za-z0-9!#$%&'*+.^_`|~-]+")


@dataclass(frozen=True, slots=True, kw_only=True)
class Call(Section):
    """A command, or a mapping with a `url` for an HTTP request."""

    shorthand: ClassVar[str] = "command"

    command: Command | None = None
    """Shell text, run on the controller. It succeeds by exiting 0."""
    url: Secret | None = None
    """The address of a request. It succeeds with a 2xx answer."""
    method: Literal["GET", "POST", "PUT", "PATCH", "DELETE"] | None = None
    """Default: GET to verify, POST otherwise."""
    headers: dict[str, Secret] = field(default_factory=dict, hash=False)
    """Extra HTTP headers, such as Authorization."""
    body: FreeForm = field(default=None, hash=False)
    """JSON to send in place of the halt's details."""
    expect: FreeForm = field(default=None, hash=False)
    """What the answer must be. A mapping names the JSON fields that matter."""

    def problems(self) -> Iterator[Finding]:
        if bool(self.command) == bool(self.url):
            yield "", "give exactly one of command and url"
        elif self.command:
            for key in ("method", "headers", "body", "expect"):
                if getattr(self, key) not in (None, {}):
                    yield key, "only a request takes this key; remove it, or give a url"
            if re.match(r"https?://", self.command):
                yield "", "this is an address, not a command; write it as {url: ADDRESS}"
        elif self.url and not self.url.names and not re.match(r"(?i)https?://", self.url.reveal()):
            yield "url", 'this is not a web address; begin it with https://, or write "${NAME}"'
        for name in self.headers:
            if not _HEADER_NAME.fullmatch(name):
                yield ("headers", name), "this is not a header's name; use letters, digits and -"


@dataclass(frozen=True, slots=True, kw_only=True)
class Hook(Section):
    """Something more that a halt does, from the controller."""

    name: Name = ""
    level: AnyLevel
    """The lowest level of halt that runs it."""
    when: Literal["before", "after"] = "after"
    """Whether it runs before or after the daemons are stopped."""
    run: Call
    """What to do."""
    verify: Call | None = None
    """Succeeds once `run` has taken effect. Without it, the hook is shown as unverified."""
    undo: Call | None = None
    """What resume does."""
    verify_undo: Call | None = None
    """Succeeds once `undo` has taken effect."""
    timeout: Timeout = 0.0
    """For `run` and `verify` together. Default: 1s before the stops, 10s after."""

    def __post_init__(self) -> None:
        if not self.timeout:
            object.__setattr__(self, "timeout", _DEFAULT_TIMEOUTS[self.when])

    def problems(self) -> Iterator[Finding]:
        if self.verify_undo and not self.undo:
            yield "verify_undo", "there is no undo to verify; add one, or remove this key"

    def cautions(self) -> Iterator[Finding]:
        for key in ("verify", "verify_undo"):
            if (call := getattr(self, key)) and call.url and call.expect is None:
                yield key, "any 2xx answer passes, whatever it says; add `expect`"
