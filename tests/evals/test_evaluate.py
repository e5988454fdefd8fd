import asyncio
import sys
import threading
import time
from dataclasses import dataclass
from functools import partial

import numpy
import pytest
from langchain_core.messages import AIMessage

from perdure.agents import Agent, Workflow
from perdure.checkpoint import connect
from perdure.durable import Budget, Limit, sleep, spawn, wait_for
from perdure.errors import RunFailedError
from perdure.evals import (
    CaseError,
    ExperimentChangedError,
    aevaluate,
    evaluate,
    get_experiment,
    list_experiments,
    trial_graph,
)
from perdure.func import entrypoint, task
from perdure.graph import START, StateGraph
from perdure.testing import ScriptedModel
from perdure.threads import Threads, UnknownThreadError
from perdure.types import Send, interrupt
from perdure.worker import Worker
from tests.evals.samples import Sum, correct, double, doubles, graph, graph_of, outs, ran


def test_a_failed_trial_scores_0_and_stays_in_the_mean():
    cases = [*doubles(1, -1, 3), {"inputs": {"n": 4}, "outputs": {"out": 9}}]
    judge = lambda inputs: {"key": "size", "score": inputs["n"], "comment": "big"}  # noqa: E731
    found = evaluate(graph, cases, [correct, judge], name="a", repeats=2)
    assert found.scores == {"correct": 0.5, "size": 2.0}
    assert (found.total, found.failed, found.finished) == (8, 2, True)
    assert (found.tokens, found.cost, found.target) == (0, 0, "doubler")
    assert [(t.case, t.repeat) for t in found.results[:3]] == [(0, 0), (0, 1), (1, 0)]
    assert outs(found)[::2] == [2, None, 6, 8]
    assert found.results[2].error == "LookupError: no such number"
    assert found.results[2].scores == {"correct": 0, "size": 0}
    assert found.results[0].comments == {"size": "big"}
    assert found.latency > 0


@pytest.mark.parametrize("stop", [sys.exit, pytest.fail])
def test_what_is_no_exception_fails_only_its_trial(stop):
    target = graph_of(lambda state: stop("No.") if state["n"] == 1 else double(state))
    judge = lambda inputs: stop("No.") if inputs["n"] == 2 else True  # noqa: E731
    found = evaluate(target, doubles(1, 2, 3, 4), [judge, correct], name="a")
    assert (found.scores, found.failed) == ({"score": 0.5, "correct": 0.75}, 2)


def test_what_evaluators_may_take_and_return():
    async def later(*, outputs):
        return numpy.float32(outputs["out"]) > 1

    def several(**given):
        given["outputs"].clear()
        return [{"key": "score", "score": len(given)}, {"key": "half", "score": 0.5}]

    def within(outputs, most):
        return outputs["out"] <= most

    evaluators = [several, later, lambda outputs: outputs["out"], partial(within, most=1)]
    found = evaluate(graph, doubles(1), evaluators, name="a")
    assert found.scores == {"score": 3, "half": 0.5, "later": 1, "score_2": 2, "within": 0}


@pytest.mark.parametrize("bad", [None, "0.9", float("nan"), {"key": "k"}, [], KeyError("x")])
def test_an_evaluator_that_fails_scores_0_and_spares_the_others(bad):
    def judge(inputs):
        if inputs["n"] == 2 and isinstance(bad, Exception):
            raise bad
        return bad if inputs["n"] == 2 else {"key": "k", "score": 1}

    found = evaluate(graph, doubles(1, 2), [judge, correct], name="a")
    assert (found.scores, found.failed) == ({"k": 0.5, "correct": 1}, 1)
    assert found.results[1].error.startswith("Evaluator 'judge' failed.")


@pytest.mark.parametrize(
    ("change", "kind", "said"),
    [
        ({"target": 3}, TypeError, "The target must be"),
        ({"cases": []}, CaseError, "no cases"),
        ({"cases": {"inputs": {}}}, TypeError, "a list of cases"),
        ({"cases": [{"inputs": {"n": 1}, "output": 2}]}, CaseError, "Did you mean 'outputs'"),
        ({"cases": [*doubles(1), {"n": 1}]}, CaseError, 'Case 1: the case has no "inputs"'),
        ({"cases": [{"inputs": {"nn": 1}}]}, CaseError, "the target has no input 'nn'"),
        ({"cases": [{"inputs": {"N": 1, "out": 1}}]}, CaseError, "no input 'N'. Did you mean 'n'"),
        ({"cases": [{"inputs": "one"}]}, CaseError, "takes an object"),
        ({"cases": [{"inputs": {"n": 1}}]}, CaseError, 'no case has "outputs"'),
        ({"cases": [{"inputs": {"n": 1}, "answers": "yes"}]}, CaseError, "must be a list"),
        ({"evaluators": []}, ValueError, "no evaluators"),
        ({"evaluators": [lambda run, example: 1]}, TypeError, "'run'.*reference_outputs"),
        ({"name": ""}, ValueError, "name must be"),
        ({"repeats": 0}, ValueError, "repeats must be"),
        ({"db": 3}, TypeError, "db must be"),
        ({"allow": [double]}, TypeError, "allow must list"),
        ({"stubs": {"pay": "paid"}}, TypeError, "stubs must be"),
        ({"allow": "pay", "stubs": {"pay": double}}, ValueError, "Choose one"),
    ],
)
def test_a_mistake_is_refused_before_any_trial(change, kind, said):
    usual = {"target": graph, "cases": doubles(1), "evaluators": [correct], "name": "a"}
    with pytest.raises(kind, match=said):
        evaluate(**usual | change)


def test_every_kind_of_target():
    @dataclass
    class Twice:
        n: int

    @entrypoint()
    def functional(n):
        return task(lambda: n * 2)().result()

    async def plain(n):
        return n * 2

    def typed(state) -> Twice:
        return {"out": Twice(state["n"])}

    flow = Workflow().add_node("w", lambda n: n * 2).add_edge(START, "w").add_edge("w", "__end__")
    agent = Agent(model=ScriptedModel([lambda messages: messages[-1].text * 2]))

    def output(target, inputs):
        (trial,) = evaluate(target, [{"inputs": inputs}], [ran], name="a").results
        assert trial.error is None
        return trial.outputs

    assert output(functional, 2) == output(plain, 2) == output(flow, 2)["output"] == 4
    assert output(agent, "ab")["output"] == "abab"
    assert output(graph_of(typed).builder, {"n": 2})["out"] == Twice(2)


def test_async_code_runs_on_the_callers_loop():
    async def main():
        loop = asyncio.get_running_loop()

        async def target(inputs):
            return asyncio.get_running_loop() is loop

        return await aevaluate(target, [{"inputs": 1}], [lambda outputs: outputs], name="a")

    assert asyncio.run(main()).scores == {"score": 1}


@pytest.mark.parametrize(
    ("concurrency", "limit", "at_once"), [(12, None, 12), (3, None, 3), (8, 2, 2)]
)
def test_how_many_trials_run_at_once(concurrency, limit, at_once):
    together, running, most = threading.Barrier(at_once, timeout=30), set(), []

    def work(state):
        running.add(state["n"])
        together.wait()
        most.append(len(running))
        running.remove(state["n"])
        return double(state)

    builder = StateGraph(Sum).add_node(work, limit=limit and Limit("work", concurrency=limit))
    target = builder.add_edge(START, "work")
    found = evaluate(target, doubles(*range(12)), [correct], name="a", concurrency=concurrency)
    assert (found.scores, max(most)) == ({"correct": 1}, at_once)


def test_tokens_and_cost_are_the_targets():
    usage = {"input_tokens": 1000, "output_tokens": 100, "total_tokens": 1100}
    model = ScriptedModel([AIMessage("ok", usage_metadata=usage)] * 20)

    def ask(state):
        model.invoke("first")
        return {"out": task(lambda: model.invoke("second").text)().result()}

    priced = graph_of(ask, budget=Budget(prices={"scripted": (2, 10)}))
    found = evaluate(priced, doubles(1, 2), [lambda: bool(model.invoke("judge"))], name="a")
    assert (found.tokens, found.cost) == (4400, pytest.approx(0.012))
    assert evaluate(graph_of(ask), doubles(1), [ran], name="a").cost is None


def test_answers_go_to_questions_and_signals_in_their_order_and_sleeps_are_skipped():
    def ask(state):
        first = interrupt("first?", allowed=["boss"])
        sleep(86400)
        return {"out": [first, wait_for("paid"), interrupt("third?", response_schema=int)]}

    given = [["a", "b", "3"], ["a", "b"], ["a", "b", "three"]]
    cases = [{"inputs": {"n": 1}, "answers": answers} for answers in given]
    whole, short, wrong = evaluate(graph_of(graph_of(ask)), cases, [ran], name="a").results
    assert whole.outputs["out"] == ["a", "b", 3]
    assert "waits for answer 3" in short.error and "third?" in short.error
    assert wrong.error.startswith("ValidationError")


def test_parallel_questions_are_answered_in_the_order_of_their_tasks():
    got = {}
    builder = StateGraph(Sum).add_node("ask", lambda n: got.update({n: interrupt(n)}))
    builder.add_conditional_edges(START, lambda _: [Send("ask", n) for n in range(4)])
    evaluate(builder, [{"inputs": {}, "answers": [*"abcd"]}], [ran], name="a")
    assert got == dict(enumerate("abcd"))


@pytest.mark.parametrize(
    ("options", "said"),
    [({"interrupt_before": ["work"]}, "breakpoint"), ({"budget": Budget(steps=0)}, "budget")],
)
def test_a_pause_that_no_answer_ends_fails_the_trial(options, said):
    found = evaluate(graph_of(double, **options), doubles(1), [correct], name="a")
    assert found.scores == {"correct": 0} and said in found.results[0].error


def test_a_case_has_a_context_and_a_user():
    target = graph_of(lambda state, runtime: {"out": [runtime.context, runtime.user_id]})
    case = {"inputs": {"n": 1}, "context": {"shop": "eu"}, "user_id": "ann"}
    assert outs(evaluate(target, [case], [ran], name="a")) == [[{"shop": "eu"}, "ann"]]


@pytest.fixture(params=["sqlite", "postgres"])
def db(request, tmp_path):
    return (
        request.getfixturevalue("postgres_url") if request.param == "postgres" else tmp_path / "e"
    )


def test_a_name_stands_for_one_experiment(db):
    calls = []
    target = graph_of(lambda state: calls.append(1) or double(state))
    usual = {"target": target, "cases": doubles(1, -1), "name": "a", "db": db}

    def above(least):
        return lambda outputs: outputs["out"] > least

    first = evaluate(**usual, evaluators=[above(1)])
    with pytest.warns(UserWarning, match="nothing is run"):
        assert evaluate(**usual, evaluators=[above(1)], concurrency=1) == first
    for change in (
        {"target": graph},
        {"stubs": {"pay": double}},
        {"cases": doubles(1, 2)},
        {"evaluators": [above(2)]},
        {"repeats": 2},
        {"allow": ["pay"]},
    ):
        with pytest.raises(ExperimentChangedError, match=f"in its {next(iter(change))},"):
            evaluate(**{**usual, "evaluators": [above(1)], **change})
    assert len(calls) == 2

    second = evaluate(graph, doubles(3), [correct], name="b", db=db)
    assert get_experiment(db, "a") == first
    listed = [(one.name, one.scores, one.failed) for one in list_experiments(db)]
    assert listed == [("b", {"correct": 1}, 0), ("a", {"score": 0.5}, 1)]
    with connect(db) as saver:
        threads = Threads(saver)
        assert threads.get(second.results[0].thread_id).parent_id == second.thread_id
        threads.delete(second.results[0].thread_id)
        assert get_experiment(saver, "b").scores == {"correct": 1}
        threads.delete(first.thread_id)
        assert [one.thread_id for one in threads.list()] == [second.thread_id]
    with pytest.raises(UnknownThreadError, match="no experiment 'a'"):
        get_experiment(db, "a")
    assert evaluate(**usual, evaluators=[ran]).scores == {"ran": 0.5}


def test_a_cancelled_experiment_can_be_read_and_goes_on(tmp_path):
    seen = []

    def work(state):
        seen.append(state["n"])
        if seen == [1, 2]:
            Threads(saver).cancel("experiment:a")
        return double(state)

    with connect(tmp_path / "e.db") as saver:
        run = partial(evaluate, graph_of(work), doubles(1, 2, 3), [correct], name="a", db=saver)
        with pytest.raises(RunFailedError, match="cancelled"):
            run(concurrency=1)
        part = get_experiment(saver, "a")
        assert (part.finished, part.ended, outs(part), len(part.cases)) == (False, 1, [2], 3)
        assert (run().scores, seen.count(1), seen.count(3)) == ({"correct": 1}, 1, 1)


def test_a_worker_takes_the_trials_that_have_its_terms(tmp_path):
    left = threading.Event()

    def work(state, runtime):
        while state["n"] == 2 and not (runtime.drain_requested or left.is_set()):
            time.sleep(0.01)
        return {"out": "there" if left.is_set() else "here"}

    def leave(ended, total):
        if ended:
            raise InterruptedError

    target, stale = graph_of(work), graph_of(double)
    run = partial(evaluate, target, doubles(1, 2, 3), [ran], name="a", db=tmp_path / "e.db")
    with pytest.raises(InterruptedError):
        run(concurrency=1, on_progress=leave)
    left.set()
    trials = partial(trial_graph, evaluators=[ran], name="a")
    with connect(tmp_path / "e.db") as saver:
        for other in (target, trials(stale), trials(target, allow=["pay"])):
            assert Worker(other, checkpointer=saver).run_once() == 0
        Worker(trials(target), checkpointer=saver).run_once()
        assert get_experiment(saver, "a").finished
        assert outs(run())[::2] == ["here", "there"]


def test_a_worker_that_is_already_there_gets_its_share(tmp_path, monkeypatch):
    monkeypatch.setattr("perdure.evals._running._HEAD_START", 3600)
    together = threading.Barrier(2, timeout=30)

    async def target(inputs):
        await asyncio.to_thread(together.wait)
        return id(asyncio.get_running_loop())

    trials, cases = trial_graph(target, [ran], name="a"), [{"inputs": 1}, {"inputs": 2}]
    with connect(tmp_path / "e.db") as saver, Worker(trials, checkpointer=saver, concurrency=1):
        found = evaluate(target, cases, [ran], name="a", db=tmp_path / "e.db")
    assert (found.failed, len({trial.outputs for trial in found.results})) == (0, 2)


def test_the_targets_real_threads_are_left_alone(tmp_path):
    real = graph_of(double, name="doubler")
    parent = entrypoint(name="parent")(lambda n: spawn(real, [{"n": n}]))
    with connect(tmp_path / "e.db") as saver:
        real.copy({"checkpointer": saver}).start({"n": 1})
        parent.copy({"checkpointer": saver}).invoke(1, {"configurable": {"thread_id": "p"}})
        evaluate(real, doubles(1), [correct], name="a", db=tmp_path / "e.db")
        assert [one.status for one in Threads(saver).list(graph="doubler")] == ["queued"] * 2
