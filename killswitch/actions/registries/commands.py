"""A registry that the user's own commands revoke and verify."""

from typing import TYPE_CHECKING

from killswitch.actions.command import Ran, halt_variables, last_words, run_command, variable
from killswitch.actions.registries.verdicts import Census, Verdict
from killswitch.model import Halt, Status
from killswitch.remote import Job, quote
from killswitch.text import seconds

if TYPE_CHECKING:
    from killswitch.inventory import Inventory, Registry, RegistryCommands, Server
    from killswitch.remote import Fleet

_KILLED = 137
_SLACK = 2.0
"""For the server to say that the command ran out of time."""


class Commands:
    """Only `verify` is believed: 0 means revoked, and 1 to 125 that tokens are live."""

    def __init__(
        self, commands: "RegistryCommands", registry: "Registry", inventory: "Inventory", fleet: "Fleet"
    ) -> None:
        self._commands, self._inventory, self._fleet = commands, inventory, fleet
        self._server = registry.server
        self._variables = {"KILLSWITCH_REGISTRY": registry.name}

    async def revoke(self, halt: Halt) -> Verdict:
        self._variables |= halt_variables(halt)
        ran = await self._run(self._commands.revoke)
        if ran.code is None and not ran.timed_out:
            return Verdict(Status.UNKNOWN, f"revoke {ran.explain()}")
        revoked, said = await self._verify()
        complaint = () if ran.ok else (f"revoke {ran.explain()}",)
        if revoked:
            return Verdict(Status.DONE, "verify confirms that the tokens are revoked", warnings=complaint)
        return Verdict(Status.UNKNOWN if revoked is None else Status.FAILED, "; ".join((*complaint, said)))

    async def restore(self) -> Verdict:
        if self._commands.restore is None:
            return await self._restore_by_hand()
        ran = await self._run(self._commands.restore)
        if not ran.ok:
            return Verdict(Status.UNKNOWN if ran.code is None else Status.FAILED, f"restore {ran.explain()}")
        revoked, said = await self._verify()
        if revoked:
            return Verdict(Status.FAILED, "restore ran, but verify says that the tokens are still revoked")
        if revoked is None:
            return Verdict(Status.UNKNOWN, f"restore ran, but {said}")
        return Verdict(Status.DONE, "verify confirms that the tokens are no longer revoked")

    async def rehearse(self) -> Verdict:
        revoked, said = await self._verify()
        if revoked is None:
            return Verdict(Status.FAILED, said)
        if revoked:
            doubt = "verify exits 0 before any revoke: unless the tokens are revoked, it proves nothing"
            return Verdict(Status.ALREADY, "revoke was not run", warnings=(doubt,))
        return Verdict(Status.DONE, "verify sees live tokens; revoke was not run")

    async def census(self) -> Census | None:
        revoked, _ = await self._verify()
        return None if revoked is None else Census(live=int(not revoked), revoked=int(revoked))

    async def _restore_by_hand(self) -> Verdict:
        revoked, said = await self._verify()
        if revoked:
            return Verdict(Status.FAILED, "it has no `restore` command; restore its tokens by hand")
        if revoked is None:
            return Verdict(Status.UNKNOWN, said)
        return Verdict(Status.ALREADY, "verify says that the tokens are not revoked")

    async def _verify(self) -> tuple[bool | None, str]:
        """Whether the tokens are revoked. From 126 up, the status is the shell's and not an answer."""
        ran = await self._run(self._commands.verify)
        answered = ran.code is not None and 0 <= ran.code < 126
        return ran.ok if answered else None, f"verify {ran.explain()}"

    async def _run(self, command: str) -> Ran:
        if self._server:
            return await self._run_on(self._inventory.servers[self._server], command)
        return await run_command(command, self._inventory, self._inventory.timing.deadline, self._variables)

    async def _run_on(self, server: "Server", command: str) -> Ran:
        timeout = self._inventory.timing.deadline
        exports = "".join(
            f"export {name}={quote(variable(text))}\n" for name, text in self._variables.items()
        )
        body = f"{exports}ks_user_command {timeout:.3f} {quote(command)}"
        outcome = await self._fleet.run(
            server, Job(body, needs=("lib/user_command.sh",), timeout=timeout + _SLACK)
        )
        answers = [event.fields for event in outcome.events if event.name == "ran"]
        if outcome.error or not answers:
            return Ran(None, trouble=f"gave no result ({outcome.error or 'the script ended early'})")
        code, output = int(answers[-1][0]), last_words(answers[-1][1])
        if code == _KILLED:
            return Ran(
                None, output, f"was killed, or did not finish within {seconds(timeout)}", timed_out=True
            )
        return Ran(code, output)
