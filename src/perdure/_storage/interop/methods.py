"""LangGraph's saver methods, on our log."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from heapq import merge
from itertools import islice
from typing import Any

from perdure._model.config import thread_id_of
from perdure._model.constants import CONF
from perdure._model.ids import task_id
from perdure._model.records import Checkpoint, Frontier, Saved, TaskRecord, Write, matches
from perdure._model.snapshots import Config
from perdure._storage import bodies
from perdure._storage.codec.freeze import Freezer
from perdure._storage.interop import base, tuples
from perdure._storage.interop.base import WRITES_IDX_MAP, CheckpointTuple, PendingWrite
from perdure._storage.log import NO_GRAPH, RowLog
from perdure._storage.reader import RowReader, Stored
from perdure._storage.tables import STORED
from perdure._storage.tracker import Series

_PAGE = 100
_FOREIGN = "|"  # starts the key of a write that `put_writes` stored, and no task's


def _place(config: Config) -> tuple[str, str, str | None]:
    located = config[CONF]
    return thread_id_of(config), located.get("checkpoint_ns") or "", located.get("checkpoint_id")


def get_tuple(log: RowLog, config: Config) -> CheckpointTuple | None:
    thread_id, ns, id = _place(config)
    reader = log.reader(thread_id, NO_GRAPH)
    stored = reader.stored(ns, id or None)
    return None if stored is None else _tuple(log, reader, stored)


def listed(
    log: RowLog,
    config: Config | None,
    wanted: Mapping[str, Any] | None,
    before: Config | None,
    limit: int | None,
) -> Iterator[CheckpointTuple]:
    """Thread by thread, newest first. What the config leaves out matches everything."""
    located = (config or {}).get(CONF, {})
    older_than = before[CONF].get("checkpoint_id") if before else None
    named, only = located.get("thread_id"), located.get("checkpoint_id")
    size = _PAGE if wanted or limit is None else min(limit, _PAGE)
    for thread_id in _thread_ids(log) if named is None else [str(named)]:
        reader, ns = log.reader(thread_id, NO_GRAPH), located.get("checkpoint_ns")
        spaces = log.tables.namespaces(thread_id) if ns is None else [ns]
        each = (_rows(reader, ns, only, older_than, size) for ns in spaces)
        series: Series = {}
        for stored in merge(*each, key=lambda stored: stored.row.id, reverse=True):
            if not wanted or matches(_metadata(reader, stored), wanted):
                yield _tuple(log, reader, stored, series)


def _thread_ids(log: RowLog) -> Iterator[str]:
    """A few first. The rest are listed in one go, since a thread that is used changes its place."""
    first = dict.fromkeys(row.thread_id for row in islice(log.listed(STORED), _PAGE))
    yield from first
    yield from [row.thread_id for row in log.listed(STORED) if row.thread_id not in first]


def _rows(
    reader: RowReader, ns: str, only: str | None, before: str | None, size: int
) -> Iterator[Stored]:
    if only:
        if (before is None or only < before) and (stored := reader.stored(ns, only)):
            yield stored
        return
    while page := reader.stored_page(ns, before, size):
        yield from page
        before = page[-1].row.id


def _metadata(reader: RowReader, stored: Stored) -> Any:
    if "envelope" not in stored.body:
        return reader.metadata(stored)
    with reader.reading(stored.row):
        return dict(reader.thawer.thaw(stored.body["envelope"][1]))


def _tuple(
    log: RowLog, reader: RowReader, stored: Stored, series: Series | None = None
) -> CheckpointTuple:
    saved, freezer = reader.thaw(stored, series), Freezer({}, log.serde)
    ours = saved.checkpoint
    with reader.reading(stored.row):
        whole: Any = tuples.foreign(ours, ours.step + 2, freezer)
        if "envelope" in stored.body:
            whole = reader.thawer.thaw(stored.body["envelope"][0])
            whole["channel_values"] |= ours.values
        pending = _pending(saved, freezer)
    parent = tuples.located(reader.thread_id, ours.ns, ours.parent) if ours.parent else None
    config = tuples.located(reader.thread_id, ours.ns, ours.id)
    return CheckpointTuple(config, whole, _metadata(reader, stored), parent, pending)


def _pending(saved: Saved, freezer: Freezer) -> list[PendingWrite]:
    id, pending = saved.checkpoint.id, []
    ours = {task_id(id, key): key for key in saved.records if not key.startswith(_FOREIGN)}
    for task, key in ours.items():
        record = saved.records[key]
        exact = tuples.record_write(key, bodies.record_tree(record, freezer))
        pending += [(task, *write) for write in (*tuples.plain_writes(record), exact)]
    for key, record in sorted(saved.records.items()):
        if key.startswith(_FOREIGN) and record.name not in ours:
            pending.append((record.name, *record.writes[0]))
    return pending


def put(log: RowLog, config: Config, whole: base.Checkpoint, metadata: Any) -> dict[str, Any]:
    thread_id, ns, parent = _place(config)
    metadata = base.get_checkpoint_metadata(config, metadata)
    parent_config = tuples.located(thread_id, ns, parent) if parent != whole["id"] else None
    given = CheckpointTuple(dict(config), whole, metadata, parent_config)
    position = {k: v for k, v in whole["channel_values"].items() if tuples.is_position(k)}
    with log.editing(thread_id) as writer:
        ours = tuples.native(given, writer.thawer)
        envelope = writer.freezer.freeze_as(
            "this checkpoint", [{**whole, "channel_values": position}, metadata]
        )
        # Stored whole, because a caller may put the same id again with other values.
        writer.stage_checkpoint(ours, False, {"envelope": envelope})
        if not ns:
            writer.thread.status = tuples.status_at(ours)
    return tuples.located(thread_id, ns, ours.id)


def put_writes(log: RowLog, config: Config, writes: Sequence[Write], task: str, path: str) -> None:
    thread_id, ns, id = _place(config)
    if not id:
        raise ValueError("put_writes needs a config with a checkpoint_id.")
    at = Checkpoint(id, ns, None, 0, "loop", {}, Frontier())
    with log.editing(thread_id) as writer:
        present = {row.key for row in log.tables.tasks(thread_id, ns, id, id)}
        for position, (channel, value) in enumerate(writes):
            index = WRITES_IDX_MAP.get(channel, position)
            key = f"{_FOREIGN}{path}\x01{task}\x01{index + 100:09}"
            if record := tuples.opened_record(channel, value):
                writer.stage_row(at, *record)
            elif index < 0 or key not in present:
                record_of_write = TaskRecord(task, writes=[(channel, value)])
                writer.stage_row(at, key, bodies.record_tree(record_of_write, writer.freezer))
