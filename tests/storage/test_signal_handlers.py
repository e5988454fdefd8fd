"""A signal handler may raise at any moment. The database is then as usable as before."""

import asyncio
import os
import signal
import sqlite3
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from itertools import count

import pytest

from perdure._storage import locks
from perdure._storage.tables import LAST, Batch, Claim, Release, Row, TaskRow
from perdure.cache.sqlite import SqliteCache
from perdure.checkpoint import connect
from perdure.checkpoint.sqlite import SqliteSaver
from perdure.errors import ThreadBusyError
from perdure.store.base import PutOp
from perdure.store.memory import InMemoryStore
from perdure.store.postgres import PostgresStore
from perdure.store.sqlite import SqliteStore
from tests.support.backends import open_tables, url  # noqa: F401
from tests.support.graphs import THREAD, Log, chain

pytestmark = pytest.mark.filterwarnings(
    "ignore::pytest.PytestUnraisableExceptionWarning", "ignore:coroutine .* was never awaited"
)

NEW, DONE = Claim(None, "g", None, 1.0), Release("done", None, 2.0)


class Alarm(Exception):
    pass


def moments(call):
    """Interrupts `call(n)` at its nth moment, until one ends undisturbed. Yields each n.

    Python runs handlers as a function is entered, and as a C call returns. The exception is still
    alive at the yield, as it is in an `except` block, so no finalizer can tidy up.
    """
    for nth in count(1):
        left, kind = [nth], (KeyboardInterrupt, Alarm)[nth % 2]

        def step(frame, event, _, left=left, kind=kind):
            if event in ("call", "c_return") and frame.f_code is not moments.__code__:
                left[0] -= 1
                if not left[0]:
                    raise kind

        try:
            try:
                sys.setprofile(step)
                call(nth)
            finally:
                sys.setprofile(None)
        except kind:
            yield nth
        else:
            yield nth
        if left[0] > 0:
            assert nth > 3
            return


@pytest.fixture
def elsewhere():
    """Calls on another thread, which a lock left behind would stop."""
    threads = ThreadPoolExecutor(1)
    yield lambda function, *args: threads.submit(function, *args).result(20)
    threads.shutdown(wait=False)


def whole_run(name, run):
    rows = [Row("", id, None, id, "loop", b"body!") for id in "ab"]
    return Batch(name, run, NEW, rows, [TaskRow("", "b", "k", b"task!")], release=DONE)


def stored(tables, name):
    row = tables.thread(name)
    return (
        row and row.status,
        len(tables.span(name, "", "", LAST)),
        len(tables.tasks(name, "", "", LAST)),
    )


NOTHING, WHOLE = (None, 0, 0), ("done", 2, 1)


def test_a_write_is_whole_or_absent_and_later_ones_are_committed(open_tables, elsewhere):  # noqa: F811
    def write(name):
        tables.write(whole_run(str(name), tables.new_run()))

    with closing(open_tables()) as tables, closing(open_tables()) as other:
        for nth in moments(lambda n: write(n)):
            elsewhere(write, f"next {nth}")
            assert stored(other, f"next {nth}") == WHOLE
            elsewhere(other.write, whole_run(f"other {nth}", other.new_run()))
        assert {stored(other, str(n)) for n in range(1, nth + 1)} == {NOTHING, WHOLE}


def test_a_refused_transaction_is_ended(open_tables, elsewhere):  # noqa: F811
    def refused(_):
        with suppress(ThreadBusyError):
            tables.delete("t", None)  # which locks the thread's row, and then gives up

    with closing(open_tables()) as tables, closing(open_tables()) as other:
        tables.write(whole_run("t", tables.new_run()))
        for nth in moments(refused):
            began = time.monotonic()
            elsewhere(other.send, "t", "s", b"")
            assert time.monotonic() - began < 9  # the server ends a transaction after the lease
            assert len(tables.signals("t", None, 10**6)) == nth


@pytest.mark.parametrize("open_tables", ["memory", "sqlite"], indirect=True)
def test_a_deletion_is_whole_or_absent(open_tables, elsewhere):  # noqa: F811
    with closing(open_tables()) as tables, closing(open_tables()) as other:
        other.write(whole_run("t", run := other.new_run()))
        for _ in moments(lambda _: tables.delete("t", run)):
            assert elsewhere(stored, tables, "t") in (NOTHING, WHOLE)
            elsewhere(other.delete, "t", run if other.thread("t") else None, "log")
            if other.thread("t") is None:
                other.write(whole_run("t", run := other.new_run()))
    assert not [path for path in locks._open if path.endswith("threads.db-runs")]


def test_a_run_is_let_go_by_dropping_it_again(url, elsewhere, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))  # others' lock files would add moments

    def hold_and_drop(nth):
        tables.hold(runs[nth])
        tables.write(Batch(str(nth), runs[nth], NEW))
        tables.drop(runs[nth])

    with connect(url) as saver, connect(url) as other:
        tables = saver._log.tables
        runs = [tables.new_run() for _ in range(5000)]
        for nth in moments(hold_and_drop):
            elsewhere(tables.drop, runs[nth])
            assert not tables.alive(runs[nth]) and not other._log.tables.alive(runs[nth])
        tables.hold(runs[0])
        tables.write(Batch("live", runs[0], NEW))
        assert other._log.tables.alive(runs[0])
        tables.drop(runs[0])


def test_first_use_can_be_interrupted(tmp_path, elsewhere):
    savers = [SqliteSaver(tmp_path / f"{n}.db") for n in range(400)]
    for nth in moments(lambda n: savers[n].setup()):
        tables = savers[nth]._log.tables
        elsewhere(tables.write, whole_run("t", 1))
        with connect(tmp_path / f"{nth}.db", timeout=1) as other, savers[nth]:
            assert stored(other._log.tables, "t") == WHOLE
            other._log.tables.send("t", "s", b"")


def test_a_transaction_of_the_user_goes_on(elsewhere):
    with closing(sqlite3.connect(":memory:", check_same_thread=False)) as connection:
        tables = SqliteSaver(connection)._log.tables
        tables.thread("t")
        connection.execute("CREATE TABLE mine (n)")
        for nth in moments(lambda n: tables.write(whole_run(str(n), n))):
            assert stored(tables, str(nth)) in (NOTHING, WHOLE)
            assert connection.in_transaction == (nth > 1)
            connection.execute("INSERT INTO mine VALUES (?)", (nth,))
        connection.commit()
        assert connection.execute("SELECT count(*) FROM mine").fetchone() == (nth,)


@pytest.mark.parametrize("kind", ["memory", "sqlite", "postgres"])
@pytest.mark.slow("postgres")
def test_a_stores_batch_is_whole_or_absent(kind, request, tmp_path, elsewhere):
    if kind == "memory":
        store = other = InMemoryStore()
    elif kind == "sqlite":
        store, other = (SqliteStore(tmp_path / "t.db") for _ in range(2))
    else:
        store, other = (PostgresStore(request.getfixturevalue("postgres_url")) for _ in range(2))
    with store, other:
        store.put(("warm",), "k", {})
        for nth in moments(lambda n: store.batch([PutOp((str(n),), key, {}) for key in "ab"])):
            elsewhere(store.put, ("next",), "k", {"n": nth})
            assert other.get(("next",), "k").value == {"n": nth}
            assert len(other.search((str(nth),))) in (0, 2)


def test_a_cache_goes_on_committing(tmp_path, elsewhere):
    key, path = (("n",), "k"), tmp_path / "t.db"
    with closing(SqliteCache(path=path)) as cache, closing(SqliteCache(path=path)) as other:
        cache.set({key: (0, None)})
        for nth in moments(lambda _: cache.set({key: (0, None)})):
            elsewhere(cache.set, {key: (nth, None)})
            assert other.get([key]) == {key: nth}


def test_a_submitted_write_has_settled_or_is_never_sent(postgres_url, elsewhere):
    async def main(tables):
        settled, returned = {}, {}

        def submit(n):
            batch = whole_run(str(n), tables.new_run())
            returned[n] = tables.submit(batch, lambda error: settled.setdefault(n, error))

        for nth in moments(submit):
            if nth in returned:
                await returned[nth]
            at_once = dict(settled)
            elsewhere(tables.write, whole_run(f"next {nth}", tables.new_run()))
            assert stored(tables, str(nth)) == (WHOLE if nth in at_once else NOTHING)
        assert set(settled.values()) == {None}

    with connect(postgres_url) as saver:
        asyncio.run(main(saver._log.tables))


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGUSR1")
def test_real_signals_among_other_writers_lose_no_commit(url):  # noqa: F811
    armed, done, acknowledged, interrupted = [], threading.Event(), [], 0

    def handler(*_):
        if armed:
            armed.clear()
            raise KeyboardInterrupt

    def write(name):
        tables.write(whole_run(name, tables.new_run()))
        acknowledged.append(name)

    def keep_writing(who):
        for n in count():
            if done.is_set():
                return
            write(f"{who} {n}")
            os.kill(os.getpid(), signal.SIGUSR1)

    before = signal.signal(signal.SIGUSR1, handler)
    with connect(url) as saver, connect(url) as other, ThreadPoolExecutor(3) as threads:
        tables = saver._log.tables
        writers = [threads.submit(keep_writing, who) for who in "abc"]
        try:
            for n in range(150):
                try:
                    armed.append(True)
                    write(f"main {n}")
                    armed.clear()
                except KeyboardInterrupt:
                    interrupted += 1
        finally:
            done.set()
            for writer in writers:
                writer.result(30)
            signal.signal(signal.SIGUSR1, before)
        write("last")
        assert interrupted and {stored(other._log.tables, name) for name in acknowledged} == {WHOLE}


@pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
def test_turns_after_ctrl_c_in_the_wait_for_the_write_lock_are_stored(tmp_path):
    def press_ctrl_c():
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        other.execute("COMMIT")

    builder, path = chain(Log, a=lambda _: None), tmp_path / "t.db"
    with connect(path) as saver, closing(sqlite3.connect(path, check_same_thread=False)) as other:
        graph = builder.compile(saver)
        graph.invoke({"log": [0]}, THREAD)
        other.execute("BEGIN IMMEDIATE")
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.3, press_ctrl_c).start()
            graph.invoke({"log": [1]}, THREAD)
        seen = [graph.invoke({"log": [turn]}, THREAD)["log"] for turn in (2, 3)][-1]
    with connect(path) as saver:
        assert builder.compile(saver).get_state(THREAD).values["log"] == seen
    assert seen in ([0, 2, 3], [0, 1, 2, 3])
