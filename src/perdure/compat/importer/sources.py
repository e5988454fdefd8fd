"""LangGraph's tables in SQLite and Postgres, opened so that nothing can be written."""

from __future__ import annotations

import json
import os
import re
import sqlite3
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from perdure._model.constants import TASKS
from perdure._model.errors import NotADatabaseError, StorageError
from perdure._model.extras import install_command
from perdure._storage import savers

Decode = Callable[[tuple[str, bytes]], Any]

FORMATS = (3, 4)  # LangGraph's numbers for the layout of a checkpoint


class Unconvertible(Exception):
    """Says why one thread cannot be imported."""


class Write(NamedTuple):
    task: str
    path: str  # empty in a database from before LangGraph stored it
    channel: str
    value: Any


class Found(NamedTuple):
    """One of LangGraph's checkpoints."""

    ns: str
    id: str
    parent: str | None
    whole: dict[str, Any]
    metadata: dict[str, Any]
    writes: list[Write]

    @property
    def channels(self) -> dict[str, Any]:
        return self.whole["channel_values"]  # type: ignore[no-any-return]


_ONE = "WHERE thread_id = ? AND checkpoint_ns = ? AND checkpoint_id = ?"


class Source(ABC):
    where: str
    is_postgres = False
    _writes, _value, _begin = "writes", "value", "BEGIN"

    def _look(self) -> None:
        self._has_paths = "task_path" in self.columns(self._writes)
        self.has_threads = {"checkpoint_id", "checkpoint_ns"} <= self.columns("checkpoints")
        self.has_items = {"prefix", "key", "value"} <= self.columns("store")
        if self.columns("checkpoints") and not (self.has_threads and self.columns(self._writes)):
            raise NotADatabaseError(
                f"The table `checkpoints` of {self.where} is not that of LangGraph's SqliteSaver "
                "or PostgresSaver. A shallow saver's cannot be imported."
            )
        if not self.has_threads and not self.has_items:
            is_ours = self.columns("perdure_meta")
            advice = (
                "It is Perdure's: see `perdure copy` and `export`" if is_ours else "Check --from"
            )
            raise NotADatabaseError(
                f"{self.where} holds neither LangGraph's checkpoints nor its store. {advice}."
            )

    def thread_ids(self) -> list[str]:
        sql = "SELECT DISTINCT thread_id FROM checkpoints ORDER BY thread_id"
        return [id for (id,) in self.query(sql)] if self.has_threads else []

    def places(self, thread_id: str) -> list[tuple[str, str]]:
        """The (namespace, id) of each checkpoint, oldest first."""
        sql = "SELECT checkpoint_id, checkpoint_ns FROM checkpoints WHERE thread_id = ?"
        return [(ns, id) for id, ns in sorted(self.query(sql, [thread_id]))]

    def last_writes(self, thread_id: str, places: Sequence[tuple[str, str]]) -> list[Any]:
        """The raw writes of each namespace's newest checkpoint, which change as tasks end."""
        return [self._raw_writes(thread_id, ns, id) for ns, id in dict(places).items()]

    def load(self, thread_id: str, ns: str, id: str, decode: Decode) -> Found:
        parent, whole, metadata = self._checkpoint(thread_id, ns, id, decode)
        if whole.get("v") not in FORMATS:
            raise Unconvertible(
                f"checkpoint {id} has LangGraph's format {whole.get('v')}, and only formats "
                "3 and 4 can be imported"
            )
        if whole["v"] == 3:  # Sends had no channel yet, and Postgres kept them only as writes
            sent = self._raw_writes(thread_id, ns, parent) if self.is_postgres and parent else ()
            sends = [decode(row[4:]) for row in sent if row[3] == TASKS]
            whole["channel_values"][TASKS] = whole.get("pending_sends") or sends
        writes = [
            Write(task, path, channel, decode((kind, content or b"")))
            for path, task, _, channel, kind, content in self._raw_writes(thread_id, ns, id)
        ]
        return Found(ns, id, parent, whole, metadata or {}, writes)

    def _raw_writes(self, *place: str) -> list[Any]:
        path = "task_path" if self._has_paths else "''"
        sql = f"SELECT {path}, task_id, idx, channel, type, {self._value} FROM {self._writes}"
        return sorted(self.query(f"{sql} {_ONE}", place), key=lambda row: row[:3])

    @contextmanager
    def snapshot(self) -> Iterator[None]:
        """What is read meanwhile is of one moment, even if LangGraph is still writing."""
        self.query(self._begin)
        try:
            yield
        finally:
            with suppress(StorageError):
                self.query("ROLLBACK")

    @abstractmethod
    def _checkpoint(self, thread_id: str, ns: str, id: str, decode: Decode) -> tuple[Any, ...]:
        """Its parent's id, its content and its metadata."""

    @abstractmethod
    def query(self, sql: str, arguments: Sequence[Any] = ()) -> list[Any]: ...

    @abstractmethod
    def columns(self, table: str) -> set[str]: ...

    @abstractmethod
    def close(self) -> None: ...


class _Sqlite(Source):
    def __init__(self, path: str) -> None:
        self.where, file = path, Path(path).resolve()
        if not file.is_file():
            raise NotADatabaseError(f"There is no file {path}. Check --from.")
        # SQLite cannot make its index of the write-ahead log in a folder that is read-only.
        frozen = not os.access(file.parent, os.W_OK) and not os.path.exists(f"{file}-wal")
        uri = f"{file.as_uri()}?mode=ro{'&immutable=1' if frozen else ''}"
        try:
            self._connection = sqlite3.connect(uri, timeout=30, isolation_level=None, uri=True)
        except sqlite3.Error as error:
            raise StorageError(f"Cannot read {path}: {error}.") from None

    def query(self, sql: str, arguments: Sequence[Any] = ()) -> list[Any]:
        try:
            return self._connection.execute(sql, arguments).fetchall()
        except sqlite3.Error as error:
            raise StorageError(f"Cannot read {self.where}: {error}.") from None

    def columns(self, table: str) -> set[str]:
        return {name for (name,) in self.query("SELECT name FROM pragma_table_info(?)", [table])}

    def _checkpoint(self, thread_id: str, ns: str, id: str, decode: Decode) -> tuple[Any, ...]:
        sql = f"SELECT parent_checkpoint_id, type, checkpoint, metadata FROM checkpoints {_ONE}"
        [(parent, kind, content, metadata)] = self.query(sql, (thread_id, ns, id))
        return parent, decode((kind, content)), metadata and json.loads(metadata)

    def close(self) -> None:
        self._connection.close()


_BLOBS = (
    "SELECT b.channel, b.type, b.blob FROM unnest(?::text[], ?::text[]) AS v (channel, version) "
    "JOIN checkpoint_blobs b USING (channel, version) WHERE thread_id = ? AND checkpoint_ns = ?"
)


class _Postgres(Source):
    is_postgres = True
    _writes, _value = "checkpoint_writes", "blob"
    _begin = "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY"

    def __init__(self, url: str) -> None:
        try:
            import psycopg

            from perdure._storage.postgres import address
        except ImportError:
            raise ImportError(f"Postgres needs: {install_command('postgres')}") from None
        known, self._errors = address.Source(url).known, psycopg.Error
        self.where = repr(known)
        self._prefix = f"{address.quoted(known.schema)}." if known.schema else ""
        options = {"connect_timeout": 10, **known.options}
        with self._explaining():  # unprepared, since a pooler may be in between
            self._connection = psycopg.connect(**options, autocommit=True, prepare_threshold=None)

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except self._errors as error:
            raise StorageError(f"Cannot read {self.where}: {str(error).strip()}") from None

    def query(self, sql: str, arguments: Sequence[Any] = ()) -> list[Any]:
        prefix = self._prefix.replace("%", "%%")
        sql = _TABLE.sub(lambda before: before[0] + prefix, sql.replace("?", "%s"))
        with self._explaining():
            cursor = self._connection.execute(sql, arguments, binary=True)
            return cursor.fetchall() if cursor.description else []

    def columns(self, table: str) -> set[str]:
        sql = "SELECT attname::text FROM pg_attribute WHERE attrelid = to_regclass(?)"
        return {name for (name,) in self.query(sql, [self._prefix + table])}

    def _checkpoint(self, thread_id: str, ns: str, id: str, decode: Decode) -> tuple[Any, ...]:
        sql = f"SELECT parent_checkpoint_id, checkpoint, metadata FROM checkpoints {_ONE}"
        [(parent, whole, metadata)] = self.query(sql, (thread_id, ns, id))
        versions, values = whole["channel_versions"], whole.setdefault("channel_values", {})
        wanted = ([*versions], [*map(str, versions.values())], thread_id, ns)
        for channel, kind, content in self.query(_BLOBS, wanted):
            if kind != "empty":
                values[channel] = decode((kind, content or b""))
        return parent, whole, metadata

    def close(self) -> None:
        self._connection.close()


_TABLE = re.compile(r"\b(?:FROM|JOIN) (?=checkpoint|store)")


@contextmanager
def opened(given: str) -> Iterator[Source]:
    """`given` is a file path, `sqlite:///path` or a Postgres URL."""
    source = _Postgres(given) if savers.is_postgres(given) else _Sqlite(savers._path(given))
    try:
        source._look()
        yield source
    finally:
        source.close()
