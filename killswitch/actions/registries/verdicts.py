"""What a script's counts mean. Success comes only from what was read back."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from killswitch.actions.registries.sql import Reading, Trouble, kept_values
from killswitch.model import Status
from killswitch.text import count

if TYPE_CHECKING:
    from killswitch.inventory import Registry


@dataclass(frozen=True, slots=True)
class Census:
    """The tokens that a registry covers. Commands count nothing, and give 1 for "some"."""

    live: int
    revoked: int


@dataclass(frozen=True, slots=True)
class Verdict:
    """A step in the making."""

    status: Status
    detail: str
    figures: dict[str, int] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()
    """What the operator must see even if the step succeeds."""


def of_revoke(registry: "Registry", reading: Reading, unsaved: str, obstacle: str) -> Verdict:
    """`unsaved` is why the originals were given up, and `obstacle` the lock that rows were skipped for."""
    if reading.trouble:
        return _stopped(reading)
    counts, warnings = reading.counts, list(_surprises(registry, reading.counts))
    if unsaved and counts["due"]:
        warnings.insert(
            0, f"the originals could not be saved ({unsaved}), so issue new tokens after the halt"
        )
    figures = {"live": counts["live"], "revoked": counts["revoked"]}
    return Verdict(*_outcome(registry, counts, obstacle), figures, tuple(warnings))


def of_rehearsal(registry: "Registry", reading: Reading, unsaved: str, obstacle: str) -> Verdict:
    """As `of_revoke`, but what a halt would put up with fails, while there is time to fix it."""
    verdict = of_revoke(registry, reading, "", obstacle)
    if verdict.status not in (Status.DONE, Status.ALREADY):
        return replace(verdict, figures={})
    detail = f"would revoke {count(reading.counts['due'], 'token')}"
    flaws = (f"the originals would be lost ({unsaved})",) * bool(unsaved) + verdict.warnings
    return Verdict(Status.FAILED if flaws else verdict.status, ", but ".join((detail, *flaws)))


def of_restore(reading: Reading, obstacle: str) -> Verdict:
    """`obstacle` is why the rows could not all be restored at once."""
    if reading.trouble:
        return _stopped(reading)
    due, stuck, unsaved, held, reissued = (
        reading.counts.get(name, 0) for name in ("due", "stuck", "unsaved", "held", "reissued")
    )
    restored = max(due - stuck, 0)
    remarks = {
        f"restored {count(restored, 'token')}": restored,
        f"{count(stuck, 'token')} did not go back ({obstacle or 'a trigger may undo the update'})": stuck,
        f"no original was saved for {count(unsaved, 'token')}; issue new ones": unsaved,
        f"{count(held, 'token')} left for another registry or inventory to restore": held,
        f"{count(reissued, 'row')} changed or deleted since, and left alone": reissued,
    }
    status = Status.FAILED if stuck or unsaved else Status.DONE if restored else Status.ALREADY
    detail = "; ".join(remark for remark, number in remarks.items() if number)
    return Verdict(status, detail or "no token was revoked", {"restored": restored})


def _stopped(reading: Reading) -> Verdict:
    if "committed" in reading.counts:
        return Verdict(Status.UNKNOWN, f"changed, but not read back: {reading.error}")
    return Verdict(Status.UNKNOWN if reading.trouble is Trouble.SILENT else Status.FAILED, reading.error)


def _outcome(registry: "Registry", counts: dict[str, int], obstacle: str) -> tuple[Status, str]:
    if counts["live"]:
        cause = obstacle or "a trigger undoes the update, or something still issues tokens"
        return Status.FAILED, f"{count(counts['live'], 'token')} still live: {cause}"
    if counts.get("hidden"):
        seen = f"revoked {count(counts['revoked'], 'token')}, but row-level security may hide more"
        return Status.UNKNOWN, f"{seen}; connect as a role that bypasses it"
    if counts["due"]:
        return Status.DONE, f"revoked {count(counts['due'], 'token')}"
    if counts["revoked"]:
        return Status.ALREADY, f"{count(counts['revoked'], 'token')} already revoked"
    if registry.keep or registry.where:
        return Status.FAILED, f"`keep` and `where` select no token in {registry.table}; correct them"
    return Status.FAILED, f"{registry.table} holds no token; check that this is the database in use"


def _surprises(registry: "Registry", counts: dict[str, int]) -> Iterator[str]:
    for number, (column, value) in enumerate(kept_values(registry)):
        if not counts[f"kept_{number}"]:
            yield f"`keep` spares nothing for {column} {value!r}, which no row has"
    if undecided := counts.get("undecided"):
        yield f"`where` is NULL for {count(undecided, 'token')}, left live"
    if counts["shared"]:
        yield f"a spared row holds the same value as {count(counts['shared'], 'revoked token')}"
