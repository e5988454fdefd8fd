"""The base of our savers: a log, behind the interface that LangGraph's savers have."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import islice
from typing import Any, Self, TypeVar

from perdure._model.snapshots import Config
from perdure._storage.interop import methods
from perdure._storage.interop.base import (
    BaseCheckpointSaver,
    ChannelVersions,
    Checkpoint,
    CheckpointTuple,
)
from perdure._storage.interop.serde import SerializerProtocol, custom
from perdure._storage.log import RowLog
from perdure._storage.tables import Tables

T = TypeVar("T")

_SEEN_BY_RUNS = {a + name for name in ("get_tuple", "list", "put", "put_writes") for a in ("", "a")}
_SEEN_BY_RUNS.add("get_next_version")


class Saver(BaseCheckpointSaver):
    """Serves sync and async callers, from any thread. Works as a context manager."""

    _overridden = False

    def __init__(self, tables: Tables, serde: SerializerProtocol | None) -> None:
        super().__init__(serde=serde)
        self._log = RowLog(tables, custom(self.serde))

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls._overridden = any(getattr(cls, n) is not getattr(Saver, n) for n in _SEEN_BY_RUNS)

    def _as_log(self) -> RowLog | None:
        """None if runs must go through the methods below, because a user has replaced one."""
        return None if self._overridden or not _SEEN_BY_RUNS.isdisjoint(vars(self)) else self._log

    def get_tuple(self, config: Config) -> CheckpointTuple | None:
        return methods.get_tuple(self._log, config)

    def list(
        self,
        config: Config | None,
        *,
        filter: Mapping[str, Any] | None = None,
        before: Config | None = None,
        limit: int | None = None,
    ) -> Iterator[CheckpointTuple]:
        return islice(methods.listed(self._log, config, filter, before), limit)

    def put(
        self,
        config: Config,
        checkpoint: Checkpoint,
        metadata: Any,
        new_versions: ChannelVersions | None = None,
    ) -> dict[str, Any]:
        return methods.put(self._log, config, checkpoint, metadata)

    def put_writes(
        self, config: Config, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str = ""
    ) -> None:
        methods.put_writes(self._log, config, writes, task_id, task_path)

    def delete_thread(self, thread_id: str) -> None:
        """Raises `ThreadBusyError` if the thread has a live run."""
        self._log.delete(str(thread_id))

    async def _off_loop(self, method: Callable[..., T], *args: Any) -> T:
        from perdure._drive.aio import ASYNC

        return await ASYNC.blocking(method, *args)

    async def aget_tuple(self, config: Config) -> CheckpointTuple | None:
        return await self._off_loop(self.get_tuple, config)

    async def alist(
        self,
        config: Config | None,
        *,
        filter: Mapping[str, Any] | None = None,
        before: Config | None = None,
        limit: int | None = None,
    ) -> AsyncIterator[CheckpointTuple]:
        listing = partial(self.list, config, filter=filter, before=before, limit=limit)
        found = iter(await self._off_loop(listing))
        while (one := await self._off_loop(next, found, None)) is not None:
            yield one

    async def aput(
        self,
        config: Config,
        checkpoint: Checkpoint,
        metadata: Any,
        new_versions: ChannelVersions | None = None,
    ) -> dict[str, Any]:
        return await self._off_loop(self.put, config, checkpoint, metadata, new_versions)

    async def aput_writes(
        self, config: Config, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str = ""
    ) -> None:
        path = (task_path,) if task_path else ()  # older subclasses take none
        await self._off_loop(self.put_writes, config, writes, task_id, *path)

    async def adelete_thread(self, thread_id: str) -> None:
        await self._off_loop(self.delete_thread, thread_id)

    def close(self) -> None:
        self._log.tables.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self
