"""The jobs that arm, renew and leave a server's lease. `leased` is the event of one that is armed."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace

from killswitch.model import Halt
from killswitch.remote import jobs
from killswitch.remote.request import Request
from killswitch.remote.script import Job, assign, frame, quote
from killswitch.remote.site import Site
from killswitch.remote.state import encode_record
from killswitch.remote.targets import Target, owner

_NEEDS = ("lib/store.sh", "lib/turns.sh", "lib/watcher.sh", "lib/lease.sh")
_LOOKS = 10
"""How often in each lease the watcher looks at its clock, but at least once a second."""


@dataclass(frozen=True, slots=True)
class Lease:
    """One controller's hold on one server. Each inventory has a lease of its own there."""

    site: Site
    inventory_name: str
    controller: str
    seconds: float

    def arm_job(self, halt: Halt, targets: Sequence[Target], salt: str = "") -> Job:
        """Start a watcher that stops `targets` under this halt. Its id is the time and `salt`."""
        # Only the watcher can know the time. These marks stand in single quotes, and in no one's own text.
        stamp, at, salt = os.urandom(16).hex(), os.urandom(16).hex(), salt or os.urandom(3).hex()
        halt = replace(halt, id=f"{stamp}-{salt}", started_at=at)
        job = jobs.halt_job(self.site, halt, encode_record(halt), targets, (), ())
        body = job.body.replace(stamp, "'\"$ks_lapsed_stamp\"'").replace(at, "'\"$ks_lapsed_at\"'")
        watcher = f"{self._settings()}\nif ks_watch_lease; then\n{frame(body, salt * 2)}fi\n"
        return self._job("arm", quote(watcher), job.needs, salt)

    def renew_job(self) -> Job:
        """Tell the watcher, if there is one, that a controller is alive."""
        return self._job("renew")

    def leave_job(self) -> Job:
        """Disarm. It says `shared` if another controller keeps the lease armed."""
        return self._job("leave")

    def _job(self, verb: str, argument: str = "", needs: tuple[str, ...] = (), salt: str = "") -> Job:
        body = f"{self._settings()}\nks_{verb}_lease {argument}"
        request = Request.of(verb, controller=self.controller, salt=salt)
        return Job(body, (*_NEEDS, *needs), self.site.timing.deadline, request=request)

    def _settings(self) -> str:
        hundredths = round(self.seconds * 100)
        return assign(
            ks_dir=self.site.dir,
            ks_owner=owner(self.inventory_name),
            ks_controller=self.controller,
            ks_lease=hundredths,
            ks_tick=min(max(hundredths // _LOOKS, 5), 100),
        )
