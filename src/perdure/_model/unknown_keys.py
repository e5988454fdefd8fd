"""Finds the keys in JSON data that its schema does not describe.

JSON Schema lets such keys pass, and a tool then ignores them. Here an object that lists its
properties has no others, unless it says so.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import chain, islice, product
from typing import Any

from referencing import Registry
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012

from perdure._model.errors import nearest

Schema = dict[str, Any]
Reading = list[Schema]  # the schemas that all apply, once each `anyOf` has been decided

_MOST_READINGS = 1000
_OTHERS = ("additionalProperties", "unevaluatedProperties")


def unknown_keys(schema: Schema, data: dict[str, Any]) -> list[str]:
    """One line for each, at any depth, with the nearest known name."""
    is_flat = not any(isinstance(value, dict | list) for value in data.values())
    if is_flat and data.keys() <= _dict(schema, "properties").keys():  # as most calls are
        return []
    return _Search(schema).within([schema], data, "")


class _Search:
    def __init__(self, root: Schema) -> None:
        registry: Registry[Any] = Registry()  # which fetches no $ref
        self._resolver = registry.resolver_with_root(DRAFT202012.create_resource(root))

    def within(self, schemas: list[Any], data: Any, path: str) -> list[str]:
        if not (schemas and isinstance(data, dict | list)):
            return []
        readings = self._readings({"allOf": schemas}, ())
        kind = "object" if isinstance(data, dict) else "array"
        typed = [parts for parts in readings if all(kind in (p.get("type") or kind) for p in parts)]
        likely = [parts for parts in typed if all(_may_describe(p, data) for p in parts)]
        search = self._in_object if isinstance(data, dict) else self._in_array
        return min((list(search(p, data, path)) for p in likely or typed), key=len, default=[])

    def _in_object(self, parts: Reading, data: Any, path: str) -> Iterator[str]:
        known = [name for part in parts for name in _dict(part, "properties")]
        others = [part[word] for part in parts for word in _OTHERS if word in part]
        # An inner object that lists nothing is a free-form one. A tool may have no parameters.
        is_open = False not in others if others else bool(path and not known)
        for key, value in data.items():
            described = [schema for part in parts for schema in _of_property(part, str(key))]
            if described or is_open:
                yield from self.within(described or others, value, f"{path}{key}.")
            else:
                yield f"{path}{key} is unknown. {nearest(key, known) if known else 'Give none.'}"

    def _in_array(self, parts: Reading, data: Any, path: str) -> Iterator[str]:
        for position, item in enumerate(data):
            yield from self.within(
                [_of_item(p, position) for p in parts], item, f"{path}{position}."
            )

    def _readings(self, schema: Any, followed: tuple[str, ...]) -> list[Reading]:
        if not isinstance(schema, dict):
            return [[]]
        choices = [[[schema]]]
        if isinstance(reference := schema.get("$ref"), str) and reference not in followed:
            choices.append(self._readings(self._resolved(reference), (*followed, reference)))
        choices += (self._readings(part, followed) for part in _list(schema, "allOf"))
        conditional = [schema.get("then"), schema.get("else")]
        conditional += _dict(schema, "dependentSchemas").values()
        choices += ([*self._readings(part, followed), []] for part in conditional if part)
        for options in filter(None, (_list(schema, "anyOf"), _list(schema, "oneOf"))):
            choices.append([one for part in options for one in self._readings(part, followed)])
        return [list(chain(*chosen)) for chosen in islice(product(*choices), _MOST_READINGS)]

    def _resolved(self, reference: str) -> Any:
        try:
            return self._resolver.lookup(reference).contents
        except Unresolvable:
            return {"additionalProperties": True}


def _may_describe(schema: Schema, data: Any) -> bool:
    """Tells the members of a union apart, by their required keys and their tags."""
    if not isinstance(data, dict):
        return True
    tags = {
        name: [inner["const"]] if "const" in inner else _list(inner, "enum")
        for name, inner in _dict(schema, "properties").items()
        if name in data and isinstance(inner, dict) and ("const" in inner or "enum" in inner)
    }
    has_required = all(name in data for name in _list(schema, "required"))
    return has_required and all(data[name] in allowed for name, allowed in tags.items())


def _of_property(schema: Schema, key: str) -> Iterator[Any]:
    if key in _dict(schema, "properties"):
        yield schema["properties"][key]
    for pattern, inner in _dict(schema, "patternProperties").items():
        try:
            matches = re.search(pattern, key) is not None
        except re.error:  # JavaScript has syntax that Python lacks
            matches = True
        if matches:
            yield inner


def _of_item(schema: Schema, position: int) -> Any:
    first, rest = _list(schema, "prefixItems"), schema.get("items")
    if isinstance(rest, list):  # as drafts before 2020 write a tuple
        first, rest = rest, schema.get("additionalItems")
    return first[position] if position < len(first) else rest


def _dict(schema: Schema, word: str) -> dict[str, Any]:
    """Servers send schemas with nulls and with the words of older drafts."""
    return found if isinstance(found := schema.get(word), dict) else {}


def _list(schema: Schema, word: str) -> list[Any]:
    return found if isinstance(found := schema.get(word), list) else []
