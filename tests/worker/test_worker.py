import asyncio
import signal
import sys
import threading
from dataclasses import dataclass

import pytest

from benchmarks.processes import until
from perdure._io.aio import cleaned_up
from perdure.checkpoint.memory import InMemorySaver
from perdure.durable import sleep, wait_for
from perdure.errors import GraphDrained
from perdure.func import entrypoint, task
from perdure.testing import FakeClock
from perdure.types import Command, interrupt
from perdure.worker import Worker
from tests.support.graphs import THREAD, Log, beside, chain, say


class Died(BaseException):
    pass


def die(saver):
    """Leave the thread as a killed process would: held by a run that writes no more."""
    tables = saver._log.tables

    def refuse(batch):
        del tables.write, tables.submit
        raise Died

    tables.write, tables.submit = refuse, None  # so that async runs go through `write` too
    raise Died


def crash(graph, input, config=THREAD, **options):
    with pytest.raises(Died):
        graph.invoke(input, config, **options)
    assert info(graph).status == "crashed"


def info(graph, thread_id="t"):
    return graph.checkpointer._log.thread(thread_id)


def dies_once(saver, then):
    lives = iter([False])
    return lambda state, config, runtime: then(config, runtime) if next(lives, True) else die(saver)


def test_it_finishes_a_crashed_run_with_the_options_of_its_call(saver):
    @dataclass
    class Context:
        region: str

    def report(config, runtime):
        seen = [config["configurable"]["model"], config["tags"], config["metadata"]["prompt"]]
        return {"log": [*seen, config["recursion_limit"], runtime.context, runtime.user_id]}

    builder = chain(Log, a=say("a"), b=dies_once(saver, report), c=say("c"))
    builder.context_schema = Context
    graph = builder.compile(saver)
    config = {"thread_id": "t", "model": "m", "tags": ["x"], "metadata": {"prompt": 3}}
    options = {"context": Context("eu"), "user_id": "alice", "interrupt_before": ["c"]}
    crash(graph, {}, {**config, "recursion_limit": 77}, **options)
    assert Worker(graph).run_once() == 1
    state = graph.get_state(THREAD)
    assert state.values == {"log": ["a", "m", ["x"], 3, 77, Context("eu"), "alice"]}
    assert (state.next, Worker(graph).run_once()) == (("c",), 0)


@pytest.mark.parametrize("secret_in", ["context", "config"])
def test_a_run_with_a_secret_waits_for_a_factory(saver, caplog, secret_in):
    def use(config, runtime):
        return {"log": [(runtime.context or config["configurable"])["api_key"]]}

    graph = chain(Log, a=dies_once(saver, use)).compile(saver)
    if secret_in == "context":
        crash(graph, {}, context={"api_key": "old"})
    else:
        crash(graph, {}, {"thread_id": "t", "api_key": "old"})
    Worker(graph).run_once()
    assert (info(graph).status, info(graph).context_withheld) == ("crashed", True)
    assert "factory" in caplog.text
    Worker(graph, **{secret_in: lambda thread: {"api_key": f"for {thread.thread_id}"}}).run_once()
    assert graph.get_state(THREAD).values == {"log": ["for t"]}


def test_it_takes_only_threads_of_its_own_graphs(saver):
    builder = chain(Log, a=dies_once(saver, lambda *_: None))
    crash(builder.compile(saver, name="theirs"), {})
    assert Worker(builder.compile(saver, name="ours"), builder.compile(saver)).run_once() == 0
    assert Worker(builder.compile(name="theirs"), checkpointer=saver).run_once() == 1


def test_it_leaves_failed_stopped_and_waiting_threads_alone(saver):
    def node(state):
        return 1 / 0 if state["log"] == ["fail"] else interrupt("?")

    graph = chain(Log, first=lambda _: None, node=node).compile(saver)
    with pytest.raises(ZeroDivisionError):
        graph.invoke({"log": ["fail"]}, {"thread_id": "failed"})
    graph.invoke({}, {"thread_id": "asking"})
    graph.invoke({}, {"thread_id": "at breakpoint"}, interrupt_before=["node"])
    graph.signal({"thread_id": "at breakpoint"}, "anything")
    stream = graph.stream({}, {"thread_id": "closed"})
    next(stream)
    stream.close()
    assert Worker(graph).run_once() == 0


def test_waking_one_task_does_not_rerun_its_waiting_sibling(saver):
    starts = []

    def ask(_):
        starts.append(1)
        return {"log": [interrupt("?")]}

    graph = beside(Log, ask=ask, paid=lambda _: {"log": [wait_for("paid")]}).compile(saver)
    graph.invoke({}, THREAD)
    for name in ("unrelated", "paid"):
        graph.signal(THREAD, name, name)
        assert Worker(graph).run_once() == 1
    assert (len(starts), graph.get_state(THREAD).next) == (1, ("ask",))
    assert graph.invoke(Command(resume="yes"), THREAD) == {"log": ["yes", "paid"]}


def test_an_answer_accepted_before_a_crash_is_acted_on(saver):
    lives = iter([False])

    @task
    def ask(question):
        answer = interrupt(question)
        return seen.append(answer) if next(lives, True) else die(saver)

    seen = []
    flow = entrypoint(saver)(lambda _: [f.result() for f in (ask("a"), ask("b"))])
    first, _ = flow.invoke(1, THREAD)["__interrupt__"]
    crash(flow, Command(resume={first.id: "yes"}))
    Worker(flow).run_once()
    assert seen == ["yes"]


@pytest.mark.parametrize("progresses", [False, True])
def test_a_thread_is_parked_only_if_it_keeps_crashing_without_progress(saver, progresses):
    tries = []

    def deadly(state):
        tries.append(1)
        if not progresses or len(tries) % 2:
            die(saver)
        return Command(update={"log": [1]}, goto="deadly" if len(state["log"]) < 5 else ())

    graph = chain(Log, deadly=deadly).compile(saver)
    crash(graph, {})
    for _ in range(10):
        advance_once(graph)
    assert (info(graph).status, len(tries)) == (("done", 12) if progresses else ("error", 4))
    assert progresses or "died 3 times" in info(graph).error.summary


def advance_once(graph):
    async def advance():
        try:
            await Worker(graph, max_crashes=3)._runner.advance(info(graph))
        except Died:
            await cleaned_up()

    asyncio.run(advance())


def test_a_crash_before_anything_was_stored_is_reported(saver):
    graph = chain(Log, a=lambda _: die(saver)).compile(saver)
    crash(graph, {}, durability="exit")
    Worker(graph).run_once()
    assert "Send its input again" in info(graph).error.summary


def test_a_live_node_is_not_started_again(saver):
    entered, leave, starts = threading.Event(), threading.Event(), []

    def slow(_):
        starts.append(1)
        entered.set()
        leave.wait(100)

    graph = chain(Log, slow=slow).compile(saver)
    caller = threading.Thread(target=graph.invoke, args=({}, THREAD))
    caller.start()
    assert entered.wait(60)
    graph.signal(THREAD, "poke")
    assert Worker(graph).run_once() == 0
    leave.set()
    caller.join()
    assert (len(starts), Worker(graph).run_once()) == (1, 0)


def test_a_drained_run_is_taken_up_by_the_next_worker(saver):
    entered = threading.Event()

    def first(_, runtime):
        wait_for("go")
        entered.set()
        until(lambda: runtime.drain_requested)
        return {"log": ["first"]}

    graph = chain(Log, first=first, second=say("second")).compile(saver)
    graph.invoke({}, THREAD)
    with Worker(graph, poll=0.01):
        graph.signal(THREAD, "go")
        assert entered.wait(60)
    assert graph.get_state(THREAD).values == {"log": ["first"]}
    Worker(graph).run_once()
    assert graph.get_state(THREAD).values == {"log": ["first", "second"]}


@pytest.mark.anyio
@pytest.mark.parametrize("ended_by", ["timeout", "cancel"])
async def test_a_stuck_async_node_is_cancelled(saver, ended_by):
    entered, left = asyncio.Event(), asyncio.Event()

    async def stuck(_):
        wait_for("go")
        entered.set()
        try:
            await asyncio.Event().wait()
        finally:
            left.set()

    graph = chain(Log, stuck=stuck).compile(saver)
    await graph.ainvoke({}, THREAD)
    await graph.asignal(THREAD, "go")
    async with Worker(graph, poll=0.01, drain_timeout=0.01 if ended_by == "timeout" else 60):
        await entered.wait()
        if ended_by == "cancel":
            assert await graph.acancel(THREAD)
            await left.wait()
    assert await asyncio.to_thread(until, lambda: info(graph).status == "stopped")
    assert info(graph).wake_at == (None if ended_by == "cancel" else 0)


def test_cancel_stops_a_plain_run_between_steps_and_keeps_its_work(saver):
    def step(state):
        if len(state["log"]) == 2:
            assert graph.cancel(THREAD)
        return {"log": [1]}

    graph = chain(Log, step=step).add_edge("step", "step").compile(saver)
    with pytest.raises(GraphDrained, match="cancelled"):
        graph.invoke({}, {**THREAD, "recursion_limit": 10**9})
    assert len(graph.get_state(THREAD).values["log"]) >= 3
    assert (Worker(graph).run_once(), graph.cancel(THREAD)) == (0, False)


@pytest.mark.parametrize("state", ["sleeping", "crashed"])
def test_a_cancelled_thread_is_left_alone_until_a_caller_goes_on(saver, state):
    lives = iter([state == "sleeping"])
    graph = chain(Log, nap=lambda _: (next(lives, True) or die(saver)) and sleep(5) and None)
    graph = graph.compile(saver)
    with FakeClock() as clock:
        graph.invoke({}, THREAD) if state == "sleeping" else crash(graph, {})
        assert graph.cancel(THREAD)
        graph.signal(THREAD, "poke")
        clock.advance(5)
        assert Worker(graph).run_once() == 0
        graph.invoke(None, THREAD)
        clock.advance(5)
        Worker(graph).run_once()
    assert info(graph).status == "done"


@pytest.mark.parametrize("claims_before", [0, 1])
def test_a_cancel_holds_that_comes_while_a_worker_takes_a_crashed_thread(
    saver, monkeypatch, claims_before
):
    def write(batch):
        claims.extend([batch] * (batch.claim is not None))
        if len(claims) == claims_before + 1 and batch.claim is not None:
            assert tables.cancel("t", batch.claim.after)  # by one who took it for alive
        real(batch)

    graph = chain(Log, a=dies_once(saver, lambda *_: {"log": ["ran"]})).compile(saver)
    crash(graph, {}, {"configurable": {"thread_id": "t"}})
    tables, claims, real = saver._log.tables, [], saver._log.tables.write
    monkeypatch.setattr(tables, "write", write)
    monkeypatch.setattr(tables, "submit", None, raising=False)
    for _ in range(2):
        Worker(graph).run_once()
    thread = saver._log.thread("t")
    assert (thread.status, thread.wake_at) == ("stopped", None)


def test_a_worker_says_what_is_wrong_with_its_graphs():
    saver, builder = InMemorySaver(), chain(Log, a=say("a"))
    with pytest.raises(ValueError, match="share one of Perdure's savers"):
        Worker(builder.compile())
    with pytest.raises(ValueError, match="name of its own"):
        Worker([builder.compile(saver), builder.compile(saver)])
    with pytest.raises(TypeError, match="A worker takes"):
        Worker("app.py:graph")


@pytest.mark.skipif(not hasattr(signal, "pthread_kill"), reason="needs signals")
def test_a_signal_that_does_not_wake_the_main_thread_is_handled():
    def waits_for_the_worker():
        frame = sys._current_frames()[threading.main_thread().ident]
        return worker._serving and frame.f_code.co_name == "_acquired"

    def send():
        in_time.append(until(waits_for_the_worker))
        signal.pthread_kill(threading.get_ident(), signal.SIGUSR1)
        in_time.append(until(lambda: worker._serving is None, 20))
        worker.stop()

    worker, in_time = Worker(chain(Log, a=say("a")).compile(InMemorySaver())), []
    before = signal.signal(signal.SIGUSR1, lambda *_: worker.stop())
    (sender := threading.Thread(target=send)).start()
    try:
        worker.run_until_stopped()
    finally:
        sender.join()
        signal.signal(signal.SIGUSR1, before)
    assert in_time == [True, True]
