"""`perdure import`: threads from an export, or from LangGraph's databases."""

from __future__ import annotations

import os
import warnings
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from perdure._model.errors import StorageError
from perdure._project.errors import UsageError
from perdure._threads.data import to_data
from perdure.cli import json_input, options, terminal
from perdure.cli.reports import as_wrong_usage, counted, counting, name_failures
from perdure.cli.terminal import stdout

if TYPE_CHECKING:
    from perdure.compat.importer import ImportReport


def import_(
    source: Annotated[
        str,
        typer.Option(
            "--from",
            metavar="PATH|URL",
            envvar="PERDURE_IMPORT_FROM",
            help="A LangGraph database, a file from `perdure export`, or - for standard input.",
        ),
    ],
    graphs: Annotated[
        list[str] | None,
        typer.Argument(metavar="[TARGET...]", help="The graphs that wrote the threads."),
    ] = None,
    thread: Annotated[
        list[str] | None, typer.Option(metavar="ID", help="Only this thread. May be repeated.")
    ] = None,
    decrypt: Annotated[
        bool, typer.Option("--decrypt", help="Store encrypted threads in clear, if no key is set.")
    ] = False,
    db: options.Db = None,
    json: options.Json = False,
) -> None:
    """Copy threads and store items from a LangGraph database, or a thread from an export."""
    options.check_address("--from", source)
    screen = terminal.private_stdout() if graphs else stdout()
    if "://" in source or options.is_sqlite(Path(os.path.expanduser(source))):
        report = _from_database(source, graphs or [], thread, db, decrypt)
    elif thread:
        raise UsageError(f"--thread picks threads from a database, and {source} is none.")
    else:
        report = _from_file(source, db)
    if json:
        screen.json(to_data(asdict(report)))
    else:
        screen.lines([line] for line in _summary(report))
    failures = {f"thread {name!r}": why for name, why in report.failed.items()}
    name_failures(failures | {f"item {name!r}": why for name, why in report.failed_items.items()})


def _from_database(
    source: str, names: list[str], only: list[str] | None, db: str | None, decrypt: bool
) -> ImportReport:
    from perdure.cli.graphs import for_reading
    from perdure.compat.importer import sources, transfer

    with ExitStack() as stack:
        # First, so that a wrong source creates no database.
        with as_wrong_usage(StorageError, ValueError, ImportError):
            opened = stack.enter_context(sources.opened(source))
        graphs = [for_reading(name) for name in names]
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*holds LangGraph's checkpoints")
            saver = stack.enter_context(options.open_saver(db, create=True))
        moving = transfer.Transfer(opened, saver, graphs, decrypt=decrypt)
        return moving.run(only or None, stack.enter_context(counting("thread")))


def _from_file(source: str, db: str | None) -> ImportReport:
    from perdure.compat.importer import archive, transfer

    try:
        document = json_input.read("--from", source if source == "-" else f"@{source}")
    except UsageError as error:
        hint = "Give a LangGraph database, or a file that `perdure export` wrote."
        raise UsageError(f"{str(error).replace('--from @', '--from ', 1)} {hint}") from None
    try:
        copy = archive.copy_from(document, options.encryption())
    except ValueError as error:
        raise UsageError(f"Cannot import {source}: {error}. Nothing was changed.") from None
    with options.open_saver(db, create=True) as saver:
        return transfer.store_copy(copy, saver)


def _summary(report: ImportReport) -> list[str]:
    counts = {
        "updated": report.updated,
        "unchanged": report.unchanged,
        "kept": len(report.kept),
        "failed": len(report.failed) + len(report.failed_items),
    }
    others = "".join(f", {number:,} {word}" for word, number in counts.items() if number)
    return [
        f"Imported {counted(report.imported, 'thread')} and "
        f"{counted(report.items, 'store item')}{others}.",
        *(f"Kept thread {name} as it is, since it has gone on here." for name in report.kept),
    ]
