"""Asks a running `serve` how it stands. For `status` and the drill."""

import json
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from killswitch.serve import wire

if TYPE_CHECKING:
    from killswitch.inventory import Inventory


@dataclass(frozen=True, slots=True)
class Arming:
    """Whether a halt from this user on this machine would be handed to `serve`, and how far that reaches."""

    serve: str
    """`running`, `absent`, `silent`, or `different` if it holds another version of the inventory."""
    servers: int
    """Those that it should keep a connection to: all but retired ones that do not answer."""
    servers_armed: int = 0
    unarmed: tuple[str, ...] = ()

    @property
    def armed(self) -> bool:
        """Whether `serve` has this inventory, and a connection to every server."""
        return self.serve == "running" and not self.unarmed

    def to_dict(self) -> dict[str, Any]:
        """The keys that `status --json` gains."""
        detail = {"state": self.serve, "servers": self.servers, "servers_armed": self.servers_armed}
        return {"armed": self.armed, "serve": {**detail, "unarmed": list(self.unarmed)}}


def arming(inventory: "Inventory") -> Arming:
    """Never raises, and waits for about a second at most."""
    servers = len(inventory.servers)
    if not (call := wire.Call.to(str(inventory.path))):
        return Arming("absent", servers)
    request = {"do": "status", "path": str(inventory.path), "digest": inventory.digest}
    word, _, payload = call.ask({**request, **wire.circumstances()}, wire.SILENCE).partition(b" ")
    call.close()
    if word != b"armed":
        return Arming("different" if word else "silent", servers)
    said = json.loads(payload)
    return Arming("running", said["armed"] + len(said["unarmed"]), said["armed"], tuple(said["unarmed"]))
