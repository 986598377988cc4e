"""Prints each public name, argument, flag, route and inventory key of the package in the current folder."""

import contextlib
import importlib
import inspect
import io
import json
import re
from pathlib import Path

ADAPTERS = ("fastmcp", "langchain", "langgraph", "openai_agents", "pydantic_ai")
MODULES = ("", ".gate", ".session", ".adapters", *(f".adapters.{name}" for name in ADAPTERS))


def names(path, thing):
    yield f"name {path}"
    with contextlib.suppress(TypeError, ValueError):
        for at, one in enumerate(inspect.signature(thing).parameters.values()):
            yield f"argument {path} {one.name} {at if one.kind is one.POSITIONAL_OR_KEYWORD else ''}"
    if inspect.isclass(thing):
        for name, member in inspect.getmembers(thing):
            if not name.startswith("_"):
                yield from names(f"{path}.{name}", member if inspect.isfunction(member) else None)


def exported(module):
    if hasattr(module, "__all__"):
        return module.__all__
    ours = (name for name, one in vars(module).items() if getattr(one, "__module__", "") == module.__name__)
    return [name for name in ours if not name.startswith("_")]


def flags(*words):
    from killswitch.cli import main

    with contextlib.redirect_stdout(io.StringIO()) as shown, contextlib.suppress(SystemExit):
        main([*words, "--help"])
    options, _, commands = shown.getvalue().partition("Options:")[2].partition("\nCommands:")
    for flag in re.findall(
        r"(?<![\w-])--?[a-z][\w-]*", " ".join(re.findall(r"(?m)^  (-.*?)(?:  |$)", options))
    ):
        yield f"flag {' '.join(words)} {flag}"
    for command in re.findall(r"(?m)^  (\w[\w-]*)", commands.partition("\n\n")[0]):
        yield from flags(*words, command)


def keys(schema, node, path):
    if isinstance(node, list):
        for one in node:
            yield from keys(schema, one, path)
    elif isinstance(node, dict):
        if reference := node.get("$ref"):
            yield from keys(schema, schema["$defs"][reference.rpartition("/")[2]], path)
        for name, inner in node.get("properties", {}).items():
            yield f"key {path}.{name}"
            yield from keys(schema, inner, f"{path}.{name}")
        for word in ("anyOf", "oneOf", "allOf", "items", "additionalProperties"):
            yield from keys(schema, node.get(word), path)
        yield from keys(schema, list(node.get("patternProperties", {}).values()), path)


def surface():
    for module in (importlib.import_module(f"killswitch{name}") for name in MODULES):
        for name in exported(module):
            yield from names(f"{module.__name__}.{name}", getattr(module, name))
    yield from flags()
    for path in Path("killswitch").rglob("*.py"):
        for method, route in re.findall(r'(?:routes\.|add_)(get|post)\("(/[^"]*)"', path.read_text()):
            yield f"route {method} {route}"
    schema = json.loads(Path("inventory/killswitch.schema.json").read_text())
    yield from keys(schema, schema, "")


if __name__ == "__main__":
    print(*surface(), sep="\n")
