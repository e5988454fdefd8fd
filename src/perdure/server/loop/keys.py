"""Idempotency keys for tool calls, which a retried turn arrives at again."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from perdure._model.ids import derived_id
from perdure.server import wire
from perdure.server.errors import Refused
from perdure.server.loop.shapes import Json


def arguments_of(call: Json) -> Json | None:
    """None unless the model wrote a whole JSON object."""
    with suppress(Refused):
        found = wire.parse((call["function"]["arguments"].strip() or "{}").encode())
        return found if isinstance(found, dict) else None
    return None


def keys_of(turn_id: str, earlier: Iterable[Json], calls: Iterable[Json]) -> list[str]:
    """A key for each of `calls`, which follow the `earlier` messages. Callers store these."""
    seen = Counter(_identity(call) for one in earlier for call in one.get("tool_calls") or ())
    keys = []
    for identity in map(_identity, calls):
        keys.append(derived_id(json.dumps([turn_id, identity, seen[identity]])))
        seen[identity] += 1
    return keys


def _identity(call: Json) -> str:
    return json.dumps([call["function"]["name"], _canonical(arguments_of(call))], sort_keys=True)


def _canonical(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _canonical(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_canonical(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value
