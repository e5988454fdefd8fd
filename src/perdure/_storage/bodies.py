"""The fields of stored checkpoints and task records. A field at its default is left out."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from msgspec import Struct, convert, field
from msgspec.structs import asdict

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
    Waiting,
)
from perdure._storage.codec.freeze import Freezer, Freezing, Unstorable
from perdure._storage.codec.thaw import Thawer
from perdure._storage.codec.trees import Tree
from perdure._storage.dedup import GAPS, INPUT
from perdure._storage.migrations.records import upgraded_record
from perdure._storage.tables import Row

Body = dict[str, Tree]


class _Record(Struct):
    """What the engine relies on in a task's record that it reads, under the stored names."""

    name: str
    done: bool = False
    writes: Sequence[tuple[str, Any]] = ()
    goto: Sequence[Any] = ()
    usage: TaskUsage | None = field(default=None, name="effort")
    questions: Sequence[
        tuple[Any, str, Waiting, float | None, float | None, str | None, list[str] | None, bool]
    ] = ()
    answers: dict[str, Any] | None = None
    receipts: Sequence[Answer] = ()
    breakpoints_shown: Sequence[str] = field(default=(), name="stops")
    error: Failure | None = None
    unrouted: Counters | None = None
    handled: bool = False
    handoff: Any = None
    extra_keys: dict[Any, Any] | None = field(default=None, name="loose")
    effect: tuple[str, int] | None = None
    harmless: bool = False
    raised: Sequence[tuple[Any, bool]] = ()
    id_checkpoint: str | None = field(default=None, name="seed")
    is_tool_call: bool = field(default=False, name="tool")
    version: str | None = None
    origin: Origin | None = None
    adopted_by: str | None = field(default=None, name="heir")


class _Position(Struct):
    """The same, of a checkpoint."""

    step: int
    next: tuple[str, ...]
    writers: tuple[str, ...]
    sends: Sequence[Any] = ()
    joins: dict[str, tuple[str, ...]] = {}
    deferred: tuple[str, ...] = ()
    lineage: tuple[dict[str, str], str, str] | None = None
    breakpoint: bool = False
    starts: dict[str, tuple[str, str]] = {}
    carried: dict[str, Any] = {}
    created_at: str | None = None


def record_tree(record: TaskRecord, freezer: Freezer) -> Body:
    name, freezing = record.name, freezer.at_once()
    tree: Body = {"name": _target_tree(name, freezing)}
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
            tree["goto"] = goto = []
            for target in record.goto:
                goto.append(_target_tree(target, freezing))
        if record.effect:
            tree["effect"] = list(record.effect)
        if record.harmless:
            tree["harmless"] = True
        if record.raised:
            tree["raised"] = freezing.freeze([list(one) for one in record.raised])
        if record.is_tool_call:
            tree["tool"] = True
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
            for what, key, value in _details(record):  # noqa: B007
                if value:
                    tree[key] = freezing.freeze(value)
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
        ("", "error", list(record.error[:3] if record.error else ())),
        ("", "unrouted", list(record.unrouted or ())),
        ("", "handled", record.handled),
    ]


def _place(node: str, what: str) -> str:
    who = "the input" if node in (START, PATCH) else f"node {node!r}"
    if what == RETURN:
        return f"the result of task {node!r}"
    return f"{what[1:]} of {who}" if what.startswith("\x00") else f"key {what!r} from {who}"


def record_from(tree: Body, thawer: Thawer) -> TaskRecord:
    stored = convert(upgraded_record(thawer.thaw(tree)), _Record)
    record = TaskRecord(**asdict(stored))
    record.goto = [_target_from(target) for target in stored.goto]
    record.questions = [Question(*question) for question in stored.questions]
    record.raised = [Raised(*one) for one in stored.raised]
    asked = [question.interrupt for question in record.questions]
    are_questions = all(isinstance(one, Interrupt) and isinstance(one.id, str) for one in asked)
    if not (are_questions and isinstance(record.handoff, Command | None)):
        raise ValueError("its questions or its parent Command are malformed")
    return record


def _call_tree(call: ModelCall) -> list[Any]:
    tree, defaults = list(call), ModelCall._field_defaults
    for name in reversed(defaults):
        if tree[-1] != defaults[name]:
            break
        tree.pop()
    return tree


def usage_from(stored: Any) -> TaskUsage:
    return convert(stored, TaskUsage)


def _target_tree(target: Target, freezing: Freezing) -> Tree:
    if type(target) is str and target.isascii():
        return target
    if isinstance(target, str):
        return freezing.freeze(str.__str__(target))
    timeout = [freezing.freeze(target.timeout)] if target.timeout else []
    return [_target_tree(target.node, freezing), freezing.freeze(target.arg), *timeout]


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
    at = convert(body, _Position)
    sends: Any = [_target_from(send) for send in thawer.thaw(list(at.sends))]
    metadata = thawer.thaw(body.get("metadata"))
    if str in map(type, sends) or not isinstance(metadata, Mapping | None):
        raise ValueError("its Sends or its metadata are malformed")
    gaps = tuple((after, until) for after, until in values.pop(GAPS, ()))
    return Checkpoint(
        id=row.id,
        ns=row.ns,
        parent=row.parent,
        step=at.step,
        source=row.source,
        frontier=Frontier(at.next, sends, at.joins, at.deferred, values.pop(INPUT, MISSING)),
        values=values,
        writers=at.writers,
        lineage=Lineage(*(at.lineage or ()))._replace(gaps=gaps),
        metadata=metadata,
        breakpoint=at.breakpoint,
        starts=at.starts,
        carried={key: record_from(record, thawer) for key, record in at.carried.items()},
        created_at=at.created_at,
    )
