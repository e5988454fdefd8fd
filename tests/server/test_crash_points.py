"""A worker dies before and after each of its writes, and the next one finishes its runs."""

import asyncio
import operator
from contextlib import contextmanager
from functools import partial
from itertools import count
from typing import Annotated, TypedDict

import pytest

from perdure._model.errors import StorageError
from perdure._project.graphs import Served
from perdure._project.project import Project
from perdure._threads.submitting import submit
from perdure.checkpoint import connect
from perdure.graph import START, StateGraph
from perdure.server.backend import Backend
from perdure.server.tables.assistants import id_of_graph
from perdure.types import interrupt


class State(TypedDict):
    log: Annotated[list, operator.add]


async def ask(state):
    return {"log": [interrupt("one?"), interrupt("two?")]}


GRAPH = StateGraph(State).add_node(ask).add_edge(START, "ask").compile()
ORDERS = [
    {"input": {"log": ["a"]}},
    {"command": {"resume": "x", "update": {"log": ["u"]}}},
    {"command": {"resume": "y"}},
    {"input": {"log": ["b"]}},
]


@contextmanager
def dying(saver, at):
    """Nothing is written after moment `at`. Each write has a moment before it, and one after."""
    database, moments, dead = saver._database, count(), []
    execute, atomically = database.execute, database.atomically

    def moment():
        if dead or next(moments) == at:
            dead.append(True)
            raise StorageError("dead")

    def between_moments(write, *arguments):
        moment()
        result = write(*arguments)
        moment()
        return result

    database.execute = partial(between_moments, execute)
    database.atomically = partial(between_moments, atomically)
    try:
        yield dead
    finally:
        del database.execute, database.atomically


async def work(backend, dead=()):
    runner = backend.worker()._runner
    while not dead and (due := runner.due(10)):
        await runner.advance(due[0])


@pytest.mark.parametrize("durability", ["sync", "exit"])
def test_each_input_and_answer_is_applied_once_wherever_the_worker_dies(durability):
    with connect(":memory:") as saver, asyncio.Runner() as loop:
        backend = Backend(saver, Project({"g": Served("g", GRAPH)}))
        assistant = backend.assistants.get(id_of_graph("g"))
        for at in count():
            backend.catalog.create(thread := backend.new_thread(None, None, {}))
            orders = [{**order, "durability": durability} for order in ORDERS]
            drafts = [backend.draft(assistant, order, thread.thread_id) for order in orders]
            submit(backend.log, drafts)
            with dying(saver, at) as dead:
                loop.run(work(backend, dead))
            loop.run(work(backend))
            outputs = [backend.queue.parts(draft.run.run_id, "output")[0] for draft in drafts]
            logs = [output and output["log"] for output in outputs]
            assert logs == [["a"], ["a", "u"], ["a", "u", "x", "y"], ["a", "u", "x", "y", "b"]], at
            if not dead:
                break
    assert at > 20
