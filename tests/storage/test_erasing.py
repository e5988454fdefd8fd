"""What is deleted from an SQLite file is in neither the file nor its log, on any build."""

import random
import sqlite3
import threading
import time
from contextlib import closing

import pytest

from perdure._storage.sqlite import erasing, statements
from perdure._storage.tables import Batch, Claim, Release, Row
from perdure.agents import Memory
from perdure.cache.sqlite import SqliteCache
from perdure.checkpoint import connect
from perdure.durable import Encryption, Retention
from perdure.errors import StorageError
from perdure.store.sqlite import SqliteStore
from tests.storage.kit import on_disk, sql
from tests.support.graphs import THREAD, Slot, chain

TEXT = "my asthma"


@pytest.fixture(autouse=True)
def build_that_does_not_overwrite(monkeypatch):
    def opened(*args, real=sqlite3.connect, **options):
        connection = real(*args, **options)
        connection.execute("PRAGMA secure_delete = OFF")
        return connection

    monkeypatch.setattr(sqlite3, "connect", opened)


@pytest.fixture
def db(tmp_path):
    return tmp_path / "t.db"


def has_text(db):
    return TEXT.encode() in on_disk(db)


def run(saver, value, **options):
    config = {**THREAD, "metadata": {"run_id": "first" if value == TEXT else "second"}}
    chain(Slot, a=lambda _: None).compile(saver).invoke({"value": value}, config, **options)


@pytest.mark.parametrize(
    "delete",
    [
        lambda saver: saver.delete_thread("t"),
        lambda saver: saver.apply_retention(Retention(max_age=1e-9)),
        lambda saver: saver.apply_retention(Retention(keep_last=1)),
        lambda saver: saver.prune(["t"]),
        lambda saver: saver.delete_for_runs(["first", "second"]),
        lambda saver: Memory(saver).forget(user_id="ann"),
    ],
    ids=["thread", "age", "keep_last", "prune", "runs", "forget"],
)
def test_deleted_checkpoints_are_gone_at_once(db, delete):
    with connect(db) as saver:
        run(saver, TEXT, user_id="ann")
        run(saver, "later", user_id="ann")
        assert has_text(db)
        delete(saver)
        assert not has_text(db)


@pytest.mark.parametrize("delete", [lambda s: s.delete(("n",), "k"), SqliteStore.sweep_ttl])
def test_deleted_items_are_gone_at_once(db, delete):
    with SqliteStore(db) as store:
        store.put(("n",), "k", {"text": TEXT}, ttl=0)
        assert has_text(db)
        delete(store)
        assert not has_text(db)


def test_cleared_cache_and_forgotten_facts_are_gone_at_once(db):
    with closing(SqliteCache(path=db)) as cache, SqliteStore(db) as store:
        cache.set({((), "k"): (TEXT, None)})
        assert has_text(db)
        cache.clear()
        assert not has_text(db)
        Memory(store).remember("ann", "has", "x", user_id="ann")
        [fact] = sql(db, "SELECT body FROM perdure_items")
        assert fact[0] in on_disk(db)
        Memory(store).forget(user_id="ann")
        assert fact[0] not in on_disk(db)


def crowd(tables):
    """Interleaved rows of many sizes, which SQLite moves between pages as others are deleted."""
    rng, names = random.Random(1), [f"<{n:04}>" for n in range(60)]
    tables._db.execute("PRAGMA synchronous = OFF")
    for n in range(1500):
        name = rng.choice(names)
        row = Row("", str(n), None, "", "loop", name.encode() * rng.choice([3, 10, 40, 100, 900]))
        claim, release = Claim(tables.thread(name) and 1, "g", None, 1.0), Release("done", None, 2)
        tables.write(Batch(name, 1, claim, [row], release=release))
    return names


@pytest.mark.parametrize("large", [False, True])
@pytest.mark.slow("False")
def test_copies_in_the_unused_parts_of_pages_go_too(db, monkeypatch, large):
    monkeypatch.setattr(erasing, "_MOST", 0 if large else 2**30)
    with connect(db) as saver:
        names = crowd(saver._log.tables)
        while names:
            saver.delete_thread(name := names.pop())
            if name.encode() in on_disk(db):
                break
        assert bool(names) == large  # only `forget` rewrites a large file
        kept = sql(db, "SELECT * FROM perdure_checkpoints ORDER BY id")
        Memory(saver).forget(user_id="nobody")
        assert name.encode() not in on_disk(db)
    assert sql(db, "SELECT * FROM perdure_checkpoints ORDER BY id") == kept
    assert sql(db, "PRAGMA integrity_check") == [("ok",)]


def test_the_applications_rows_keep_their_ids(db):
    sql(db, "CREATE TABLE notes (text)")
    sql(db, "INSERT INTO notes (rowid, text) VALUES (7, 'mine')")
    with Memory(db) as memory:
        memory.forget(user_id="ann")
    assert sql(db, "SELECT rowid, text FROM notes") == [(7, "mine")]


def test_a_reader_of_the_old_pages_delays_the_erasure_and_forget_says_so(db):
    with connect(db, timeout=0.1) as saver, closing(sqlite3.connect(db)) as reader:
        run(saver, TEXT, user_id="ann")
        reader.execute("BEGIN")
        reader.execute("SELECT * FROM perdure_threads").fetchall()
        saver.delete_thread("t")
        with pytest.raises(StorageError, match="deleted, but its bytes are still in"):
            Memory(saver).forget(user_id="ann")
        reader.rollback()
        assert has_text(db)
        saver.close()
        assert not has_text(db)


def test_a_pass_of_reencrypt_erases_what_an_unfinished_one_has_replaced(db):
    with connect(db) as saver:
        run(saver, TEXT)
    plain = "SELECT 1 FROM perdure_checkpoints WHERE instr(body, CAST(? AS BLOB))"
    with connect(db, serde=Encryption(Encryption.new_key())) as saver:
        assert not saver.reencrypt(stop=lambda: not sql(db, plain, TEXT)).complete
        assert has_text(db)
        report = saver.reencrypt()
        assert (report.complete, report.records, has_text(db)) == (True, 0, False)


def test_writers_wait_for_a_rewrite_beyond_their_timeout(db, monkeypatch):
    begun = threading.Event()

    def slow(connection, configure=statements.configure):
        configure(connection)
        connection.set_trace_callback(
            lambda sql: "TEMP" in sql and not begun.is_set() and (begun.set(), time.sleep(0.4))
        )

    with connect(db) as saver, connect(db, timeout=0.1) as other:
        monkeypatch.setattr(statements, "configure", slow)
        forget = threading.Thread(target=Memory(saver).forget, kwargs={"user_id": "ann"})
        forget.start()
        assert begun.wait(20)
        other._log.tables.send("t", "s", b"")
        forget.join()
        assert len(saver._log.tables.signals("t", None, 9)) == 1
