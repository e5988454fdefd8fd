import threading
import time
from itertools import count
from types import SimpleNamespace

import pytest
from langchain_core.language_models import FakeListLLM
from pydantic import BaseModel

from perdure._storage import caches
from perdure.cache.memory import InMemoryCache
from perdure.cache.sqlite import SqliteCache
from perdure.graph import START, StateGraph
from perdure.types import CachePolicy
from tests.support.graphs import Slot

KEY = (("a",), "k")


@pytest.fixture(params=["memory", "sqlite"])
def cache(request, tmp_path):
    return InMemoryCache() if request.param == "memory" else SqliteCache(path=tmp_path / "c.db")


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=time.time(), time=lambda: clock.now)
    monkeypatch.setattr(caches, "time", clock)
    return clock


def test_a_hit_is_an_exact_value_of_its_own(cache):
    value = {"items": [(1, 2)]}
    cache.set({KEY: (value, None)})
    value["items"].clear()
    cache.get([KEY])[KEY]["items"].clear()
    assert cache.get([KEY, (("a",), "absent")]) == {KEY: {"items": [(1, 2)]}}


def test_an_entry_lasts_for_its_ttl(cache, clock):
    cache.set({KEY: (1, 10)})
    clock.now += 9
    assert cache.get([KEY]) == {KEY: 1}
    clock.now += 1
    assert cache.get([KEY]) == {}


def test_expired_entries_do_not_pile_up(cache, clock):
    every = [(("a",), str(n)) for n in range(30)]
    for key in every:
        cache.set({key: (0, 1)})
        clock.now += 2
    clock.now = 0  # whatever is still held now counts as fresh
    assert len(cache.get(every)) <= 3


@pytest.mark.anyio
async def test_clearing_takes_whole_namespaces_only(cache):
    every = [(ns, "k\0") for ns in [("a", "b"), ("a,b",), ("a",), (), ("",), ("\ud800",)]]
    await cache.aset({key: (n, None) for n, key in enumerate(every)})
    await cache.aclear([])
    await cache.aclear([("a", "b"), ()])
    assert list((await cache.aget(every)).values()) == [1, 2, 4, 5]
    cache.clear()
    assert cache.get(every) == {}


def test_an_unreadable_entry_is_a_miss_with_a_warning(tmp_path):
    serde = SimpleNamespace(dumps_typed=lambda _: ("own", b"1"), loads_typed=lambda data: data)
    first = SqliteCache(path=tmp_path / "c.db", serde=serde)
    first.set({KEY: (1, None)})
    assert first.get([KEY]) == {KEY: ("own", b"1")}
    with pytest.warns(UserWarning, match="unreadable"):
        assert SqliteCache(path=tmp_path / "c.db").get([KEY]) == {}


@pytest.mark.anyio
async def test_a_cached_node_runs_once_and_its_result_is_not_shared(cache):
    calls = []

    def wrap(state):
        calls.append(state["value"])
        return {"value": [state["value"]]}

    builder = StateGraph(Slot).add_node(wrap, cache_policy=CachePolicy())
    graph = builder.add_edge(START, "wrap").compile(cache=cache)
    graph.invoke({"value": 1})["value"].append("changed")
    (await graph.ainvoke({"value": 1}))["value"].append("changed")
    assert [graph.invoke({"value": n}) for n in (1, 2)] == [{"value": [1]}, {"value": [2]}]
    assert calls == [1, 2]


class User:
    __slots__ = ("name",)

    def __init__(self, name):
        self.name = name


class Session(BaseModel, extra="allow"):
    shop: str
    _user: str = ""

    def signed_in(self, user):
        self._user = user
        return self


@pytest.mark.parametrize(
    "as_user",
    [
        lambda user: {"user_id": user},
        lambda user: {"context": {"user": user}},
        lambda user: {"context": SimpleNamespace(user=User(user), client=threading.Lock())},
        lambda user: {"context": {"model": FakeListLLM(responses=[user])}},
        lambda user: {"context": Session(shop="eu", user=user)},
        lambda user: {"context": Session(shop="eu").signed_in(user)},
        lambda user: {"config": {"configurable": {"user_id": user}}},
    ],
)
def test_one_users_result_is_not_given_to_another(as_user):
    calls = count()
    builder = StateGraph(Slot).add_node(
        "n", lambda _: {"value": next(calls)}, cache_policy=CachePolicy()
    )
    graph = builder.set_entry_point("n").compile(cache=InMemoryCache())
    results = [graph.invoke({}, **as_user(user))["value"] for user in ("ann", "bob", "ann")]
    assert results == [0, 1, 0]


def test_a_graph_clears_the_nodes_that_it_is_told_to(cache):
    ran, builder = [], StateGraph(Slot)
    for name in ("first", "second"):
        builder.add_node(name, lambda _, name=name: ran.append(name), cache_policy=CachePolicy())
    graph = builder.add_edge(START, "first").add_edge("first", "second").compile(cache=cache)
    for nodes in (["first"], ["second"], "first", None):
        graph.clear_cache(nodes)
        graph.invoke({"value": 1})
    assert ran == ["first", "second", "second", "first", "first", "second"]
    for nodes in (["frist"], "*"):
        with pytest.raises(ValueError, match=r"Unknown node .*'first'"):
            graph.clear_cache(nodes)
