"""Runs the engine on any saver that has LangGraph's methods.

Such a saver is given whole states. It cannot fence a writer, so one run per thread holds within
this process only.
"""

from __future__ import annotations

import json
import threading
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, NoReturn

from msgspec.structs import replace

from perdure._model.constants import CONF, MISSING
from perdure._model.ids import task_id
from perdure._model.ports import IO, Entry, Holder, Storable
from perdure._model.records import (
    Checkpoint,
    Ending,
    Saved,
    TaskRecord,
    ThreadState,
    public_metadata,
)
from perdure._storage import bodies
from perdure._storage.codec.copying import copied
from perdure._storage.codec.freeze import Freezer
from perdure._storage.codec.thaw import Thawer
from perdure._storage.codec.trees import MAX_RECORD
from perdure._storage.interop import tuples
from perdure._storage.interop.serde import custom
from perdure._storage.tables import busy, stale

_holders: dict[tuple[int, str], Holder] = {}  # by saver and thread
# In a checkpoint's metadata.
_OWNER, _SPENDING, _HAD_CONTEXT = "perdure_owner", "perdure_spending", "perdure_had_context"


class SaverLog:
    def __init__(self, saver: Any, configurable: dict[str, Any]) -> None:
        self._saver = saver
        # Savers pick tenants and the like from the config.
        self._given = {k: v for k, v in configurable.items() if not k.startswith("__pregel_")}

    def reader(self, thread_id: str, graph: Storable | None) -> SaverReader:
        return SaverReader(self._saver, self._given, thread_id, graph)

    async def writer(self, io: IO, thread_id: str, graph: Storable, holder: Holder) -> SaverWriter:
        key = (id(self._saver), thread_id)

        async def opened(release: Callable[[], object]) -> SaverWriter:
            writer = SaverWriter(self._saver, self._given, thread_id, graph)
            await writer.begin(io, release)
            return writer

        async def rehearse() -> None:
            await holder.rehearse(await opened(lambda: None))

        def release() -> None:
            if _holders.get(key) is holder:
                del _holders[key]

        try:
            while (owner := _holders.setdefault(key, holder)) is not holder:
                if not await owner.surrender(io, rehearse):
                    raise busy(thread_id)
            return await opened(release)
        except BaseException:
            release()
            raise

    def send(self, *_: object) -> NoReturn:
        raise _no_signals(self._saver)

    @property
    def limiter(self) -> NoReturn:
        raise _no_signals(self._saver)

    def cancel(self, thread_id: str) -> NoReturn:
        raise _no_signals(self._saver)


def _no_signals(saver: Any) -> NotImplementedError:
    return NotImplementedError(
        f"{type(saver).__name__} has no place for signals, limits or cancellations. Use one of "
        "Perdure's own savers, without overriding its methods."
    )


class SaverReader:
    def __init__(
        self, saver: Any, given: dict[str, Any], thread_id: str, graph: Storable | None
    ) -> None:
        self._saver, self._given, self._thread_id = saver, given, thread_id
        classes, serde = graph.classes if graph else {}, custom(getattr(saver, "serde", None))
        self._freezer, self._thawer = Freezer(classes, serde), Thawer(classes, serde)
        self._versions: dict[str | None, Any] = {}  # by checkpoint id
        self._loop: Any = None

    def _config(self, ns: str, id: str | None) -> dict[str, Any]:
        located = {**self._given, **tuples.located(self._thread_id, ns, id)[CONF]}
        return {CONF: {key: value for key, value in located.items() if value is not None}}

    async def _call(self, io: IO, method: str, *args: Any, **kwargs: Any) -> Any:
        if io.is_async:
            return await self._acall(method, *args, **kwargs)
        if self._loop is not None and not self._on_loop():
            import asyncio

            # Sync code under an async run: the saver may have async methods alone.
            call = self._acall(method, *args, **kwargs)
            return asyncio.run_coroutine_threadsafe(call, self._loop).result()
        found = getattr(self._saver, method)(*args, **kwargs)
        return list(found) if method == "list" else found

    async def _acall(self, method: str, *args: Any, **kwargs: Any) -> Any:
        found = getattr(self._saver, "a" + method)(*args, **kwargs)
        return [one async for one in found] if method == "list" else await found

    def _on_loop(self) -> bool:
        import asyncio

        return asyncio._get_running_loop() is self._loop

    async def load(self, io: IO, ns: str, id: str | None = None) -> Saved | None:
        found = await self._call(io, "get_tuple", self._config(ns, id))
        if found is None:
            return None
        versions = found.checkpoint["channel_versions"].values()
        self._versions[found.checkpoint["id"]] = max(versions, default=None)
        return tuples.saved(found, self._thawer)

    async def newest(self, io: IO, ns: str, before: str | None = None) -> str | None:
        if before is not None:
            return next((entry.id for entry in await self.page(io, ns, before, 1)), None)
        found = await self._call(io, "get_tuple", self._config(ns, None))
        return found.checkpoint["id"] if found else None

    async def page(self, io: IO, ns: str, before: str | None, limit: int) -> list[Entry]:
        older = None if before is None else self._config(ns, before)
        # A saver may ignore `before`, or list every namespace for "". The one for Redis does both.
        asked = limit
        while True:
            found = await self._call(io, "list", self._config(ns, None), before=older, limit=asked)
            kept = [one for one in found if _is_in_page(one, ns, before)][:limit]
            if len(kept) == limit or len(found) < asked:
                break
            asked *= 4
        read = partial(tuples.saved, thawer=self._thawer)
        return [Entry(one.checkpoint["id"], one.metadata, partial(read, one)) for one in kept]


def _is_in_page(found: Any, ns: str, before: str | None) -> bool:
    is_older = before is None or found.checkpoint["id"] < before
    return is_older and (found.config[CONF].get("checkpoint_ns") or "") == ns


class SaverWriter(SaverReader):
    background = withholds_context = records_calls = False
    no_signals_before = 0.0

    async def begin(self, io: IO, release: Callable[[], object]) -> None:
        """Works the thread's standing out from its newest checkpoint."""
        self.thread = ThreadState()
        self._spending: Any = None
        self._release: Callable[[], object] | None = release
        self._staged: deque[tuple[Any, ...]] = deque()  # calls of the saver, in order
        self._flushing = threading.Lock()
        if io.is_async:
            import asyncio

            self._loop = asyncio.get_running_loop()
        saved = self._newest = await super().load(io, "")
        if saved is not None:
            status, metadata = tuples.status_at(saved.checkpoint), saved.checkpoint.metadata or {}
            failed = any(record.error for record in saved.records.values())
            self.thread = ThreadState("error" if failed else status, metadata.get(_OWNER))
            self.withholds_context = _HAD_CONTEXT in metadata
            self._spending = json.loads(metadata.get(_SPENDING, "null"))

    async def load(self, io: IO, ns: str, id: str | None = None) -> Saved | None:
        newest, self._newest = self._newest, None
        return newest if newest and not ns and id is None else await super().load(io, ns, id)

    def stored_context(self) -> None:
        """These savers have no place for a context."""

    def stage_context(self, context: Any) -> None:
        self.withholds_context = context is not None

    def stored_settings(self) -> Mapping[str, Any]:
        return {}

    def stage_settings(self, settings: Mapping[str, Any]) -> None:
        """Only workers need them, and they do not run on these savers."""

    def stored_spending(self) -> Any:
        return self._spending

    def stage_spending(self, spending: Any) -> None:
        self._spending = spending

    async def signal(self, io: IO, name: str) -> NoReturn:
        raise _no_signals(self._saver)

    def known_signal(self, name: str) -> NoReturn:
        raise _no_signals(self._saver)

    def stage_taken(self, signal: int, at: Checkpoint, key: str, encoded: object) -> NoReturn:
        raise _no_signals(self._saver)

    async def with_origin(self, io: IO, after: str) -> list[TaskRecord]:
        """These savers could find them only by reading every state of the thread."""
        return []

    async def awaits_children(self, io: IO, spawn_id: str) -> bool:
        return False

    def was_recorded(self, at: Checkpoint) -> bool:
        return False

    def encode_call(self, at: Checkpoint, call: object) -> object:
        """Another library's saver has no place for calls."""

    def stage_call(self, at: Checkpoint, encoded: object) -> None:
        """See `encode_call`."""

    async def cancel_children(self, io: IO) -> None:
        """It can have none."""

    async def cancelled(self, io: IO) -> bool:
        return False

    def stage_checkpoint(self, checkpoint: Checkpoint, closes: bool) -> None:
        version = self._saver.get_next_version(self._versions.get(checkpoint.parent), None)
        self._versions[checkpoint.id] = version
        whole = tuples.foreign(self._detached(checkpoint), version, self._freezer)
        config, versions = self._config(checkpoint.ns, checkpoint.parent), whole["channel_versions"]
        metadata = public_metadata(checkpoint)
        if self.thread.owner is not None:
            metadata[_OWNER] = self.thread.owner
        if self.withholds_context:
            metadata[_HAD_CONTEXT] = True
        if self._spending is not None:
            metadata[_SPENDING] = json.dumps(self._spending)
        self._staged.append(("put", config, whole, metadata, dict(versions)))

    def _detached(self, checkpoint: Checkpoint) -> Checkpoint:
        """A copy, since the run goes on changing its values before the saver sees them."""
        frontier = checkpoint.frontier
        if frontier.input is not MISSING:
            frontier = frontier._replace(input=self._copy(frontier.input, "the input"))
        values = {k: self._copy(v, f"key {k!r}") for k, v in checkpoint.values.items()}
        return replace(checkpoint, values=values, frontier=frontier)

    def _copy(self, value: Any, what: str) -> Any:
        return self._thawer.thaw(self._freezer.freeze_as(what, value, MAX_RECORD))

    def copy(self, value: Any, kept: Iterable[Any] = ()) -> Any:
        return copied(value, self._thawer, kept)

    def encode_record(self, at: Checkpoint, record: TaskRecord) -> object:
        return bodies.record_tree(record, self._freezer)

    def decode_record(self, at: Checkpoint, encoded: Any) -> TaskRecord:
        return bodies.record_from(encoded, self._thawer)

    def stage_record(self, at: Checkpoint, key: str, encoded: Any) -> None:
        plain = tuples.plain_writes(self.decode_record(at, encoded))
        parts: Iterable[Any] = filter(None, ([tuples.record_write(key, encoded)], plain))
        config, task = self._config(at.ns, at.id), task_id(at.id, key)
        self._staged.extend([("put_writes", config, writes, task) for writes in parts])

    def forget(self, checkpoint: Checkpoint) -> None:
        self._versions.pop(checkpoint.id, None)

    @property
    def backlog(self) -> int:
        return len(self._staged)

    async def flush(self, io: IO) -> None:
        if self._release is None:
            raise stale(self._thread_id)
        while not self._flushing.acquire(blocking=False):
            if not io.is_async and self._loop is not None and self._on_loop():
                return  # the flush that we would wait for waits for us, and takes these too
            await io.sleep(0.001)
        try:
            while self._staged:
                await self._call(io, *self._staged[0])
                self._staged.popleft()
        finally:
            self._flushing.release()

    async def close(self, io: IO, ending: Ending | None) -> None:
        try:
            if ending is not None:
                await self.flush(io)
        finally:
            if self._release is not None:
                self._release()
            self._release = None
