"""The contract that every store keeps. A new store joins `STORES`."""

import random
import sys
import time
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from datetime import UTC, date, datetime
from decimal import Decimal

import pytest

from perdure._storage.stores import ranges, term_index
from perdure._storage.stores import store as engine
from perdure.config import get_store
from perdure.store.base import (
    GetOp,
    InvalidNamespaceError,
    ListNamespacesOp,
    MatchCondition,
    PutOp,
    SearchOp,
)
from perdure.store.memory import InMemoryStore
from perdure.store.postgres import PostgresStore
from perdure.store.sqlite import SqliteStore
from tests.support.graphs import Slot, chain

# Each takes pytest's `request`, for the fixtures that it needs, and the store's options.
STORES = {
    "memory": lambda request, **options: InMemoryStore(**options),
    "sqlite": lambda request, **options: SqliteStore(
        request.getfixturevalue("tmp_path") / "s.db", **options
    ),
    "postgres": lambda request, **options: PostgresStore(
        request.getfixturevalue("postgres_url"), **options
    ),
}
NS = ("docs",)
AWKWARD = ["%", "_", "a_b", "a-b", "a", "a/", "ab", "A", "a\0b", "a\0", "\x1b0000", "é", "e\u0301"]
AWKWARD += ["日本", "😀", "\ud800", "'; --", '"', "\\", "?", "[a]", "{x}", " ", "\n", "1", "01"]


@pytest.fixture(params=STORES)
def open_store(request):
    with ExitStack() as stack:
        yield lambda **options: stack.enter_context(STORES[request.param](request, **options))


@pytest.fixture
def store(open_store):
    return open_store()


@pytest.fixture
def wait(monkeypatch):
    """Moves the stores' clock on by so many minutes."""
    clock = [engine.now()]
    monkeypatch.setattr(engine, "now", lambda: clock[0])
    return lambda minutes: clock.__setitem__(0, clock[0] + round(minutes * 60e6))


def letters(texts):
    return [[float(text.count(letter)) for letter in "xyz"] for text in texts]


INDEX = {"dims": 3, "embed": letters, "fields": ["text"]}


def keys(items):
    return [item.key for item in items]


def test_an_item_is_put_read_replaced_and_deleted(store, wait):
    assert store.get(NS, "a") is None
    store.put(NS, "a", {"n": 1})
    first = store.get(NS, "a")
    assert (first.namespace, first.key, first.value) == (NS, "a", {"n": 1})
    assert abs((datetime.now(UTC) - first.created_at).total_seconds()) < 600
    wait(1)
    store.put(NS, "a", {})
    second = store.get(NS, "a")
    assert (second.value, second.created_at) == ({}, first.created_at)
    assert (second.updated_at - first.updated_at).total_seconds() == 60
    store.delete(NS, "a")
    store.delete(NS, "never there")
    assert (store.get(NS, "a"), store.search(()), store.list_namespaces()) == (None, [], [])


@pytest.mark.anyio
async def test_sync_and_async_callers_see_the_same_items(store):
    await store.aput(NS, 1, {"n": 1})
    store.put(["docs"], "2", {"n": 2})
    assert await store.aget(NS, "1") == store.get(NS, 1) is not None
    assert keys(await store.asearch(NS, filter={"n": 2})) == ["2"]
    assert await store.alist_namespaces() == [NS]
    await store.adelete(NS, "1")
    assert keys(store.search(NS)) == ["2"]


def test_values_keep_their_types(store):
    value = {"t": (1, 2), "s": {3}, "d": date(2020, 1, 2), "big": 2**80, "b": b"\0", "m": {1: "\0"}}
    store.put(NS, "a", value)
    assert repr(store.get(NS, "a").value) == repr(value)


def test_changing_a_value_does_not_change_the_store(store):
    value = {"tags": ["a"]}
    store.put(NS, "a", value)
    value["tags"].append("put")
    store.get(NS, "a").value["tags"].append("got")
    store.search(NS)[0].value["tags"].append("found")
    assert store.get(NS, "a").value == {"tags": ["a"]}


def test_labels_and_keys_are_only_text(store):
    store.batch([PutOp((text, "in"), text, {"is": text}) for text in AWKWARD])
    store.batch([PutOp(NS, text, {"is": text}) for text in ["", "a.b", *AWKWARD]])
    for text in AWKWARD:
        (found,) = store.search((text,))
        assert (found.namespace, found.key, found.value) == ((text, "in"), text, {"is": text})
        assert store.list_namespaces(prefix=(text,)) == [(text, "in")]
        assert store.get(NS, text).value == {"is": text}
    assert store.list_namespaces(suffix=("in",)) == sorted((text, "in") for text in AWKWARD)
    assert store.search(("*",)) == []


@pytest.mark.parametrize("namespace", [(), ("",), ("a.b",), (1,), ("langgraph", "a"), "docs", None])
def test_a_bad_namespace_is_refused(store, namespace):
    with pytest.raises(InvalidNamespaceError):
        store.put(namespace, "a", {})


def test_a_period_cannot_reach_into_another_namespace(store):
    store.put(("a", "b"), "k", {})
    listing = ListNamespacesOp((MatchCondition("prefix", ("a.b",)),))
    for op in (GetOp(("a.b",), "k"), SearchOp(("a.b",)), PutOp(("a.b",), "k", None), listing):
        with pytest.raises(InvalidNamespaceError, match="periods"):
            store.batch([op])


PRODUCTS = {
    "pen": {"price": 2, "tags": ["a", "b"], "maker": {"city": "Oslo", "size": 5}, "day": "2024-03"},
    "ink": {"price": 10.1, "tags": ("a",), "maker": {"city": "Rome"}, "day": "2025-01", "o": None},
    "car": {"price": 2**53 + 1, "maker.city": "Bonn", "it's %": True, "on": date(2020, 1, 1)},
    "tip": {"price": "30", "tags": [{"id": 1, "x": 2}]},
    "air": {"price": "ask", "maker": 3, "o": float("nan")},
    "cap": {"price": Decimal(7), "maker": OrderedDict(city="Graz"), "o": "x"},
}
FILTERS = [
    ({}, "pen ink car tip air cap"),
    ({"price": 2}, "pen"),
    ({"price": 2.0}, "pen"),
    ({"price": "2"}, ""),
    ({"price": {"$eq": 10.1}}, "ink"),
    ({"price": {"$ne": 2}}, "ink car tip air cap"),
    ({"price": {"$gt": 2}}, "ink car tip cap"),
    ({"price": {"$gt": 2**53}}, "car"),
    ({"price": {"$gte": 2, "$lt": 30}}, "pen ink cap"),
    ({"price": {"$lte": "10.1"}}, "pen ink cap"),
    ({"price": {"$gte": Decimal("10.1"), "$lt": 11}}, "ink"),
    ({"price": {"$lt": float("inf")}}, "pen ink car tip cap"),
    ({"day": {"$gt": "2024-12"}}, "ink"),
    ({"on": {"$lt": date(2021, 1, 1)}}, "car"),
    ({"o": None}, "pen ink car tip"),
    ({"o": {"$gte": 0}}, ""),
    ({"tags": ["a"]}, "ink"),
    ({"tags": {"$eq": ["a"]}}, "ink"),
    ({"tags": [{"id": 1}]}, "tip"),
    ({"maker": {"city": "Oslo"}}, "pen"),
    ({"maker": {"$eq": {"city": "Oslo"}}}, ""),
    ({"maker": {"size": {"$gt": 4}}, "price": 2}, "pen"),
    ({"maker.city": "Rome"}, "ink"),
    ({"maker.city": "Bonn"}, "car"),
    ({"it's %": True}, "car"),
    ({"it's %": 1.0}, "car"),
    ({"price": 2**53 + 1}, "car"),
    ({"price": Decimal(2)}, "pen"),
    ({"price": 7}, "cap"),
    ({"maker.city": "Graz"}, "cap"),
    ({"price": {"$in": [2.0, "30", 7, "none"]}}, "pen tip cap"),
    ({"price": {"$in": {*range(3, 1000)}}}, "cap"),
    ({"price": {"$in": []}}, ""),
    ({"maker.city": {"$in": ("Rome", None)}}, "ink tip air"),
    ({"tags": {"$in": [["a"], "b"]}}, "ink"),
]


@pytest.mark.parametrize("few", [0, 500], ids=["by namespace", "by term"])
def test_a_filter_finds_exactly_the_matching_items(store, monkeypatch, few):
    monkeypatch.setattr(term_index, "_FEW", few)
    store.batch([PutOp(NS, key, value) for key, value in PRODUCTS.items()])
    for wanted, expected in FILTERS:
        assert sorted(keys(store.search(NS, filter=wanted))) == sorted(expected.split()), wanted


def test_a_filter_keeps_to_its_prefix_and_to_live_items(open_store, wait):
    store = open_store(ttl={"refresh_on_read": False})
    for value in ({"n": 1}, {"n": 1, "price": Decimal(1)}):  # with terms, and without
        for namespace in (("a",), ("a", "b"), ("ab",), ("b",)):
            store.put(namespace, "/".join(namespace), value)
        store.put(("a",), "brief", value, ttl=1)
        wait(2)
        assert sorted(keys(store.search(("a",), filter={"n": 1}))) == ["a", "a/b"]
        assert len(store.search((), filter={"n": 1})) == 4


def test_a_filter_goes_by_the_newest_value_however_many_fields_it_has(store):
    for value in ({"n": 1}, {"n": 2}, {"n": 3, **{f"f{n}": n for n in range(2000)}}, {"n": 4}):
        store.put(NS, "a", value)
        assert keys(store.search(NS, filter=value)) == ["a"]


@pytest.mark.parametrize(
    ("op", "says"),
    [
        (SearchOp(NS, {"n": {"$regex": "a"}}), r"\$regex.*\$eq"),
        (SearchOp(NS, {"n": {"$in": "ab"}}), r"\$in takes a list"),
        (SearchOp(NS, "n = 1"), "A filter is a dict"),
        (SearchOp(NS, limit=-1), "limit"),
        (SearchOp(NS, offset=None), "offset"),
        (ListNamespacesOp(max_depth=-1), "max_depth"),
        (ListNamespacesOp((MatchCondition("middle", NS),)), "middle"),
        (PutOp(NS, "b", ["list"]), "'b' in .* must be a dict"),
        (PutOp(NS, "b", {}, ttl=-1), "ttl"),
        (PutOp(NS, "b", {}, ttl=float("nan")), "ttl"),
        ("get", "Unknown operation"),
    ],
)
def test_a_bad_operation_is_explained_and_its_batch_writes_nothing(store, op, says):
    with pytest.raises((TypeError, ValueError), match=says):
        store.batch([PutOp(NS, "a", {}), op])
    assert store.search(()) == []


def test_a_value_that_contains_itself_is_refused(store):
    value = {}
    value["me"] = value
    with pytest.raises(TypeError, match=r"'a' in .*contains itself"):
        store.put(NS, "a", value)


def test_a_batch_reads_first_and_its_last_write_wins(store):
    store.put(NS, "a", {"n": 0})
    ops = [PutOp(NS, "a", {"n": 1}), GetOp(NS, "a"), PutOp(NS, "a", {"n": 2}), ListNamespacesOp()]
    results = store.batch(iter(ops))
    assert (results[0], results[1].value, results[2:]) == (None, {"n": 0}, [None, [NS]])
    assert store.get(NS, "a").value == {"n": 2}


@pytest.mark.parametrize("query", [None, "x"])
@pytest.mark.parametrize("wanted", [None, {"odd": 1}])
def test_pages_cover_every_match_once(open_store, query, wanted):
    store = open_store(index=INDEX)
    store.batch(
        [PutOp(NS, str(n), {"odd": n % 2, "text": "x" + "y" * (n % 7)}) for n in range(450)]
    )
    found = [
        item.key
        for offset in range(0, 500, 100)
        for item in store.search(NS, query=query, filter=wanted, limit=100, offset=offset)
    ]
    assert sorted(map(int, found)) == list(range(1, 450, 2) if wanted else range(450))
    assert keys(store.search(NS, query=query, filter=wanted, limit=10**30)) == found
    assert store.search(NS, query=query, filter=wanted, limit=0) == []


def test_namespaces_are_listed_by_prefix_suffix_and_depth(store):
    every = [("a",), ("a", "b", "c"), ("a", "x", "c"), ("a", "x", "d"), ("a-", "c"), ("b", "x")]
    store.batch([PutOp(namespace, key, {}) for namespace in reversed(every) for key in "12"])
    listed = store.list_namespaces
    assert listed() == every
    assert listed(prefix=("a",)) == every[:4]
    assert listed(prefix=("*", "x")) == [every[2], every[3], every[5]]
    assert listed(prefix=("a", "*"), suffix=("c",)) == every[1:3]
    assert listed(suffix=("*", "*", "c")) == every[1:3]
    assert listed(max_depth=1) == [("a",), ("a-",), ("b",)]
    assert listed(max_depth=2, offset=1, limit=2) == [("a", "b"), ("a", "x")]
    assert listed(suffix=("d",), max_depth=2) == [("a", "x")]


@pytest.mark.parametrize("leaps", [False, True])
@pytest.mark.parametrize("open_store", ["sqlite", "postgres"], indirect=True)
def test_leaping_over_crowded_namespaces_finds_the_same(store, wait, monkeypatch, leaps):
    monkeypatch.setattr(ranges, "_SAMPLE", 1 if leaps else 1000)
    spaces = [("a",), ("a", "x"), ("a", "x", "1"), ("a", "x-"), ("a", "\0"), ("a-",), ("😀",)]
    rng, items = random.Random(0), {}  # each item's time, and its place among those of that time
    for turn in range(12):
        ttl = rng.choice([None, None, 0])
        puts = {(rng.choice(spaces), str(rng.randrange(9))): ttl for _ in range(8)}
        store.batch([PutOp(*address, {}, ttl=ttl) for address in puts])
        for address in puts:
            items[address] = (turn, items[address][1] if address in items else len(items), ttl)
        wait(1)
    store.put(("a", "expired"), "k", {}, ttl=0)
    live = sorted((one for one in items if items[one][2] is None), key=items.get, reverse=True)
    for prefix in [(), ("a",), ("a", "x"), ("a", "expired"), ("none",)]:
        under = [one for one in live if one[0][: len(prefix)] == prefix]
        assert store.list_namespaces(prefix=prefix) == sorted({space for space, _ in under})
        for offset, limit in [(0, 0), (0, 1), (0, 3), (4, 5), (1, 10**30)]:
            found = store.search(prefix, offset=offset, limit=limit)
            assert [(one.namespace, one.key) for one in found] == under[offset : offset + limit]


def test_an_item_expires_and_is_swept(open_store, wait):
    store = open_store(index=INDEX, ttl={"default_ttl": 10})
    store.put(("brief",), "default", {"text": "x"})
    store.put(NS, "longer", {"text": "x"}, ttl=20)
    store.put(NS, "never", {"text": "x"}, ttl=None)
    store.put(NS, "endless", {"text": "x"}, ttl=float("inf"))
    wait(11)
    assert store.get(("brief",), "default") is None
    assert store.search(("brief",)) == store.search(("brief",), query="x") == []
    assert store.list_namespaces() == [NS]
    assert (store.sweep_ttl(), store.sweep_ttl()) == (1, 0)
    wait(10)
    assert sorted(keys(store.search(()))) == ["endless", "never"]


@pytest.mark.parametrize(
    ("config", "read", "survives"),
    [
        ({}, lambda store: store.get(NS, "a"), True),
        ({}, lambda store: store.search(NS), True),
        ({}, lambda store: store.search(NS, filter={"n": 2}), False),
        ({}, lambda store: store.get(NS, "a", refresh_ttl=False), False),
        ({"refresh_on_read": False}, lambda store: store.search(NS), False),
        ({"refresh_on_read": False}, lambda store: store.get(NS, "a", refresh_ttl=True), True),
    ],
)
def test_reading_an_item_restarts_its_ttl(open_store, wait, config, read, survives):
    store = open_store(ttl=config)
    store.put(NS, "a", {"n": 1}, ttl=10)
    wait(6)
    read(store)
    wait(6)
    assert (store.get(NS, "a") is not None) == survives


def test_an_expired_item_can_stay_readable_until_swept(open_store, wait):
    store = open_store(ttl={"omit_expired": False, "refresh_on_read": False})
    store.put(NS, "a", {}, ttl=1)
    wait(2)
    assert store.get(NS, "a") is not None
    store.sweep_ttl()
    assert store.get(NS, "a") is None


def test_an_item_put_over_an_expired_one_is_new(store, wait):
    store.put(NS, "a", {}, ttl=1)
    wait(2)
    store.put(NS, "a", {})
    wait(2)
    item = store.get(NS, "a")
    assert item.created_at == item.updated_at


def test_the_sweeper_deletes_in_the_background_until_stopped(open_store):
    store = open_store(ttl={"omit_expired": False, "sweep_interval_minutes": 0.0001})
    store.put(NS, "a", {}, ttl=0)
    running = store.start_ttl_sweeper()
    assert store.start_ttl_sweeper() is running
    sweeper, _ = store._sweeper._running
    while store.get(NS, "a", refresh_ttl=False):
        time.sleep(0.005)
    assert store.stop_ttl_sweeper() and running.done()
    assert not sweeper.is_alive()


@pytest.mark.parametrize(
    ("metric", "expected"),
    [
        ("cosine", {"x": 1.0, "xxxy": 3 / 10**0.5, "": 0.0}),
        ("inner_product", {"xxxy": 3.0, "x": 1.0, "": 0.0}),
        ("l2", {"x": 0.0, "": -1.0, "xxxy": -(5**0.5)}),
    ],
)
@pytest.mark.parametrize("numpy", [True, False])
def test_a_query_ranks_by_nearness(open_store, monkeypatch, metric, expected, numpy):
    store = open_store(index={**INDEX, "distance_type": metric})
    store.batch([PutOp(NS, text, {"text": text}) for text in sorted(expected)])
    store.put(("other",), "x", {"text": "x"})
    with monkeypatch.context() as patch:
        if not numpy:
            patch.setitem(sys.modules, "numpy", None)
        found = store.search(NS, query="x")
    assert keys(found) == list(expected)
    assert [item.score for item in found] == pytest.approx(list(expected.values()), abs=1e-6)


def test_an_item_scores_once_by_its_best_field(open_store):
    store = open_store(index=INDEX)
    store.put(NS, "many", {"parts": [{"t": "y"}, {"t": "x"}, {"t": "x"}]}, index=["parts[*].t"])
    store.put(NS, "one", {"text": "xy", "title": "x"})
    found = store.search(NS, query="x")
    assert {i.key: round(i.score, 2) for i in found} == {"many": 1.0, "one": 0.71}
    assert len(found) == 2


def test_vectors_go_with_the_value_they_were_made_from(open_store):
    store = open_store(index=INDEX)
    store.batch([PutOp(NS, key, {"text": "x"}) for key in ("changed", "unindexed", "deleted")])
    store.put(NS, "changed", {"text": "y"})
    store.put(NS, "unindexed", {"text": "x"}, index=False)
    store.delete(NS, "deleted")
    store.put(NS, "textless", {})
    found = store.search(NS, query="x")
    assert [(i.key, i.score) for i in found if i.score is not None] == [("changed", 0.0)]


@pytest.mark.anyio
@pytest.mark.parametrize("asynchronous", [False, True])
async def test_either_kind_of_embedding_function_serves_either_caller(open_store, asynchronous):
    async def aletters(texts):
        return letters(texts)

    store = open_store(index={"dims": 3, "embed": aletters if asynchronous else letters})
    store.put(NS, "y", {"a": "y"})
    await store.aput(NS, "z", {"a": "z", "on": date(2020, 1, 1)})
    assert keys(store.search(NS, query="z")) == ["z", "y"]
    assert keys(await store.asearch(NS, query="y")) == ["y", "z"]


@pytest.mark.parametrize("made", [[], [1.0], [[]], [["a"]], [[float("nan"), 0, 0]]])
def test_a_faulty_embedding_leaves_the_old_item(open_store, made):
    store = open_store(index={**INDEX, "embed": lambda _: made})
    store.put(NS, "a", {"n": 1})
    with pytest.raises(ValueError, match="`embed`"):
        store.put(NS, "a", {"text": "x"})
    assert store.get(NS, "a").value == {"n": 1}


def test_threads_write_and_search_together(store):
    def work(n):
        store.put((str(n % 5),), str(n), {"n": n})
        return keys(store.search((), filter={"n": n}))

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, range(40))) == [[str(n)] for n in range(40)]


def test_nodes_reach_the_graphs_store(store):
    def remember(state, store):
        store.put(NS, "a", {"seen": state["value"]})

    def recall(_):
        return {"value": get_store().get(NS, "a").value}

    graph = chain(Slot, remember=remember, recall=recall).compile(store=store)
    assert graph.invoke({"value": 1}) == {"value": {"seen": 1}}
