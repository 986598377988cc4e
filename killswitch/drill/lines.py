"""A drill's report for a terminal: failures, warnings, what the patterns match, and the verdict."""

from collections.abc import Iterator, Sequence

from killswitch.drill.result import DrillResult, Stage, label, warnings_of
from killswitch.drill.servers import LOGIN
from killswitch.model import Kind, Level, Step
from killswitch.report.commands import Commands, short_path
from killswitch.report.folding import Finding, folded, names
from killswitch.report.lines import Line, Tone, paragraphs
from killswitch.report.result import warning_lines
from killswitch.report.steps import in_order
from killswitch.text import count, seconds

DOING = {
    Stage.CHECK: "Checking",
    Stage.HALT: "Halting",
    Stage.WATCH: "Watching that it stays down",
    Stage.RESUME: "Resuming",
    Stage.CONFIRM: "Confirming that it is back",
}


def drill_lines(result: DrillResult, commands: Commands, words: Sequence[str]) -> list[Line]:
    """The whole report. `words` would run the same drill again."""
    if result.refused:
        return paragraphs(warning_lines(result.warnings), [verdict(result), Line("Nothing was done.")])
    steps = in_order(result.steps)
    return paragraphs(
        folded(_failures(steps, result.live)),
        [*folded(_remarks(steps)), *warning_lines(result.warnings)],
        folded(_matches(steps)),
        [*map(Line, figures(result)), Line(f"Log: {short_path(result.log_path)}", whole=True)],
        [verdict(result), *_advice(result, commands, words)],
    )


def verdict(result: DrillResult) -> Line:
    """The outcome in one line, with where it went wrong."""
    if result.refused:
        return Line(f"REFUSED: {result.error}", Tone.BAD)
    if not result.success:
        return Line(f"DRILL FAILED: {names((s.server or label(s) for s in result.failures), 6)}", Tone.BAD)
    warned = len(all_warnings(result))
    return Line("DRILL PASSED" + (f", with {count(warned, 'warning')}" if warned else ""), Tone.GOOD)


def all_warnings(result: DrillResult) -> list[str]:
    """The steps' warnings, each with its place, and then the run's own."""
    placed = (
        f"{label(step)}{f' on {step.server}' if step.server else ''}: {warning}"
        for step in result.steps
        for warning in warnings_of(step)
    )
    return list(dict.fromkeys([*placed, *result.warnings]))


def figures(result: DrillResult) -> Iterator[str]:
    """How much passed, and how long it took."""
    passed = sum(step.ok for step in result.steps)
    yield f"Passed {passed} of {count(len(result.steps), 'check')} in {seconds(result.elapsed)}"
    if not any(phase.name is Stage.HALT for phase in result.phases):
        yield "Nothing was changed"
        return
    for what, took in (("stop", result.time_to_stop), ("recover", result.time_to_recover)):
        yield f"Time to {what}: {'not reached' if took is None else seconds(took)}"


def match_texts(step: Step) -> list[str]:
    """What the step's pattern matches, one text for each process tree."""
    return [
        f"pid {one['pid']} ({one['user']}) {one['command']}"
        + (f", and {one['descendants']} below it" if one["descendants"] else "")
        for one in step.data.get("matches", ())
    ]


def _failures(steps: Sequence[Step], live: bool) -> Iterator[Finding]:
    shut = {step.server for step in steps if (step.kind, step.name) == (Kind.RECORD, LOGIN) and not step.ok}
    for step in (step for step in steps if not step.ok):
        if step.server not in shut or step.name == LOGIN or step.data["phase"] != Stage.CHECK:
            stage = f" ({step.data['phase']})" if live else ""
            yield Finding(step.status.upper() + stage, Tone.BAD, step.server, label(step), step.detail)


def _remarks(steps: Sequence[Step]) -> Iterator[Finding]:
    for step in steps:
        for warning in warnings_of(step):
            yield Finding("WARNING", Tone.WARN, step.server, label(step), warning)
    for step in (step for step in steps if step.excused or step.unverified):
        word, tone = ("EXCUSED", Tone.WARN) if step.excused else ("UNVERIFIED", Tone.PLAIN)
        yield Finding(word, tone, step.server, label(step), step.detail)


def _matches(steps: Sequence[Step]) -> Iterator[Finding]:
    for step in steps:
        if texts := match_texts(step):
            yield Finding("MATCHES", Tone.PLAIN, step.server, step.name, "; ".join(texts))


def _advice(result: DrillResult, commands: Commands, words: Sequence[str]) -> Iterator[Line]:
    unfinished = any(step.data["phase"] in (Stage.RESUME, Stage.CONFIRM) for step in result.failures)
    if result.active_level is not Level.NONE:
        yield Line(f"Still in force: {result.active_level.title}", Tone.WARN)
    if unfinished:
        yield Line(f"Next: {commands.spell('status')}", Tone.STRONG, True)
    elif not result.success:
        yield Line(f"After the fixes: {commands.spell(*words)}", Tone.STRONG, True)
