"""Retries, timeouts, error handlers and draining."""

import asyncio

import pytest

from perdure._model.policies import retry_delay
from perdure.errors import GraphDrained, NodeError, NodeTimeoutError
from perdure.graph import START, StateGraph
from perdure.runtime import RunControl
from perdure.testing import ScriptedModel
from perdure.types import Command, RetryPolicy, TimeoutPolicy, interrupt
from tests.support.graphs import THREAD, Log, chain, say

QUICK = RetryPolicy(initial_interval=0, jitter=False)


def alone(node, **policies):
    return StateGraph(Log).add_node("node", node, **policies).add_edge(START, "node")


@pytest.mark.parametrize(
    ("error", "attempts"),
    [(ConnectionError, [1, 2, 3]), (Exception, [1, 2, 3]), (ValueError, [1]), (OSError, [1])],
)
def test_only_errors_that_may_pass_are_retried(error, attempts):
    seen = []

    def node(_, runtime):
        seen.append(runtime.execution_info.node_attempt)
        raise error

    with pytest.raises(error):
        alone(node, retry_policy=QUICK).compile().invoke({})
    assert seen == attempts


def test_the_delay_doubles_and_jitter_stays_under_the_cap():
    policy = [RetryPolicy(max_attempts=10**6, max_interval=3)]
    delays = [retry_delay(policy, Exception(), attempt, 0.25) for attempt in (1, 2, 3, 4, 5000)]
    assert delays == [0.75, 1.25, 2.25, 3, 3]


def test_a_handler_takes_over_after_the_retries_and_the_node_is_not_run_again(saver):
    runs = []

    def node(_):
        runs.append(1)
        raise ConnectionError("down")

    def handle(_, error: NodeError):
        return Command(update={"log": [error.node, interrupt("?")]}, goto="fallback")

    builder = alone(node).set_node_defaults(retry_policy=QUICK, error_handler=handle)
    builder.add_node("next", pytest.fail).add_edge("node", "next").add_node("fallback", say("f"))
    graph = builder.compile(saver)
    graph.invoke({}, THREAD)
    assert (graph.invoke(Command(resume=1), THREAD), len(runs)) == ({"log": ["node", 1, "f"]}, 3)


@pytest.mark.anyio
@pytest.mark.parametrize("kind", ["run", "idle"])
async def test_a_stuck_node_times_out(kind):
    async def stuck(_):
        await asyncio.Event().wait()

    graph = alone(stuck, timeout=TimeoutPolicy(**{f"{kind}_timeout": 0.01})).compile()
    with pytest.raises(NodeTimeoutError, match=f"'node' exceeded its {kind} timeout"):
        await graph.ainvoke({})


@pytest.mark.anyio
async def test_a_model_can_be_called_under_an_idle_timeout():
    async def node(_):
        return {"log": [(await ScriptedModel(["hi"]).ainvoke("?")).content]}

    graph = alone(node, timeout=TimeoutPolicy(idle_timeout=60)).compile()
    assert await graph.ainvoke({}) == {"log": ["hi"]}


def test_a_sync_node_cannot_have_a_timeout():
    with pytest.raises(ValueError, match="async def"):
        alone(say(1), timeout=1).compile()


def test_a_drain_stops_between_steps_and_the_thread_goes_on(saver):
    control = RunControl()
    graph = chain(Log, a=lambda _: control.request_drain("deploy"), b=say("b")).compile(saver)
    with pytest.raises(GraphDrained, match="deploy"):
        graph.invoke({}, THREAD, control=control)
    assert graph.invoke(None, THREAD) == {"log": ["b"]}
