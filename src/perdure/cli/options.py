"""The arguments that commands share, and the database that `--db` names."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

from perdure._model.errors import StorageError
from perdure._model.records import ThreadInfo
from perdure._storage.log import RowLog
from perdure._storage.savers import Saver, connect
from perdure.cli.exits import UsageError

DEFAULT_DB = os.path.join(".perdure", "perdure.db")

Target = Annotated[
    str,
    typer.Argument(
        metavar="TARGET",
        help="file.py:name or module:name, of a builder, a compiled graph or an entrypoint.",
    ),
]
ThreadId = Annotated[str, typer.Argument(metavar="ID", help="The thread's id.")]
Db = Annotated[
    str | None,
    typer.Option("--db", metavar="PATH|URL", envvar="PERDURE_DB", help=f"By default {DEFAULT_DB}."),
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON document.")]
Limit = Annotated[int | None, typer.Option(min=1, metavar="N", help="List only the newest N.")]


def open_saver(db: str | None, create: bool) -> Saver:
    try:
        return connect(DEFAULT_DB if db is None else db, create=create)
    except (StorageError, ValueError, ImportError) as error:
        raise UsageError(str(error)) from None


@contextmanager
def reading(db: str | None) -> Iterator[RowLog]:
    """The log of a database that must exist."""
    with open_saver(db, create=False) as saver:
        yield saver._log


def known_thread(log: RowLog, thread_id: str) -> ThreadInfo:
    if (info := log.thread(thread_id)) is None:
        raise UsageError(
            f"There is no thread {thread_id!r} in {log.tables.where}. "
            "`perdure threads` lists those that there are."
        )
    return info
