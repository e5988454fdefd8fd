"""The database or the exported file that a replay reads."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from perdure._model.errors import unknown_thread
from perdure._storage import copies
from perdure._storage.log import RowLog
from perdure._storage.memory import MemoryTables
from perdure._storage.savers import connect
from perdure.compat.importer import archive


@contextmanager
def opened(source: Any) -> Iterator[RowLog]:
    if isinstance(log := getattr(source, "_log", None), RowLog):
        yield log
    elif isinstance(source, Mapping):
        yield _of_export(lambda: source, "This dict")
    elif not isinstance(source, str | os.PathLike):
        raise TypeError(
            "A replay reads one of Perdure's savers, the path or URL of a database, or a file from "
            f"`perdure export`, and not {source!r:.100}."
        )
    elif os.fspath(source).lower().endswith(".json"):
        yield of_file(Path(source))
    else:
        with connect(source, create=False) as saver:
            yield saver._log


def of_file(path: Path) -> RowLog:
    return _of_export(lambda: json.loads(path.read_bytes()), str(path))


def _of_export(read: Callable[[], Any], where: str) -> RowLog:
    try:
        copy = archive.copy_from(read(), None)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{where} cannot be replayed: {error}.") from None
    copies.write(log := RowLog(MemoryTables()), copy)
    return log


def copy_of(log: RowLog, thread_id: str | None) -> copies.Copy:
    """Without an id, that of the only thread."""
    if thread_id is None:
        if len(ids := log.tables.thread_ids()) != 1:
            raise ValueError(f"{log.tables.where} has {len(ids):,} threads. Give a thread_id.")
        thread_id = ids[0]
    if (copy := copies.read(log, str(thread_id))) is None:
        raise unknown_thread(str(thread_id))
    return copy
