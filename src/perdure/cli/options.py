"""The arguments that commands share, and the database that `--db` names."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated, Any

import typer

from perdure._model.errors import StorageError
from perdure._model.records import ThreadInfo
from perdure._project.errors import UsageError
from perdure._storage.encryption import Encryption, check_latest_thread
from perdure._storage.keys import VARIABLE
from perdure._storage.log import RowLog
from perdure._storage.savers import Saver, connect
from perdure._threads.service import Threads
from perdure.cli.reports import as_wrong_usage
from perdure.cli.terminal import stderr

_SQLITE = b"SQLite format 3\0"
DEFAULT_DB = os.path.join(".perdure", "perdure.db")
_SERVER = re.compile(
    r"(?i)\s*(?:postgres[\w+]*:|(?:host|hostaddr|port|dbname|user|password|service)\s*="
    r"|[^/\\@:]+:[^/\\@]*@)"
)


def option(flag: str, metavar: str | None, help: str, **more: Any) -> Any:
    return typer.Option(flag, metavar=metavar, help=help, **more)


Target = Annotated[
    str,
    typer.Argument(
        metavar="TARGET",
        help="file.py:name or module:name, of a graph or its factory; or a name in langgraph.json.",
    ),
]
Targets = Annotated[
    list[str] | None,
    typer.Argument(metavar="TARGET...", help="file.py:name or module:name, of each graph."),
]
ThreadId = Annotated[str, typer.Argument(metavar="ID", help="The thread's id.")]
Db = Annotated[
    str | None,
    typer.Option("--db", metavar="PATH|URL", envvar="PERDURE_DB", help=f"By default {DEFAULT_DB}."),
]
Record = Annotated[
    bool,
    typer.Option("--record", help="Store the calls of models, tools and effects, for replays."),
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON document.")]
Limit = Annotated[
    int | None, typer.Option(min=1, max=10**9, metavar="N", help="List only the newest N.")
]


def encryption() -> Encryption | None:
    """Keys come from the environment alone, since other users can see a command line."""
    with as_wrong_usage(ValueError, ImportError):
        return Encryption.from_env() if VARIABLE in os.environ else None


def check_address(option: str, given: str | None) -> None:
    """Taken for a path, a server's address would make a file whose name holds the password."""
    if given and "://" not in given and _SERVER.match(given):
        raise UsageError(
            f"{option} looks like the address of a server, but is no URL. Write "
            "postgresql://user:password@host:port/database, or begin a file's path with ./"
        )


def open_saver(db: str | None, create: bool) -> Saver:
    check_address("--db", db)
    with as_wrong_usage(StorageError, ValueError, ImportError):
        saver = connect(DEFAULT_DB if db is None else db, create=create, serde=encryption())
        if create:
            check_latest_thread(saver._log)
        return saver


def compare_savers(graphs: Iterable[Any], db: str | None, must_agree: bool = False) -> None:
    """Without --db, a command may wait for ever at a database that the graphs never write to."""
    owns = (graph.checkpointer for graph in graphs if isinstance(graph.checkpointer, Saver))
    for where in sorted({own._log.tables.where for own in owns if own._log.tables.blocks}):
        if db is None and os.path.realpath(where) != os.path.realpath(DEFAULT_DB):
            said = f"target's own saver is on {where}, but"
            if must_agree:
                raise UsageError(f"A {said} the default is {DEFAULT_DB}. Choose with --db.")
            stderr().warning(f"a {said} this uses {DEFAULT_DB}. Choose with --db.")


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


@contextmanager
def threads_with(db: str | None, *thread_ids: str) -> Iterator[Threads]:
    """Those of a database that must have these."""
    with open_saver(db, create=False) as saver:
        for thread_id in thread_ids:
            known_thread(saver._log, thread_id)
        yield Threads(saver)


def is_sqlite(path: Path) -> bool:
    # Not while this process has it open: closing any descriptor drops SQLite's locks on it.
    with suppress(OSError, ValueError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(len(_SQLITE)) == _SQLITE
    return False
