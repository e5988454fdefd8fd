"""Reads one thread's rows back into checkpoints."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypedDict, TypeVar
from zlib import crc32

from msgspec.msgpack import Decoder

from perdure._io.collector import uncollected
from perdure._model.crossings import RecordedCall
from perdure._model.errors import DamagedRecordError
from perdure._model.ports import IO, Entry, Storable
from perdure._model.records import Saved, TaskRecord, full_metadata
from perdure._storage import bodies, recorded_calls
from perdure._storage.blobs import Damaged, unseal
from perdure._storage.bodies import Body
from perdure._storage.codec.thaw import Thawer
from perdure._storage.codec.trees import MALFORMED, Tree, pack, unpack
from perdure._storage.dedup import expand, referred
from perdure._storage.delta import patch
from perdure._storage.expansion import Expansion
from perdure._storage.recent import Kept
from perdure._storage.tables import Row, TaskRow
from perdure._storage.tracker import Chain, Series, revive

if TYPE_CHECKING:
    from perdure._storage.log import RowLog

T = TypeVar("T")

ROW_COST = 128  # what fetching one more row costs, in bytes of state
_COSTLY = 2**16  # a chain that even a process that only reads had better keep

_STRIDE = 100  # rows
_DAMAGE = (Damaged, *MALFORMED)

_Path = list[tuple[Row, Body | None]]  # a body is decoded when it is needed, and soon freed


class _Link(TypedDict, total=False):
    """All that is decoded of a row that only leads to the one wanted."""

    check: Any
    state: Any
    refers: Any
    origin: Any


_unpack_link = Decoder(_Link).decode


class Stored(NamedTuple):
    """A checkpoint as trees."""

    row: Row
    body: Body
    chain: Chain
    records: Body  # by task key, still referring to the state


class RowReader:
    def __init__(self, log: RowLog, thread_id: str, graph: Storable | None) -> None:
        self._log = log
        self._tables, self._do = log.tables, log.call
        self.thread_id = thread_id
        self.thawer = Thawer(graph.classes if graph else None, log.serde)
        self.expansion = Expansion()
        self._passed: dict[str, list[Kept]] = {}  # states on the way to the last one rebuilt, by ns
        self._series: Series = {}

    async def load(self, io: IO, ns: str, id: str | None = None) -> Saved | None:
        return await self._do(io, self._load, ns, id)

    async def newest(self, io: IO, ns: str, before: str | None = None) -> str | None:
        rows = await self._do(io, self._tables.newest, self.thread_id, ns, before, 1)
        return rows[0].id if rows else None

    async def page(self, io: IO, ns: str, before: str | None, limit: int) -> list[Entry]:
        page = await self._do(io, self.stored_page, ns, before, limit)
        thaw = partial(self.thaw, series=self._series)
        return [Entry(one.row.id, self.metadata(one), partial(thaw, one)) for one in page]

    def metadata(self, stored: Stored) -> dict[str, Any]:
        """Without decoding the state."""
        with self.reading(stored.row):
            extra = self.thawer.thaw(stored.body.get("metadata"))
            parents = bodies.parents_from(stored.body)
            return full_metadata(stored.row.source, stored.body["step"], parents, extra)

    async def with_origin(self, io: IO, after: str) -> list[TaskRecord]:
        return await self._do(io, self._with_origin, after)

    def _with_origin(self, after: str) -> list[TaskRecord]:
        links = self._tables.outline(self.thread_id)
        found = []
        for ns, count in Counter(link.ns for link in links if link.ns and link.id > after).items():
            for row, _, chain, records in reversed(self.stored_page(ns, None, count)):
                with self.reading(row):
                    trees = [expand(r, chain.document) for r in records.values() if "origin" in r]
                    found += [bodies.record_from(tree, self.thawer) for tree in trees]
        return found

    def _load(self, ns: str, id: str | None) -> Saved | None:
        stored = self.stored(ns, id)
        if stored is None:
            return None
        if id is None and stored.chain.cost > _COSTLY:
            self._log.recent.offer(self.thread_id, stored.row, stored.chain)
        return self.thaw(stored)

    def thaw(self, stored: Stored, series: Series | None = None) -> Saved:
        row, body, chain, records = stored
        with self.reading(row):
            if "sends" in body:
                body = {**body, "sends": expand(body["sends"], chain.document)}
            make = partial(revive, chain, self.thawer, series)
            values = uncollected(make) if chain.cost > _COSTLY else make()
            checkpoint = bodies.checkpoint_from(row, body, values, self.thawer)
            expanded = {
                key: expand(tree, chain.document)
                for key, tree in records.items()
                if not key.startswith(recorded_calls.CALL)
            }
            return Saved(
                checkpoint, {key: bodies.record_from(r, self.thawer) for key, r in expanded.items()}
            )

    def calls(self, stored: Stored) -> list[RecordedCall]:
        with self.reading(stored.row):
            return list(recorded_calls.thawed(stored.records, stored.chain.document, self.thawer))

    def stored(self, ns: str, id: str | None) -> Stored | None:
        return _steadily(self._stored, ns, id)

    def stored_page(self, ns: str, before: str | None, limit: int) -> list[Stored]:
        return _steadily(self._stored_page, ns, before, limit)

    def all_stored(self, ns: str) -> Iterator[Stored]:
        """Those of all branches, newest first, read a page at a time."""
        before: str | None = None
        while page := self.stored_page(ns, before, _STRIDE):
            before = page[-1].row.id
            yield from page

    def _stored(self, ns: str, id: str | None) -> Stored | None:
        row = self._row(ns, id)
        if row is None:
            return None
        # Tasks first: if the step closes in between, the successor has their records.
        tasks = self._tables.tasks(self.thread_id, ns, row.id, row.id)
        records = self._records(row, tasks, {} if id is None else self._successor(row))
        body = self._body(row)
        return Stored(row, body, self._latest_chain(row, body, self._recall(ns)), records)

    def _stored_page(self, ns: str, before: str | None, limit: int) -> list[Stored]:
        rows = self._tables.newest(self.thread_id, ns, before, limit)
        if not rows:
            return []
        tasks: dict[str, list[TaskRow]] = {}
        for task in self._tables.tasks(self.thread_id, ns, rows[-1].id, rows[0].id):
            tasks.setdefault(task.checkpoint, []).append(task)
        opened = [(row, self._body(row)) for row in rows]
        successors = {row.parent: body for row, body in opened if row.source == "loop"}
        if before is not None:
            for later in self._tables.later_successors(self.thread_id, ns, rows[-1].id, rows[0].id):
                successors.setdefault(later.parent, self._unless_damaged(later))
        known: dict[str, Chain] = {}
        page = []
        for row, body in reversed(opened):
            records = self._records(row, tasks.get(row.id, []), successors.get(row.id, {}))
            known[row.id] = (
                self._chain(row, body, known)
                if known
                else self._latest_chain(row, body, self._last_passed(row) or self._peek(ns))
            )
            page.append(Stored(row, body, known[row.id], records))
        return page[::-1]

    def _row(self, ns: str, id: str | None) -> Row | None:
        if id is None:
            return next(iter(self._tables.newest(self.thread_id, ns, None, 1)), None)
        return next(iter(self._tables.span(self.thread_id, ns, id, id)), None)

    def _body(self, row: Row, decode: Callable[[bytes], Tree] = unpack) -> Body:
        try:
            body: Body = unseal(row.body, self._log.serde, decode)
            if body["check"] != link_check(*row[1:5]):
                raise Damaged("its columns do not belong to its body")
        except _DAMAGE as error:
            raise self._damaged(row, error) from error
        return body

    def _successor(self, row: Row) -> Body:
        later = self._tables.successor(self.thread_id, row.ns, row.id)
        return self._unless_damaged(later) if later else {}

    def _unless_damaged(self, successor: Row) -> Body:
        """Its damage costs its parent the results of its tasks, and must not cost it its state."""
        with suppress(DamagedRecordError):
            return self._body(successor)
        return {}

    def _records(self, row: Row, tasks: list[TaskRow], successor: Body) -> Body:
        with self.reading(row):
            records = {task.key: unseal(task.body, self._log.serde) for task in tasks}
            return {**records, **successor.get("results", {})}

    def _chain(self, row: Row, body: Body, known: dict[str, Chain]) -> Chain:
        """Rebuild the state: from one that is at hand, or else from the nearest snapshot."""
        if row.base == row.id:
            return self._patched(Chain({}), [(row, body)])
        if row.parent in known:
            return self._patched(known[row.parent or ""], [(row, body)])
        span = self._span(row.base, row)

        def rebuild() -> Chain:
            chain, path, passed = Chain({}), self._path(row, body, span, None), []
            for start in range(0, len(path), _STRIDE):
                chain = self._patched(chain, part := path[start : start + _STRIDE])
                passed.append(Kept.of(part[-1][0], chain.bare()))
            self._passed[row.ns] = passed
            return chain

        return uncollected(rebuild) if len(span) * ROW_COST > _COSTLY else rebuild()

    def _latest_chain(self, row: Row, body: Body, kept: Kept | None) -> Chain:
        """`_chain`, reading only what other processes have written since `kept`."""
        if kept is not None and kept.is_for(row):
            return kept.chain
        if kept is not None and row.base <= kept.id < row.id:
            span = self._span(kept.id, row)
            if kept.is_for(span.get(kept.id)) and _descends(row, kept.id, span):
                chain = self._patched(kept.chain, self._path(row, body, span, kept.id))
                chain.lenders = kept.chain.lenders
                return chain
        return self._chain(row, body, {})

    def _span(self, first: str, last: Row) -> dict[str, Row]:
        return {r.id: r for r in self._tables.span(self.thread_id, last.ns, first, last.id)}

    def _path(self, row: Row, body: Body, span: dict[str, Row], after: str | None) -> _Path:
        """The rows that lead to `row` from its snapshot, or from the checkpoint `after`."""
        path: _Path = [(row, body)]
        while row.base != row.id and (after is None or row.parent != after):
            if row.parent not in span:
                self._body(row)  # which says so if it is the column that is damaged
                with self.reading(row):
                    raise Damaged(f"checkpoint {row.parent}, which it builds on, is missing")
            row = span.pop(row.parent or "")
            path.append((row, None))
        return path[::-1]

    def _patched(self, chain: Chain, path: _Path) -> Chain:
        own: dict[int, Tree] = {}
        for row, known in path:
            body = known or self._body(row, _unpack_link)
            try:
                delta, size = body["state"], chain.size
                cost = len(pack(delta)) + ROW_COST
                if body.get("refers"):
                    source = self._origin(row, *body["origin"]) if "origin" in body else chain
                    size = self.expansion.grown(chain, referred(delta, source.document), source)
                    delta = expand(delta, source.document)
                    own.clear()  # a reference may have seen them
                if type(document := patch(chain.document, delta, own)) is not dict:
                    raise Damaged("its state is no map")
            except _DAMAGE as error:
                raise self._damaged(row, error) from error
            chain = Chain(document, row.base, chain.cost + cost, chain.limit, size + cost)
        return chain

    def _last_passed(self, row: Row) -> Kept | None:
        """So that each page of a history does not begin at the snapshot again."""
        return next((one for one in self._passed.get(row.ns, [])[::-1] if one.id <= row.id), None)

    def _peek(self, ns: str) -> Kept | None:
        return self._log.recent.peek(self.thread_id, ns)

    _recall = _peek  # a run takes it instead

    def _origin(self, row: Row, ns: str, id: str) -> Chain:
        """The state of the graph that called a subgraph, which its input may refer to."""
        origin = self._row(str(ns), str(id))
        if origin is None or len(ns) >= len(row.ns):
            raise Damaged(f"checkpoint {id}, which it builds on, is missing")
        return self._latest_chain(origin, self._body(origin), self._peek(origin.ns))

    @contextmanager
    def reading(self, row: Row) -> Iterator[None]:
        try:
            yield
        except _DAMAGE as error:
            raise self._damaged(row, error) from error

    def _damaged(self, row: Row, error: Exception) -> DamagedRecordError:
        why = error if isinstance(error, Damaged) else f"decoding it raised {error!r}"
        return DamagedRecordError(
            f"Checkpoint {row.id} of thread {self.thread_id!r} in {self._tables.where} is "
            f"damaged: {why}. Nothing was changed. Earlier checkpoints and other threads are "
            f"stored apart from it: continue from one by its checkpoint_id (its parent is "
            f"{row.parent}), or restore a backup."
        )


def _descends(row: Row, ancestor: str, span: dict[str, Row]) -> bool:
    """Whether `row` builds on `ancestor`, and is not on another branch."""
    while row.base != row.id and row.parent in span and (row.parent or "") < row.id:
        if row.parent == ancestor:
            return True
        row = span[row.parent or ""]
    return False


def _steadily(read: Callable[..., T], *arguments: Any) -> T:
    """Rows may be pruned between two queries. Only damage fails twice in the same way."""
    seen = set()
    while True:
        try:
            return read(*arguments)
        except DamagedRecordError as error:
            if str(error) in seen:
                raise
            seen.add(str(error))


def link_check(id: str, parent: str | None, base: str, source: str) -> int:
    """Ties a body to the columns that say where it belongs."""
    return crc32(f"{id} {parent} {base} {source}".encode("utf-8", "replace"))
