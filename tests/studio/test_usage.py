"""What a task's record keeps of its retries and its models' tokens."""

from typing import TypedDict

import pytest
from langchain_core.messages import AIMessage

from perdure._model.records import ModelCall
from perdure.checkpoint.memory import InMemorySaver
from perdure.durable import Budget, effect
from perdure.func import task
from perdure.graph import START, StateGraph
from perdure.testing import ScriptedModel
from perdure.types import Command, RetryPolicy, interrupt

CONFIG = {"configurable": {"thread_id": "t"}}
CALL = ModelCall("scripted", 7, 3, 2, 0)
USAGE = {
    "input_tokens": 7,
    "output_tokens": 3,
    "total_tokens": 10,
    "input_token_details": {"cache_read": 2},
}
THRICE = RetryPolicy(max_attempts=3, initial_interval=0, jitter=False)


class State(TypedDict):
    n: int


def call_model(state=None):
    ScriptedModel([AIMessage("hi", usage_metadata=USAGE)]).invoke("hello")


def graph_of(node, checkpointer=None, **options):
    builder = StateGraph(State).add_node("work", node, **options).add_edge(START, "work")
    return builder.compile(InMemorySaver() if checkpointer is None else checkpointer)


def efforts(graph):
    reader = graph.checkpointer._log.reader("t", None)
    saved = map(reader.thaw, reader.stored_page("", None, 100))
    return {r.name: r.usage for one in saved for r in one.records.values() if r.usage}


def test_a_plain_task_stores_no_effort():
    graph = graph_of(lambda state: {"n": 1}, retry_policy=THRICE)
    graph.invoke({"n": 0}, CONFIG)
    page = graph.checkpointer._log.reader("t", None).stored_page("", None, 100)
    assert {key for one in page for tree in one.records.values() for key in tree} <= {
        "name",
        "done",
        "writes",
    }


@pytest.mark.parametrize("failures", [2, 3])
def test_retries_and_their_tokens_are_kept_whether_or_not_the_task_succeeds(saver, failures):
    errors = [ConnectionError(n) for n in range(failures)]

    def work(state):
        call_model()
        if errors:
            raise errors.pop(0)

    graph = graph_of(work, saver, retry_policy=THRICE)
    if failures == 3:
        with pytest.raises(ConnectionError):
            graph.invoke({"n": 0}, CONFIG)
    else:
        graph.invoke({"n": 0}, CONFIG)
    assert efforts(graph) == {"work": (["ConnectionError(0)", "ConnectionError(1)"], [CALL] * 3)}


def test_calls_before_a_pause_are_added_to_those_after_it():
    graph = graph_of(lambda state: call_model() or {"n": interrupt("?")})
    graph.invoke({"n": 0}, CONFIG)
    assert efforts(graph)["work"].calls == [CALL]
    graph.invoke(Command(resume=1), CONFIG)
    assert efforts(graph)["work"].calls == [CALL] * 2


def test_a_child_keeps_its_own_calls_unless_it_leaves_no_record():
    @task
    def child():
        call_model()
        return interrupt("?")

    graph = graph_of(lambda state: {"n": child().result()})
    graph.invoke({"n": 0}, CONFIG)
    graph.invoke(Command(resume=1), CONFIG)
    assert efforts(graph) == {"work": ([], [CALL]), "child": ([], [CALL])}


@pytest.mark.parametrize("wrap", [lambda call: call, effect])
def test_a_subgraphs_calls_count_once_for_the_node_that_runs_it(wrap):
    call = wrap(call_model)
    graph = graph_of(graph_of(lambda state: call(), checkpointer=False))
    graph.invoke({"n": 0}, CONFIG)
    assert efforts(graph) == {"work": ([], [CALL])}


def test_the_calls_of_an_effect_that_failed_are_kept():
    @effect
    def ask():
        call_model()
        raise ConnectionError

    graph = graph_of(lambda state: ask())
    with pytest.raises(ConnectionError):
        graph.invoke({"n": 0}, CONFIG)
    assert efforts(graph) == {"work": ([], [CALL])}


def test_a_call_keeps_the_price_that_held_when_it_was_made(saver):
    graph = graph_of(call_model, saver)
    for price in (0, 1e6, 2e6):
        graph.invoke({"n": 0}, CONFIG, budget=Budget(prices={"scripted": (price, price)}))
    reader = saver._log.reader("t", None)
    saved = map(reader.thaw, reader.stored_page("", None, 100))
    usages = [record.usage for one in saved for record in one.records.values() if record.usage]
    assert [call.cost for usage in usages for call in usage.calls] == [20, 10, 0]


@pytest.mark.parametrize("handler_fails", [False, True])
def test_a_node_and_its_error_handler_are_counted_once_each(handler_fails):
    def work(state):
        call_model()
        raise ValueError

    def handler(state):
        call_model()
        if handler_fails:
            raise KeyError

    graph = graph_of(work, error_handler=handler)
    if handler_fails:
        with pytest.raises(KeyError):
            graph.invoke({"n": 0}, CONFIG)
    else:
        graph.invoke({"n": 0}, CONFIG)
    assert [*efforts(graph).values()] == [([], [CALL] * 2)]
