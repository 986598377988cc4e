"""The gate folders on this machine and on a server, and how a request reaches one."""

import json
import os
import pwd
from importlib import resources
from itertools import takewhile
from typing import TYPE_CHECKING, Any, NamedTuple

from killswitch.agents import replies
from killswitch.agents.replies import Reply
from killswitch.gate import files
from killswitch.threads import in_thread

if TYPE_CHECKING:
    from killswitch.inventory import Server
    from killswitch.remote import Fleet, Outcome

PATIENCE = 45


class Trouble(Exception):
    """No gate folder could be asked. The text gives the cause and the remedy."""


class Desk(NamedTuple):
    """One user's gate folder."""

    user: str
    gate_dir: str


class Here:
    """This user's gate folder on this machine."""

    async def find(self, user: str | None, gate_dir: str | None) -> list[Desk]:
        """The one folder. Files written into another user's would lock its agents out."""
        folder = os.path.abspath(os.path.expanduser(gate_dir or files.gate_dir()))
        if os.path.exists(folder) and (owner := os.stat(folder).st_uid) != os.geteuid():
            name = _user_name(owner)
            raise Trouble(f"{folder} belongs to {name}; run `sudo -H -u {name} killswitch agent ...`")
        return [Desk(_user_name(os.geteuid()), folder)]

    async def ask(self, desk: Desk, request: dict[str, Any]) -> Reply:
        """The folder's reply."""
        from killswitch.session.desk import handle

        return replies.checked(await in_thread(lambda: handle(request, desk.gate_dir)))


class OnServer:
    """Under root or sudo, every user's gate folder; otherwise the login user's."""

    def __init__(self, fleet: "Fleet", server: "Server") -> None:
        self._fleet, self._server = fleet, server

    async def find(self, user: str | None, gate_dir: str | None) -> list[Desk]:
        """The folders that the two choices leave."""
        outcome = await self._run("ks_find_desks", user or "", gate_dir or "")
        for event in outcome.events:
            if event.name == "trouble":
                raise Trouble(" ".join(event.fields))
        if outcome.error:
            raise Trouble(outcome.error)
        found = (Desk(*event.fields) for event in outcome.events if event.name == "desk")
        return list({desk.gate_dir: desk for desk in found}.values())

    async def ask(self, desk: Desk, request: dict[str, Any]) -> Reply:
        """The folder's reply. The request travels on stdin, so its words are on no command line."""
        outcome = await self._run("ks_ask_desk", *desk, self._server.dir, json.dumps(request))
        if outcome.error:
            return replies.checked({"version": 1, "error": f"unknown whether it was done: {outcome.error}"})
        # After a cut connection the job ran again, and only its last run's pieces count.
        pieces = takewhile(lambda event: event.name == "reply", reversed(outcome.events))
        return replies.parse("".join("".join(event.fields) for event in reversed(list(pieces))))

    async def _run(self, function: str, *arguments: str) -> "Outcome":
        from killswitch.remote import Job, quote

        library = resources.files(__package__).joinpath("desks.sh").read_text()
        body = f"{library}\nks_limit={PATIENCE}\n{function} {' '.join(map(quote, arguments))}"
        return await self._fleet.run(self._server, Job(body, needs=("lib/users.sh",), timeout=PATIENCE + 15))


def _user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)
