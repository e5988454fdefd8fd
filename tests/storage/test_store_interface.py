"""What third parties build on: `BaseStore`, its operations and the embedding helpers."""

import asyncio
import inspect
import threading

import pytest
from langchain_core.embeddings import DeterministicFakeEmbedding, Embeddings
from langgraph.store import base as theirs
from langgraph.store.memory import InMemoryStore as TheirMemoryStore

from perdure.store import base as ours
from perdure.store.base.batch import AsyncBatchedBaseStore
from perdure.store.memory import InMemoryStore


def recorder(module):
    class Recorder(module.BaseStore):
        ttl_config = {"default_ttl": 3, "refresh_on_read": False}  # noqa: RUF012

        def batch(self, ops):
            self.ops = [(type(op).__name__, op._asdict()) for op in ops]
            return ["answer"]

        async def abatch(self, ops):
            return self.batch(ops)

    return Recorder()


@pytest.mark.parametrize(
    ("method", "args", "kwargs"),
    [
        ("get", (("a",), 1), {}),
        ("get", (("a",), "k"), {"refresh_ttl": True}),
        ("put", (("a",), "k", {"v": 1}), {}),
        ("put", (("a",), "k", {"v": 1}, ["v"]), {"ttl": None}),
        ("delete", (("a",), "k"), {}),
        ("search", ((),), {}),
        ("search", (("a",),), {"query": "q", "filter": {"v": 1}, "limit": 2, "offset": 3}),
        ("list_namespaces", (), {}),
        ("list_namespaces", (), {"prefix": ("a",), "suffix": ("*",), "max_depth": 2, "offset": 1}),
    ],
)
def test_a_subclass_gets_the_operations_that_langgraph_sends(method, args, kwargs):
    mine, awaited, oracle = recorder(ours), recorder(ours), recorder(theirs)
    expected = getattr(oracle, method)(*args, **kwargs)
    assert getattr(mine, method)(*args, **kwargs) == expected
    assert asyncio.run(getattr(awaited, "a" + method)(*args, **kwargs)) == expected
    assert mine.ops == awaited.ops == oracle.ops
    for name in (method, "a" + method):
        names = [list(inspect.signature(getattr(s, name)).parameters) for s in (mine, oracle)]
        assert names[0] == names[1]


def test_a_subclass_is_spared_what_it_may_not_handle():
    with pytest.raises(NotImplementedError, match="TTL is not supported by Recorder"):
        recorder(ours).put(("a",), "k", {}, ttl=1)
    with pytest.raises(ours.InvalidNamespaceError, match="NUL"):
        recorder(ours).get(("a\0",), "k")
    with pytest.raises(ours.InvalidNamespaceError, match="periods"):
        ours.validate_op_namespace(ours.SearchOp(("a.b",)))


def test_an_item_shows_as_langgraphs_does():
    fields = (["a"], "k", {"v": 1}, "2020-01-01T00:00:00+00:00", "2020-01-02T00:00:00+00:00", 0.5)
    mine, oracle = ours.SearchItem(*fields), theirs.SearchItem(*fields)
    assert (mine.dict(), repr(mine)) == (oracle.dict(), repr(oracle))
    assert {mine} == {ours.SearchItem(**mine.dict())}


PATHS = "$ a b b.c b.* l l[0] l[-1].t l[9] l[x] l[*].t l.* {a,b.c} b.{c,e} m[*][0] n no.x a.b l["


@pytest.mark.parametrize("path", ["", *PATHS.split()])
def test_a_path_picks_the_texts_that_langgraph_picks(path):
    value = {"a": "é", "b": {"e": True, "c": 1.5}, "l": [{"t": "x"}, {"t": ["y"]}], "n": None}
    value["m"] = [[1, 2], [3]]
    assert ours.tokenize_path(path) == theirs.tokenize_path(path)
    assert ours.get_text_at_path(value, path) == theirs.get_text_at_path(value, path)


def test_functions_and_models_become_embeddings():
    model = DeterministicFakeEmbedding(size=4)
    assert ours.ensure_embeddings(model) is model
    wrapped = ours.ensure_embeddings(model.embed_documents)
    assert isinstance(wrapped, Embeddings)
    assert wrapped.embed_query("a") == model.embed_query("a")
    with pytest.raises(ValueError, match="needs `embed`"):
        InMemoryStore(index={"dims": 4})


@pytest.mark.parametrize("query", [None, "text 3"])
def test_the_memory_store_orders_and_scores_as_langgraphs(query):
    def found(kind):
        store = kind(index={"dims": 8, "embed": DeterministicFakeEmbedding(size=8)})
        for n in (4, 1, 3, 0, 2, 1):
            store.put(("a", str(n % 2)), str(n), {"t": f"text {n}"}, None if n else False)
        return [(i.key, i.score and round(i.score, 9)) for i in store.search(("a",), query=query)]

    assert found(InMemoryStore) == found(TheirMemoryStore)


def test_the_memory_store_holds_live_objects():
    store, lock = InMemoryStore(), threading.Lock()
    store.put(("a",), "k", {"lock": lock})
    assert store.get(("a",), "k").value["lock"] is lock


@pytest.mark.anyio
async def test_an_async_only_store_serves_other_threads_and_never_deadlocks():
    class OnLoop(AsyncBatchedBaseStore):
        async def abatch(self, ops):
            return [asyncio.get_running_loop() for _ in ops]

    store = OnLoop()
    assert await asyncio.to_thread(store.get, ("a",), "k") is asyncio.get_running_loop()
    with pytest.raises(asyncio.InvalidStateError, match="aget"):
        store.get(("a",), "k")
