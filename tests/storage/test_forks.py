"""A database that was opened before a `fork` serves both sides, whichever ends first."""

import os
import sqlite3
import sys
import threading
import time
import traceback
from contextlib import closing, contextmanager

import pytest

from perdure.agents import Memory
from perdure.cache.sqlite import SqliteCache
from perdure.checkpoint import connect
from perdure.checkpoint.memory import InMemorySaver
from perdure.checkpoint.sqlite import SqliteSaver
from perdure.errors import StorageError, ThreadBusyError
from perdure.store.postgres import PostgresStore
from perdure.store.sqlite import SqliteStore
from tests.storage.kit import in_new_process, sql
from tests.support.backends import url  # noqa: F401
from tests.support.graphs import THREAD, Log, chain

pytestmark = [
    pytest.mark.skipif(sys.platform == "win32", reason="needs fork"),
    pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning"),
]


@contextmanager
def child(*steps):
    """Forks. Each call of what it yields makes the child take its next step, and waits for that."""
    (ordered, order), (hear, say) = os.pipe(), os.pipe()
    if (pid := os.fork()) == 0:
        try:
            os.close(order)
            threading.Timer(30, os._exit, [1]).start()
            for step in steps:
                os.read(ordered, 1)
                step()
                os.write(say, b"done")
        except BaseException:
            os.write(say, traceback.format_exc().encode())
        finally:
            os._exit(0)  # closing nothing, as the children of multiprocessing do
    os.close(say)

    def advance():
        os.write(order, b".")
        assert os.read(hear, 10**5).decode() == "done"

    try:
        yield advance
    finally:
        for descriptor in (order, ordered, hear):
            os.close(descriptor)
        os.waitpid(pid, 0)


def turn(saver, item, thread=THREAD):
    chain(Log, a=lambda _: None).compile(saver).invoke({"log": [item]}, thread)


def log_of(saver):
    return chain(Log, a=lambda _: None).compile(saver).get_state(THREAD).values["log"]


def store_at(where):
    return (PostgresStore if "://" in where else SqliteStore)(where)


# How each is opened, added to, and read.
KINDS = {
    "saver": (connect, turn, log_of),
    "store": (
        store_at,
        lambda store, n: store.put(("n",), str(n), {"n": n}),
        lambda store: sorted(item.value["n"] for item in store.search(("n",))),
    ),
    "memory": (
        Memory,
        lambda memory, n: memory.remember("ann", "counts", n, replace=False, user_id="ann"),
        lambda memory: sorted(fact.object for fact in memory.recall_facts("", user_id="ann")),
    ),
    "cache": (
        lambda where: SqliteCache(path=where),
        lambda cache, n: cache.set({((), str(n)): (n, None)}),
        lambda cache: list(cache.get([((), str(n)) for n in range(9)]).values()),
    ),
    "given": (lambda where: SqliteSaver(sqlite3.connect(where)), turn, log_of),
}


@pytest.mark.parametrize("own", [False, True], ids=["inherited", "own"])
@pytest.mark.parametrize("first", ["parent", "child"])
@pytest.mark.parametrize("kind", KINDS)
def test_every_commit_is_kept_whoever_closes_first(url, kind, first, own):  # noqa: F811
    if "://" in url and kind in ("cache", "given"):
        pytest.skip("only on SQLite")
    (opened, add, read), its = KINDS[kind], []
    add(parents := opened(url), 0)

    def begin():
        its.append(opened(url) if own else parents)
        add(its[0], 1)

    def end():
        if first == "parent":
            add(its[0], 3)
        else:
            its[0].close()
            parents.close()

    with child(begin, end) as advance:
        advance()
        add(parents, 2)
        if first == "parent":
            parents.close()
        advance()
    if first == "child":
        add(parents, 3)
        parents.close()
    with closing(opened(url)) as fresh:
        assert read(fresh) == [0, 1, 2, 3]
    assert "://" in url or sql(url, "PRAGMA integrity_check") == [("ok",)]


def test_a_fork_during_another_threads_transaction(url):  # noqa: F811
    inside = threading.Event()

    def slow(execute):
        execute("INSERT INTO perdure_meta VALUES ('slow', '')", ())
        inside.set()
        time.sleep(0.2)

    with connect(url) as saver:
        (writer := threading.Thread(target=saver._database.atomically, args=[slow])).start()
        inside.wait()
        with child(lambda: turn(saver, "child"), saver.close) as advance:
            advance()
            advance()
        writer.join()
        turn(saver, "parent")
    with connect(url) as fresh:
        assert log_of(fresh) == ["child", "parent"]
        assert fresh._database.query("SELECT 1 FROM perdure_meta WHERE key = 'slow'")


def test_a_run_of_another_thread_stays_the_parents(url):  # noqa: F811
    inside, go = threading.Event(), threading.Event()

    def wait(_):
        inside.set()
        go.wait(30)

    def refused():
        with pytest.raises(ThreadBusyError):
            turn(saver, "too early")

    with connect(url) as saver:
        graph = chain(Log, a=wait).compile(saver)
        (run := threading.Thread(target=graph.invoke, args=[{"log": ["parent"]}, THREAD])).start()
        inside.wait()
        with child(refused, lambda: turn(saver, "child")) as advance:
            advance()
            go.set()
            run.join()
            advance()
        assert log_of(saver) == ["parent", "child"]


def test_children_forked_beside_busy_threads_can_write(saver):
    done = threading.Event()

    def busy(name):
        while not done.is_set():
            turn(saver, 1, {"configurable": {"thread_id": name}})
            saver.delete_thread(name)

    def work():
        saver.delete_thread("none")
        turn(saver, "child")

    turn(saver, "parent")
    saver.delete_thread("none")  # no thread is to be importing a module at a fork
    threads = [threading.Thread(target=busy, args=[name]) for name in "ab"]
    for thread in threads:
        thread.start()
    try:
        for _ in range(8):
            with child(work) as advance:
                advance()
    finally:
        done.set()
        for thread in threads:
            thread.join()
    assert log_of(saver) == ["parent"] + ["child"] * (0 if type(saver) is InMemorySaver else 8)


def test_a_child_that_inherits_the_users_open_connection_is_refused(tmp_path):
    def refused():
        with pytest.raises(StorageError, match="Close your own sqlite3 connections"):
            turn(saver, "child")

    with connect(tmp_path / "t.db") as saver, closing(sqlite3.connect(tmp_path / "t.db")) as mine:
        mine.execute("SELECT * FROM perdure_meta").fetchall()
        with child(refused) as advance:
            advance()
        turn(saver, "parent")
        assert log_of(saver) == ["parent"]


def test_a_child_leaves_its_parent_the_connection_that_was_lent(postgres_url):
    with connect(postgres_url) as saver:
        lent = saver.conn
        with child(saver.close) as advance:
            advance()
        assert lent.execute("SELECT 1 AS one").fetchone() == {"one": 1}


def test_a_child_that_uses_a_store_sweeps_it(tmp_path):
    def swept():
        store.put(("n",), "k", {}, ttl=0)
        while store.get(("n",), "k", refresh_ttl=False):
            time.sleep(0.01)

    with SqliteStore(tmp_path / "t.db", ttl={"omit_expired": False}) as store:
        store.start_ttl_sweeper(0.001)
        with child(swept) as advance:
            store.stop_ttl_sweeper()
            advance()


def test_a_child_that_exits_in_full_takes_nothing_from_its_parent(url):  # noqa: F811
    code = """
        import os, sys
        from perdure.checkpoint import connect
        from tests.support.graphs import THREAD, Log, chain

        graph = chain(Log, a=lambda _: None).compile(connect(sys.argv[1]))
        for n in range(3):
            graph.invoke({"log": [n]}, THREAD)
            if os.fork() == 0:
                sys.exit()
            os.wait()
        graph.invoke({"log": [3]}, THREAD)
        os._exit(0)
    """
    in_new_process(code, url)
    with connect(url) as saver:
        assert log_of(saver) == [0, 1, 2, 3]
