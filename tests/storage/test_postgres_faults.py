"""Lost connections, lost answers, restarts and locks."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import count

import psycopg
import pytest

from perdure._storage.tables import Batch, Release
from perdure.checkpoint import connect
from perdure.errors import StaleRunError, StorageError, ThreadBusyError
from perdure.store.postgres import PostgresStore
from tests.storage.test_tables import DONE, NEW, begin, everything, row, task
from tests.support.graphs import THREAD, Log, beside, chain
from tests.support.postgres import PASSWORD, Server, schema_of
from tests.support.postgres_relay import Relay

START = {"log": []}


@pytest.fixture
def relay(postgres_server):
    with Relay(postgres_server) as opened:
        yield opened


@pytest.fixture
def tables(relay, postgres_url):
    with connect(relay.to(postgres_url), lease=600) as saver:
        yield saver._log.tables


@pytest.fixture(scope="module")
def own_server():
    with Server() as server:
        yield server


def counted(calls, **hooks):
    """Nodes a, b and c, which note their calls."""

    def node(name):
        def run(_):
            calls.append(name)
            hooks.get(name, lambda: None)()
            return {"log": [name]}

        return run

    return {name: node(name) for name in "abc"}


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def lose_patience(saver):
    """Only the connections that are open now, so that no honest request has to be quick."""
    for wire in saver._database.pool._idle:
        wire._timeout = 1


def blocked(server):
    return server.sql("SELECT count(*) FROM pg_locks WHERE NOT granted")[0][0]


@pytest.mark.parametrize("fate", ["lost", "unanswered"])
@pytest.mark.parametrize(("shape", "is_async"), [(chain, False), (beside, True)])
def test_no_node_runs_again_whichever_request_fails(relay, postgres_url, fate, shape, is_async):
    # With this lease, no renewal takes a blow that was meant for the run.
    with connect(relay.to(postgres_url), lease=600) as saver:
        graph = shape(Log, **counted(calls := [])).compile(saver)
        for skip in count():
            calls.clear()
            relay.once(fate, skip=skip)
            config = {"configurable": {"thread_id": str(skip)}}
            if is_async:
                output = asyncio.run(graph.ainvoke(START, config))
            else:
                output = graph.invoke(START, config)
            relay.fate = lambda _: None
            assert output == graph.get_state(config).values == {"log": ["a", "b", "c"]}
            assert sorted(calls) == ["a", "b", "c"]
            assert saver._log.thread(str(skip)).status == "done"
            if not relay.struck.is_set():
                break
    assert skip >= 4


@pytest.mark.parametrize("fate", ["lost", "unanswered"])
def test_a_signal_a_delete_and_a_put_happen_once(relay, postgres_url, tables, fate):
    with PostgresStore(relay.to(postgres_url)) as store:
        store.setup()
        for skip in range(8):
            run = begin(tables, release=DONE)
            relay.once(fate, skip=skip)
            tables.send("t", "s", b"once")
            assert [signal.body for signal in tables.signals("t", None, 9)] == [b"once"]
            relay.once(fate, skip=skip)
            tables.delete("t", run)
            assert everything(tables) == (None, [], [])
            relay.once(fate, skip=skip)
            store.put(("n",), "k", {"skip": skip})
            assert store.get(("n",), "k").value == {"skip": skip}
            relay.fate = lambda _: None


def test_an_unanswered_release_stands_though_the_thread_has_moved_on(relay, postgres_url, tables):
    run, one_at_a_time = begin(tables), threading.Lock()
    with closing(connect(postgres_url)._log.tables) as other:

        def fate(request):
            if not relay.struck.is_set():
                return "unanswered" if b"last" in request else None
            with one_at_a_time:  # a renewal of the lease may come beside the retry
                if other.thread("t").run == run:
                    begin(other, claim=NEW._replace(after=run))
            return None

        relay.fate = fate
        tables.write(Batch("t", run, checkpoints=[row("last")], release=DONE))
        relay.fate = lambda _: None
        assert other.thread("t").run != run
        assert other.newest("t", "", None, 9) == [row("last")]


def test_an_unanswered_refusal_is_still_a_refusal(relay, tables):
    run = begin(tables)
    begin(tables, claim=NEW._replace(after=run))
    relay.once("unanswered", b"last")
    with pytest.raises(StaleRunError):
        tables.write(Batch("t", run, checkpoints=[row("last")], release=DONE))
    relay.once("unanswered", b"last")
    with pytest.raises(ThreadBusyError):
        begin(tables, checkpoints=[row("last")])


def test_a_write_that_arrives_after_its_retry_undoes_nothing(relay, tables):
    run = begin(tables, checkpoints=[row("a")])
    relay.once("late", b"begun")
    tables.write(Batch("t", run, tasks=[task("a", body=b"begun")]))
    tables.write(Batch("t", run, tasks=[task("a", body=b"ended")]))
    assert relay.struck.is_set()
    relay.deliver()
    assert tables.tasks("t", "", "a", "a") == [task("a", body=b"ended")]


def test_a_silent_server_is_an_error_and_the_thread_goes_on_afterwards(relay, postgres_url):
    def fall_silent():
        lose_patience(saver)
        relay.once("ignored", b"loop")

    with connect(relay.to(postgres_url), lease=600) as saver:
        graph = chain(Log, **counted(calls := [], b=fall_silent)).compile(saver)
        with pytest.raises(StorageError, match="no answer for 1s"):
            graph.invoke(START, THREAD)
        assert graph.invoke(None, THREAD) == {"log": calls} == {"log": ["a", "b", "c"]}


@pytest.mark.parametrize("crash", [False, True])
def test_runs_ride_out_a_restart(own_server, crash):
    calls, everyone = [], threading.Barrier(4, action=lambda: own_server.stop(crash))
    with connect(own_server.schema_url()) as saver, ThreadPoolExecutor(4) as threads:
        graph = chain(Log, **counted(calls, b=everyone.wait)).compile(saver)
        configs = [{"configurable": {"thread_id": n}} for n in range(4)]
        runs = [threads.submit(graph.invoke, START, config) for config in configs]
        until(lambda: own_server._process is None)
        own_server.start()
        assert [run.result() for run in runs] == [{"log": ["a", "b", "c"]}] * 4
    assert sorted(calls) == sorted("abc" * 4)


def test_a_longer_outage_is_a_clear_error_and_frees_the_thread(own_server):
    def go_down():
        own_server.stop()
        saver._database.pool.timeout = 0.3  # only now, so that no honest request has to be quick

    with connect(own_server.schema_url(), lease=600) as saver:
        graph = chain(Log, **counted([], b=go_down)).compile(saver)
        with pytest.raises(StorageError, match=r"127\.0\.0\.1.*can be continued") as caught:
            graph.invoke(START, THREAD)
        own_server.start()
        saver._database.pool.timeout = 60
        assert PASSWORD not in str(caught.value)
        assert saver._log.thread("t").status == "crashed"
        graph = chain(Log, **counted(calls := [])).compile(saver)
        assert graph.invoke(None, THREAD) == {"log": ["a", "b", "c"]}
        assert calls == ["b", "c"]


def test_a_takeover_waits_for_a_write_under_way(relay, postgres_server, postgres_url, tables):
    run = begin(tables)
    with (
        psycopg.connect(postgres_server.url) as obstacle,
        closing(connect(postgres_url)._log.tables) as other,
        ThreadPoolExecutor(2) as threads,
    ):
        # Holds the old run's insert up, once it has passed the fence.
        obstacle.execute(f"SET search_path = {schema_of(postgres_url)}")
        obstacle.execute(
            "INSERT INTO perdure_checkpoints (thread, ns, id, base, source, body) "
            "SELECT key, '', 'a', '', '', '' FROM perdure_threads"
        )
        write = threads.submit(tables.write, Batch("t", run, checkpoints=[row("a")]))
        until(lambda: blocked(postgres_server))
        takeover = threads.submit(
            lambda: (begin(other, claim=NEW._replace(after=run)), other.newest("t", "", None, 1))
        )
        until(lambda: takeover.done() or blocked(postgres_server) > 1)
        obstacle.rollback()
        write.result()
        assert takeover.result()[1] == [row("a")]


@pytest.mark.anyio
async def test_one_refused_or_locked_run_does_not_hold_up_those_that_share_its_commit(
    postgres_server, postgres_url, tables
):
    runs = {str(n): begin(tables, str(n)) for n in range(30)}
    begin(tables, "20", NEW._replace(after=runs["20"]))
    with psycopg.connect(postgres_server.url) as obstacle:
        threads = f"{schema_of(postgres_url)}.perdure_threads"
        obstacle.execute(f"SELECT FROM {threads} WHERE thread_id = '21' FOR UPDATE")
        writes = {
            name: tables.submit(Batch(name, run, checkpoints=[row("a")]), lambda _: None)
            for name, run in runs.items()
        }
        refused, locked = writes.pop("20"), writes.pop("21")
        await asyncio.gather(*writes.values())
        with pytest.raises(StaleRunError):
            await refused
        assert not locked.done()
    await locked
    assert [name for name in runs if not tables.newest(name, "", None, 1)] == ["20"]


def test_a_client_that_went_silent_inside_a_write_is_put_out(relay, postgres_url):
    with (
        connect(postgres_url) as other,
        ThreadPoolExecutor(1) as threads,
        connect(relay.to(postgres_url), lease=0.4) as saver,
    ):
        tables = saver._log.tables
        run = begin(tables)
        lose_patience(saver)
        relay.fate = lambda request: "cut short" if b"half" in request else "ignored"
        batch = Batch("t", run, checkpoints=[row("half")], release=Release("done", None, 2.0))
        write = threads.submit(tables.write, batch)
        until(lambda: any(b"half" in request for request in relay.requests))
        until(lambda: locks_a_thread(other))
        begin(other._log.tables, claim=NEW._replace(after=run), release=DONE)
        assert other._log.tables.newest("t", "", None, 1) == []
        relay.fate = lambda _: None
        assert isinstance(write.exception(), StorageError)


def locks_a_thread(saver):
    """Takes no lock itself, which the write could run into."""
    return saver._database.query(
        "SELECT 1 FROM perdure_threads t JOIN pg_locks l ON l.transactionid = t.xmax"
    )
