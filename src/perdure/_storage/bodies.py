"""The fields of stored checkpoints and task records. A field at its default is left out."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from perdure._model.constants import MISSING, RETURN, START
from perdure._model.control import Command, Interrupt, Send
from perdure._model.records import (
    NOTHING,
    PATCH,
    Answer,
    Checkpoint,
    Counters,
    Failure,
    Frontier,
    Lineage,
    ModelCall,
    Origin,
    Question,
    Raised,
    Target,
    TaskRecord,
    TaskUsage,
)
from perdure._storage.codec.freeze import Freezer, Freezing, Unstorable
from perdure._storage.codec.thaw import Thawer
from perdure._storage.codec.trees import Tree
from perdure._storage.dedup import GAPS, INPUT
from perdure._storage.tables import Row

Body = dict[str, Tree]

# What the engine relies on in a record that it reads. See `_fits`.
_RECORD = {
    "name": str,
    "writes": [(str, object)],
    "goto": list,
    "questions": [(Interrupt, str, str, float | None, float | None, str | None, list | None)],
    "receipts": [(str, object, object, str | None, float, str)],
    "loose": dict,
    "effect": (str, int),
    "raised": [(object, bool)],
    "effort": ([str], [list]),
    "seed": str,
    "version": str,
    "origin": (str, str, [int]),
    "heir": str,
    "answers": {str: object},
    "stops": [str],
    "error": (str, str),
    "unrouted": (int, int, int),
    "handoff": Command,
}
_CHECKPOINT = {
    "step": int,
    "next": [str],
    "writers": [str],
    "sends": list,
    "joins": {str: [str]},
    "deferred": [str],
    "lineage": ({str: str}, str, str),
    "starts": {str: (str, str)},
    "carried": dict,
    "created_at": str,
}


def record_tree(record: TaskRecord, freezer: Freezer) -> Body:
    name, freezing = record.name, freezer.at_once()
    tree: Body = {"name": freezing.freeze(name if type(name) is str else str.__str__(name))}
    what = ""
    try:
        if record.done:
            tree["done"] = True
        if record.writes:
            tree["writes"] = writes = []
            for what, value in record.writes:
                writes.append([what, freezing.freeze(value)])
        if record.goto:
            what = "\x00a Send"
            tree["goto"] = [_target_tree(target, freezing) for target in record.goto]
        if record.effect:
            tree["effect"] = list(record.effect)
        if record.harmless:
            tree["harmless"] = True
        if record.raised:
            tree["raised"] = freezing.freeze([list(one) for one in record.raised])
        if record.usage:
            retries, calls = record.usage
            tree["effort"] = freezing.freeze([list(retries), [*map(_call_tree, calls)]])
        if record.id_checkpoint:
            tree["seed"] = record.id_checkpoint
        if record.origin:
            tree["origin"] = freezing.freeze(list(record.origin))
        if record.adopted_by:
            tree["heir"] = record.adopted_by
        if record.version is not None:
            tree["version"] = freezing.freeze(record.version)
        if record.questions or record.answers or record.error or not record.done or record.handled:
            for what, field, value in _details(record):  # noqa: B007
                if value:
                    tree[field] = freezing.freeze(value)
    except Unstorable as error:
        raise error.explained(_place(name, what)) from None
    return tree


def _details(record: TaskRecord) -> list[tuple[str, str, Any]]:
    return [
        ("\x00the question", "questions", [list(question) for question in record.questions]),
        ("\x00the answer", "answers", dict(record.answers or ())),
        ("\x00the answer", "receipts", [list(receipt) for receipt in record.receipts]),
        ("\x00the keys outside the state", "loose", record.extra_keys),
        ("\x00the parent Command", "handoff", record.handoff),
        ("", "stops", list(record.breakpoints_shown)),
        ("", "error", list(record.error or ())),
        ("", "unrouted", list(record.unrouted or ())),
        ("", "handled", record.handled),
    ]


def _place(node: str, what: str) -> str:
    who = "the input" if node in (START, PATCH) else f"node {node!r}"
    if what == RETURN:
        return f"the result of task {node!r}"
    return f"{what[1:]} of {who}" if what.startswith("\x00") else f"key {what!r} from {who}"


def record_from(tree: Body, thawer: Thawer) -> TaskRecord:
    fields = thawer.thaw(tree)
    _check_shapes(fields, _RECORD)
    return TaskRecord(
        name=fields["name"],
        done=fields.get("done", False),
        writes=[(key, value) for key, value in fields.get("writes", ())],
        goto=[_target_from(target) for target in fields.get("goto", ())],
        questions=[Question(*question) for question in fields.get("questions", ())],
        answers=fields.get("answers"),
        receipts=[Answer(*receipt) for receipt in fields.get("receipts", ())],
        extra_keys=fields.get("loose"),
        effect=tuple(fields["effect"]) if "effect" in fields else None,
        # Format 1 has no such field. Of the errors that it noted, only a pause is known to be so.
        harmless="harmless" in fields or fields.get("error") == ["GraphInterrupt", ""],
        raised=[Raised(*one) for one in fields.get("raised", ())],
        id_checkpoint=fields.get("seed"),
        version=fields.get("version"),
        origin=Origin(*fields["origin"]) if "origin" in fields else None,
        adopted_by=fields.get("heir"),
        breakpoints_shown=fields.get("stops", ()),
        error=Failure(*fields["error"]) if "error" in fields else None,
        unrouted=Counters(*fields["unrouted"]) if "unrouted" in fields else None,
        handled=fields.get("handled", False),
        handoff=fields.get("handoff"),
        usage=usage_from(fields["effort"]) if "effort" in fields else None,
    )


def _call_tree(call: ModelCall) -> list[Any]:
    return list(call if call.cache_written_for_an_hour else call[:-1])


def usage_from(stored: Any) -> TaskUsage:
    counted = (str, int, int, int, int)
    if not all(_fits(call, counted) or _fits(call, (*counted, int)) for call in stored[1]):
        raise ValueError("its 'effort' is malformed")
    return TaskUsage(stored[0], [ModelCall(*call) for call in stored[1]])


def _check_shapes(fields: Mapping[str, Any], shapes: Mapping[str, Any]) -> None:
    for name, value in fields.items():
        if name in shapes and not _fits(value, shapes[name]):
            raise ValueError(f"its {name!r} is malformed")


def _fits(value: Any, shape: Any) -> bool:
    """A shape is a class, [each item], (first item, second item, ...) or {each key: its value}."""
    kind = type(shape)
    if kind is dict:
        (entry,) = shape.items()
        return type(value) is dict and all(_fits(pair, entry) for pair in value.items())
    if kind is not list and kind is not tuple:
        return isinstance(value, shape)
    if type(value) not in (list, tuple):
        return False
    shapes = shape if kind is tuple else shape * len(value)
    return len(value) == len(shapes) and all(map(_fits, value, shapes))


def _target_tree(target: Target, freezing: Freezing) -> Tree:
    if isinstance(target, str):
        return freezing.freeze(str.__str__(target))
    timeout = [freezing.freeze(target.timeout)] if target.timeout else []
    return [freezing.freeze(str.__str__(target.node)), freezing.freeze(target.arg), *timeout]


def _target_from(stored: Any) -> Target:
    if isinstance(stored, str):
        return stored
    if type(stored) is not list or not isinstance(stored[0], str):
        raise ValueError("a Send in it is malformed")
    return Send(stored[0], stored[1], timeout=stored[2] if len(stored) > 2 else None)


def document_values(checkpoint: Checkpoint) -> Mapping[str, Any]:
    """All of a checkpoint that is stored as deltas."""
    values = checkpoint.values
    if checkpoint.frontier.input is not MISSING:
        values = {**values, INPUT: checkpoint.frontier.input}
    if checkpoint.lineage.gaps:
        values = {**values, GAPS: [list(gap) for gap in checkpoint.lineage.gaps]}
    return values


def position_tree(checkpoint: Checkpoint, freezer: Freezer) -> Body:
    """All of a checkpoint but its state, its metadata and the results that led to it."""
    frontier, lineage = checkpoint.frontier, checkpoint.lineage
    tree: Body = {"step": checkpoint.step, "next": frontier.nodes, "writers": checkpoint.writers}
    if frontier.sends:
        freezing = freezer.at_once()
        try:
            tree["sends"] = [_target_tree(send, freezing) for send in frontier.sends]
        except Unstorable as error:
            raise error.explained("the argument of a Send") from None
    if frontier.joins:
        tree["joins"] = dict(frontier.joins)
    if frontier.deferred:
        tree["deferred"] = frontier.deferred
    if lineage.parents or lineage.address:
        tree["lineage"] = [dict(lineage.parents), lineage.call, lineage.address]
    if checkpoint.breakpoint:
        tree["breakpoint"] = True
    if checkpoint.starts:
        tree["starts"] = dict(checkpoint.starts)
    if checkpoint.carried:
        tree["carried"] = {key: record_tree(r, freezer) for key, r in checkpoint.carried.items()}
    if checkpoint.created_at:
        tree["created_at"] = checkpoint.created_at
    return tree


def parents_from(body: Body) -> Mapping[str, str]:
    return body["lineage"][0] if "lineage" in body else NOTHING


def checkpoint_from(row: Row, body: Body, values: dict[str, Any], thawer: Thawer) -> Checkpoint:
    """`values` is the thawed document, and `body` has its Sends expanded."""
    _check_shapes(body, _CHECKPOINT)
    sends: Any = [_target_from(send) for send in thawer.thaw(body.get("sends", []))]
    metadata = thawer.thaw(body.get("metadata"))
    if str in map(type, sends) or not isinstance(metadata, Mapping | None):
        raise ValueError("its Sends or its metadata are malformed")
    frontier = Frontier(
        nodes=tuple(body["next"]),
        sends=sends,
        joins={key: tuple(seen) for key, seen in body.get("joins", {}).items()},
        deferred=tuple(body.get("deferred", ())),
        input=values.pop(INPUT, MISSING),
    )
    gaps = tuple((after, until) for after, until in values.pop(GAPS, ()))
    return Checkpoint(
        id=row.id,
        ns=row.ns,
        parent=row.parent,
        step=body["step"],
        source=row.source,
        values=values,
        frontier=frontier,
        writers=tuple(body["writers"]),
        lineage=Lineage(*body.get("lineage", ()))._replace(gaps=gaps),
        metadata=metadata,
        breakpoint=body.get("breakpoint", False),
        starts={address: (ns, id) for address, (ns, id) in body.get("starts", {}).items()},
        carried={key: record_from(r, thawer) for key, r in body.get("carried", {}).items()},
        created_at=body.get("created_at"),
    )
