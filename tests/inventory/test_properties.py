"""The loader against inputs that nobody thought of."""

import json
from pathlib import Path

import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from killswitch.inventory import InventoryError, ranges
from killswitch.inventory.validating import validate
from killswitch.text import fold

PATH = Path("/nowhere/killswitch.yaml")
EXAMPLES = [path.read_text() for path in sorted(Path(__file__).parents[2].glob("inventory/*.yaml"))]
SCRAPS = [
    *":-[]{},&*!|>'\"#%@`?\t\n\\ \0é",
    ": ",
    "<<: ",
    "null",
    "---\n",
    "${",
    "[1:3]",
    "\\U99999999",
    "&a ",
    "*a",
]
TEXT = st.text(st.characters(codec="utf-8", exclude_characters="\0\ufffd"), min_size=1).filter(str.strip)
VALUES = st.recursive(
    st.none()
    | st.sampled_from(["", "all", "none", "0", "a[1:2]", "traders", "-x", "/x"])
    | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["", "user", "x"]), inner),
    max_leaves=3,
)


def loads_or_explains(text):
    try:
        inventory = validate(text.encode(), PATH)
    except InventoryError as error:
        problems = error.problems
    else:
        assert all(
            daemon.servers and {*daemon.servers} <= {*inventory.servers}
            for daemon in inventory.daemons.values()
        )
        return
    assert problems
    for problem in problems:
        assert 0 <= problem.line <= text.count("\n") + 1
        assert "; " in problem.message
        assert str(problem).isprintable()


def slots(node):
    for key in list(node) if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
        yield node, key
        yield from slots(node[key])


@settings(max_examples=250)
@given(st.sampled_from(EXAMPLES), st.randoms(use_true_random=False))
def test_mistyped_text_loads_or_is_explained(text, random):
    for _ in range(random.randint(1, 3)):
        at = random.randrange(len(text))
        text = text[:at] + random.choice(SCRAPS) + text[at + random.choice([0, 1, 9]) :]
    loads_or_explains(text)


@settings(max_examples=150)
@given(st.sampled_from([json.dumps(yaml.safe_load(text)) for text in EXAMPLES]), st.data(), VALUES)
def test_any_value_in_any_place_loads_or_is_explained(example, data, value):
    document = json.loads(example)
    found = list(slots(document))
    holder, key = found[data.draw(st.integers(0, len(found) - 1))]
    holder[key] = value
    loads_or_explains(json.dumps(document))


@given(TEXT, TEXT, st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
def test_any_quoted_text_arrives_unchanged(name, command, encoding):
    daemon = {"servers": "a", "role": "agent", "command": {"stop": command, "status": "x"}}
    document = {"name": name, "servers": {"a": {}}, "daemons": {name: daemon}}
    inventory = validate(yaml.safe_dump(document, default_style='"').encode(encoding), PATH)
    assert (inventory.name, inventory.daemons[name].manager.stop) == (name, command)


@given(
    st.sets(st.builds("{}{:0{}}".format, st.sampled_from(["a", "b-"]), st.integers(0, 12), st.integers(1, 3)))
)
def test_names_folded_for_a_report_expand_to_themselves(names):
    assert sorted(name for folded in fold(names) for name in ranges.expand(folded)) == sorted(names)
