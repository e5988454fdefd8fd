"""The step from format 1: whole or not at all, once, and the same as a new database."""

import json
import shutil
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from perdure._project.project import Project
from perdure._storage.blobs import seal
from perdure._storage.schema import FORMAT, TABLES
from perdure.checkpoint import connect
from perdure.checkpoint.sqlite import SqliteSaver
from perdure.durable import Encryption
from perdure.errors import StorageError
from perdure.server.backend import Backend
from perdure.threads import Threads
from tests.formats.test_formats import stored
from tests.formats.threads import SCHEMA
from tests.support.postgres import schema_of

# It waits for a line, and dies before the migration's nth statement.
OPENER = """
import os, sys
from itertools import count
from perdure._storage import migrations
from perdure.checkpoint import connect

def migrating(session, needed, real=migrations.bring_up_to_date, statements=count(1)):
    def execute(sql, arguments):
        if next(statements) == int(sys.argv[2]):
            os.kill(os.getpid(), 9)
        return session.execute(sql, arguments)
    real(session._replace(execute=execute), needed)

migrations.bring_up_to_date = migrating
input("ready\\n")
connect(sys.argv[1], create=False).close()
"""
# What a process of the release before does first, whenever it writes to a thread or the queue.
OLD_WRITES = (
    "UPDATE perdure_threads SET run = run WHERE thread_id = 'chat'",
    "UPDATE perdure_cards SET revision = revision WHERE thread_id = 'chat'",
    "UPDATE perdure_items SET ttl = ttl",
)


class Database:
    def __init__(self, request, where):
        self.where, self._request = str(where), request

    def sql(self, statement):
        if "://" not in self.where:
            with closing(sqlite3.connect(self.where)) as connection, connection:
                return connection.execute(statement).fetchall()
        in_schema = statement.replace(" perdure_", f" {schema_of(self.where)}.perdure_")
        return self._request.getfixturevalue("postgres_server").sql(in_schema)

    @property
    def format(self):
        return int(self.sql("SELECT value FROM perdure_meta WHERE key = 'format'")[0][0])

    def opener(self, dies_at=0):
        command = [sys.executable, "-c", OPENER, self.where, str(dies_at)]
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert process.stdout.readline() == b"ready\n"
        return process


@pytest.fixture(params=["sqlite", "postgres"])
def old(request, tmp_path):
    if request.param == "sqlite":
        return Database(request, shutil.copy(stored(1, "db"), tmp_path))
    url = request.getfixturevalue("postgres_url")
    dump = stored(1, "sql").read_text("utf-8").replace(SCHEMA, schema_of(url))
    request.getfixturevalue("postgres_server").sql(dump)
    return Database(request, url)


def statuses(old):
    return sorted(old.sql("SELECT thread_id, status FROM perdure_threads WHERE status <> 'new'"))


def test_a_kill_at_any_stage_leaves_the_old_format_whole(old):
    before = statuses(old)
    for dies_at in (2, 14, 22, 30):
        process = old.opener(dies_at)
        process.communicate(b"\n")
        assert (process.returncode, old.format) == (-signal.SIGKILL, 1)
        for write in OLD_WRITES:
            old.sql(write)
    connect(old.where).close()
    assert (old.format, statuses(old)) == (FORMAT, before)


def test_processes_that_open_it_at_once_all_succeed(old):
    before, processes = statuses(old), [old.opener() for _ in range(3)]
    for process in processes:
        process.stdin.write(b"\n")
        process.stdin.flush()
    for process in processes:
        process.communicate()
    assert [process.returncode for process in processes] == [0] * 3
    assert (old.format, statuses(old)) == (FORMAT, before)


@pytest.mark.parametrize("write", OLD_WRITES)
def test_a_process_of_the_old_release_is_fenced_off(old, write):
    connect(old.where).close()
    with pytest.raises(Exception, match=r"no such|does not exist"):
        old.sql(write)


def test_old_threads_show_with_their_status_and_their_error(old):
    with connect(old.where) as saver:
        failed, nested = map(Threads(saver).get, ("failed", "nested"))
        assert saver._log.thread("failed").error.type == "ZeroDivisionError"
    assert (failed.status, nested.status, nested.user_id) == ("error", "paused", "alice")


def shape(saver):
    database = saver._database
    for group in ("queue", "server", "store"):
        database.ensure(group)
    if database.file:
        columns = "SELECT m.name, p.* FROM sqlite_master m, pragma_table_info(m.name) p"
        indexes = "SELECT name, sql LIKE '%AUTOINCREMENT%' FROM sqlite_master"
        return [sorted(database.query(sql), key=str) for sql in (columns, indexes)]
    columns = (
        "SELECT table_name::text, column_name::text, data_type::text, is_nullable::text, "
        "column_default::text FROM information_schema.columns WHERE table_schema = ?"
    )
    indexes = "SELECT indexname::text FROM pg_indexes WHERE schemaname = ?"
    database.open()
    return [sorted(database.query(sql, [database.schema]), key=str) for sql in (columns, indexes)]


def test_a_migrated_database_has_the_declared_schema(old, request, tmp_path):
    with request.getfixturevalue("postgres_server").schema() as url:
        where = url if "://" in old.where else tmp_path / "new.db"
        with connect(old.where) as migrated, connect(where) as new:
            assert shape(migrated) == shape(new)
            assert {name for name in migrated._database.tables() if "perdure" in name} <= {*TABLES}


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ("UPDATE perdure_meta SET value = '0'", "format 0, which no release"),
        ("UPDATE perdure_meta SET value = '3'", "Upgrade Perdure"),
        ("DROP TABLE perdure_meta", "lost its format"),
    ],
)
def test_an_unknown_format_is_refused_untouched(old, change, said):
    old.sql(change)
    with pytest.raises(StorageError, match=said):
        connect(old.where)
    old.sql(OLD_WRITES[0])


def test_a_reader_that_may_not_write_is_told_how_to_upgrade(tmp_path):
    path = shutil.copy(stored(1, "db"), tmp_path)
    with (
        closing(sqlite3.connect(f"file:{path}?mode=ro", uri=True)) as connection,
        pytest.raises(StorageError, match="older format 1"),
    ):
        SqliteSaver(connection).setup()


def test_credentials_in_clear_are_encrypted_as_soon_as_there_is_a_key(old, caplog):
    cron = {"order": {"config": {"configurable": {"api_key": "hush"}}}}
    clear = seal(json.dumps(cron).encode())
    is_postgres = "://" in old.where
    literal = f"decode('{clear.hex()}', 'hex')" if is_postgres else f"x'{clear.hex()}'"
    old.sql(f"UPDATE perdure_crons SET body = {literal}")

    def serve(serde):
        """Returns whether the cron is in clear afterwards."""
        with connect(old.where, serde=serde) as saver:
            assert {one.body == cron for one in Backend(saver, Project({})).crons.all(None)} == {
                True
            }
        return clear in [bytes(body) for (body,) in old.sql("SELECT body FROM perdure_crons")]

    assert serve(None) == is_postgres == ("credentials in clear" in caplog.text)
    assert not serve(Encryption(Encryption.new_key()))
    assert old.sql("SELECT key FROM perdure_meta") == [("format",)]
