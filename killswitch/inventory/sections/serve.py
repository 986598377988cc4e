"""`serve`: where the page, the API and the alert routes listen, and who may use them."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Annotated, NamedTuple

from killswitch.inventory.errors import quoted
from killswitch.inventory.fields import Finding, LocalPath, Parsed, Section


class Address(NamedTuple):
    """An IP address and a port. Port 0 takes any that is free."""

    host: str
    port: int

    @property
    def loopback(self) -> bool:
        """Whether only this machine can reach it."""
        return self.host == "::1" or self.host.startswith("127.")

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def _address(text: str) -> Address:
    from ipaddress import ip_address

    found = re.fullmatch(r"(?:\[(.+)\]:|([^:]+):)?([0-9]{1,5})", text.strip())
    if not found or int(found[3]) > 65535:
        raise ValueError(f'{quoted(text)} is not an address and a port; write it like "127.0.0.1:8710"')
    host = found[1] or found[2] or "localhost"
    try:
        return Address("127.0.0.1" if host.lower() == "localhost" else str(ip_address(host)), int(found[3]))
    except ValueError:
        raise ValueError(f"{quoted(host)} is not an IP address; write one, or 0.0.0.0 for all") from None


def _token_hash(text: str) -> str:
    # The value stays out of the message: it may be the token itself.
    if not re.fullmatch(r"sha256\$[0-9a-f]{64}", text.strip().lower()):
        raise ValueError("this is not a token's hash; paste the hash that `killswitch token NAME` prints")
    return text.strip().lower()


@dataclass(frozen=True, slots=True, kw_only=True)
class Tls(Section):
    """The certificate for HTTPS."""

    cert: LocalPath
    """The certificate chain, as PEM."""
    key: LocalPath | None = None
    """The private key, with no passphrase. Default: it is in `cert`."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Serve(Section):
    """The HTTP side of `killswitch serve`."""

    listen: Annotated[Address, Parsed(_address, type=["string", "integer"])] | None = None
    """Such as "127.0.0.1:8710". Without it, no TCP port is opened."""
    tls: Tls | None = None
    behind_proxy: bool = False
    """A proxy in front does the TLS. Off loopback, this or `tls` is required."""
    operators: dict[str, Annotated[str, Parsed(_token_hash, type="string")]] = field(
        default_factory=dict, hash=False, repr=False
    )
    """Who may use the page and the API: each name, with the hash that `killswitch token` prints."""

    def problems(self) -> Iterator[Finding]:
        holders: dict[str, str] = {}
        for name, hashed in self.operators.items():
            if (first := holders.setdefault(hashed, name)) != name:
                cause = f"{quoted(first)} has the same token, so the log could not say who acted"
                yield ("operators", name), f"{cause}; make another with `killswitch token`"

    def cautions(self) -> Iterator[Finding]:
        # Only a warning here: a mistake in this section must not refuse a halt from the command line.
        if self.exposure:
            yield "listen", self.exposure

    @property
    def exposure(self) -> str | None:
        """Why `serve` will not listen like this, if so."""
        if self.listen is None or self.listen.loopback or self.tls or self.behind_proxy:
            return None
        return (
            f"on {self.listen}, tokens and PINs would cross the network in clear, so serve will not start; "
            "set serve.tls, or `behind_proxy: true` if a proxy does the TLS"
        )
