"""The sections' annotations as pydantic types, which validate nodes and yield the JSON Schema."""

import copy
import dataclasses
from collections.abc import Callable
from enum import StrEnum
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NotRequired, Union, get_args, get_origin

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    PlainValidator,
    WithJsonSchema,
    WrapValidator,
    with_config,
)
from pydantic.json_schema import SkipJsonSchema
from typing_extensions import TypedDict

from killswitch.inventory import fields, scalars, shapes
from killswitch.inventory.directory import Directory
from killswitch.inventory.fields import OneOf, Parsed, Section
from killswitch.inventory.nodes import Node, Text
from killswitch.inventory.scalars import Reading
from killswitch.inventory.secret import Secret

Schema = dict[str, Any]

_TEXT = {"type": ["string", "number", "boolean"]}


class _Amend:
    """Changes the JSON Schema of the type that it annotates."""

    def __init__(self, change: Callable[[Schema], Schema]) -> None:
        self.change = change

    def __get_pydantic_json_schema__(self, core: Any, handler: Any) -> Schema:
        return self.change(copy.deepcopy(handler.resolve_ref_schema(handler(core))))


class Binder:
    """Translates sections, each once."""

    def __init__(self) -> None:
        self.bound: dict[type, Any] = {}

    def describe(self, section: type[Section], schema: Schema, choices: dict[str, list[str]]) -> Schema:
        """A section's JSON Schema. The editors' binder adds to it."""
        return schema

    def bind(self, hint: Any) -> Any:
        """The pydantic type that reads a node as `hint`."""
        base, marks = _split(hint)
        origin, arguments = get_origin(base), get_args(base)
        if origin in (Union, UnionType):
            (inner,) = (one for one in arguments if one is not NoneType)
            return self._optional(Annotated[(inner, *marks)] if marks else inner)
        if origin is tuple and not any(isinstance(mark, Parsed) for mark in marks):
            return _or_none(self._many(arguments[0], marks), marks, shapes.no_items)
        if origin is dict:
            return _or_none(self._named(arguments[1]), marks, shapes.no_pairs)
        if _is_section(base) and not marks:
            if base not in self.bound:
                self.bound[base] = self._section(base)
            return self.bound[base]
        return _scalar(base, marks)

    def _optional(self, hint: Any) -> Any:
        def read(node: Node, validate: Callable[[Node], Any]) -> Any:
            # A blank is more often an unfinished edit than a choice, so only a written null counts.
            return None if isinstance(node, Text) and node and node.null else validate(node)

        return Annotated[self.bind(hint), WrapValidator(read)]

    def _many(self, item: Any, marks: tuple[Any, ...]) -> Any:
        bound = self.bind(item)
        if fields.SERVERS in marks or fields.TARGETS in marks:
            bound = _reference(Directory.server_set if fields.SERVERS in marks else Directory.target)
        required = fields.NOT_EMPTY in marks or fields.SERVERS in marks

        def read(node: Node, validate: Callable[[Any], Any], info: Any) -> tuple[Any, ...]:
            values = tuple(validate(shapes.items(node, required=required, names=item is str)))
            if fields.SERVERS in marks:
                values = info.context.directory.select(values)
                info.context.directory.spend(len(values), node.line)
            return values

        one_or_many = _Amend(lambda schema: {"anyOf": [schema["items"], schema]})
        return Annotated[list[bound], WrapValidator(read), one_or_many]  # type: ignore[valid-type]

    def _named(self, value: Any) -> Any:
        return Annotated[
            dict[str, self.bind(value)],  # type: ignore[misc]
            BeforeValidator(lambda node: shapes.entries(node, named=_is_section(value))),
            _Amend(lambda schema: {**schema, "type": ["object", "null"]}),
        ]

    def _section(self, section: Any) -> Any:
        keys: dict[str, Any] = {}
        choices: dict[str, list[str]] = {}
        for one in dataclasses.fields(section):
            marks = _split(one.type)[1]
            if choice := next((mark for mark in marks if isinstance(mark, OneOf)), None):
                kinds = {vars(option)["kind"]: option for option in choice.sections}
                choices[one.name] = list(kinds)
                keys |= {kind: NotRequired[self.bind(option)] for kind, option in kinds.items()}
            elif fields.DERIVED not in marks and fields.OWN_KEY not in marks:
                required = one.default is one.default_factory is dataclasses.MISSING
                keys[one.name] = self.bind(one.type) if required else NotRequired[self.bind(one.type)]
        inner = {**keys, shapes.ENTRY_NAME: NotRequired[SkipJsonSchema[str]]}
        shape = with_config(ConfigDict(extra="forbid"))(TypedDict(section.__name__, inner))  # type: ignore[operator]
        return Annotated[
            shape,
            _Amend(lambda schema: self.describe(section, schema, choices)),
            BeforeValidator(lambda node: shapes.keyed(node, keys, section.shorthand)),
            AfterValidator(lambda values: shapes.build(section, values, choices)),
        ]


def _split(hint: Any) -> tuple[Any, tuple[Any, ...]]:
    return (get_args(hint)[0], get_args(hint)[1:]) if get_origin(hint) is Annotated else (hint, ())


def _is_section(hint: Any) -> bool:
    return get_origin(hint) is None and isinstance(hint, type) and issubclass(hint, Section)


def _or_none(bound: Any, marks: tuple[Any, ...], empty: Callable[[Node], Node]) -> Any:
    if fields.OR_NONE not in marks:
        return bound
    return Annotated[
        bound, BeforeValidator(empty), _Amend(lambda one: {"anyOf": [one, {"enum": ["none", None]}]})
    ]


def _scalar(base: Any, marks: tuple[Any, ...]) -> Any:
    if fields.SHELL in marks:
        return _read_by(lambda node, _: scalars.text(node), _TEXT)
    if parsed := next((mark for mark in marks if isinstance(mark, Parsed)), None):
        return _parsed_by(parsed.parse, parsed.json_schema)
    if fields.FREE_FORM in marks:
        return _read_by(scalars.free_form, {})
    if fields.ONE_SERVER in marks:
        return _reference(Directory.server)
    if fields.BESIDE_INVENTORY in marks:
        return _read_by(lambda node, at: scalars.beside_inventory(scalars.literal(node, at), at), _TEXT)
    if get_origin(base) is Literal or (isinstance(base, type) and issubclass(base, StrEnum)):
        options = get_args(base) or tuple(base)
        return _parsed_by(scalars.choice(options), {"enum": [str(option) for option in options]})
    return {
        str: _read_by(scalars.literal, _TEXT),
        bool: _parsed_by(fields.boolean, {"type": "boolean"}),
        Secret: _read_by(scalars.secret, _TEXT),
    }[base]


def _reference(check: Callable[[Directory, str], str]) -> Any:
    return _read_by(lambda node, reading: check(reading.directory, scalars.text(node)), _TEXT)


def _parsed_by(parse: Callable[[str], Any], schema: Schema) -> Any:
    return _read_by(lambda node, reading: parse(scalars.literal(node, reading)), schema)


def _read_by(read: Callable[[Node, Reading], Any], schema: Schema) -> Any:
    return Annotated[Any, PlainValidator(lambda node, info: read(node, info.context)), WithJsonSchema(schema)]
