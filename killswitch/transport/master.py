"""A connection to a bastion that `ssh` processes share through its control socket."""

import asyncio
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from killswitch.transport.process import Process

# `ssh -N` ignores its input, so this shell ends it when the controller goes, even by SIGKILL.
_WATCHDOG = """
folder=$1; shift; exec 3<&0
"$@" & ssh=$!
trap : TERM PIPE
(read -r _ <&3; kill 0) &
wait $ssh; status=$?
rm -rf "$folder"; exit $status
"""


class Master(Process):
    """One that killswitch opened."""

    def __init__(self, command: Callable[[str], list[str]], environment: Mapping[str, str]) -> None:
        import tempfile

        # A socket's path may have about 100 bytes, and macOS's TMPDIR alone takes half of them.
        folder = tempfile.mkdtemp(prefix="killswitch-", dir="/tmp" if os.access("/tmp", os.W_OK) else None)
        self.socket = os.path.join(folder, "bastion")
        super().__init__(["/bin/sh", "-c", _WATCHDOG, "sh", folder, *command(self.socket)], environment)

    async def greet(self) -> bool:
        """The socket appears once the login has succeeded."""
        try:
            while not (self.ending or os.path.exists(self.socket)):
                await asyncio.sleep(0.005)
        finally:
            if self.ending or not os.path.exists(self.socket):
                self.close()
        return self.alive


@dataclass(frozen=True)
class Borrowed:
    """One that the user has open, and that is theirs to close."""

    socket: str

    @property
    def alive(self) -> bool:
        return os.path.exists(self.socket)


Shared = Master | Borrowed
