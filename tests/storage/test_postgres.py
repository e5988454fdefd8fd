"""The Postgres savers and stores: what they are given, where they write, and what it costs."""

import asyncio
import enum
import logging
import math
import random
import re
import subprocess
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest
from psycopg.rows import dict_row
from psycopg_pool import AsyncConnectionPool, ConnectionPool

from perdure._storage.batches import EACH
from perdure._storage.postgres import bulk
from perdure._storage.postgres.arrays import TYPES, binary_array, kind_of
from perdure._storage.postgres.each import merged
from perdure._storage.tables import Batch
from perdure.checkpoint import connect
from perdure.checkpoint.postgres import PostgresSaver
from perdure.checkpoint.postgres.aio import AsyncPostgresSaver
from perdure.errors import (
    NewerFormatError,
    NotADatabaseError,
    StaleRunError,
    StorageError,
    ThreadBusyError,
    UnstorableValueError,
)
from perdure.store.base import PutOp
from perdure.store.postgres import AsyncPostgresStore, PostgresStore
from perdure.types import Command, interrupt
from perdure.worker import Worker
from tests.storage.test_stores import INDEX
from tests.storage.test_tables import AWKWARD, DONE, NEW, begin, noise, row
from tests.support.graphs import THREAD, Log, Slot, chain, say
from tests.support.postgres import PASSWORD, free_port, pooled, schema_of
from tests.support.postgres_relay import Relay

START = {"log": []}
TABLES = "SELECT DISTINCT schemaname FROM pg_tables WHERE tablename LIKE 'perdure%'"


def works(saver, thread="t"):
    graph = chain(Log, a=say("a"), b=lambda _: {"log": [interrupt("?")]}).compile(saver)
    config = {"configurable": {"thread_id": thread}}
    graph.invoke(START, config)
    return asyncio.run(graph.ainvoke(Command(resume="b"), config)) == {"log": ["a", "b"]}


def ask(url, sql):
    with psycopg.connect(url, autocommit=True) as connection:
        cursor = connection.execute(sql)
        return cursor.description and cursor.fetchall()


@pytest.fixture
def database(postgres_server):
    return postgres_server.database()


# What they are given


def test_a_connection_keeps_its_transaction_and_settings(database):
    ask(database, "CREATE SCHEMA mine; CREATE TABLE mine.own (n int)")
    with psycopg.connect(database, row_factory=dict_row) as connection:
        connection.execute("SET search_path = mine; INSERT INTO own VALUES (1)")
        with PostgresSaver(connection) as saver, PostgresStore(connection) as store:
            store.put(("n",), "k", {})
            assert works(saver)
            assert saver.conn is store.conn is connection
        assert connection.execute("SELECT n FROM own").fetchall() == [{"n": 1}]
        connection.rollback()
        PostgresSaver(connection).close()
        assert connection.info.transaction_status.name == "IDLE"
    assert ask(database, "SELECT * FROM mine.own") == []
    assert ask(database, TABLES) == [("mine",)]
    assert ask(database, "SELECT status FROM mine.perdure_threads") == [("done",)]


def test_a_pool_lends_its_address_and_settings_but_no_connection(database):
    def configure(connection):
        connection.execute("SET search_path = mine")
        connection.commit()

    ask(database, "CREATE SCHEMA mine")
    pool = ConnectionPool(lambda: database, min_size=1, configure=configure, open=True)
    with pool, pool.connection(), PostgresSaver(pool) as saver:
        assert works(saver)
    assert ask(database, TABLES) == [("mine",)]


@pytest.mark.anyio
async def test_async_connections_pools_and_urls_serve_too(database):
    async with (
        await psycopg.AsyncConnection.connect(database) as connection,
        AsyncConnectionPool(database, min_size=1, open=False) as pool,
    ):
        for n, given in enumerate([connection, pool, database], 1):
            async with AsyncPostgresSaver(given) as saver, AsyncPostgresStore(given) as store:
                await saver.setup()
                await store.setup()
                graph = chain(Log, a=say("a")).compile(saver)
                assert await graph.ainvoke(START, THREAD) == {"log": ["a"] * n}
                await store.aput(("n",), str(n), {})
                assert len(await store.asearch(("n",))) == n


def test_a_connections_role_is_kept(postgres_server, database):
    role = database.rpartition("/")[2]
    ask(database, f"CREATE ROLE {role}")
    with psycopg.connect(database) as connection:
        connection.execute(f"SET ROLE {role}")
        with pytest.raises(StorageError, match=r"permission denied.*setup"):
            PostgresSaver(connection).setup()
        connect(database).close()
        ask(
            database,
            f"GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA public TO {role}",
        )
        with PostgresSaver(connection) as saver:
            assert works(saver)


@pytest.mark.parametrize("schema", ['a"; DROP SCHEMA public; --', "Mixed ? $1 {text} 日本 \\1"])
def test_any_name_is_a_schema(database, schema):
    with (
        PostgresSaver.from_conn_string(database, schema=schema) as saver,
        PostgresStore.from_conn_string(database, schema=schema, index=INDEX) as store,
    ):
        assert works(saver)
        store.put(("n",), "k", {"text": "x"})
        assert store.search(("n",), query="x")[0].score == 1
    assert ask(database, TABLES) == [(schema,)]


@pytest.mark.parametrize(
    "options", [{"schema": ""}, {"schema": "é" * 32}, {"lease": 0}, {"timeout": math.nan}]
)
def test_a_wrong_option_is_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        PostgresSaver("postgresql://127.0.0.1/none", **options)


def test_everything_works_behind_pgbouncer(postgres_server, postgres_url):
    with pooled(postgres_server) as url:
        options = {"schema": schema_of(postgres_url)}
        with connect(url, **options) as saver, PostgresStore(url, index=INDEX, **options) as store:
            with ThreadPoolExecutor(8) as threads:
                assert all(threads.map(lambda n: works(saver, n), range(24)))
            saver.delete_thread("0")
            assert len(list(saver._log.threads("done"))) == 23
            store.put(("n",), "k", {"text": "x"})
            assert store.search(("n",), query="x")[0].key == "k"
            assert saver._database.pool.broke_at < 0  # and not by retrying


# What they refuse


def test_a_newer_format_is_refused_untouched(database):
    connect(database).close()
    ask(database, "UPDATE perdure_meta SET value = '99'; DROP TABLE perdure_tasks")
    for opened in (PostgresSaver(database), PostgresStore(database)):
        with opened, pytest.raises(NewerFormatError, match="format 99"):
            opened.setup()
    assert ask(database, "SELECT to_regclass('perdure_tasks'), to_regclass('perdure_items')") == [
        (None, None)
    ]


def test_looking_creates_nothing(database):
    with pytest.raises(NotADatabaseError, match="no Perdure database"):
        connect(database, create=False)
    assert ask(database, TABLES) == []


@pytest.mark.parametrize(
    ("url", "complaint"),
    [
        ("postgresql://postgres:{secret}x@{server}/postgres", "authentication failed"),
        ("postgresql://postgres@{server}/absent?password={secret}", "does not exist"),
        ("postgres://postgres:{secret}@{nobody}/postgres", "Cannot connect"),
        ("postgresql://postgres:{secret}@{server}/postgres?wrong=1", "cannot be read"),
        ("postgresql://postgres:{secret}%zz@{server}/postgres", "cannot be read"),
        ("postgresql://postgres:a@{secret}@{server}/postgres", "cannot be read"),
        ("postgresql://postgres:a/{secret}@{server}/postgres", "cannot be read"),
        ("postgresql://postgres:1/{secret}?user=a@{server}/postgres", "cannot be read"),
        ("postgresql://postgres:{secret}@[{server}/postgres", "cannot be read"),
    ],
)
def test_no_error_or_log_shows_the_password(postgres_server, caplog, url, complaint):
    caplog.set_level(logging.DEBUG)
    server, nobody = (f"127.0.0.1:{port}" for port in (postgres_server.port, free_port()))
    url = url.format(secret=PASSWORD, server=server, nobody=nobody)
    with pytest.raises((StorageError, ValueError), match=complaint) as caught:
        connect(url, timeout=0.1 if nobody in url else 60)
    shown, error = [caplog.text, *traceback.format_exception(caught.value)], caught.value
    while error is not None:
        shown, error = [*shown, repr(error), repr(vars(error))], error.__context__
    assert PASSWORD not in "".join(shown)


def test_psycopg_is_loaded_only_for_postgres():
    code = "import sys, perdure.checkpoint as c; c.connect(':memory:'); print(*sys.modules)"
    assert "psycopg" not in subprocess.check_output([sys.executable, "-c", code], text=True)


# What they hold


def test_ids_sort_bytewise_whatever_the_database_collates_by(postgres_server):
    url = postgres_server.database("LOCALE_PROVIDER icu ICU_LOCALE 'en'")
    assert ask(url, "SELECT 'a' < 'B'") == [(True,)]
    with connect(url) as saver, PostgresStore(url) as store:
        begin(saver._log.tables, checkpoints=[row("a"), row("B")])
        assert saver._log.tables.newest("t", "", None, 2) == [row("a"), row("B")]
        for label in ("a", "A", "a-b", "ab"):
            store.put((label, "x"), label, {})
        assert [item.key for item in store.search(("a",))] == ["a"]


def test_odd_values_and_ids_come_back_as_they_went_in(postgres_url):
    value = {"nul\0": "\0\ud800", "huge": -(10**500), "nan": math.nan, "zero": -0.0}
    config = {"configurable": {"thread_id": noise(512)}, "metadata": {"note": "\0\udfff"}}
    builder = chain(Slot, a=lambda _: {"value": value})
    with connect(postgres_url) as saver:
        builder.compile(saver).invoke({"value": 0}, config)
    with connect(postgres_url) as saver:
        state = builder.compile(saver).get_state(config)
    assert repr(state.values["value"]) == repr(value)
    assert state.metadata["note"] == "\0\udfff"


def test_a_value_larger_than_any_buffer_comes_back(postgres_url):
    value = random.Random(0).randbytes(24 * 2**20)
    builder = chain(Slot, a=lambda _: {"value": value})
    with connect(postgres_url) as saver:
        asyncio.run(builder.compile(saver).ainvoke({"value": 0}, THREAD))
    with connect(postgres_url) as saver:
        assert builder.compile(saver).get_state(THREAD).values == {"value": value}


def test_a_key_too_long_for_an_index_is_refused(postgres_url):
    with PostgresStore(postgres_url) as store:
        store.put(("n",), noise(649), {})
        with pytest.raises(UnstorableValueError, match="2,600 bytes"):
            store.put(("n",), noise(700), {})
        assert len(store.search(("n",))) == 1


# What they cost


def test_a_step_a_claim_and_a_release_are_one_round_trip_each(postgres_server, postgres_url):
    with Relay(postgres_server) as relay, connect(relay.to(postgres_url), lease=600) as saver:
        graph = chain(Log, **{name: say(name) for name in "abcdefgh"}).compile(saver)
        graph.invoke(START, THREAD)
        relay.requests.clear()
        graph.invoke(START, {"configurable": {"thread_id": "second"}})
        assert len([r for r in relay.requests if b"second" in r]) <= 1 + 1 + 8 + 1  # and a look


@pytest.mark.anyio
async def test_many_runs_at_once_store_every_step(postgres_server, postgres_url):
    async def step(_):
        return {"log": ["a"]}

    async with AsyncPostgresSaver(postgres_url) as saver:
        graph = chain(Log, a=step, b=step, c=step).compile(saver)
        configs = [{"configurable": {"thread_id": n}} for n in range(100)]
        outputs = await asyncio.gather(*(graph.ainvoke(START, config) for config in configs))
    assert outputs == [{"log": ["a"] * 3}] * 100
    table = f"{schema_of(postgres_url)}.perdure_checkpoints"
    assert postgres_server.sql(f"SELECT count(*) FROM {table}") == [(500,)]


@pytest.mark.anyio
async def test_writes_that_arrive_during_a_commit_share_the_next(postgres_server, postgres_url):
    with Relay(postgres_server) as relay, connect(relay.to(postgres_url), lease=600) as saver:
        tables, all_sent = saver._log.tables, threading.Event()
        batches = [Batch(str(n), begin(tables, str(n)), checkpoints=[row("a")]) for n in range(40)]
        relay.fate = lambda _: all_sent.wait(60) and None
        writes = [tables.submit(batch, lambda _: None) for batch in batches]
        all_sent.set()
        await asyncio.gather(*writes)
    sql = "SELECT count(*), count(DISTINCT xmin::text) FROM {}.perdure_checkpoints"
    ((rows, commits),) = postgres_server.sql(sql.format(schema_of(postgres_url)))
    assert rows == 40
    assert commits < 10


def test_a_fence_finds_its_thread_by_id_however_many_others_run(postgres_url):
    with connect(postgres_url) as saver:
        tables = saver._log.tables
        names = map(str, range(50))
        batches = [Batch(n, begin(tables, n), None, [row("a")], release=DONE) for n in names]
        for some in (batches[:1], batches):
            for sql, arguments in dict(bulk.combined(some, (1, 1)).statements).items():
                plan = str(tables._db.query(f"EXPLAIN {sql}", arguments))
                assert "perdure_threads" in plan and "perdure_threads_recent" not in plan, plan


@pytest.mark.anyio
async def test_each_write_of_a_shared_commit_has_its_own_fate(postgres_server, postgres_url):
    with Relay(postgres_server) as relay, connect(relay.to(postgres_url), lease=600) as saver:
        tables, all_sent = saver._log.tables, threading.Event()
        rows = {name: [row(name, ns=name * 2000), row("z", name, name * 2000)] for name in AWKWARD}
        batches = [Batch(name, begin(tables, name), None, rows[name]) for name in AWKWARD]
        late = [
            Batch("lost", begin(tables, "lost") + 1, None, [row("a")]),
            Batch("over", begin(tables, "over", release=DONE), None, [row("a")]),
            Batch("a", tables.new_run(), NEW, [row("b")]),
            Batch("whole", tables.new_run(), NEW, [row("a")], release=DONE),
        ]
        relay.fate = lambda _: all_sent.wait(60) and None
        writes = [tables.submit(batch, lambda _: None) for batch in batches + late]
        all_sent.set()
        fates = await asyncio.gather(*writes, return_exceptions=True)
        assert fates[: len(batches)] == [None] * len(batches)
        assert [fate and type(fate) for fate in fates[len(batches) :]] == [
            *(StaleRunError, StaleRunError, ThreadBusyError, None)
        ]
        for name, some in rows.items():
            assert set(tables.newest(name, name * 2000, None, 9)) == set(some)
        assert [len(tables.newest(batch.thread_id, "", None, 9)) for batch in late] == [0, 0, 0, 1]


def test_updates_that_are_merged_count_and_change_as_they_would_alone(postgres_url):
    sql = (
        "UPDATE perdure_threads SET owner = ?, error = ?, wake_at = ?, context = ? "
        f"{EACH} WHERE thread_id = ? AND token = ?"
    )
    with connect(postgres_url) as saver:
        tables, names = saver._log.tables, [*AWKWARD, "stale"]
        tokens = [begin(tables, name) + (name == "stale") for name in names]
        values = [
            (name if n % 2 else None, b"\0\xff" if n % 3 else None, n / 3 if n else 0, None)
            for n, name in enumerate(names)
        ]
        changes = [(sql, *one, *fence) for one, *fence in zip(values, names, tokens, strict=True)]
        assert len(list(merged([(sql, [1] * 6) for _ in changes]))) == 1
        assert saver._log.rows.together(changes) == [1] * len(AWKWARD) + [0]
        stored = [(r.owner, r.error, r.wake_at) for r in map(tables.thread, names)]
        assert stored == [*(one[:3] for one in values[:-1]), (None, None, None)]


def test_an_array_keeps_what_subclasses_and_nulls_hold(postgres_url):
    class Name(enum.StrEnum):
        ANN = "ann"

    with connect(postgres_url) as saver:
        for items in ([Name.ANN], ["é", None, ""], [b"\0", None], [2**63 - 1, None], [0, 0.1]):
            kind = kind_of(items)
            sql, given = f"SELECT unnest(?::{TYPES[kind].name}[])", [binary_array(kind, items)]
            assert [one for (one,) in saver._log.tables._db.query(sql, given)] == items


def test_merged_updates_look_their_rows_up_whatever_the_statistics_say(postgres_url):
    with connect(postgres_url) as saver:
        graph, database = chain(Log, a=say("a")).compile(saver), saver._log.tables._db
        for _ in range(20):
            graph.start({})
        Worker(graph).run_once()
        saver.conn.execute("ANALYZE; SET enable_seqscan = off")  # with no run unfinished
        spelt = [sql.decode() for sql in database._spelt.values() if b"given_place" in sql]
        assert spelt
        for sql in spelt:
            plan = saver.conn.pgconn.exec_(f"EXPLAIN (GENERIC_PLAN) {sql}".encode())
            text = "".join(plan.get_value(n, 0).decode() for n in range(plan.ntuples))
            assert re.search(r"Index Cond: \((thread|run)_id = \(?given", text), text


# Semantic search


def points(texts):
    return [[math.cos(int(text) / 200), math.sin(int(text) / 200)] for text in texts]


@pytest.mark.parametrize(
    "ann",
    [None, {"kind": "hnsw", "m": 8}, {"kind": "ivfflat", "nlist": 1, "vector_type": "halfvec"}],
)
def test_a_search_goes_on_past_its_first_page_or_its_index(postgres_server, postgres_url, ann):
    index = {"dims": 2, "embed": points, "fields": ["text"], "distance_type": "l2"}
    with PostgresStore(postgres_url, index={**index, "ann_index_config": ann}) as store:
        store.setup()
        store.batch([PutOp(("n",), str(n), {"text": str(n)}) for n in range(300)])
        assert [item.key for item in store.search(("n",), query="0", limit=2)] == ["0", "1"]
        assert store.search(("n",), query="0", filter={"text": "299"})[0].key == "299"
        assert len({item.key for item in store.search(("n",), query="0", limit=999)}) == 300
    sql = "SELECT count(*) FROM pg_indexes WHERE schemaname = %s AND indexname ~ '_ops_2$'"
    assert postgres_server.sql(sql, [schema_of(postgres_url)]) == [(int(ann is not None),)]


@pytest.mark.parametrize("ann", [{"kind": "btree"}, {"m": "8); DROP TABLE x; --"}])
def test_wrong_index_settings_are_refused(ann):
    with pytest.raises(ValueError, match="ann_index_config"):
        PostgresStore("postgresql://127.0.0.1/none", index={**INDEX, "ann_index_config": ann})


def test_only_semantic_search_needs_pgvector_which_may_be_in_any_schema(database):
    with PostgresStore(database) as store:
        store.put(("n",), "plain", {})
    assert ask(database, "SELECT 1 FROM pg_extension WHERE extname = 'vector'") == []
    ask(database, 'CREATE SCHEMA "Ex ?"; CREATE EXTENSION vector SCHEMA "Ex ?"')
    with PostgresStore(database, index=INDEX) as store:
        store.put(("n",), "k", {"text": "x"})
        assert store.search(("n",), query="x")[0].score == 1
