"""A drill as JUnit XML: a suite for each server, and a case for each step."""

from xml.etree import ElementTree

from killswitch.drill.lines import match_texts
from killswitch.drill.result import DrillResult, by_server, check, label, warnings_of
from killswitch.model import Status, Step
from killswitch.text import printable


def render(result: DrillResult) -> str:
    """The whole document. A refusal is a failed case, so that CI cannot take it for an empty pass."""
    steps = (check("drill", None, f"refused: {result.error}"),) if result.refused else result.steps
    root = ElementTree.Element("testsuites", name=printable(f"killswitch drill {result.inventory}"))
    for place, found in by_server(steps).items():
        suite = ElementTree.SubElement(root, "testsuite", name=printable(place))
        suite.set("timestamp", result.started_at.removesuffix("Z"))
        suite.extend([_case(place, step) for step in found])
        _tally(suite, max(step.elapsed for step in found))
    _tally(root, result.elapsed)
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{ElementTree.tostring(root, encoding="unicode")}\n'


def _case(place: str, step: Step) -> ElementTree.Element:
    name = f"{step.data.get('phase', 'check')}: {label(step)}"
    case = ElementTree.Element("testcase", classname=printable(place), name=printable(name))
    case.set("time", f"{step.elapsed:.3f}")
    detail = printable(step.detail)
    if step.excused or (step.ok and step.unverified):
        ElementTree.SubElement(case, "skipped", message=detail)
    elif not step.ok:
        tag = "failure" if step.status is Status.FAILED else "error"
        ElementTree.SubElement(case, tag, message=detail, type=step.status.value).text = detail
    said = [step.detail, *(f"Warning: {warning}" for warning in warnings_of(step)), *match_texts(step)]
    ElementTree.SubElement(case, "system-out").text = "\n".join(map(printable, filter(None, said)))
    return case


def _tally(element: ElementTree.Element, took: float) -> None:
    tags = {"tests": "testcase", "failures": "failure", "errors": "error", "skipped": "skipped"}
    for attribute, tag in tags.items():
        element.set(attribute, str(len(element.findall(f".//{tag}"))))
    element.set("time", f"{took:.3f}")
