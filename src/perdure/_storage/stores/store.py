"""Carries out a batch of operations on a backend. All of Perdure's stores are this class."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import UTC, datetime, timedelta
from functools import partial
from itertools import islice, takewhile
from typing import TYPE_CHECKING, Any, Self

from perdure._io.sync import SYNC, drive
from perdure._model.ports import IO
from perdure._storage.stores.backend import Address, Change, Row, Scope, StoreBackend
from perdure._storage.stores.base import BaseStore, checked_labels
from perdure._storage.stores.filters import compile_filter, meets
from perdure._storage.stores.items import (
    GetOp,
    IndexConfig,
    Item,
    ListNamespacesOp,
    MatchCondition,
    Namespace,
    Op,
    PutOp,
    Result,
    SearchItem,
    SearchOp,
    TTLConfig,
)
from perdure._storage.stores.sweeper import Sweeper
from perdure._storage.stores.vectors import Index, Vector

if TYPE_CHECKING:
    import asyncio
    from concurrent.futures import Future

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MOST = 2**61  # of rows or microseconds: two such still fit a database's integer


def now() -> int:
    return time.time_ns() // 1000


class Store(BaseStore):
    """Serves sync and async callers, from any thread. Works as a context manager."""

    supports_ttl = True
    _reserved_characters = "."

    def __init__(
        self, backend: StoreBackend, index: IndexConfig | None, ttl: TTLConfig | None
    ) -> None:
        self._backend = backend
        self._index = Index(index) if index else None
        self._sweeper = Sweeper()
        self.index_config = index.copy() if index else None
        self.embeddings = self._index.embeddings if self._index else None
        self.ttl_config = ttl

    def batch(self, ops: Iterable[Op]) -> list[Result]:
        """Reads see the store as it was before the batch, whose writes are all made or none."""
        return drive(self._batch(SYNC, ops))

    async def abatch(self, ops: Iterable[Op]) -> list[Result]:
        """Reads see the store as it was before the batch, whose writes are all made or none.

        The async form of `batch`.
        """
        from perdure._io.aio import ASYNC

        return await self._batch(ASYNC, ops)

    async def _batch(self, io: IO, given: Iterable[Op]) -> list[Result]:
        ops = [_checked(op, self._reserved_characters) for op in given]
        puts = list({op[:2]: op for op in ops if isinstance(op, PutOp)}.values())
        changes = [self._change(put) for put in puts]
        queries: dict[str | None, Vector] = {}
        if self._index:
            for op in ops:
                if isinstance(op, SearchOp) and op.query and op.query not in queries:
                    queries[op.query] = await self._index.of_query(io, op.query)
            vectors = await self._index.of_items(io, puts)
            changes = [c._replace(vectors=v) for c, v in zip(changes, vectors, strict=True)]
        apply = partial(self._apply, ops, queries, changes)
        return await io.blocking(apply) if self._backend.blocks else apply()

    def _change(self, put: PutOp) -> Change:
        namespace, key, value, _, minutes = put
        if value is None:
            return Change(namespace, key, None, None)
        where = f"item {key!r:.100} in {namespace!r:.200}"
        if not isinstance(value, Mapping):
            raise TypeError(
                f"The value of {where} must be a dict, not {type(value).__name__}. "
                'Wrap it: {"value": ...}.'
            )
        if minutes is not None and not (isinstance(minutes, int | float) and minutes >= 0):
            raise ValueError(f"The ttl of {where} must be None or minutes from 0, not {minutes!r}.")
        ttl = None if minutes is None else round(min(minutes * 60e6, _MOST))
        return Change(namespace, key, self._backend.encode((namespace, key), dict(value)), ttl)

    def _apply(
        self, ops: list[Op], queries: Mapping[str | None, Vector], changes: list[Change]
    ) -> list[Result]:
        self._sweeper.resume(self._sweep)
        at = now() if (self.ttl_config or {}).get("omit_expired", True) else 0
        results: list[Result] = []
        renewed: list[Address] = []
        for op in ops:
            if isinstance(op, PutOp):
                results.append(None)
                continue
            if isinstance(op, ListNamespacesOp):
                results.append(self._namespaces(op, at))
                continue
            if isinstance(op, GetOp):
                row = self._backend.get((op.namespace, op.key), at)
                rows = [row] if row else []
                results.append(Item(**_fields(row)) if row else None)
            else:
                found = list(self._found(op, queries.get(op.query), at))
                rows = [row for row, _ in found]
                results.append([SearchItem(**_fields(row), score=score) for row, score in found])
            if op.refresh_ttl:
                renewed += [(row.namespace, row.key) for row in rows if row.ttl is not None]
        if changes or renewed:
            self._backend.write(changes, renewed, now())
        return results

    def _found(
        self, op: SearchOp, query: Vector | None, at: int
    ) -> Iterator[tuple[Row, float | None]]:
        scope, end = Scope(op.namespace_prefix, at, op.filter), op.offset + op.limit
        passes = compile_filter(op.filter) if op.filter else None
        if self._index and query:
            found = self._backend.nearest(scope, query, self._index.metric)
        else:
            found = ((r, None) for r in self._backend.scan(scope, None if passes else end))
        if passes:
            found = (pair for pair in found if passes(pair[0].value))
        return islice(found, op.offset, end)

    def _namespaces(self, op: ListNamespacesOp, at: int) -> list[Namespace]:
        conditions = op.match_conditions or ()
        start = next((path for kind, path in conditions if kind == "prefix"), ())
        known = self._backend.namespaces(tuple(takewhile(lambda label: label != "*", start)), at)
        cut = {n[: op.max_depth] for n in known if all(meets(n, c) for c in conditions)}
        return sorted(cut)[op.offset : op.offset + op.limit]

    def _sweep(self) -> int:
        return self._backend.sweep(now())

    def _start_sweeper(self, minutes: float | None) -> Future[None]:
        if minutes is None:
            minutes = (self.ttl_config or {}).get("sweep_interval_minutes") or 5
        return self._sweeper.start(self._sweep, minutes)

    def close(self) -> None:
        """Stops the sweeper of expired items, and closes the store's connections."""
        self._sweeper.stop(None)
        self._backend.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await off_loop(self.close)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self


class SyncUpkeep(Store):
    def sweep_ttl(self) -> int:
        """Delete the expired items, and count them."""
        return self._sweep()

    def start_ttl_sweeper(self, sweep_interval_minutes: float | None = None) -> Future[None]:
        """Sweep on a background thread, until stopped or until the result is cancelled."""
        return self._start_sweeper(sweep_interval_minutes)

    def stop_ttl_sweeper(self, timeout: float | None = None) -> bool:
        """Whether it stopped within `timeout` seconds."""
        return self._sweeper.stop(timeout)


class AsyncUpkeep(Store):
    """The async spellings of `SyncUpkeep`."""

    async def sweep_ttl(self) -> int:
        """Deletes the expired items now, and returns how many there were."""
        return await off_loop(self._sweep)  # type: ignore[no-any-return]

    async def start_ttl_sweeper(
        self, sweep_interval_minutes: float | None = None
    ) -> asyncio.Future[None]:
        """Starts deleting expired items in the background, at this interval."""
        import asyncio

        return asyncio.wrap_future(self._start_sweeper(sweep_interval_minutes))

    async def stop_ttl_sweeper(self, timeout: float | None = None) -> bool:
        """Stops the sweeper, and returns whether it stopped within `timeout` seconds."""
        return bool(await off_loop(partial(self._sweeper.stop, timeout)))


async def off_loop(function: Callable[[], Any]) -> Any:
    from perdure._io.aio import ASYNC

    return await ASYNC.blocking(function)


def _fields(row: Row) -> dict[str, Any]:
    return {
        "namespace": row.namespace,
        "key": row.key,
        "value": row.value,
        "created_at": _EPOCH + timedelta(microseconds=row.created_at),
        "updated_at": _EPOCH + timedelta(microseconds=row.updated_at),
    }


def _checked(op: Op, reserved: str) -> Op:
    """Operations also come straight to `batch`, past the checks of `put` and the others."""
    if isinstance(op, GetOp | PutOp):
        return op._replace(namespace=checked_labels(op.namespace, reserved), key=str(op.key))
    if not isinstance(op, SearchOp | ListNamespacesOp):
        raise ValueError(
            f"Unknown operation {op!r:.100}. Use GetOp, SearchOp, PutOp or ListNamespacesOp."
        )
    op = op._replace(limit=_count("limit", op.limit), offset=_count("offset", op.offset))
    if isinstance(op, SearchOp):
        return op._replace(namespace_prefix=checked_labels(op.namespace_prefix, reserved))
    conditions = []
    for kind, path in op.match_conditions or ():
        if kind not in ("prefix", "suffix"):
            raise ValueError(f'Unsupported match type {kind!r}. Use "prefix" or "suffix".')
        conditions.append(MatchCondition(kind, checked_labels(path, reserved)))
    depth = None if op.max_depth is None else _count("max_depth", op.max_depth)
    return op._replace(match_conditions=tuple(conditions), max_depth=depth)


def _count(name: str, number: Any) -> int:
    if not hasattr(number, "__index__") or number < 0:
        raise ValueError(f"`{name}` must be a whole number from 0, not {number!r:.100}.")
    return min(int(number), _MOST)
