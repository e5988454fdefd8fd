"""Ctrl-C, or any exception from a signal handler, at each moment of a run."""

import asyncio
import signal
import subprocess
import sys
import textwrap
import threading
import time
from itertools import count

import pytest

from perdure.checkpoint import connect
from perdure.checkpoint.memory import InMemorySaver
from perdure.durable import effect, effect_key, wait_for
from perdure.func import task
from perdure.graph import StateGraph
from perdure.types import Command, Send, interrupt
from tests.support.graphs import Log, chain, say
from tests.support.interrupting import STRIDE, interrupted_at

# An interrupt inside a finalizer is reported and dropped, as a real one is.
pytestmark = pytest.mark.filterwarnings("ignore")


class Alarm(Exception):
    """What a handler of SIGALRM might raise."""


def shop(ledger):
    """Each way in which a run starts work, waits, and stores."""

    @effect
    def charge(who):
        return ledger.setdefault(effect_key(), who)

    def pay(_):
        parcel = wait_for("shipped")
        return {"log": [charge("ann"), task(charge)("bob").result(), parcel]}

    builder = chain(Log, pay=pay, pack=chain(Log, inner=lambda _: None).compile())
    builder.add_node("item", lambda n: {"log": [n]}).add_node(
        "ask", lambda _: interrupt("?") and {}
    )
    builder.add_conditional_edges("pack", lambda _: [Send("item", n) for n in range(3)])
    return builder.add_edge("item", "ask")


CALLS = {
    "invoke": lambda graph, *args, **options: graph.invoke(*args, **options),
    "stream": lambda graph, *args, **options: [
        *graph.stream(*args, stream_mode=["updates", "custom"], **options)
    ],
    "ainvoke": lambda graph, *args, **options: asyncio.run(graph.ainvoke(*args, **options)),
}


@pytest.mark.timeout(0 if STRIDE == 1 else 120)
@pytest.mark.parametrize(
    ("how", "where", "durability", "error"),
    [
        ("invoke", "sqlite", "sync", KeyboardInterrupt),
        ("invoke", "memory", "sync", Alarm),
        ("invoke", "sqlite", "async", Alarm),
        ("stream", "memory", "sync", KeyboardInterrupt),
        ("stream", "memory", "exit", Alarm),
        ("ainvoke", "memory", "sync", KeyboardInterrupt),
    ],
)
@pytest.mark.slow("invoke-sqlite-async")
def test_the_thread_is_free_and_whole_wherever_it_lands(tmp_path, how, where, durability, error):
    ledger = {}
    with InMemorySaver() if where == "memory" else connect(tmp_path / "t.db") as saver:
        graph = shop(ledger).compile(saver)

        def begin(config):
            CALLS[how](graph, {"log": []}, config, durability=durability)

        def finish(config):
            graph.invoke(None if graph.get_state(config).metadata else {"log": []}, config)
            return graph.invoke(Command(resume=True), config)

        def thread(name):
            graph.signal(config := {"configurable": {"thread_id": name}}, "shipped", "parcel")
            ledger.clear()
            return config

        begin(calm := thread("calm"))
        expected = finish(calm)
        for nth in count(1, STRIDE or 29):
            config = thread(nth)
            if not interrupted_at(nth, lambda c=config: begin(c), error, how == "ainvoke"):
                break
            assert finish(config) == expected, nth
            assert sorted(ledger.values()) == ["ann", "bob"], nth
            saver._log.recent.forget(str(nth))
            assert graph.get_state(config).values == expected, nth
    assert nth > 500


def test_an_edit_leaves_the_thread_free_wherever_it_lands():
    graph = chain(Log, node=say(1)).compile(InMemorySaver())
    for nth in count(1):
        graph.invoke({"log": []}, config := {"configurable": {"thread_id": nth}})
        edit = lambda c=config: graph.update_state(c, {"log": [2]})  # noqa: E731
        if not interrupted_at(nth, edit, KeyboardInterrupt):
            break
        assert graph.invoke({"log": []}, config)["log"] in ([1, 1], [1, 2, 1])
    assert nth > 100


@pytest.mark.parametrize("error", [KeyboardInterrupt, Alarm])
def test_a_breakpoint_is_not_passed_unless_the_thread_paused_there(error):
    saver = InMemorySaver()
    graph = chain(Log, free=say(1), guarded=say(2)).compile(saver, interrupt_before=["guarded"])
    for nth in count(1, STRIDE or 5):
        config = {"configurable": {"thread_id": str(nth)}}
        if not interrupted_at(nth, lambda c=config: graph.invoke({"log": []}, c), error, True):
            break
        if graph.get_state(config).metadata and saver._log.thread(str(nth)).status != "paused":
            assert graph.invoke(None, config) == {"log": [1]}, nth
    assert nth > 100


PROGRAM = """
import os, signal, sys
from perdure.checkpoint import connect
from perdure.graph import START, StateGraph
from perdure.types import Send

signal.signal(signal.SIGINT, signal.default_int_handler)
thread = {"configurable": {"thread_id": "t"}}
builder = StateGraph(dict)
"""


def printed_by(code, path):
    command = [sys.executable, "-c", PROGRAM + textwrap.dedent(code), str(path)]
    return subprocess.run(command, capture_output=True, text=True, timeout=60).stdout.strip()


@pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
def test_ctrl_c_as_a_parallel_step_starts_lets_the_program_exit(tmp_path):
    code = """
        builder.add_node("node", lambda n: None if n else os.kill(os.getpid(), signal.SIGINT))
        builder.add_conditional_edges(START, lambda _: [Send("node", n) for n in range(20)])
        try:
            builder.compile(connect(sys.argv[1])).invoke({}, thread)
        except KeyboardInterrupt:
            print("stopped")
    """
    assert printed_by(code, tmp_path / "t.db") == "stopped"


def test_a_stream_that_nobody_reads_any_more_lets_the_program_exit(tmp_path):
    code = """
        builder.add_node("node", lambda _, writer: [writer(n) for n in range(1000)] and None)
        graph = builder.set_entry_point("node").compile(connect(sys.argv[1]))
        stream = graph.stream({}, thread, stream_mode="custom")
        print(next(stream))
    """
    assert printed_by(code, tmp_path / "t.db") == "0"


def test_a_handler_runs_although_its_signal_does_not_end_the_wait_for_tasks():
    """As when Ctrl-C comes just before the wait begins. Here it goes to another thread."""
    handled = threading.Event()

    def signals(_):
        time.sleep(0.05)
        signal.pthread_kill(threading.get_ident(), signal.SIGUSR1)
        return {"log": [handled.wait(20)]}

    builder = StateGraph(Log).add_node(signals).add_node("other", lambda _: None)
    graph = builder.set_entry_point("signals").set_entry_point("other").compile()
    before = signal.signal(signal.SIGUSR1, lambda *_: handled.set())
    try:
        assert graph.invoke({}) == {"log": [True]}
    finally:
        signal.signal(signal.SIGUSR1, before)
