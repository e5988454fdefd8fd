"""`perdure fork`, `delete` and `reencrypt`: changes that need none of the graph's code."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict
from typing import Annotated
from uuid import uuid4

import typer

from perdure._model.config import thread_id_of
from perdure._model.constants import CONF
from perdure._project.errors import UsageError
from perdure._storage import copies
from perdure._storage.log import RowLog
from perdure._storage.tables import busy
from perdure._threads import inspection
from perdure._threads.data import to_data
from perdure.cli import options
from perdure.cli.commands.diff import checkpoint_named
from perdure.cli.exits import FAILED
from perdure.cli.terminal import stderr, stdout


def fork(
    thread_id: options.ThreadId,
    new_id: Annotated[
        str | None, typer.Argument(metavar="[NEW_ID]", help="By default a random one.")
    ] = None,
    at: Annotated[
        str | None, typer.Option(metavar="CHECKPOINT", help="End at this checkpoint id or step.")
    ] = None,
    db: options.Db = None,
    json: options.Json = False,
) -> None:
    """Copy a thread, or its history up to a checkpoint, and print the copy's id."""
    if new_id == "":  # most likely a shell variable that is not set
        raise UsageError("NEW_ID is empty. Give an id, or omit it for a random one.")
    with options.reading(db) as log:
        options.known_thread(log, thread_id)
        end = None if at is None else checkpoint_named(log, thread_id, at)
        try:
            new_id = thread_id_of({CONF: {"thread_id": uuid4() if new_id is None else new_id}})
            copies.fork(log, thread_id, new_id, end)
        except ValueError as error:
            raise UsageError(str(error)) from None
        status = inspection.status_of(options.known_thread(log, new_id))
    if json:
        stdout().json(to_data({"thread_id": new_id, "status": status}))
    else:
        stdout().say(new_id)


def delete(
    thread_ids: Annotated[list[str], typer.Argument(metavar="ID...", help="The threads' ids.")],
    db: options.Db = None,
    json: options.Json = False,
) -> None:
    """Delete threads for good, with their history, signals, runs and crons."""
    thread_ids = list(dict.fromkeys(thread_ids))
    with options.reading(db) as log:
        for thread_id in thread_ids:  # so that a slip in one id deletes nothing
            if _is_running(log, thread_id):
                raise busy(thread_id)
        for thread_id in thread_ids:
            log.delete(thread_id)
            if not json:
                stdout().say(f"Deleted thread {thread_id}.")
    if json:
        stdout().json(to_data({"deleted": thread_ids}))


def _is_running(log: RowLog, thread_id: str) -> bool:
    if (served := log.tables.served) and served.knows(thread_id):
        if served.is_running(thread_id):
            return True
        if log.thread(thread_id) is None:  # it is yet to run
            return False
    return options.known_thread(log, thread_id).status == "running"


def reencrypt(db: options.Db = None, json: options.Json = False) -> None:
    """Encrypt all stored threads with the first key in PERDURE_ENCRYPTION_KEY."""
    with options.open_saver(db, create=False) as saver:
        try:
            report = saver.reencrypt()
        except ValueError as error:
            raise UsageError(str(error)) from None
    if json:
        stdout().json(to_data(asdict(report)))
    else:
        stdout().say(f"Encrypted {counted(report.records, 'record')} with the newest key.")
    threads = {f"thread {name!r}": why for name, why in report.left.items()}
    items = {f"store item {name!r}": why for name, why in report.items_left.items()}
    name_failures(report.server_left | threads | items)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def name_failures(failures: Mapping[str, str]) -> None:
    """Ends the command with exit code 1 if there are any."""
    for name, why in failures.items():
        stderr().error(f"{name}: {why.rstrip('.')}.")
    if failures:
        raise typer.Exit(FAILED)
