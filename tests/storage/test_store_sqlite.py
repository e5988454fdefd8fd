import sqlite3
import subprocess
import sys
from contextlib import closing
from functools import partial
from random import Random

import aiosqlite
import pytest

from perdure._model.errors import DamagedRecordError, NewerFormatError, UnstorableValueError
from perdure._storage.stores import sketches
from perdure.checkpoint.sqlite import SqliteSaver
from perdure.durable import Encryption
from perdure.store.base import PutOp
from perdure.store.sqlite import AsyncSqliteStore, SqliteStore
from tests.storage.test_stores import INDEX, NS, keys
from tests.support.graphs import THREAD, Slot, chain


@pytest.fixture
def path(tmp_path):
    return tmp_path / "s.db"


def sql(path, statement):
    with closing(sqlite3.connect(path)) as connection, connection:
        return connection.execute(statement).fetchall()


def test_a_store_and_a_saver_share_a_file(path):
    builder = chain(Slot, note=lambda state, store: store.put(NS, "a", state))
    with SqliteSaver(path) as saver, SqliteStore(path) as store:
        builder.compile(saver, store=store).invoke({"value": 1}, THREAD)
    with SqliteSaver(path) as saver, SqliteStore.from_conn_string(str(path)) as store:
        assert builder.compile(saver).get_state(THREAD).values == store.get(NS, "a").value
    tables = sql(path, "SELECT name FROM sqlite_master WHERE type = 'table'")
    assert all(name.startswith(("perdure_", "sqlite_")) for (name,) in tables)


def test_processes_write_to_one_new_file(path):
    code = (
        "import sys; from perdure.store.sqlite import SqliteStore; s = SqliteStore(sys.argv[1])\n"
        "for n in range(20): s.put((sys.argv[2],), n, {})\n"
        "assert not {'langchain_core', 'pydantic', 'numpy'} & set(sys.modules)"
    )
    children = [subprocess.Popen([sys.executable, "-c", code, path, name]) for name in "abc"]
    assert [child.wait() for child in children] == [0, 0, 0]
    with SqliteStore(path) as store:
        assert len(store.search((), limit=100)) == 60


def test_a_search_gives_the_newest_first_and_a_query_only_what_is_indexed():
    with closing(sqlite3.connect(":memory:")) as connection:
        store = SqliteStore(connection, index={"embed": INDEX["embed"], "text_fields": "text"})
        for key in "abca":
            store.put(NS, key, {"text": "x"} if key == "b" else {})
        assert keys(store.search(NS)) == ["a", "c", "b"]
        assert keys(store.search(NS, query="x")) == ["b"]
        assert store.conn is connection


@pytest.mark.anyio
async def test_the_async_store_opens_and_sweeps_by_coroutines(path):
    async with aiosqlite.connect(path) as connection, AsyncSqliteStore(connection) as store:
        await store.setup()
        await store.aput(NS, "kept", {})
        await store.aput(NS, "brief", {}, ttl=0)
    async with AsyncSqliteStore.from_conn_string(str(path)) as store:
        assert await store.sweep_ttl() == 1
        running = await store.start_ttl_sweeper()
        assert await store.stop_ttl_sweeper()
        await running
        assert keys(store.search(NS)) == ["kept"]


@pytest.mark.parametrize(
    "read",
    [
        lambda store: store.search(("docs",)),
        lambda store: store.search(("docs",), filter={"n": 5}),
        lambda store: store.search((), filter={"kind": "a", "n": {"$in": [5, 6]}}),
        SqliteStore.list_namespaces,
    ],
)
def test_more_items_in_the_same_namespaces_take_no_more_work(read):
    with SqliteStore(":memory:") as store:
        work = []
        for numbers in (range(1100), range(1100, 3300)):
            puts = [PutOp(("docs", str(n % 2)), str(n), {"n": n, "kind": "a"}) for n in numbers]
            for start in range(0, len(puts), 100):
                store.batch(puts[start : start + 100])
            work.append(steps := [])
            store.conn.set_progress_handler(partial(steps.append, 1), 1)
            assert read(store)
            store.conn.set_progress_handler(None, 0)
    assert 0 < len(work[1]) < 1.2 * len(work[0])


def test_sweeping_and_deleting_leave_no_vectors_or_terms(path):
    with SqliteStore(path, index=INDEX) as store:
        store.batch([PutOp(NS, "a", {"text": "x"}, ttl=0), PutOp(NS, "b", {"text": "y"})])
        assert sql(path, "SELECT count(*) FROM perdure_vectors") == [(2,)]
        store.sweep_ttl()
        store.delete(NS, "b")
    assert sql(path, "SELECT count(*) FROM perdure_vectors") == [(0,)]
    assert sql(path, "SELECT count(*) FROM perdure_sketches") == [(0,)]
    assert sql(path, "SELECT count(*) FROM perdure_terms") == [(0,)]


@pytest.mark.parametrize("metric", ["cosine", "l2", "inner_product"])
@pytest.mark.parametrize(("scale", "spread"), [(1, 1), (1, 0.003), (1e-30, 1), (1e30, 0.1)])
def test_sketches_never_change_a_ranking(path, metric, scale, spread):
    """With a small spread, the vectors differ by less than a sketch can tell."""
    random = Random(1)

    def embed(texts):
        return [[scale * random.gauss(mean, spread) for mean in (1, -2, 0, 3)] for _ in texts]

    index = {"embed": embed, "fields": ["texts[*]"], "distance_type": metric}
    with SqliteStore(path, index=index) as store:
        texts = [[f"{n} {part}" for part in range(n % 4)] for n in range(900)]
        store.batch([PutOp(NS, str(n), {"texts": some}) for n, some in enumerate(texts)])
        rankings = []
        for unsketched in ("item % 7 = 0", "true"):
            sql(path, f"DELETE FROM perdure_sketches WHERE {unsketched}")
            random.seed(2)
            rankings.append(keys(store.search(NS, query="?", limit=900)))
    assert rankings[0] == rankings[1] and len(rankings[0]) == 675


@pytest.mark.parametrize("encoding", ["UTF-8", "UTF-16"])
def test_sketches_that_are_read_as_one_text_never_change_a_ranking(path, monkeypatch, encoding):
    monkeypatch.setattr(sketches, "_PAGE", 50)
    monkeypatch.setattr(sketches, "_SCORED", 5)
    random = Random(1)
    index = {"embed": lambda texts: [[random.gauss(0, 1) for _ in range(8)] for _ in texts]}
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript(f"PRAGMA encoding = '{encoding}'; CREATE TABLE own (n)")
    with SqliteStore(path, index=index) as store:
        store.batch([PutOp((*NS, str(n // 100 * n % 2)), str(n), {"n": n}) for n in range(300)])
        rankings = []
        for unsketched in ("item % 7 = 0 OR item > 250", "true"):
            sql(path, f"DELETE FROM perdure_sketches WHERE {unsketched}")
            random.seed(2)
            rankings.append([keys(store.search(n, query="?", limit=300)) for n in (NS, (*NS, "0"))])
    assert rankings[0] == rankings[1] and len(rankings[0][0]) == 300


def test_an_encrypted_item_has_neither_terms_nor_sketches(path):
    shown = "SELECT count(terms), (SELECT count(*) FROM perdure_sketches) FROM perdure_items"
    with SqliteStore(path, index=INDEX) as store:
        store.put(NS, "old", {"text": "x"})
    assert sql(path, shown) == [(1, 1)]
    key = Encryption(bytes(32))
    with SqliteSaver(path, serde=key) as saver, SqliteStore(path, index=INDEX, serde=key) as store:
        saver.reencrypt(plain_items=True)
        store.put(NS, "new", {"text": "x"})
        assert sql(path, shown) == [(0, 0)]
        assert sql(path, "SELECT count(*) FROM perdure_terms") == [(0,)]
        assert keys(store.search(NS, query="x", filter={"text": "x"})) == ["old", "new"]


def test_a_model_of_another_size_is_pointed_out(path):
    with SqliteStore(path, index=INDEX) as store:
        store.put(NS, "a", {"text": "x"})
    other = SqliteStore(path, index={"embed": lambda texts: [[1.0] * 5 for _ in texts]})
    with other, pytest.raises(ValueError, match=r"5 dimensions.* has 3"):
        other.search(NS, query="x")


def test_an_unstorable_value_is_named_with_its_place(path):
    with SqliteStore(path) as store, pytest.raises(UnstorableValueError, match=r"'a' in .*\['f'\]"):
        store.put(NS, "a", {"f": open})


def test_a_damaged_item_is_named_and_can_be_replaced(path):
    with SqliteStore(path) as store:
        store.put(NS, "a", {"n": 1})
        sql(path, "UPDATE perdure_items SET body = x'000000000000'")
        with pytest.raises(DamagedRecordError, match="'a' in"):
            store.search(NS)
        store.put(NS, "a", {"n": 2})
        assert store.get(NS, "a").value == {"n": 2}


def test_a_newer_format_is_refused(path):
    with SqliteStore(path) as store:
        store.setup()
    sql(path, "UPDATE perdure_meta SET value = '999' WHERE key = 'format'")
    with SqliteStore(path) as store, pytest.raises(NewerFormatError):
        store.put(NS, "a", {})


def test_a_deserializer_is_shown_json(path):
    with SqliteStore(path, deserializer=lambda raw: {"raw": raw}) as store:
        store.put(NS, "a", {"n": 1})
        assert store.get(NS, "a").value == {"raw": b'{"n":1}'}
