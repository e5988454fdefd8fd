"""Reads the state, and applies writes to it."""

from __future__ import annotations

import operator
from collections import deque
from collections.abc import Container, Iterable, Mapping, Sequence
from contextlib import suppress
from copy import copy, deepcopy
from typing import Any, TypeVar, cast

from msgspec.structs import replace

from perdure._model.channels import only_write, reduced
from perdure._model.constants import MISSING, SCALARS
from perdure._model.control import Send
from perdure._model.errors import EmptyChannelError
from perdure._model.managed import Progress
from perdure._model.records import Checkpoint, Target, Write
from perdure._plan.plan import Plan, View
from perdure._plan.schema import is_record

T = TypeVar("T")
Values = dict[str, Any]
StandIns = dict[str, list[Any]]  # by key: deep copies of its value that are not in use

_PURE_REDUCERS = (operator.add, operator.or_, operator.concat, max, min)
_WORTH_A_TRIAL = 32  # items
_NEVER_OVERWRITE = frozenset({str, int, float, bool, list})


def seed(plan: Plan, given: Container[str] = ()) -> Values:
    """The values of a new thread whose first input holds the keys `given`."""
    values = {key: empty() for key, empty in plan.empties.items()} if plan.empties else {}
    for key, default in plan.defaults.items():
        if key not in given:
            values[key] = default()
    return values


def complete(plan: Plan, stored: Values) -> None:
    """Start the reducer keys that the graph has gained since `stored` was written."""
    if not stored.keys() >= plan.empties.keys():
        stored.update({key: value for key, value in seed(plan).items() if key not in stored})


def read(plan: Plan, view: View, values: Values) -> Any:
    """The view's values as a dict, or its one bare value."""
    if plan.channels:
        values = _through_channels(plan, values)
    if view.bare:
        return values.get(view.keys[0])
    shown = {}
    for key in view.keys:
        if key in values:
            shown[key] = values[key]
    return shown


def completed(view: View, shown: Any, progress: Progress) -> Any:
    """What `read` gave, as a node takes it: with managed values, and as its schema's type."""
    for key, manager in view.managed:
        shown[key] = manager.get(progress)
    return shown if view.construct is None else view.construct(shown)


def _through_channels(plan: Plan, values: Values) -> Values:
    shown = dict(values)
    for key, channel in plan.channels.items():
        try:
            shown[key] = channel.from_checkpoint(values.get(key, MISSING)).get()
        except EmptyChannelError:
            shown.pop(key, None)
    return shown


def apply(plan: Plan, values: Values, writes: Sequence[Write], closing: bool = True) -> Values:
    """New values after `writes`. Unless `closing`, channels that got no write stay as they are."""
    values = values.copy()
    if len(writes) == 1 and not plan.channels:  # the usual step, which has nothing to group
        ((key, value),) = writes
        if type(value) in _NEVER_OVERWRITE and key not in plan.reducers:
            values[key] = value
            return values
    by_key: dict[str, list[Any]] = {}
    for key, value in writes:
        if key in by_key:
            by_key[key].append(value)
        else:
            by_key[key] = [value]
    if plan.channels:
        _update_channels(plan, values, by_key, closing)
    for key, written in by_key.items():
        if key in plan.reducers:
            values[key] = reduced(key, plan.reducers[key], values.get(key, MISSING), written)
        elif len(written) == 1 and type(written[0]) in _NEVER_OVERWRITE:
            values[key] = written[0]
        else:
            values[key] = only_write(key, written)
    return values


def _update_channels(
    plan: Plan, values: Values, by_key: dict[str, list[Any]], closing: bool
) -> None:
    for key, channel in plan.channels.items():
        if closing or key in by_key:
            restored = channel.from_checkpoint(values.pop(key, MISSING))
            restored.update(by_key.pop(key, ()))
            if (stored := restored.checkpoint()) is not MISSING:
                values[key] = stored


def stamp(plan: Plan, writes: Iterable[Write], convert: bool = False) -> list[Write]:
    """Let reducers fix now what they would otherwise choose anew on each replay: message ids."""
    stamps = plan.stamps
    return [(k, stamps[k](v, convert) if k in stamps else v) for k, v in writes]


def tracked(plan: Plan, checkpoint: Checkpoint) -> Checkpoint:
    """What may be stored of a checkpoint: nothing under an untracked key."""
    frontier = checkpoint.frontier
    sends: Any = tracked_targets(plan, frontier.sends)
    frontier = frontier._replace(sends=sends, input=_tracked(plan, frontier.input))
    return replace(checkpoint, values=_tracked(plan, checkpoint.values), frontier=frontier)


def tracked_targets(plan: Plan, goto: Iterable[Target]) -> list[Target]:
    return [
        Send(t.node, _tracked(plan, t.arg), timeout=t.timeout) if isinstance(t, Send) else t
        for t in goto
    ]


def _tracked(plan: Plan, values: Any) -> Any:
    if not isinstance(values, dict):
        return values
    return {key: value for key, value in values.items() if key not in plan.untracked}


def finish(plan: Plan, values: Values) -> None:
    """Tell the channels that no node is triggered."""
    for key, channel in plan.channels.items():
        restored = channel.from_checkpoint(values.get(key, MISSING))
        if restored.finish():
            values[key] = restored.checkpoint()


def preview(
    plan: Plan, values: Values, writes: Iterable[Write], stand_ins: StandIns | None = None
) -> Values:
    """What `apply` would give, leaving `values` and `writes` intact whatever the reducers do.

    Many previews of the same values share `stand_ins`, which spares each a deep copy.
    """
    writes = list(writes)
    exposed = {key for key, _ in writes if _may_edit_in_place(plan, key)}
    if exposed:
        values = values.copy()
        for key in exposed & values.keys():
            is_safe = stand_ins is not None and _spares_items(plan, key, values, writes, stand_ins)
            values[key] = copy(values[key]) if is_safe else _isolate(values[key], {})
        writes = [(k, _isolate(v, {}) if k in exposed else v) for k, v in writes]
    return apply(plan, values, writes, closing=False)


def _spares_items(
    plan: Plan, key: str, values: Values, writes: list[Write], stand_ins: StandIns
) -> bool:
    """Whether these writes edit no item of a collection, as found by a trial on a deep copy."""
    value, spare = values[key], stand_ins.setdefault(key, [])
    if type(value) not in (dict, list, set) or len(value) < _WORTH_A_TRIAL:
        return False
    try:
        stand_in = spare.pop()
    except IndexError:
        stand_in = _isolate(value, {})
    own = [(key, _isolate(written, {})) for name, written in writes if name == key]
    apply(plan, {key: copy(stand_in)}, own, closing=False)
    with suppress(Exception):  # arrays do not compare to a bool
        if stand_in == value:
            spare.append(stand_in)
            return True
    return False


def leaves_intact(plan: Plan, writes: Iterable[Write]) -> bool:
    """Whether applying `writes` is sure to edit no value in place."""
    return not any(_may_edit_in_place(plan, key) for key, _ in writes)


def _may_edit_in_place(plan: Plan, key: str) -> bool:
    reducer = plan.reducers.get(key)
    if reducer is None:
        return key in plan.channels and key not in plan.untracked
    return reducer not in _PURE_REDUCERS and not hasattr(reducer, "_is_pure")


def detached(value: T) -> T:
    """A copy that no edit of `value` reaches. It shares only what cannot be copied."""
    try:
        return deepcopy(value)
    except Exception:  # it holds a lock or a connection
        return cast("T", _isolate(value, {}))


def _isolate(value: Any, copies: dict[int, Any]) -> Any:
    """Like `deepcopy`, but an object that is not plain data is copied one level deep at most."""
    kind = type(value)
    if kind in SCALARS:
        return value
    if kind is tuple:
        return tuple(_isolate(item, copies) for item in value)
    if id(value) in copies:
        return copies[id(value)]
    try:
        twin = copies[id(value)] = copy(value)
    except Exception:  # a lock or a connection
        return value
    if twin is value:
        return value
    if isinstance(twin, list | deque):
        items = [_isolate(item, copies) for item in value]
        twin.clear()
        twin.extend(items)
    elif isinstance(twin, dict):
        for key, item in value.items():
            twin[key] = _isolate(item, copies)
    elif is_record(kind) or len(copies) == 1:
        fields: Mapping[str, Any] = getattr(value, "__dict__", None) or _slots(value)
        for name, item in fields.items():
            object.__setattr__(twin, name, _isolate(item, copies))
    return twin


def _slots(value: Any) -> dict[str, Any]:
    names = getattr(value, "__dataclass_fields__", ())
    return {name: getattr(value, name) for name in names if hasattr(value, name)}
