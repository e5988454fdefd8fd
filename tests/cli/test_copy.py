"""`copy`. That each kind of row arrives whole is tested with the stored formats."""

import sqlite3
from contextlib import closing
from random import Random

import pytest

from perdure.checkpoint import connect
from perdure.durable import wait_for
from perdure.errors import StorageError
from perdure.store.postgres import PostgresStore
from perdure.store.sqlite import SqliteStore
from perdure.worker import Worker
from tests.support.graphs import THREAD, Log, chain
from tests.support.postgres import schema_of

ID = THREAD["configurable"]["thread_id"]


def thread(name):
    return {"configurable": {"thread_id": name}}


def waiting(saver):
    return chain(Log, wait=lambda _: {"log": [wait_for("go"), wait_for("go")]}).compile(saver)


def in_file(sql):
    with closing(sqlite3.connect("app.db")) as connection, connection:
        connection.execute(sql)


def thread_ids(where):
    with connect(where) as saver:
        return {info.thread_id for info in saver._log.threads()}


@pytest.fixture
def copy(here, postgres_url):
    with connect("app.db") as saver:
        waiting(saver).invoke({"log": []}, THREAD)
        waiting(saver).signal(THREAD, "go", "first")
    return lambda *flags: here("copy", "app.db", "--db", postgres_url, *flags)


def test_what_is_added_afterwards_comes_after_what_was_copied(copy, postgres_url):
    with SqliteStore.from_conn_string("app.db") as store:
        store.put(("notes",), "old", {})
    assert copy().out.startswith("Copied 1 thread, 1 signal, 1 item.\n")
    with connect(postgres_url) as saver, PostgresStore.from_conn_string(postgres_url) as store:
        graph = waiting(saver)
        graph.invoke({"log": ["another"]}, thread("new"))
        graph.signal(THREAD, "go", "second")
        Worker(graph).run_once()
        assert graph.get_state(THREAD).values == {"log": ["first", "second"]}
        store.put(("notes",), "new", {})
        assert [item.key for item in store.search(("notes",))] == ["new", "old"]


def test_many_rows_and_large_ones_arrive(copy, postgres_url):
    large = Random(0).randbytes(2**21)
    with connect("app.db") as saver:
        graph = chain(Log, a=lambda _: None).compile(saver)
        for n in range(80):
            graph.invoke({"log": [large if n == 70 else n]}, thread(f"\x00'{n}"))
    assert copy("--json").json["threads"] == 81
    with connect(postgres_url) as saver:
        graph = chain(Log, a=lambda _: None).compile(saver)
        found = [graph.get_state(thread(f"\x00'{n}")).values["log"][0] for n in range(80)]
    assert found == [*range(70), large, *range(71, 80)]


def test_a_crashed_run_finishes_in_the_copy(copy, postgres_url):
    with connect("app.db") as saver:
        waiting(saver).signal(THREAD, "go", "second")
    in_file("UPDATE perdure_threads SET status = 'running', wake_at = NULL")
    assert copy().code == 0
    with connect(postgres_url) as saver:
        assert saver._log.thread(ID).status == "crashed"
        Worker(waiting(saver)).run_once()
        assert waiting(saver).get_state(THREAD).values == {"log": ["first", "second"]}


def test_a_live_run_is_refused(copy, postgres_url):
    with connect("app.db") as saver:
        graph = chain(Log, a=lambda _: {"log": list(copy())}).compile(saver)
        code, _, said = graph.invoke({"log": []}, thread("live"))["log"]
    assert code == 2 and "Thread 'live' of app.db is running" in said
    assert thread_ids(postgres_url) == set()


def test_a_schema_in_use_is_refused(copy, postgres_url):
    with PostgresStore.from_conn_string(postgres_url) as store:
        store.put(("notes",), "there", {})
    refused = copy()
    assert (refused.code, refused.out) == (2, "") and "perdure_items has rows" in refused.err
    assert thread_ids(postgres_url) == set()


def test_a_table_that_would_be_left_behind_is_refused(copy):
    in_file("CREATE TABLE perdure_novelties (n)")
    assert "does not know app.db's perdure_novelties" in copy().err
    in_file("ALTER TABLE perdure_novelties RENAME TO the_users_own")
    assert copy().code == 0


def test_a_row_that_postgres_cannot_hold_leaves_nothing_behind(copy, postgres_url):
    with SqliteStore.from_conn_string("app.db") as store:
        store.put(("notes",), key := Random(0).randbytes(4000).hex(), {})
        failed = copy()
        assert failed.code == 1 and "2,600 bytes" in failed.err
        assert thread_ids(postgres_url) == set()
        store.delete(("notes",), key)
    assert copy().code == 0
    assert thread_ids(postgres_url) == thread_ids("app.db") == {ID}


def test_only_a_file_is_copied_and_only_to_postgres(here, copy, postgres_url, folder):
    for source, target in [("app.db", "other.db"), (postgres_url, postgres_url)]:
        refused = here("copy", source, "--db", target)
        assert refused.code == 2 and "copies a file to Postgres" in refused.err
    assert "no database at gone.db" in here("copy", "gone.db", "--db", postgres_url).err
    assert "see `perdure copy`" in here("import", "--from", "app.db").err
    assert {path.name for path in folder.glob("*.db")} == {"app.db"}


def test_a_process_that_still_has_the_file_can_only_read_it(here, copy, postgres_url):
    with connect("app.db") as saver:
        graph = waiting(saver)
        assert copy().code == 0
        with SqliteStore.from_conn_string("app.db") as store:
            for write in (
                lambda: graph.invoke(None, THREAD),
                lambda: graph.invoke({}, thread("new")),
                lambda: graph.start({}),
                lambda: graph.signal(THREAD, "go", "second"),
                lambda: saver.delete_thread(ID),
                lambda: store.put(("notes",), "late", {}),
            ):
                with pytest.raises(StorageError, match="copied to Postgres"):
                    write()
        assert here("show", ID, "--db", "app.db").code == 0
        schema = schema_of(postgres_url)
        again = here("copy", "app.db", "--db", postgres_url.replace(schema, f"{schema}_2"))
        assert again.code == 2 and "copied before" in again.err
        assert here("copy", "app.db", "--undo", "--json").json == {"undone": True}
        graph.signal(THREAD, "go", "second")
        assert graph.invoke(None, THREAD) == {"log": ["first", "second"]}
