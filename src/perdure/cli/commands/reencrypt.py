"""`perdure reencrypt`: brings all that is stored under the newest key."""

from __future__ import annotations

from dataclasses import asdict

from perdure._threads.data import to_data
from perdure.cli import options
from perdure.cli.reports import as_wrong_usage, counted, name_failures
from perdure.cli.terminal import stdout


def reencrypt(db: options.Db = None, json: options.Json = False) -> None:
    """Encrypt all stored threads with the first key in PERDURE_ENCRYPTION_KEY."""
    with options.open_saver(db, create=False) as saver, as_wrong_usage(ValueError):
        report = saver.reencrypt()
    if json:
        stdout().json(to_data(asdict(report)))
    else:
        stdout().say(f"Encrypted {counted(report.records, 'record')} with the newest key.")
    threads = {f"thread {name!r}": why for name, why in report.left.items()}
    items = {f"store item {name!r}": why for name, why in report.items_left.items()}
    name_failures(report.server_left | threads | items)
