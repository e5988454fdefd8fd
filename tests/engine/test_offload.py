"""An event loop's blocking calls share a few threads, and never wait for ever for one."""

import asyncio
import threading

import pytest

from perdure._io import offload
from perdure._io.aio import ASYNC
from tests.storage.kit import in_new_process


def test_async_fan_out_on_sqlite_leaves_few_threads(tmp_path):
    code = """
        import asyncio, sys, threading
        from perdure.checkpoint import connect
        from perdure.graph import START, StateGraph
        from perdure.store.sqlite import SqliteStore
        from perdure.types import Send
        from tests.support.graphs import Log

        async def work(n, store):
            await store.aput(("n",), str(n), {})
            return {"log": [n]}

        builder = StateGraph(Log).add_node(work)
        builder.add_conditional_edges(START, lambda _: [Send("work", n) for n in range(100)])
        graph = builder.compile(connect(sys.argv[1]), store=SqliteStore(sys.argv[1]))

        async def main():
            runs = [graph.ainvoke({}, {"configurable": {"thread_id": n}}) for n in range(5)]
            assert await asyncio.gather(*runs) == [{"log": list(range(100))}] * 5

        asyncio.run(main())
        print(sum("stalled" not in thread.name for thread in threading.enumerate()))
    """
    assert int(in_new_process(code, tmp_path / "t.db")) <= 40


@pytest.mark.anyio
async def test_calls_that_wait_for_a_later_call_all_end(monkeypatch):
    monkeypatch.setattr(offload, "_STALL", 0.02)
    go = threading.Event()
    calls = [*(ASYNC.blocking(go.wait, 20) for _ in range(50)), ASYNC.blocking(go.set)]
    assert await asyncio.gather(*calls) == [True] * 50 + [None]


def test_a_waiting_call_is_made_though_its_loop_has_ended():
    go, made = threading.Event(), threading.Event()

    async def main():
        calls = [*(ASYNC.blocking(go.wait, 20) for _ in range(50)), ASYNC.blocking(made.set)]
        tasks = list(map(asyncio.create_task, calls))
        await asyncio.sleep(0)
        assert not any(task.done() for task in tasks)

    asyncio.run(main())
    go.set()
    assert made.wait(20)
