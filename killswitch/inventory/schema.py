"""The JSON Schema for editors. `python -m killswitch.inventory.schema` prints it."""

import ast
import inspect
import itertools
import json

from pydantic import TypeAdapter

from killswitch.inventory.binding import Binder, Schema
from killswitch.inventory.fields import Section
from killswitch.inventory.root import Inventory


class _Describer(Binder):
    def describe(self, section: type[Section], schema: Schema, choices: dict[str, list[str]]) -> Schema:
        helps = _helps(section)
        for key, value in schema["properties"].items():
            value.pop("title", None)
            if key in helps:
                value["description"] = helps[key]
        for kinds in choices.values():
            schema["oneOf"] = [{"required": [kind]} for kind in kinds]
        if "required" not in schema:
            schema["type"] = ["object", "null"]
        if section.shorthand:
            schema = {"anyOf": [schema["properties"][section.shorthand], schema]}
        return {"description": inspect.getdoc(section), **schema}


def _helps(section: type) -> dict[str, str]:
    """The string under each field, which Python itself discards."""
    helps = {}
    for owner in reversed(section.__mro__[:-1]):
        for above, below in itertools.pairwise(
            ast.iter_child_nodes(ast.parse(inspect.getsource(owner)).body[0])
        ):
            if isinstance(above, ast.AnnAssign) and isinstance(below, ast.Expr):
                helps[ast.unparse(above.target)] = inspect.cleandoc(ast.literal_eval(below.value))
    return helps


def render() -> str:
    """The text of inventory/killswitch.schema.json."""
    schema = TypeAdapter(_Describer().bind(Inventory)).json_schema()
    schema |= {"$schema": "http://json-schema.org/draft-07/schema#", "patternProperties": {"^x-": {}}}
    return json.dumps(schema, indent=1, sort_keys=True) + "\n"


if __name__ == "__main__":
    print(render(), end="")
