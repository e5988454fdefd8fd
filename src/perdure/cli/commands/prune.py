"""`perdure prune`: deletes old checkpoints and idle threads."""

from __future__ import annotations

import re
from dataclasses import asdict
from enum import StrEnum
from typing import Annotated, Any

import typer

from perdure._project.errors import UsageError
from perdure._storage.retention import Retention, RetentionReport
from perdure._threads.data import to_data
from perdure.cli import options
from perdure.cli.reports import counted, name_failures
from perdure.cli.terminal import stdout

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}


class Spared(StrEnum):
    paused = "paused"
    sleeping = "sleeping"
    crashed = "crashed"
    running = "running"


KeepLast = Annotated[
    int | None, typer.Option(min=1, metavar="N", help="Keep each thread's last N checkpoints.")
]
MaxAge = Annotated[
    str | None,
    typer.Option(metavar="AGE", help="Delete threads idle for longer, such as 12h or 30d."),
]
Include = Annotated[
    list[Spared] | None, typer.Option(help="Prune these threads too. May be repeated.")
]


def prune(
    keep_last: KeepLast = None,
    max_age: MaxAge = None,
    include: Include = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Count, and delete nothing.")] = False,
    db: options.Db = None,
    json: options.Json = False,
) -> None:
    """Delete old checkpoints and idle threads."""
    wanted = policy(keep_last, max_age, include)
    with options.open_saver(db, create=False) as saver:
        report = saver.apply_retention(wanted, dry_run=dry_run)
    if json:
        stdout().json(to_data({**asdict(report), "dry_run": dry_run}))
    else:
        stdout().lines([line] for line in _pruned(report, dry_run))
    name_failures({f"thread {name!r}": why for name, why in report.unreadable.items()})


def policy(keep_last: int | None, max_age: str | None, include: list[Spared] | None) -> Retention:
    if keep_last is None and max_age is None:
        raise UsageError("Say what to keep, with --keep-last N, --max-age AGE or both.")
    kinds: Any = [kind.value for kind in include or ()]
    return Retention(keep_last, None if max_age is None else seconds_in(max_age), include=kinds)


def seconds_in(age: str) -> float:
    found = re.fullmatch(r"([0-9]{1,12}(?:\.[0-9]+)?) ?([smhdw])", age.strip())
    if found is None:
        raise UsageError(
            f"{age!r:.60} is no age. Write a number and one of s, m (minutes), h, d or w, "
            "as in 30d."
        )
    return float(found[1]) * _SECONDS[found[2]]


def _pruned(report: RetentionReport, dry_run: bool) -> list[str]:
    delete, trim = ("Would delete", "trim") if dry_run else ("Deleted", "trimmed")
    lines = [
        f"{delete} {counted(report.threads_deleted, 'thread')} and {trim} "
        f"{report.threads_trimmed:,}: {counted(report.checkpoints_deleted, 'checkpoint')}, "
        f"{counted(report.bytes_deleted, 'byte')}."
    ]
    if report.threads_spared:
        spared = counted(report.threads_spared, "thread")
        lines.append(
            f"Spared {spared}: paused, sleeping, crashed, running or queued. See --include."
        )
    if report.threads_busy:
        lines.append(f"Left {counted(report.threads_busy, 'thread')} in use for the next pass.")
    return lines
