"""`perdure export`: writes a thread to a file."""

from __future__ import annotations

import json as jsons
import os
import stat
from pathlib import Path
from typing import Annotated
from uuid import uuid4

import typer

from perdure._project.errors import UsageError
from perdure._threads import inspection
from perdure.cli import options
from perdure.cli.reports import as_wrong_usage
from perdure.cli.terminal import stdout


def export(
    thread_id: options.ThreadId,
    output: Annotated[
        str | None, typer.Option("--output", "-o", metavar="FILE", help="Write to this file.")
    ] = None,
    db: options.Db = None,
    json: Annotated[bool, typer.Option("--json", hidden=True)] = True,
) -> None:
    """Write a thread, with its history, as JSON that `perdure import` reads."""
    from perdure.compat.importer import export_thread

    with options.open_saver(db, create=False) as saver:
        info = options.known_thread(saver._log, thread_id)
        shown = inspection.detail(saver._log, info, inspection.newest(saver._log, thread_id))
        if info.status == "new":
            raise UsageError(
                f"Thread {thread_id!r} has not run yet, so there is nothing to export."
            )
        with as_wrong_usage(ValueError):
            document = export_thread(saver, thread_id)
    records = {key: document.pop(key) for key in ("checkpoints", "tasks")}
    document |= {key: shown[key] for key in ("values", "next", "interrupts")} | records
    content = jsons.dumps(document, indent=1, allow_nan=False).encode() + b"\n"
    if output in (None, "-"):
        stdout().raw(content)
    else:
        _save(Path(os.path.expanduser(output or "")), content)


def _save(path: Path, content: bytes) -> None:
    """Whole or not at all, and for its owner's eyes only."""
    try:
        if path.exists() and not path.is_file():  # a pipe or a device cannot be replaced
            path.write_bytes(content)
            return
        if options.is_sqlite(path):
            raise UsageError(f"{path} is a database. Nothing was written; name another file.")
        path = path.resolve()
        part = path.with_name(f".{uuid4().hex}.part")
        try:
            part.touch(stat.S_IRUSR | stat.S_IWUSR)
            part.write_bytes(content)
            part.replace(path)
        finally:
            part.unlink(missing_ok=True)
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}.") from None
