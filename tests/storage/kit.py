"""What the storage tests share."""

import os
import sqlite3
import subprocess
import sys
import textwrap
from contextlib import closing
from pathlib import Path

from perdure._storage.codec.freeze import Freezer
from perdure._storage.codec.thaw import Thawer
from perdure._storage.codec.trees import pack, unpack
from perdure.checkpoint import connect
from tests.support.graphs import THREAD, Slot, chain

ROOT = Path(__file__).parents[2]


def seeded(examples):
    from hypothesis import HealthCheck, settings  # slow, and child processes need none of it

    return settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )


def encoded(value):
    return pack(Freezer({}).freeze(value))


def round_trip(value):
    return Thawer({}).thaw(unpack(encoded(value)))


def store(path, value, schema=Slot):
    with connect(path) as saver:
        chain(schema, write=lambda _: {"value": value}).compile(saver).invoke({}, THREAD)


def load(path, schema=Slot):
    with connect(path) as saver:
        return chain(schema, write=lambda _: None).compile(saver).get_state(THREAD).values["value"]


def sql(path, statement, *arguments):
    with closing(sqlite3.connect(path)) as connection, connection:
        return connection.execute(statement, arguments).fetchall()


def stored_bytes(path):
    tables = ("perdure_checkpoints", "perdure_tasks")
    return sum(sql(path, f"SELECT total(length(body)) FROM {table}")[0][0] for table in tables)


def on_disk(db):
    """By another process, since closing the file here would drop SQLite's locks on it."""
    code = "import sys; sys.stdout.buffer.writelines(open(p, 'rb').read() for p in sys.argv[1:])"
    command = [sys.executable, "-S", "-c", code, *db.parent.glob(f"{db.name}*")]
    return subprocess.run(command, capture_output=True, check=True).stdout


def in_new_process(code, *arguments):
    """What `code` prints."""
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)],
        cwd=ROOT,
        env={**os.environ, "PYTHONHASHSEED": "7", "PYTHONUTF8": "1"},
        capture_output=True,
        encoding="utf-8",
        timeout=100,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout
