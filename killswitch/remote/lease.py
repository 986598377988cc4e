"""The jobs that arm, renew and leave a server's lease. `leased` is the event of one that is armed."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace

from killswitch.model import Halt
from killswitch.remote import jobs
from killswitch.remote.events import NONCE_LENGTH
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

    def arm_job(self, halt: Halt, targets: Sequence[Target]) -> Job:
        """Start a watcher that stops `targets` under this halt, with an id and a time of its own."""
        # Only the watcher can know the time. These marks stand in single quotes, and in no one's own text.
        stamp, at = os.urandom(16).hex(), os.urandom(16).hex()
        halt = replace(halt, id=f"{stamp}-{os.urandom(3).hex()}", started_at=at)
        job = jobs.halt_job(self.site, halt, encode_record(halt), targets, (), ())
        body = job.body.replace(stamp, "'\"$ks_lapsed_stamp\"'").replace(at, "'\"$ks_lapsed_at\"'")
        halting = frame(body, os.urandom(NONCE_LENGTH // 2).hex())
        watcher = f"{self._settings()}\nif ks_watch_lease; then\n{halting}fi\n"
        return self._job(f"ks_arm_lease {quote(watcher)}", job.needs)

    def renew_job(self) -> Job:
        """Tell the watcher, if there is one, that a controller is alive."""
        return self._job("ks_renew_lease")

    def leave_job(self) -> Job:
        """Disarm. It says `shared` if another controller keeps the lease armed."""
        return self._job("ks_leave_lease")

    def _job(self, call: str, needs: tuple[str, ...] = ()) -> Job:
        return Job(f"{self._settings()}\n{call}", (*_NEEDS, *needs), self.site.timing.deadline)

    def _settings(self) -> str:
        hundredths = round(self.seconds * 100)
        return assign(
            ks_dir=self.site.dir,
            ks_owner=owner(self.inventory_name),
            ks_controller=self.controller,
            ks_lease=hundredths,
            ks_tick=min(max(hundredths // _LOOKS, 5), 100),
        )
