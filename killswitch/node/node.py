"""Takes signed requests from the broker. The broker only carries them: each is checked here."""

import asyncio
import contextlib
import json
import os
import re
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
from cryptography.hazmat.primitives.serialization import load_ssh_public_key

from killswitch.inventory import Inventory, Server
from killswitch.model import UsageError
from killswitch.node.helper import HelperSession, refusal
from killswitch.transport import Unreachable, messages

if TYPE_CHECKING:
    from nats.aio.client import Client
    from nats.aio.msg import Msg

HELLO = 1.0
_PIECE = 1 << 18
_WAITING = {"version": 1, "actor": "its node", "reason": "it has yet to hear of the active halts"}


@dataclass(frozen=True, kw_only=True)
class Settings:
    """What `killswitch node` was told."""

    fleet: str
    name: str
    brokers: Sequence[str]
    controllers: str
    secret: bytes = field(repr=False)
    password: str | None = field(default=None, repr=False)
    ca: str | None = None
    folder: str | None = None
    groups: Sequence[str] = ()
    closed: bool = False


@dataclass(slots=True)
class _Answer:
    """All that the helper has said to one request. A repeat gets it again, and runs nothing."""

    subject: str
    asked: float
    events: bytearray = field(default_factory=bytearray)


class Node:
    """Raises UsageError if it could carry out nothing."""

    def __init__(self, settings: Settings, say: Callable[[str], None]) -> None:
        self._settings, self._say = settings, say
        self._keys, self._halt_only = _read_controllers(settings.controllers)
        self._prefix, self._started = messages.prefix(settings.fleet), time.time()
        self._answers: dict[bytes, _Answer] = {}
        self._outbox: asyncio.Queue[tuple[str, bytes]] = asyncio.Queue()
        self._greeting = ""
        """What the answer to its hello must repeat. Nothing once it is ready."""

    async def run(self, stop: asyncio.Event) -> None:
        """Until `stop` is set."""
        with _helper(self._settings) as command:
            self._full, self._limited = HelperSession(command), HelperSession([*command, "--halt-only"])
            self._wait_for_halts()
            working = asyncio.gather(self._serve(), self._full.look_ahead())
            stopping = asyncio.ensure_future(stop.wait())
            try:
                either: list[asyncio.Future[Any]] = [working, stopping]
                await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            finally:
                stopping.cancel()
                working.cancel()
                with contextlib.suppress(asyncio.CancelledError):
                    await working
                self._full.close()
                self._limited.close()

    async def _serve(self) -> None:
        client = await self._connect()
        try:
            for subject in ("request", f"request.{self._settings.name}"):
                await client.subscribe(f"{self._prefix}.{subject}", cb=self._take)
            greeted = 0.0
            while True:
                if self._greeting and client.is_connected and time.monotonic() - greeted >= HELLO:
                    greeted = time.monotonic()
                    hello = {"greeting": self._greeting, "groups": self._settings.groups}
                    self._outbox.put_nowait((self._subject("hello"), json.dumps(hello).encode()))
                with contextlib.suppress(Exception):  # Whoever waits for it asks again.
                    async with asyncio.timeout(HELLO):
                        await self._publish(client, *await self._outbox.get())
        finally:
            self._wait_for_halts()
            with contextlib.suppress(Exception):
                await self._publish(client, self._subject("bye"), json.dumps({"at": time.time()}).encode())
                await client.flush(1)
            await client.close()

    async def _connect(self) -> "Client":
        async def lost() -> None:
            self._wait_for_halts()

        settings, told = self._settings, ""
        while True:
            try:
                return await messages.connect(
                    settings.brokers, settings.name, settings.password, settings.ca, disconnected_cb=lost
                )
            except Unreachable as error:
                if told != (told := str(error)):
                    self._say(told)
            await asyncio.sleep(HELLO)

    async def _publish(self, client: "Client", subject: str, payload: bytes) -> None:
        await client.publish(subject, messages.with_mac(self._settings.secret, subject, payload))

    def _subject(self, word: str) -> str:
        return f"{self._prefix}.node.{word}.{self._settings.name}"

    def _wait_for_halts(self) -> None:
        """It may have missed a halt."""
        if not self._greeting:
            self._say("waiting for the active halts")
        self._greeting = os.urandom(6).hex()
        if self._settings.closed:
            self._closed_gates.parent.mkdir(exist_ok=True)
            self._closed_gates.write_text(json.dumps(_WAITING))

    @property
    def _closed_gates(self) -> Path:
        """Gates take this for a full stop, and remote/lib/survey.sh passes over it."""
        return Path(self._settings.folder or "", "halts/4-.waiting.json")

    async def _take(self, message: "Msg") -> None:
        if not (signed := messages.unseal(message.data, self._settings.name, self._keys)):
            return
        request, key = signed
        if request["inventory"] != self._settings.fleet:
            return
        if request["line"] == messages.READY:
            self._take_ready(request["id"], key)
            return
        nonce, now = request["id"].encode(), time.time()
        subject = f"{self._prefix}.answer.{request['reply']}.{self._settings.name}"
        if request["line"] == messages.ROLL:
            self._outbox.put_nowait((subject, nonce + b" 0\n" + " ".join(self._settings.groups).encode()))
        elif answer := self._answers.get(nonce):
            answer.asked = max(answer.asked, request["at"])
            self._send(nonce, answer, 0)
        else:
            self._answers = {
                id: kept for id, kept in self._answers.items() if now - kept.asked < 2 * messages.FRESH
            }
            self._answers[nonce] = _Answer(subject, max(now, request["at"]))
            self._carry(nonce, request, key)

    def _take_ready(self, greeting: str, key: int) -> None:
        if greeting == self._greeting and not self._halt_only[key]:
            self._greeting = ""
            if self._settings.closed:
                self._closed_gates.unlink(missing_ok=True)
            self._say("ready")

    def _carry(self, nonce: bytes, request: dict[str, Any], key: int) -> None:
        answer, line = self._answers[nonce], request["line"].encode(errors="surrogateescape")

        def take(events: bytes) -> None:
            answer.events += events
            self._send(nonce, answer, len(answer.events) - len(events))

        is_fresh = request["at"] >= self._started and abs(time.time() - request["at"]) <= messages.FRESH
        if b"\n" in line or not (is_fresh or line.startswith(b"halt\t")):
            take(refusal(nonce, "its node takes this for an old request; check both clocks, and try again"))
        else:
            (self._limited if self._halt_only[key] else self._full).send(nonce, line, take)

    def _send(self, nonce: bytes, answer: _Answer, start: int) -> None:
        """In pieces that end with a line, where one fits. An empty one shows that it is at work."""
        while True:
            piece = bytes(answer.events[start : start + _PIECE])
            piece = piece[: piece.rfind(b"\n") + 1] or piece
            self._outbox.put_nowait((answer.subject, b"%s %d\n%s" % (nonce, start, piece)))
            if (start := start + len(piece)) >= len(answer.events):
                return


def _read_controllers(path: str) -> tuple[list[Ed25519PublicKey], list[bool]]:
    """Each line's key, and whether `halt-only` stands before it."""
    try:
        lines = [line.strip() for line in Path(path).read_text("utf-8-sig").splitlines()]
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot read {path} ({error}); give it each controller's public key") from None
    keys, limited = [], []
    for number, line in ((n, line) for n, line in enumerate(lines, 1) if line and not line.startswith("#")):
        public, options = re.subn(r"(?i)^halt[-_]only\s+", "", line)
        with contextlib.suppress(ValueError, UnsupportedAlgorithm):
            if isinstance(key := load_ssh_public_key(public.encode()), Ed25519PublicKey):
                keys.append(key)
                limited.append(bool(options))
                continue
        raise UsageError(f"{path}, line {number}: this is no Ed25519 public key; paste a line of a .pub file")
    if not keys:
        raise UsageError(f"{path} has no key; give it each controller's public key")
    return keys, limited


@contextlib.contextmanager
def _helper(settings: Settings) -> Iterator[list[str]]:
    """The installed helper, or else one of this process's own that has only the folder."""
    inventory = Inventory(name=settings.fleet)
    if os.path.exists(inventory.helper):
        yield [inventory.helper]
        return
    if not settings.folder:
        raise UsageError(
            f"there is no {inventory.helper}; run `killswitch install`, or give --dir for gates alone"
        )
    from killswitch.install.helper import Helper
    from killswitch.install.run import opened

    server = Server(name=settings.name, dir=settings.folder)
    with (
        opened(Inventory(name=settings.fleet, servers={server.name: server}), 0) as context,
        tempfile.NamedTemporaryFile("w") as file,
    ):
        file.write(Helper(context, server).for_folder(file.name))
        file.flush()
        yield ["/bin/sh", "-c", f". {file.name}", "killswitch-helper"]
