"""The private socket of a running `serve`, from the caller's side.

A halt waits for these imports, so they are only what Python has at hand. A request is a length and
a marshalled dict; each reply is a line with a word and JSON. Both ends belong to the same user.
"""

import _socket
import marshal
import os
import sys
import time

from killswitch.paths import state_root

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

VERSION = 1
PATIENCE = 0.25
"""How long `serve` has to acknowledge a halt."""
SILENCE = 1.0
"""After that it speaks several times a second, so this much silence means that it is wedged, or starved."""
_LONGEST_SILENCE = 5.0
HEADER = 4
INTERRUPT, ABANDON = b"i", b"a"
"""What a caller may add: Ctrl-C was pressed, or it now runs the halt itself."""

_LONGEST_ADDRESS = 100
_MODULUS = 0xD1B54A32D192ED03
_MARSHAL_FORMAT = 4


def address(inventory_path: str) -> str:
    """The socket of the `serve` that has this inventory. The name is a checksum: hashlib is slow to load."""
    number = int.from_bytes(os.fsencode(os.path.abspath(inventory_path)), "big") % _MODULUS
    return os.path.join(state_root(), ".serve", f"{number:016x}.sock")


def reach(path: str, use: "Callable[[str], object]") -> None:
    """Bind or connect to `path`, even if it is longer than a socket's address may be."""
    if len(os.fsencode(path)) <= _LONGEST_ADDRESS:
        use(path)
        return
    folder, name = os.path.split(path)
    by_descriptor = os.path.isdir("/proc/self/fd")
    held = os.open(folder if by_descriptor else ".", os.O_RDONLY)
    try:
        if by_descriptor:
            use(f"/proc/self/fd/{held}/{name}")
            return
        os.chdir(folder)
        try:
            use(name)
        finally:
            os.fchdir(held)
    finally:
        os.close(held)


def is_ours(connection: _socket.socket) -> bool:
    """Whether the other end runs as our user, so that it may be given a PIN, or believed."""
    return _credential(connection, 1) == os.geteuid()


def _credential(connection: _socket.socket, word: int) -> int:
    """Linux's SO_PEERCRED and the BSDs' LOCAL_PEERCRED both put the uid in word 1, and Linux the pid in 0."""
    option = (_socket.SOL_SOCKET, _socket.SO_PEERCRED, 12) if sys.platform == "linux" else (0, 1, 76)
    return int.from_bytes(connection.getsockopt(*option)[4 * word : 4 * word + 4], sys.byteorder)


def _processor_time(connection: _socket.socket) -> float:
    """What the other end has used, or 0 where that cannot be told."""
    try:
        pid = _credential(connection, 0) if sys.platform == "linux" else 0
        return time.clock_gettime(~pid << 3 | 2) if pid else 0.0  # As clock_getcpuclockid makes it.
    except OSError:
        return 0.0


def circumstances() -> dict[str, object]:
    """What, beside the inventory, decides how far this process would get by itself."""
    return {
        "variables": [name for name, value in os.environ.items() if value],
        "agent": os.environ.get("SSH_AUTH_SOCK"),
        "ssh_config": os.environ.get("KILLSWITCH_SSH_CONFIG"),
    }


class Call:
    """One request and its replies. No method raises, and none waits without a limit."""

    def __init__(self, connection: _socket.socket) -> None:
        self._connection = connection
        self._unread = bytearray()
        self.heard: list[bytes] = []
        """Replies that were read before anything could parse them."""
        self.interrupted = False

    @classmethod
    def to(cls, inventory_path: str) -> "Call | None":
        """A connection to this inventory's `serve`, if one of ours is listening."""
        try:
            connection = _socket.socket(_socket.AF_UNIX, _socket.SOCK_STREAM)
        except OSError:
            return None
        try:
            connection.settimeout(PATIENCE)
            reach(address(inventory_path), connection.connect)
            if is_ours(connection):
                return cls(connection)
        except (OSError, ValueError):
            pass
        connection.close()
        return None

    def ask(self, request: dict[str, object], patience: float = PATIENCE) -> bytes:
        """Send the request, which lapses after `patience`, and return the first reply or nothing."""
        expires = time.clock_gettime(time.CLOCK_MONOTONIC) + patience
        body = marshal.dumps({**request, "version": VERSION, "expires": expires}, _MARSHAL_FORMAT)
        self.add(len(body).to_bytes(HEADER, "big") + body)
        return self._receive(expires - time.clock_gettime(time.CLOCK_MONOTONIC)) or b""

    def listen(self) -> bytes:
        """The next reply, or nothing if `serve` has gone or is wedged.

        One that is blocked uses no processor time, and one that spins uses much. One that uses a little
        is working on a busy machine, where logging in again to every server would only slow it further.
        """
        first = latest = _processor_time(self._connection)
        silent = 0.0
        while (reply := self._receive(SILENCE / 2)) is None:
            earlier, latest, silent = latest, _processor_time(self._connection), silent + SILENCE / 2
            starved = earlier < latest < first + SILENCE
            if silent >= (_LONGEST_SILENCE if starved else SILENCE):
                return b""
        return reply

    def _receive(self, patience: float) -> bytes | None:
        """A line; nothing if `serve` has gone; None if it stays silent."""
        searched = 0
        try:
            self._connection.settimeout(max(patience, 0.001))
            while (end := self._unread.find(b"\n", searched)) < 0:
                searched = len(self._unread)
                if not (chunk := self._connection.recv(1 << 18)):
                    return b""
                self._unread += chunk
        except TimeoutError:
            return None
        except OSError:
            return b""
        line = bytes(self._unread[:end])
        del self._unread[: end + 1]
        return line

    def add(self, data: bytes) -> None:
        """Send more. If it is lost, the silence that follows will show it."""
        try:  # noqa: SIM105
            self._connection.sendall(data)
        except OSError:
            pass

    def interrupt(self, *_: object) -> None:
        """A handler for Ctrl-C and SIGTERM."""
        self.interrupted = True
        self.add(INTERRUPT)

    def close(self) -> None:
        """Hang up, so that a `serve` that wakes later does no more of this request."""
        self.add(ABANDON)
        self._connection.close()
