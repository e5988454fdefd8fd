"""`perdure copy`: a whole database, from a file to Postgres."""

from __future__ import annotations

from typing import Annotated

import typer

from perdure._model.errors import StorageError
from perdure._project.errors import UsageError
from perdure._storage.savers import PostgresSaver, SqliteSaver, connect, is_postgres
from perdure._storage.sqlite import fence
from perdure.cli import options
from perdure.cli.reports import as_wrong_usage, counted
from perdure.cli.terminal import stdout

_COUNTED = {
    "thread": "perdure_threads",
    "signal": "perdure_signals",
    "item": "perdure_items",
    "assistant": "perdure_assistants",
    "run": "perdure_runs",
    "cron": "perdure_crons",
}


def copy(
    file: Annotated[str, typer.Argument(metavar="PATH", help="A Perdure database on SQLite.")],
    db: Annotated[
        str, typer.Option("--db", metavar="URL", envvar="PERDURE_DB", help="An empty Postgres.")
    ] = "",
    undo: Annotated[
        bool, typer.Option("--undo", help="Give the copy up, and let the file be written again.")
    ] = False,
    json: options.Json = False,
) -> None:
    """Copy a whole database from a file to Postgres. The file is read-only afterwards."""
    options.check_address("PATH", file)
    options.check_address("--db", db)
    if is_postgres(file) or not (undo or is_postgres(db)):
        raise UsageError(
            "This copies a file to Postgres: perdure copy app.db --db postgresql://host/database. "
            "Between others, move single threads with `perdure export`."
        )
    with as_wrong_usage(StorageError, ValueError):
        source = connect(file, create=False)
    if undo:
        _undo(file, source, json)
        return
    with source, options.open_saver(db, create=True) as target:
        from perdure._storage.relocation import CannotCopy, copy_file

        try:
            rows = copy_file(source, target)
        except CannotCopy as error:
            raise UsageError(f"{error} Nothing was copied.") from None
    if json:
        stdout().json({f"{noun}s": rows[table] for noun, table in _COUNTED.items()})
        return
    some = ", ".join(counted(rows[table], noun) for noun, table in _COUNTED.items() if rows[table])
    stdout().say(f"Copied {some or 'an empty database'}.")
    stdout().say(f"{file} is now read-only, so that no thread goes on twice.")


def _undo(file: str, source: SqliteSaver | PostgresSaver, json: bool) -> None:
    with source:
        was_fenced = fence.take_down(source._database)
    if json:
        stdout().json({"undone": was_fenced})
    elif was_fenced:
        stdout().say(f"{file} can be written again. Run nothing more on its copy.")
    else:
        stdout().say(f"{file} has not been copied, so nothing was changed.")
