"""A state as a form shows it, and the update that makes the state what the form was changed to."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, TypeAdapter, ValidationError

from perdure._api.graph import AnyGraph
from perdure._model.channels import BinaryOperatorAggregate, DeltaChannel
from perdure._model.control import Overwrite
from perdure._model.errors import nearest
from perdure._threads.data import TYPE
from perdure._threads.plain_json import dumps, plain
from perdure.server.errors import Refused

CONVERSATION = "messages"


def has_reducer(graph: AnyGraph, key: str) -> bool:
    return isinstance(graph.channels.get(key), BinaryOperatorAggregate | DeltaChannel)


def shown(graph: AnyGraph, values: Any) -> Any:
    """A form adds to a conversation that has a reducer, and so starts without it."""
    if _has_keys(graph, values) and has_reducer(graph, CONVERSATION):
        values = {key: value for key, value in values.items() if key != CONVERSATION}
    return plain(values)


def as_given(stored: Any) -> Any:
    """What was read without its classes, as the JSON that a caller would send for it."""
    if isinstance(stored, list | tuple):
        return [as_given(item) for item in stored]
    if not isinstance(stored, dict):
        return plain(stored)
    if stored.keys() == {TYPE, "name", "value"}:  # an enum's member
        return as_given(stored["value"])
    return {key: as_given(value) for key, value in stored.items() if key != TYPE}


def update_for(graph: AnyGraph, values: Any, changed: Any) -> Any:
    """`changed` has the new value of each key that the user has changed."""
    if not (_has_keys(graph, values) and isinstance(changed, dict)):
        return changed
    update = {}
    for key, new in changed.items():
        if key not in graph.channels:
            known = nearest(key, graph.stream_channels_list)
            raise Refused(422, f"The state has no key {key!r:.100}. {known}")
        if not has_reducer(graph, key):
            update[key] = _patched(values.get(key), new, key)
        else:
            adds = key == CONVERSATION
            update[key] = new if adds else Overwrite(_patched(values.get(key), new, key))
    return update


def _has_keys(graph: AnyGraph, values: Any) -> bool:
    return isinstance(values, dict) and hasattr(graph, "builder") and not graph._plan.state.bare


def _patched(old: Any, new: Any, path: str) -> Any:
    """`new` is JSON. What it leaves alone stays the same object, and the rest keeps its type."""
    if dumps(old) == dumps(new):
        return old
    if old is None or new is None or type(old) in (str, int, float, bool):
        return new
    try:
        if isinstance(new, dict):
            return _with_fields(old, new, path)
        if isinstance(new, list):
            return _with_items(old, new, path)
        return new if type(old) in (dict, list) else TypeAdapter(type(old)).validate_python(new)
    except ValidationError as error:
        places = [(".".join([path, *map(str, one["loc"])]), one["msg"]) for one in error.errors()]
        raise Refused(422, "\n".join(f"{place}\n  {why}" for place, why in places)) from None
    except (TypeError, ValueError) as error:
        raise Refused(422, f"{path}\n  It is a {type(old).__name__}: {error}") from None


def _with_fields(old: Any, new: dict[str, Any], path: str) -> Any:
    if isinstance(old, Mapping):
        keys = dict(zip(plain(dict.fromkeys(old)), old, strict=False))  # by their names in JSON
        pairs = ((keys.get(name, name), value) for name, value in new.items())
        return {key: _patched(old.get(key), value, f"{path}.{key}") for key, value in pairs}
    fields = {k: _patched(getattr(old, k, None), v, f"{path}.{k}") for k, v in new.items()}
    if isinstance(old, BaseModel):
        aliases = {name: one.alias for name, one in type(old).model_fields.items() if one.alias}
        return type(old).model_validate({aliases.get(k, k): v for k, v in fields.items()})
    is_record = dataclasses.is_dataclass(old) or hasattr(old, "_asdict")
    return type(old)(**fields) if is_record else new


def _with_items(old: Any, new: list[Any], path: str) -> Any:
    if type(old) not in (list, tuple, set, frozenset):
        return new
    kept = {dumps(item): item for item in old}
    # An item that has changed is taken for the one that stood in its place.
    places = old if len(old) == len(new) and isinstance(old, list | tuple) else [None] * len(new)
    return type(old)(
        kept[text] if (text := dumps(item)) in kept else _patched(place, item, f"{path}.{n}")
        for n, (place, item) in enumerate(zip(places, new, strict=True))
    )
