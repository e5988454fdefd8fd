import pytest
from pydantic import BaseModel, ValidationError

from perdure.errors import (
    EmptyInputError,
    SwallowedInterruptError,
    UnknownCheckpointError,
    UnknownInterruptError,
)
from perdure.types import Command, interrupt
from tests.support.graphs import THREAD, Log, beside, chain, say


def ask(question="?"):
    return lambda _: {"log": [interrupt(question)]}


@pytest.mark.parametrize("answer", [None, False, 0, "", {}, [], {1: 2}, {"a": None}])
def test_any_value_is_an_answer(saver, answer):
    graph = chain(Log, ask=ask()).compile(saver)
    graph.invoke({}, THREAD)
    assert graph.invoke(Command(resume=answer), THREAD) == {"log": [answer]}


def test_an_answer_to_a_finished_thread_runs_nothing(saver):
    graph = chain(Log, ask=ask(), refund=say("refund")).compile(saver)
    graph.invoke({}, THREAD)
    results = [graph.invoke(Command(resume="yes"), THREAD) for _ in range(2)]
    assert results == [{"log": ["yes", "refund"]}] * 2


def test_a_resent_or_unknown_id_changes_nothing(saver):
    graph = chain(Log, one=ask(), two=ask()).compile(saver)
    (first,) = graph.invoke({}, THREAD)["__interrupt__"]
    graph.invoke(Command(resume={first.id: 1}), THREAD)
    before = graph.get_state(THREAD)
    for id in (first.id, "f" * 32):
        with pytest.raises(UnknownInterruptError, match=id):
            graph.invoke(Command(resume={id: 1}), THREAD)
    assert graph.get_state(THREAD) == before


def test_several_questions_take_answers_by_id_in_any_order(saver, durability):
    graph = beside(Log, a=ask("a"), b=ask("b"), c=say("c")).compile(saver)
    a, b = graph.invoke({}, THREAD, durability=durability)["__interrupt__"]
    with pytest.raises(UnknownInterruptError, match="multiple pending"):
        graph.invoke(Command(resume="which?"), THREAD)
    assert graph.invoke(Command(resume={b.id: 2}), THREAD)["__interrupt__"] == [a]
    assert graph.invoke(Command(resume=1), THREAD) == {"log": [1, 2, "c"]}


def test_a_schema_converts_an_answer_and_a_bad_one_leaves_the_question(saver):
    class Refund(BaseModel):
        amount: int

    graph = chain(Log, a=lambda _: {"log": [interrupt("?", response_schema=Refund)]}).compile(saver)
    (asked,) = graph.invoke({}, THREAD)["__interrupt__"]
    assert asked.response_schema["required"] == ["amount"]
    with pytest.raises(ValidationError):
        graph.invoke(Command(resume={"amount": "all"}), THREAD)
    assert graph.get_state(THREAD).interrupts == (asked,)
    assert graph.invoke(Command(resume={"amount": "5"}), THREAD) == {"log": [Refund(amount=5)]}


@pytest.mark.parametrize("nested", [False, True])
def test_an_answer_that_fails_the_node_can_be_replaced(saver, nested):
    builder = chain(Log, a=lambda _: {"log": [interrupt(1), interrupt(2)["key"]]})
    graph = (chain(Log, inner=builder.compile()) if nested else builder).compile(saver)
    graph.invoke({}, THREAD)
    graph.invoke(Command(resume="first"), THREAD)
    with pytest.raises(TypeError):
        graph.invoke(Command(resume="malformed"), THREAD)
    assert graph.invoke(Command(resume={"key": 2}), THREAD) == {"log": ["first", 2]}


def test_an_answer_at_an_old_checkpoint_forks(saver):
    graph = chain(Log, ask=ask()).compile(saver)
    graph.invoke({}, THREAD)
    paused = graph.get_state(THREAD).config
    graph.invoke(Command(resume="yes"), THREAD)
    assert graph.invoke(Command(resume="no"), paused) == {"log": ["no"]}
    assert {"log": ["yes"]} in [state.values for state in graph.get_state_history(THREAD)]


@pytest.mark.parametrize("nested", [False, True])
def test_a_swallowed_pause_is_an_error_that_names_the_node(saver, nested):
    call = chain(Log, ask=ask()).compile().invoke if nested else interrupt

    def careless(state):
        try:
            call(state)
        except Exception:
            return {"log": ["approved"]}

    with pytest.raises(SwallowedInterruptError, match="'careless'"):
        chain(Log, careless=careless).compile(saver).invoke({}, THREAD)


def test_an_edit_keeps_a_finished_siblings_write(saver):
    graph = beside(Log, ask=ask(), done=say("done")).compile(saver)
    graph.invoke({}, THREAD)
    graph.update_state(THREAD, {"log": ["edit"]}, as_node="ask")
    assert graph.get_state(THREAD).values == {"log": ["done", "edit"]}


def test_replay_starts_at_a_subgraphs_checkpoint(saver):
    ran = []
    inner = chain(Log, one=lambda _: ran.append(1), two=ask()).compile()
    graph = chain(Log, inner=inner).compile(saver)
    graph.invoke({}, THREAD)
    at = graph.get_state(THREAD, subgraphs=True).tasks[0].state.config
    graph.invoke(Command(resume="yes"), THREAD)
    assert graph.invoke(None, at)["__interrupt__"]
    assert (graph.invoke(Command(resume="no"), THREAD), ran) == ({"log": ["no"]}, [1])


def test_a_resume_reuses_the_context(saver):
    graph = chain(Log, ask=ask(), use=lambda _, runtime: {"log": [runtime.context]}).compile(saver)
    graph.invoke({}, THREAD, context={"plan": "pro"})
    assert graph.invoke(Command(resume=1), THREAD)["log"] == [1, {"plan": "pro"}]


def test_there_must_be_something_to_continue(saver):
    graph = chain(Log, ask=ask()).compile(saver)
    for input in (None, Command(resume=1)):
        with pytest.raises(EmptyInputError, match="'t'"):
            graph.invoke(input, THREAD)
    graph.invoke({}, THREAD)
    with pytest.raises(UnknownCheckpointError, match="'nope'"):
        graph.invoke(None, {"configurable": {"thread_id": "t", "checkpoint_id": "nope"}})
