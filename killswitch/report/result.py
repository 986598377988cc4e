"""The report of a halt or a resume. It ends with what a phone must show: the verdict and the next command."""

import re
from collections.abc import Iterable, Iterator, Sequence

from killswitch.model import Halt, HaltResult, Kind, Level, Status, Step
from killswitch.report.commands import Commands, halt_words, repeated, short_path
from killswitch.report.folding import abridged, names
from killswitch.report.lines import Line, Tone, paragraphs
from killswitch.report.steps import failure_lines, plan_lines, remark_lines, target, total_lines, unheld
from killswitch.text import count

_TALLY = re.compile(r"[0-9]+ of [0-9]+ steps? [\w ,]*(;.*)?", re.DOTALL)
_HERE = Commands()


def subject(level: Level, assets: Iterable[str] = (), only: Iterable[str] = ()) -> str:
    """What a halt stops: `trading`, `BTC-USD (only london)`."""
    what = ("nothing", ", ".join(assets), "trading", "trading and agents", "everything")[level]
    return f"{what} (only {scope})" if (scope := ", ".join(only)) else what


def heading(halt: Halt) -> Line:
    """The line that says that the halt is under way."""
    where = f" on {count(len(halt.servers), 'server')}" if halt.servers else ""
    return Line(f"Halting {subject(halt.level, halt.assets, halt.only)}{where}")


def warning_lines(warnings: Iterable[str]) -> list[Line]:
    """The warnings, without one for each of a thousand servers."""
    return [Line(f"Warning: {warning}", Tone.WARN) for warning in abridged(warnings)]


def result_lines(result: HaltResult, commands: Commands = _HERE, retry: Sequence[str] = ()) -> list[Line]:
    """The whole report. `retry` is the command's own words, where the result does not hold them all."""
    halting = result.action != "resume"
    words = retry or _words(result)
    if result.refused:
        ending = [verdict(result), Line("Nothing was done."), *_next("Next", commands, words)]
        return paragraphs(warning_lines(result.warnings), ending)
    return paragraphs(
        failure_lines(result.steps, halting=halting),
        remark_lines(result.steps),
        plan_lines(result.steps, halting=halting),
        warning_lines(result.warnings),
        _summary(result, halting),
        [*_error(result), verdict(result), *_advice(result, commands, words)],
    )


def verdict(result: HaltResult) -> Line:
    """The outcome in one line, with where it went wrong."""
    if result.refused:
        return Line(f"REFUSED: {result.error}", Tone.BAD)
    if result.dry_run:
        return Line("DRY RUN: nothing was changed", Tone.STRONG if result.success else Tone.BAD)
    action = result.action.upper()
    if not result.success:
        failures = sorted(result.failures, key=lambda s: (s.status is not Status.FAILED, s.server or ""))
        where = names((step.server or target(step) for step in failures), limit=6)
        return Line(f"{action} INCOMPLETE: {where}" if where else f"{action} INCOMPLETE", Tone.BAD)
    if result.action == "halt":
        return Line(f"HALT COMPLETE: {subject(result.level, result.assets, result.only)}", Tone.GOOD)
    if result.action == "resume" and not changes_anything(result):
        return Line("NOTHING TO RESUME", Tone.STRONG)
    return Line(f"{action} COMPLETE", Tone.GOOD)


def changes_anything(resume: HaltResult) -> bool:
    """Whether a resume, or its dry run, found something to release or undo."""
    return bool(resume.released) or any(s.status in (Status.DONE, Status.PLANNED) for s in resume.steps)


def _summary(result: HaltResult, halting: bool) -> Iterator[Line]:
    if not result.dry_run:
        yield from total_lines(result.steps, halting=halting)
    if halting and (loose := unheld(result.steps)):
        yield Line(f"Can restart: {names((step.name for step in loose), limit=8)}", Tone.WARN)
    if result.left_running:
        yield Line(f"Left running: {names(result.left_running)}")
    if result.active_level > (result.level if halting else Level.NONE) and not result.dry_run:
        yield Line(f"Still in force: {result.active_level.title}", Tone.WARN)
    if result.log_path:
        yield Line(f"Log: {short_path(result.log_path)}", whole=True)


def _error(result: HaltResult) -> list[Line]:
    """The run's own error, unless it only sums up the failures that were just listed."""
    if not result.error or (result.failures and _TALLY.fullmatch(result.error)):
        return []
    return [Line(result.error, Tone.BAD)]


def _advice(result: HaltResult, commands: Commands, words: Sequence[str]) -> list[Line]:
    if result.dry_run:
        return _next("To do it", commands, words if result.success or result.steps else ())
    if result.success:
        return _next("To undo", commands, _undo(result))
    if not any(_worth_retrying(step, result) for step in result.failures):
        return _next("Next", commands, ("status", *repeated("--only", result.only)))
    return (
        _next("Next", commands, words, "--wait")
        if result.action == "halt"
        else _next("Next", commands, words)
    )


def _worth_retrying(step: Step, result: HaltResult) -> bool:
    """A fault in the request itself, such as a misspelt asset, is repeated in the run's error."""
    return not (step.server is None and step.detail and step.detail in (result.error or ""))


def _next(label: str, commands: Commands, words: Sequence[str], *flags: str) -> list[Line]:
    return [Line(f"{label}: {commands.spell(*words, flags=flags)}", Tone.STRONG, True)] if words else []


def _words(result: HaltResult) -> list[str]:
    """A resume's result does not say whether it had `--to`, and to suggest a wider one would be unsafe."""
    return halt_words(result.level, result.assets, result.only) if result.action == "halt" else []


def _undo(result: HaltResult) -> list[str]:
    if result.action != "halt" or result.active_level > result.level:
        return []
    revoked = any(step.kind is Kind.REGISTRY for step in result.steps)
    tokens = ["--restore-tokens"] if revoked else []
    return ["resume", *repeated("--asset", result.assets), *repeated("--only", result.only), *tokens]
