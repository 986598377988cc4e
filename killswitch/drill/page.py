"""A drill as one HTML page that loads nothing and runs nothing."""

import html
from collections.abc import Iterator, Sequence
from pathlib import Path

from killswitch.drill.lines import all_warnings, figures, match_texts, verdict
from killswitch.drill.result import DrillResult, Phase, by_server, label, warnings_of
from killswitch.model import Step
from killswitch.text import count, printable, seconds

_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_OPEN_UP_TO = 8
"""With more servers than this, those that passed start folded."""


def render(result: DrillResult) -> str:
    """The whole page. Every text goes through `_text`."""
    title = f"{'Live drill' if result.live else 'Drill'} of {result.inventory}"
    about = f"Up to the {result.level.title}, by {result.actor} at {result.started_at}. {result.reason}"
    places = by_server(result.steps)
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
        f"<title>{_text(title)}</title>",
        f"<style>{Path(__file__).with_name('page.css').read_text(encoding='utf-8')}</style>",
        f'<h1>{_text(title)}</h1><p class="quiet">{_text(about)}</p>',
        f'<p class="verdict {"good" if result.success else "bad"}">{_text(verdict(result).text)}</p>',
        f'<ul class="figures">{_items([] if result.refused else list(figures(result)))}</ul>',
        _section("Failures", "bad", [_failure(step) for step in result.failures]),
        f"<h2>Timeline</h2>{_scale(result)}" if places else "",
        *(_place(name, steps, result, len(places) <= _OPEN_UP_TO) for name, steps in places.items()),
        _section("Warnings", "warn", all_warnings(result)),
        f'<p class="quiet">{_text(result.halt_id)}</p></html>\n',
    ]
    return "\n".join(filter(None, parts))


def _text(text: str) -> str:
    return html.escape(printable(text))


def _items(texts: Sequence[str]) -> str:
    return "".join(f"<li>{_text(text)}</li>" for text in texts)


def _section(title: str, tone: str, texts: Sequence[str]) -> str:
    return f'<h2>{title}</h2><ul class="findings {tone}">{_items(texts)}</ul>' if texts else ""


def _failure(step: Step) -> str:
    where = f" on {step.server}" if step.server else ""
    return f"{label(step)}{where} ({step.data['phase']}): {step.detail}"


def _span(began: float, ended: float, result: DrillResult) -> str:
    scale = 100 / max(result.elapsed, 0.001)
    return f'style="left:{began * scale:.2f}%;width:{max(ended - began, 0) * scale:.2f}%"'


def _scale(result: DrillResult) -> str:
    bands = "".join(f'<i class="{p.name}" {_span(p.began, p.ended, result)}></i>' for p in result.phases)
    keys = "".join(f'<li class="{p.name}">{p.name} {seconds(p.ended - p.began)}</li>' for p in result.phases)
    ends = f"<span>0s</span><span>{seconds(result.elapsed)}</span>"
    return (
        f'<ul class="keys">{keys}</ul>'
        f'<div class="row scale"><div class="ends quiet">{ends}</div><div class="track">{bands}</div></div>'
    )


def _place(name: str, steps: Sequence[Step], result: DrillResult, unfolded: bool) -> str:
    failed = sum(not step.ok for step in steps)
    tally = f"{failed} of {len(steps)} did not pass" if failed else f"{count(len(steps), 'step')} passed"
    return (
        f"<details{' open' if failed or unfolded else ''}>"
        f'<summary><b>{_text(name)}</b> <span class="{"bad" if failed else "quiet"}">{tally}</span></summary>'
        f"{''.join(_rows(steps, result))}</details>"
    )


def _rows(steps: Sequence[Step], result: DrillResult) -> Iterator[str]:
    for phase in result.phases:
        within = sorted((s for s in steps if s.data["phase"] == phase.name), key=lambda s: s.data["at"])
        if within and result.live:
            yield f"<h3>{phase.name}</h3>"
        yield from (_row(step, phase, result) for step in within)


def _row(step: Step, phase: Phase, result: DrillResult) -> str:
    word, tone = _outcome(step)
    at = min(step.data["at"], result.elapsed)
    notes = [step.detail, *match_texts(step), *step.data.get("files", ()), *warnings_of(step)]
    bar = f'<i class="{phase.name if step.ok else "broken"}" {_span(phase.began, at, result)}></i>'
    return (
        f'<div class="row"><div><b class="{tone}">{word}</b> {_text(label(step))} '
        f'<span class="quiet">{seconds(at - phase.began)}</span>'
        f'<ul class="notes quiet">{_items(list(filter(None, notes)))}</ul></div>'
        f'<div class="track">{bar}</div></div>'
    )


def _outcome(step: Step) -> tuple[str, str]:
    if not step.ok:
        return step.status.value, "bad"
    if step.excused or step.unverified:
        return "excused" if step.excused else "unverified", "warn"
    return ("warning", "warn") if warnings_of(step) else ("ok", "good")
