"""Trouble with the file gives a clear error, and loses nothing that was committed."""

import asyncio
import os
import random
import sqlite3
import sys
import tempfile
import uuid
from contextlib import closing, nullcontext, suppress
from pathlib import Path

import pytest

from perdure._storage.tables import Batch
from perdure.checkpoint import connect
from perdure.checkpoint.sqlite import SqliteSaver
from perdure.errors import (
    NewerFormatError,
    NotADatabaseError,
    StaleRunError,
    StorageError,
    ThreadBusyError,
)
from tests.storage.kit import in_new_process, load, sql, store
from tests.storage.test_tables import NEW, begin, row
from tests.support.graphs import THREAD, Log, Slot, chain, say

posix = pytest.mark.skipif(sys.platform == "win32", reason="uses POSIX limits and permissions")
BIG = random.Random(0).randbytes(300_000)


@pytest.fixture
def db(tmp_path):
    return tmp_path / "t.db"


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_full_database_keeps_committed_steps_and_the_run_goes_on_later(db, durability):
    builder = chain(Log, a=say("a"), big=say(BIG), c=say("c"))
    with connect(db) as saver:
        graph = builder.compile(saver)
        graph.update_state(THREAD, {"log": ["kept"]}, as_node="a")
        saver.conn.execute("PRAGMA max_page_count = 30")
        with pytest.raises(StorageError, match=r"t\.db: the disk is full"):
            graph.invoke(None, THREAD, durability=durability)
        assert graph.get_state(THREAD).values == {"log": ["kept"]}
        saver.conn.execute("PRAGMA max_page_count = 100000")
        assert graph.invoke(None, THREAD) == {"log": ["kept", BIG, "c"]}
    assert sql(db, "PRAGMA integrity_check") == [("ok",)]


@posix
def test_write_refused_by_the_system_keeps_committed_steps(db):
    code = """
        import os, resource, sys
        from perdure.checkpoint import connect
        from perdure.errors import StorageError
        from tests.support.graphs import THREAD, Log, chain, say

        builder = chain(Log, a=say("a"), big=say(os.urandom(900_000)))
        graph = builder.compile(connect(sys.argv[1]))
        resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, 300_000))
        try:
            graph.invoke({"log": []}, THREAD)
        except StorageError as error:
            print(error)
    """
    assert "disk is full" in in_new_process(code, db)
    with connect(db) as saver:
        graph = chain(Log, a=say("again"), big=say("big")).compile(saver)
        assert graph.invoke(None, THREAD) == {"log": ["a", "big"]}


def test_locked_file_can_be_read_and_is_written_once_it_is_free(db):
    with connect(db, timeout=0.05) as saver, closing(sqlite3.connect(db)) as other:
        graph = chain(Log, a=say("a")).compile(saver)
        graph.invoke({"log": []}, THREAD)
        other.execute("BEGIN IMMEDIATE")
        with pytest.raises(StorageError, match=r"t\.db: it stayed locked for 0\.05s"):
            graph.invoke({"log": ["refused"]}, THREAD)
        assert graph.get_state(THREAD).values == {"log": ["a"]}
        other.rollback()
        assert graph.invoke({"log": []}, THREAD) == {"log": ["a", "a"]}


def test_lock_taken_in_the_middle_of_a_run_leaves_the_thread_resumable(db):
    with (
        connect(db, timeout=0.05) as saver,
        closing(sqlite3.connect(db, check_same_thread=False)) as other,
    ):
        builder = chain(Log, a=say("a"), b=lambda _: other.execute("BEGIN IMMEDIATE") and None)
        with pytest.raises(StorageError, match="locked"):
            builder.compile(saver).invoke({"log": []}, THREAD)
        other.rollback()
        graph = chain(Log, a=say("again"), b=say("b")).compile(saver)
        assert graph.invoke(None, THREAD) == {"log": ["a", "b"]}


@posix
@pytest.mark.parametrize("folder_mode", [0o777, 0o555], ids=["file", "folder too"])
def test_read_only_database_is_refused_for_writing(folder_mode):
    code = """
        import os, sys
        from perdure.errors import StorageError
        from tests.storage.kit import store

        store(":memory:", "loads the modules that a run needs")
        if os.getuid() == 0:  # permissions do not bind root
            os.setuid(65534)
        try:
            store(sys.argv[1], "new")
        except StorageError as error:
            print(error)
    """
    with tempfile.TemporaryDirectory() as folder:  # pytest's own is closed to other users
        path = Path(folder, "t.db")
        store(path, "old")
        for file in Path(folder).iterdir():
            file.chmod(0o444)
        os.chmod(folder, folder_mode)
        said = in_new_process(code, path)
        os.chmod(folder, 0o700)
        assert "t.db" in said and "Check the permissions" in said
        assert load(path) == "old"


@pytest.mark.parametrize("mode, pragma", [("ro", "query_only = 0"), ("rw", "query_only = 1")])
def test_read_only_connection_reads_and_never_writes(db, mode, pragma):
    store(db, "old")
    with closing(sqlite3.connect(f"{db.as_uri()}?mode={mode}", uri=True)) as connection:
        connection.execute(f"PRAGMA {pragma}")
        with SqliteSaver(connection) as saver:
            graph = chain(Slot, write=lambda _: {"value": "new"}).compile(saver)
            assert graph.get_state(THREAD).values == {"value": "old"}
            with pytest.raises(StorageError, match="connection is read-only"):
                graph.invoke({}, THREAD)
    assert load(db) == "old"


def test_given_connection_keeps_its_own_transaction(db):
    store(db, "old")
    with closing(sqlite3.connect(db)) as connection:
        connection.execute("BEGIN IMMEDIATE")
        with SqliteSaver(connection) as saver:
            assert connection.in_transaction
            connection.rollback()
            chain(Slot, write=lambda _: {"value": "new"}).compile(saver).invoke({}, THREAD)
    assert load(db) == "new"


@pytest.mark.parametrize(
    "content", [b"x", b'{"a": 1}', b"text\n" * 999, BIG], ids=lambda content: len(content)
)
def test_file_that_is_no_database_is_left_untouched(db, content):
    db.write_bytes(content)
    with pytest.raises(NotADatabaseError, match=r"t\.db is no Perdure database"):
        connect(db)
    assert files(db.parent) == {"t.db": content}


def test_truncated_database_is_reported_as_damaged(db):
    store(db, BIG)
    db.write_bytes(db.read_bytes()[:100_000])
    with pytest.raises(StorageError, match=r"t\.db is damaged"):
        load(db)


def test_newer_format_is_refused_untouched(db):
    store(db, 1)
    sql(db, "UPDATE perdure_meta SET value = '99' WHERE key = 'format'")
    before = files(db.parent)
    with pytest.raises(NewerFormatError, match=r"format 99.*Upgrade"):
        connect(db)
    with SqliteSaver(db) as saver, pytest.raises(NewerFormatError):
        chain(Log, a=say("a")).compile(saver).invoke({"log": []}, THREAD)
    assert files(db.parent) == before


def test_without_create_only_a_perdure_database_opens(db):
    with pytest.raises(NotADatabaseError, match="no database at"):
        connect(db, create=False)
    assert files(db.parent) == {}
    sql(db, "CREATE TABLE orders (id)")
    before = files(db.parent)
    with pytest.raises(NotADatabaseError, match="no Perdure database"):
        connect(db, create=False)
    assert files(db.parent) == before


def test_tables_of_the_application_are_kept(db):
    sql(db, "CREATE TABLE orders AS SELECT 7 AS id")
    store(db, 1)
    assert (load(db), sql(db, "SELECT id FROM orders")) == (1, [(7,)])


def test_folder_is_refused_as_a_path(tmp_path):
    with pytest.raises(NotADatabaseError, match="is a folder"):
        connect(tmp_path)
    (tmp_path / "file").touch()
    with pytest.raises(StorageError, match="Cannot create the folder"):
        connect(tmp_path / "file" / "t.db")


@posix
def test_pipe_is_refused_as_a_path(db):
    os.mkfifo(db)
    with pytest.raises(NotADatabaseError):
        connect(db)


def test_odd_path_is_taken_as_it_is_written(tmp_path):
    path = tmp_path / "new é" / "a#b%20&mode=ro.db"
    store(f"sqlite:///{path}", 1)
    assert path.exists() and load(path) == 1


def test_closed_saver_says_so(db):
    with connect(db) as saver:
        graph = chain(Log, a=say("a")).compile(saver)
    with pytest.raises(StorageError, match="has been closed"):
        graph.get_state(THREAD)


def test_odd_thread_ids_are_kept_apart(saver):
    ids = ["a", "A", "a ", "a\x00", "a\x00b", "a\x1b0000", "\ud800", "\ud801", "é", "e\u0301", "%"]
    ids += ["'; DROP TABLE perdure_threads; --", "../x", "a|b:c", "1", "01", "1.0", "😀" * 512]
    ids += [0, uuid.UUID(int=1)]
    graph = chain(Log, a=say("a")).compile(saver)
    for n, name in enumerate(ids):
        graph.invoke({"log": [n]}, {"configurable": {"thread_id": name}})
    for n, name in enumerate(ids):
        assert graph.get_state({"configurable": {"thread_id": name}}).values == {"log": [n, "a"]}
    assert {info.thread_id for info in saver._log.threads()} == set(map(str, ids))
    with pytest.raises(ValueError, match="the limit is 512"):
        graph.invoke({"log": []}, {"configurable": {"thread_id": "x" * 513}})


@pytest.fixture
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def modes(folder):
    return {path.name: path.stat().st_mode & 0o777 for path in folder.rglob("*")}


@posix
@pytest.mark.parametrize("given", [False, True], ids=["path", "connection"])
def test_new_files_and_folders_are_for_their_owner_alone(tmp_path, usual_umask, given):
    path = tmp_path / "t.db" if given else tmp_path / "a" / "b" / "t.db"
    opened = closing(sqlite3.connect(path)) if given else nullcontext(path)
    with opened as conn, SqliteSaver(conn) as saver:
        chain(Log, a=say("a")).compile(saver).invoke({"log": []}, THREAD)
        found = modes(tmp_path)
    expected = {f"t.db{end}": 0o600 for end in ("", "-wal", "-shm", "-runs")}
    assert found == expected | ({} if given else {"a": 0o700, "b": 0o700})


@posix
def test_a_file_that_was_shared_on_purpose_stays_so(db, usual_umask):
    db.touch()
    db.chmod(0o660)
    store(db, 1)
    assert modes(db.parent) == {"t.db": 0o660, "t.db-runs": 0o660}


def test_commits_are_synced_past_the_drives_cache(db):
    with connect(db) as saver:
        for pragma, value in {"synchronous": 2, "fullfsync": 1, "journal_mode": "wal"}.items():
            assert saver.conn.execute(f"PRAGMA {pragma}").fetchall() == [(value,)]


def test_the_log_stays_short_and_no_checkpoint_runs_beside_a_writer(db, monkeypatch):
    could_write, sizes = [], []

    def watch(statement):
        if "wal_checkpoint" in statement:
            with closing(real(db, timeout=0)) as other:
                could_write.append(False)
                with suppress(sqlite3.OperationalError):
                    could_write[-1] = bool(other.execute("BEGIN IMMEDIATE"))

    def watched(*args, **options):
        connection = real(*args, **options)
        connection.set_trace_callback(watch)
        return connection

    real = sqlite3.connect
    monkeypatch.setattr(sqlite3, "connect", watched)
    with connect(db) as saver:
        assert saver.conn.execute("PRAGMA wal_autocheckpoint").fetchall() == [(0,)]
        for _ in range(50):
            saver._log.tables.send("t", "s", BIG)
            sizes.append(os.path.getsize(f"{db}-wal"))
    assert could_write == [False] * 3 and max(sizes) < 5 * 2**20


@pytest.mark.anyio
@pytest.mark.parametrize("one_breaks", [False, True])
async def test_each_write_of_a_shared_commit_has_its_own_fate(tmp_path, one_breaks):
    with connect(tmp_path / "t.db") as saver:
        tables, database, said = saver._log.tables, saver._database, []
        batches = [Batch(str(n), begin(tables, str(n)), checkpoints=[row("a")]) for n in range(20)]
        broken = [row("a"), row("b", source=None)]
        batches += [
            Batch("lost", begin(tables, "lost") + 1, None, [row("a")]),
            Batch("1", tables.new_run(), NEW, [row("b")]),
            *[Batch("broken", begin(tables, "broken"), None, broken)] * one_breaks,
        ]
        database.open().set_trace_callback(said.append)
        with database._lock:  # so that they all wait for the first
            writes = [tables.submit(batch, lambda _: None) for batch in batches]
        fates = await asyncio.gather(*writes, return_exceptions=True)
        refusals = [StaleRunError, ThreadBusyError, *[StorageError] * one_breaks]
        assert [fate and type(fate) for fate in fates] == [None] * 20 + refusals
        names = [*map(str, range(20)), "lost", "broken"]
        assert [len(tables.newest(name, "", None, 9)) for name in names] == [1] * 20 + [0, 0]
        assert one_breaks or 0 < said.count("COMMIT") <= 2
