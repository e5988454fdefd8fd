"""What a checkpoint's own row tells of the step that led to it, read without its state."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any, Literal, NamedTuple

from perdure._drive.imported import IMPORTED
from perdure._model import ids
from perdure._model.errors import DamagedRecordError
from perdure._model.pages import pages
from perdure._model.records import NOTHING, PATCH, ModelCall, TaskKey, TaskUsage
from perdure._storage import bodies
from perdure._storage.blobs import Damaged, unseal
from perdure._storage.codec.thaw import Thawer
from perdure._storage.codec.trees import MALFORMED
from perdure._storage.log import RowLog
from perdure._storage.migrations.records import upgraded_record
from perdure._storage.reader import RowReader
from perdure._storage.recorded_calls import CALL
from perdure._storage.tables import CheckpointRef, Row, TaskRow

_BATCH = 500  # rows to a query
_KEPT = 50_000  # summaries


class StepSummary(NamedTuple):
    source: str  # "damaged" if the row cannot be read
    at: str
    step: int | None = None
    ran: Sequence[str] = ()
    next: Sequence[str] = ()
    chosen: Sequence[tuple[str, str]] = ()  # by a router, a Command or a Send: (from, to)
    children: Sequence[str] = ()
    retries: int = 0
    calls: Sequence[ModelCall] = ()
    waited: bool = False
    breakpoint: bool = False
    callers: Mapping[str, str] = NOTHING  # the checkpoint of each enclosing graph, by namespace
    call: str = ""  # which call of a subgraph that keeps its state wrote it
    halt: Literal["error", "paused"] | None = None  # why a step has not closed

    @property
    def moment(self) -> float:
        return datetime.fromisoformat(self.at).timestamp()


class StepSummaries:
    """Remembers those that it has read, so that following a long thread reads only new rows."""

    def __init__(self, log: RowLog) -> None:
        self._log = log
        self._known: OrderedDict[tuple[str, CheckpointRef], StepSummary] = OrderedDict()
        self._lock = threading.Lock()

    def of(self, thread_id: str, links: Sequence[CheckpointRef]) -> dict[str, StepSummary]:
        """By id. `links` are of one namespace, oldest first."""
        with self._lock:
            known = {link: self._known.get((thread_id, link)) for link in links}
        read = dict(self._read(thread_id, [link for link in links if not known[link]]))
        with self._lock:
            self._known.update(((thread_id, link), summary) for link, summary in read.items())
            while len(self._known) > _KEPT:
                self._known.popitem(last=False)
        return {link.id: known[link] or read[link] for link in links}

    def _read(
        self, thread_id: str, links: list[CheckpointRef]
    ) -> Iterator[tuple[CheckpointRef, StepSummary]]:
        reader = self._log.reader(thread_id, None)
        for batch in pages(links, _BATCH):
            span = self._log.tables.span(thread_id, batch[0].ns, batch[0].id, batch[-1].id)
            rows = {row.id: row for row in span}
            for link in batch:
                summary = StepSummary("damaged", ids.created_at(link.id))
                with suppress(DamagedRecordError, KeyError):  # or it has just been pruned
                    summary = summary_of(reader, rows[link.id])
                yield link, summary


def summary_of(reader: RowReader, row: Row) -> StepSummary:
    body = reader._body(row)
    with reader.reading(row):
        results = body.get("results", {})
        records = {key: tree for key, tree in results.items() if _is_of_task(key)}
        nodes = {key: tree for key, tree in records.items() if not TaskKey.of(key).is_child}
        usages = _usages(reader.thawer, records.values())
        return StepSummary(
            source=row.source,
            at=body.get("created_at") or ids.created_at(row.id),
            step=body["step"],
            ran=[TaskKey.of(key).node for key in nodes] or body["writers"],
            next=[*_targets(body.get("sends")), *body["next"]],
            chosen=[
                (TaskKey.of(key).node, target)
                for key, tree in nodes.items()
                for target in _targets(tree.get("goto"))
            ],
            children=_children(reader.thawer, records),
            retries=sum(len(usage.retries) for usage in usages),
            calls=[call for usage in usages for call in usage.calls],
            waited=any("receipts" in tree for tree in nodes.values()),
            breakpoint=bool(body.get("breakpoint")),
            callers=bodies.parents_from(body),
            call=body["lineage"][1] if "lineage" in body else "",
        )


def open_summary(log: RowLog, start: StepSummary, tasks: Sequence[TaskRow]) -> StepSummary:
    """Of the step that begins at `start` and has not closed. `tasks` are its records so far."""
    step = None if start.step is None else start.step + 1
    summary = StepSummary("open", start.at, step, ran=start.next, callers=start.callers)
    with suppress(Damaged, *MALFORMED):  # opening the step tells of the damage
        trees = {one.key: unseal(one.body, log.serde) for one in tasks if _is_of_task(one.key)}
        usages = _usages(thawer := Thawer(None, log.serde), trees.values())
        left = [t for key, t in trees.items() if not (TaskKey.of(key).is_child or "done" in t)]
        failed, paused = (any(key in tree for tree in left) for key in ("error", "questions"))
        return summary._replace(
            children=_children(thawer, trees),
            retries=sum(len(usage.retries) for usage in usages),
            calls=[call for usage in usages for call in usage.calls],
            halt="error" if failed else "paused" if paused else None,
        )
    return summary


def _is_of_task(key: str) -> bool:
    return key not in (PATCH, IMPORTED) and not key.startswith(CALL)


def _children(thawer: Thawer, records: Mapping[str, Any]) -> list[str]:
    names = (tree["name"] for key, tree in records.items() if TaskKey.of(key).is_child)
    return [upgraded_record({"name": thawer.thaw(name)})["name"] for name in names]


def _usages(thawer: Thawer, records: Iterable[Any]) -> list[TaskUsage]:
    return [bodies.usage_from(thawer.thaw(tree["effort"])) for tree in records if "effort" in tree]


def _targets(trees: Any) -> list[str]:
    """The nodes in a stored goto. A Send's argument may refer to the state, so it stays frozen."""
    names = (tree[0] if type(tree) is list and tree else tree for tree in trees or ())
    return [name for name in names if type(name) is str]
