"""The base class of savers, and the shapes that its methods take and return."""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from copy import deepcopy
from typing import Any, Generic, Literal, NamedTuple, NotRequired, Self, TypedDict
from uuid import UUID

from typing_extensions import TypeVar

from perdure._io.driver import CLOCK
from perdure._model import ids
from perdure._model.config import stored_metadata
from perdure._model.constants import CONF, INTERRUPT, MISSING
from perdure._model.snapshots import Config
from perdure._storage.interop.serde import (
    JsonPlusSerializer,
    SerializerProtocol,
    maybe_add_typed_methods,
)

V = TypeVar("V", int, float, str, default=int)

ERROR = "__error__"
"""The channel of the pending write that holds a failed task's error."""
SCHEDULED = "__scheduled__"
"""The channel of the pending write in which a saver keeps Perdure's own record of a task."""
RESUME = "__resume__"
"""The channel of the pending write that holds the answers to interrupts."""
WRITES_IDX_MAP = {ERROR: -1, SCHEDULED: -2, INTERRUPT: -3, RESUME: -4}
"""The fixed index of each special channel. A write to one of them replaces the task's earlier
write there, while a saver keeps any other write once."""
LATEST_VERSION = 4
"""The `v` of the checkpoints that a saver is given."""

ChannelVersions = dict[str, Any]
"""Each channel's version by its name. A version grows when the channel's value changes."""
PendingWrite = tuple[str, str, Any]
"""A write of a step that is still open: the id of its task, its channel and its value."""


class CheckpointMetadata(TypedDict, total=False):
    """What made a checkpoint: its source, its step and its run."""

    source: Literal["input", "loop", "update", "fork"]
    step: int
    parents: dict[str, str]
    run_id: str


class Checkpoint(TypedDict):
    """A thread's state between two steps, in the form that LangGraph's savers use."""

    v: int
    id: str
    ts: str
    channel_values: dict[str, Any]
    channel_versions: ChannelVersions
    versions_seen: dict[str, ChannelVersions]
    updated_channels: NotRequired[list[str] | None]


class DeltaChannelHistory(TypedDict):
    """For savers written against LangGraph. Perdure never asks for one."""

    writes: list[PendingWrite]
    seed: NotRequired[Any]


class CheckpointTuple(NamedTuple):
    """A checkpoint with its config, its metadata, its parent and its tasks' writes."""

    config: dict[str, Any]
    checkpoint: Checkpoint
    metadata: Any
    parent_config: dict[str, Any] | None = None
    pending_writes: list[PendingWrite] | None = None


_newest_ticks = 0


def uuid6(node: int | None = None, clock_seq: int | None = None) -> UUID:
    """An id that sorts after all that this process has made before."""
    global _newest_ticks
    clock = CLOCK.get()
    _newest_ticks = ticks = max(ids.ticks_at(clock.time_ns()), _newest_ticks + 1)
    node = int(clock.random() * 2**48) if node is None else node % 2**48
    return UUID(ids.checkpoint_id(ticks, ids.id_tail((clock_seq or 0) % 2**14 << 48 | node)))


def create_checkpoint(
    checkpoint: Checkpoint, channels: Mapping[str, Any] | None, step: int, *, id: str | None = None
) -> Checkpoint:
    """A successor of `checkpoint`, with the values of `channels` if they are given."""
    fresh, successor = empty_checkpoint(), copy_checkpoint(checkpoint)
    if channels is not None:
        stored = {key: channel.checkpoint() for key, channel in channels.items()}
        successor["channel_values"] = {k: v for k, v in stored.items() if v is not MISSING}
    return {**successor, "id": id or fresh["id"], "ts": fresh["ts"]}


def empty_checkpoint() -> Checkpoint:
    """Returns a checkpoint with a new id and no values."""
    id = str(uuid6())
    return Checkpoint(
        v=LATEST_VERSION,
        id=id,
        ts=ids.created_at(id),
        channel_values={},
        channel_versions={},
        versions_seen={},
        updated_channels=None,
    )


def copy_checkpoint(checkpoint: Checkpoint) -> Checkpoint:
    """Returns a copy of a checkpoint that shares the channels' values with it."""
    return {
        **checkpoint,
        "channel_values": dict(checkpoint["channel_values"]),
        "channel_versions": dict(checkpoint["channel_versions"]),
        "versions_seen": deepcopy(checkpoint["versions_seen"]),
    }


def get_checkpoint_id(config: Config) -> str | None:
    """Returns the id of the checkpoint that a config names, or None."""
    return config[CONF].get("checkpoint_id")  # type: ignore[no-any-return]


def get_checkpoint_metadata(config: Config, metadata: Mapping[str, Any]) -> dict[str, Any]:
    """`metadata`, with the entries of the config that are stored beside it."""
    return {**stored_metadata({CONF: {}, **config}), **metadata}


def get_serializable_checkpoint_metadata(
    config: Config, metadata: Mapping[str, Any]
) -> dict[str, Any]:
    """Returns the result of `get_checkpoint_metadata` without `writes`."""
    return {k: v for k, v in get_checkpoint_metadata(config, metadata).items() if k != "writes"}


def writes_sort_key(task_path: str, task_id: str = "", idx: int = 0) -> tuple[str, str, int]:
    """The order in which a saver returns pending writes."""
    return task_path, task_id, idx


class BaseCheckpointSaver(Generic[V]):
    """Subclass this to keep threads elsewhere: implement `get_tuple`, `list`, `put` and
    `put_writes`, or their async twins. Such a saver stores whole states, and fences nothing."""

    serde: SerializerProtocol = JsonPlusSerializer()

    def __init__(self, *, serde: SerializerProtocol | None = None) -> None:
        if serde is not None:
            self.serde = maybe_add_typed_methods(serde)

    @property
    def config_specs(self) -> Sequence[Any]:
        """The config fields that the saver declares to LangChain: none by default."""
        return []

    def _missing(self, method: str) -> NotImplementedError:
        return NotImplementedError(f"{type(self).__name__} does not implement {method}().")

    def get(self, config: Config) -> Checkpoint | None:
        """Returns the checkpoint of `get_tuple` alone, or None if there is none."""
        found = self.get_tuple(config)
        return found.checkpoint if found else None

    async def aget(self, config: Config) -> Checkpoint | None:
        """Returns the checkpoint of `get_tuple` alone, or None if there is none.

        The async form of `get`.
        """
        found = await self.aget_tuple(config)
        return found.checkpoint if found else None

    def get_tuple(self, config: Config) -> CheckpointTuple | None:
        """Returns the checkpoint that `config` names, or its thread's newest, or None."""
        raise self._missing("get_tuple")

    async def aget_tuple(self, config: Config) -> CheckpointTuple | None:
        """Returns the checkpoint that `config` names, or its thread's newest, or None.

        The async form of `get_tuple`.
        """
        raise self._missing("aget_tuple")

    def list(
        self,
        config: Config | None,
        *,
        filter: Mapping[str, Any] | None = None,
        before: Config | None = None,
        limit: int | None = None,
    ) -> Iterator[CheckpointTuple]:
        """Yields checkpoints, newest first. `filter` is matched against their metadata."""
        raise self._missing("list")

    def alist(
        self,
        config: Config | None,
        *,
        filter: Mapping[str, Any] | None = None,
        before: Config | None = None,
        limit: int | None = None,
    ) -> AsyncIterator[CheckpointTuple]:
        """Yields checkpoints, newest first. The async form of `list`."""
        raise self._missing("alist")

    def put(
        self, config: Config, checkpoint: Checkpoint, metadata: Any, new_versions: ChannelVersions
    ) -> dict[str, Any]:
        """Stores a checkpoint as the child of the one in `config`, and returns its config."""
        raise self._missing("put")

    async def aput(
        self, config: Config, checkpoint: Checkpoint, metadata: Any, new_versions: ChannelVersions
    ) -> dict[str, Any]:
        """Stores a checkpoint as the child of the one in `config`, and returns its config.

        The async form of `put`.
        """
        raise self._missing("aput")

    def put_writes(
        self, config: Config, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str = ""
    ) -> None:
        """Stores one task's writes with the checkpoint that `config` names."""
        raise self._missing("put_writes")

    async def aput_writes(
        self, config: Config, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str = ""
    ) -> None:
        """Stores one task's writes with the checkpoint that `config` names.

        The async form of `put_writes`.
        """
        raise self._missing("aput_writes")

    def delete_thread(self, thread_id: str) -> None:
        """Deletes a thread's checkpoints and writes."""
        raise self._missing("delete_thread")

    async def adelete_thread(self, thread_id: str) -> None:
        """Deletes a thread's checkpoints and writes. The async form of `delete_thread`."""
        raise self._missing("adelete_thread")

    def delete_for_runs(self, run_ids: Sequence[str]) -> None:
        """Deletes the checkpoints and writes that these runs made."""
        raise self._missing("delete_for_runs")

    async def adelete_for_runs(self, run_ids: Sequence[str]) -> None:
        """Deletes the checkpoints and writes that these runs made.

        The async form of `delete_for_runs`.
        """
        raise self._missing("adelete_for_runs")

    def copy_thread(self, source_thread_id: str, target_thread_id: str) -> None:
        """Copies a thread's checkpoints and writes to another thread id."""
        raise self._missing("copy_thread")

    async def acopy_thread(self, source_thread_id: str, target_thread_id: str) -> None:
        """Copies a thread's checkpoints and writes to another thread id.

        The async form of `copy_thread`.
        """
        raise self._missing("acopy_thread")

    def prune(self, thread_ids: Sequence[str], *, strategy: str = "keep_latest") -> None:
        """Drops the history of these threads, as `strategy` says."""
        raise self._missing("prune")

    async def aprune(self, thread_ids: Sequence[str], *, strategy: str = "keep_latest") -> None:
        """Drops the history of these threads, as `strategy` says. The async form of `prune`."""
        raise self._missing("aprune")

    def with_allowlist(self, extra_allowlist: Any) -> Self:
        """Reading imports nothing, so there is nothing to allow."""
        return self

    def get_next_version(self, current: Any, channel: None) -> Any:
        """Returns the version of a channel that follows `current`."""
        return 1 if current is None else current + 1
