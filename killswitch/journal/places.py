"""The two folders that a journal can live in: its own, and a spare in the temp folder."""

import hashlib
import os
import re
import stat
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from killswitch.text import seconds

T = TypeVar("T")

PATIENCE = 3.0
"""How long a disk may stay silent before its folder is given up."""


def folder_name(inventory_name: str) -> str:
    """A file name that no other inventory shares, even on a disk that ignores letter case."""
    if re.fullmatch(r"[a-z0-9][a-z0-9._-]{0,63}", inventory_name):
        return inventory_name
    return f"{re.sub(r'[^A-Za-z0-9]+', '_', inventory_name)[:40]}+{_digest(inventory_name)}"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:16]


class Place:
    """A private folder, made when it is first written to."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self._turn = threading.Lock()
        self._stuck: Future[Any] | None = None

    def visit(self, work: Callable[[str], T], *, create: bool) -> T:
        """Call `work` with the folder. On a hung disk, raise TimeoutError rather than hang too."""
        if self._stuck is None or self._stuck.done():
            outcome: Future[T] = Future()
            threading.Thread(target=self._work, args=(work, create, outcome), daemon=True).start()
            try:
                return outcome.result(PATIENCE)
            except TimeoutError:
                self._stuck = outcome
        raise TimeoutError(f"no answer from the disk in {seconds(PATIENCE)}")

    def _work(self, work: Callable[[str], T], create: bool, outcome: "Future[T]") -> None:
        try:
            with self._turn:
                self._prepare(create)
                outcome.set_result(work(self.folder))
        except Exception as error:
            outcome.set_exception(error)

    def _prepare(self, create: bool) -> None:
        if create:
            os.makedirs(os.path.dirname(self.folder), 0o700, exist_ok=True)
            os.makedirs(self.folder, 0o700, exist_ok=True)


class Spare(Place):
    """Where the next run will look for what could not be stored in `home`."""

    def __init__(self, home: str) -> None:
        temp = os.path.abspath(os.environ.get("TMPDIR") or "/tmp")
        self._first_choice = os.path.join(temp, f"killswitch-{os.geteuid()}-{_digest(home)}")
        super().__init__(self._first_choice)

    def _prepare(self, create: bool) -> None:
        # Anyone can take a name in the temp folder, to read our log or to plant a released id.
        self.folder, taken = self._first_choice, 0
        while not self._is_ours(create):
            taken += 1
            self.folder = f"{self._first_choice}.{taken}"

    def _is_ours(self, create: bool) -> bool:
        try:
            if create:
                os.mkdir(self.folder, 0o700)
        except FileExistsError:
            pass
        found = os.lstat(self.folder)
        return stat.S_ISDIR(found.st_mode) and found.st_uid == os.geteuid() and not found.st_mode & 0o077
