"""The base of our savers: a log, behind the interface that LangGraph's savers have."""

from __future__ import annotations

import threading
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache, partial
from itertools import islice
from typing import TYPE_CHECKING, Any, Self, TypeVar

from perdure._model.config import thread_id_of
from perdure._model.constants import CONF
from perdure._model.records import ThreadInfo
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

if TYPE_CHECKING:
    from perdure._storage.reencryption import ReencryptionReport
    from perdure._storage.retention import Progress, Retention, RetentionReport

T = TypeVar("T")
Stop = Callable[[], bool]

_POLICIES = 16  # whose passes are remembered. A caller may bring a new `graphs` function each time
_SEEN_BY_RUNS = {a + name for name in ("get_tuple", "list", "put", "put_writes") for a in ("", "a")}
_SEEN_BY_RUNS.add("get_next_version")


class Saver(BaseCheckpointSaver):
    """Serves sync and async callers, from any thread. Works as a context manager."""

    _overridden = False

    def __init__(self, tables: Tables, serde: SerializerProtocol | None) -> None:
        super().__init__(serde=serde)
        self._log = RowLog(tables, custom(self.serde))
        self._progress = lru_cache(_POLICIES)(_new_progress)

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls._overridden = any(getattr(cls, n) is not getattr(Saver, n) for n in _SEEN_BY_RUNS)

    def _as_log(self) -> RowLog | None:
        """None if runs must go through the methods below, because a user has replaced one."""
        return None if self._overridden or not _SEEN_BY_RUNS.isdisjoint(vars(self)) else self._log

    def get_tuple(self, config: Config) -> CheckpointTuple | None:
        """Returns the checkpoint that `config` names, or its thread's newest, or None."""
        return methods.get_tuple(self._log, config)

    def list(
        self,
        config: Config | None,
        *,
        filter: Mapping[str, Any] | None = None,
        before: Config | None = None,
        limit: int | None = None,
    ) -> Iterator[CheckpointTuple]:
        """Yields checkpoints, newest first. `filter` is matched against their metadata."""
        return islice(methods.listed(self._log, config, filter, before, limit), limit)

    def put(
        self,
        config: Config,
        checkpoint: Checkpoint,
        metadata: Any,
        new_versions: ChannelVersions | None = None,
    ) -> dict[str, Any]:
        """Stores a checkpoint as the child of the one in `config`, and returns its config."""
        return methods.put(self._log, config, checkpoint, metadata)

    def put_writes(
        self, config: Config, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str = ""
    ) -> None:
        """Stores one task's writes with the checkpoint that `config` names."""
        methods.put_writes(self._log, config, writes, task_id, task_path)

    def delete_thread(self, thread_id: str) -> None:
        """Deletes a thread, with what a server keeps of it.

        Raises `ThreadBusyError` if it has a live run.
        """
        self._log.delete(str(thread_id))

    def copy_thread(self, source_thread_id: str, target_thread_id: str) -> None:
        """Copy all of a thread but its waiting signals. The target must not exist."""
        from perdure._storage import copies

        target = thread_id_of({CONF: {"thread_id": target_thread_id}})
        copies.fork(self._log, str(source_thread_id), target)

    def prune(self, thread_ids: Sequence[str], *, strategy: str = "keep_latest") -> None:
        """Keep only what each thread needs to go on or, with "delete", nothing."""
        from perdure._storage.retention import keep_latest

        if strategy not in ("keep_latest", "delete"):
            raise ValueError(f'Unknown strategy {strategy!r}. Use "keep_latest" or "delete".')
        for thread_id in _ids("thread_ids", thread_ids):
            if strategy == "delete":
                self.delete_thread(thread_id)
            else:
                keep_latest(self._log, thread_id)

    def delete_for_runs(self, run_ids: Sequence[str]) -> None:
        """Remove the checkpoints whose metadata has one of these as `run_id`, in every thread."""
        from perdure._storage.retention import delete_for_runs

        delete_for_runs(self._log, _ids("run_ids", run_ids))

    def apply_retention(
        self,
        policy: Retention,
        *,
        dry_run: bool = False,
        stop: Stop | None = None,
        graphs: Iterable[str] | Callable[[ThreadInfo], bool] | None = None,
    ) -> RetentionReport:
        """Remove what `policy` does not keep. The pass ends early once `stop()` is true.

        With `graphs`, it touches only the threads of the graphs that have those names, or
        those that pass that test.
        """
        from perdure._storage.retention import Pass, Retention

        if not isinstance(policy, Retention):
            raise TypeError(f"Expected a Retention, such as Retention(100), not {policy!r:.100}.")
        names = [graphs] if isinstance(graphs, str) else graphs
        only = frozenset(names) if isinstance(names, Iterable) else names
        progress = _new_progress() if dry_run else self._progress(policy, only)
        return Pass(self._log, policy, dry_run, stop, only).run(progress)

    def reencrypt(
        self, *, stop: Stop | None = None, plain_items: bool = True
    ) -> ReencryptionReport:
        """Bring all that is stored under the newest key of this saver's `Encryption`.

        With `plain_items=False`, store items that have never been encrypted stay so.
        """
        from perdure._storage.reencryption import reencrypt

        return reencrypt(self, stop or bool, plain_items)

    async def _off_loop(self, method: Callable[..., T], *args: Any) -> T:
        from perdure._io.aio import ASYNC

        return await ASYNC.blocking(method, *args)

    async def aget_tuple(self, config: Config) -> CheckpointTuple | None:
        """Returns the checkpoint that `config` names, or its thread's newest, or None.

        The async form of `get_tuple`.
        """
        return await self._off_loop(self.get_tuple, config)

    async def alist(
        self,
        config: Config | None,
        *,
        filter: Mapping[str, Any] | None = None,
        before: Config | None = None,
        limit: int | None = None,
    ) -> AsyncIterator[CheckpointTuple]:
        """Yields checkpoints, newest first. The async form of `list`."""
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
        """Stores a checkpoint as the child of the one in `config`, and returns its config.

        The async form of `put`.
        """
        return await self._off_loop(self.put, config, checkpoint, metadata, new_versions)

    async def aput_writes(
        self, config: Config, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str = ""
    ) -> None:
        """Stores one task's writes with the checkpoint that `config` names.

        The async form of `put_writes`.
        """
        path = (task_path,) if task_path else ()  # older subclasses take none
        await self._off_loop(self.put_writes, config, writes, task_id, *path)

    async def adelete_thread(self, thread_id: str) -> None:
        """Deletes a thread, with what a server keeps of it. The async form of `delete_thread`."""
        await self._off_loop(self.delete_thread, thread_id)

    async def acopy_thread(self, source_thread_id: str, target_thread_id: str) -> None:
        """Copy all of a thread but its waiting signals. The async form of `copy_thread`."""
        await self._off_loop(self.copy_thread, source_thread_id, target_thread_id)

    async def aprune(self, thread_ids: Sequence[str], *, strategy: str = "keep_latest") -> None:
        """Keep only what each thread needs to go on or, with "delete", nothing.

        The async form of `prune`.
        """
        await self._off_loop(partial(self.prune, thread_ids, strategy=strategy))

    async def adelete_for_runs(self, run_ids: Sequence[str]) -> None:
        """Remove the checkpoints whose metadata has one of these as `run_id`, in every thread.

        The async form of `delete_for_runs`.
        """
        await self._off_loop(self.delete_for_runs, run_ids)

    async def aapply_retention(
        self,
        policy: Retention,
        *,
        dry_run: bool = False,
        stop: Stop | None = None,
        graphs: Iterable[str] | Callable[[ThreadInfo], bool] | None = None,
    ) -> RetentionReport:
        """Remove what `policy` does not keep. The async form of `apply_retention`."""
        apply = partial(self.apply_retention, policy, dry_run=dry_run, graphs=graphs)
        return await self._stoppable(apply, stop)

    async def areencrypt(
        self, *, stop: Stop | None = None, plain_items: bool = True
    ) -> ReencryptionReport:
        """Bring all that is stored under the newest key of this saver's `Encryption`.

        The async form of `reencrypt`.
        """
        return await self._stoppable(partial(self.reencrypt, plain_items=plain_items), stop)

    async def _stoppable(self, method: Callable[..., T], stop: Stop | None) -> T:
        """Cancelling the caller stops the pass too."""
        import asyncio

        left = threading.Event()
        try:
            return await asyncio.to_thread(
                method, stop=lambda: left.is_set() or (stop is not None and stop())
            )
        finally:
            left.set()

    def close(self) -> None:
        """Closes the saver's connections. Leaving its `with` block does the same."""
        self._log.tables.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._off_loop(self.close)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self


def _new_progress(*_: object) -> Progress:
    from perdure._storage.retention import Progress

    return Progress()


def _ids(name: str, given: Iterable[Any]) -> list[str]:
    if isinstance(given, str | bytes):  # each of its characters would name a thread to remove
        raise TypeError(f"{name} must be a list of ids. Write [{given!r:.100}].")
    return [str(id) for id in given]
