"""A random durable program is seen to do the same, however it is nested or interrupted."""

import asyncio
import operator
import random
from collections import Counter
from datetime import UTC, datetime
from typing import Annotated, TypedDict

import pytest

from perdure.checkpoint.memory import InMemorySaver
from perdure.durable import effect, effect_key, sleep, wait_for
from perdure.errors import GraphRecursionError
from perdure.func import entrypoint, task
from perdure.graph import END, START, StateGraph
from perdure.testing import FakeClock
from perdure.types import Command, RetryPolicy, Send, interrupt
from perdure.worker import Worker
from tests.support.graphs import THREAD, Slot, chain

UNATTENDED = ("pay", "flaky", "sleep", "signal", "timed", "task")
ACTS = (*UNATTENDED, "ask", "expiring")
AT_ONCE = RetryPolicy(initial_interval=0, jitter=False, retry_on=ConnectionError, max_attempts=9)


class Story(TypedDict):
    log: Annotated[list, operator.add]


class World:
    def __init__(self):
        self.paid, self.tried = {}, set()

    def pay(self, label):
        assert effect_key() not in self.paid
        self.paid[effect_key()] = label
        return "paid"

    def flaky(self, label):
        if effect_key() not in self.tried:
            self.tried.add(effect_key())
            raise ConnectionError
        return self.pay(label)

    def act(self, kind, label):
        match kind:
            case "pay" | "flaky":
                return effect(getattr(self, kind))(label)
            case "sleep":
                return sleep(25) and "slept"
            case "signal":
                return wait_for(label)
            case "timed":
                try:
                    return wait_for(label, timeout=35)
                except TimeoutError:
                    return "too late"
            case "ask":
                return interrupt(label)
            case "expiring":
                return interrupt(label, expires_in=45, default="nobody")
        return task(lambda: [self.act("pay", label), self.act("sleep", label)])().result()


def program(rng, world, kinds=ACTS):
    """Rounds of one node, and then of some Sends side by side."""
    rounds, width = rng.randint(1, 3), rng.randint(1, 2)
    first, second = (rng.choices(kinds, k=rng.randint(1, 3)) for _ in range(2))

    def doing(acts, name):
        return {"log": [[world.act(kind, f"{name}{n}") for n, kind in enumerate(acts)]]}

    builder = StateGraph(Story).add_edge(START, "one")
    builder.add_node("one", lambda _: doing(first, "one"), retry_policy=AT_ONCE)
    builder.add_node("each", lambda name: doing(second, name), retry_policy=AT_ONCE)
    builder.add_node("join", lambda _: None).add_edge("each", "join")
    builder.add_conditional_edges("one", lambda _: [Send("each", f"s{n}-") for n in range(width)])
    return builder.add_conditional_edges(
        "join", lambda state: "one" if len(state["log"]) < rounds * (width + 1) else END
    )


def flat(builder, saver):
    return builder.compile(saver)


def as_node(checkpointer):
    return lambda builder, saver: chain(Story, inner=builder.compile(checkpointer)).compile(saver)


def twice(builder, saver):
    return chain(Story, middle=as_node(None)(builder, None)).compile(saver)


def in_a_task(builder, saver):
    call = task(builder.compile().invoke, name="call")
    return entrypoint(saver)(lambda story: call(story).result())


NESTINGS = {
    "subgraph": as_node(None),
    "lasting": as_node(True),
    "unsaved": as_node(False),
    "twice": twice,
    "task": in_a_task,
}


def observed(seed, nest, kinds=ACTS, edits=False, **options):
    """What the thread waits for after each move of a random user, and how it all ends."""
    rng, world, seen = random.Random(seed), World(), []
    graph = nest(program(rng, world, kinds), InMemorySaver())
    with FakeClock(datetime(2030, 1, 1, tzinfo=UTC)) as clock:
        graph.invoke({"log": []}, THREAD, **options)
        while (state := graph.get_state(THREAD)).next:
            asked = sorted(state.interrupts, key=lambda one: str(one.value))
            seen.append(([one.value for one in asked], Counter(world.paid.values())))
            chosen, move = rng.choice(asked), f"move {len(seen)}"
            if edits and len(seen) % 3 == 1:
                graph.update_state(THREAD, {"log": []})
                graph.invoke(None, THREAD, **options)
            if rng.random() < 0.5:
                clock.advance(10)
            elif isinstance(chosen.value, str):
                graph.invoke(Command(resume={chosen.id: move}), THREAD, **options)
            elif chosen.value["kind"] == "signal":
                graph.signal(THREAD, chosen.value["name"], move)
            Worker(graph).run_once()
    return seen, state.values, Counter(world.paid.values())


@pytest.mark.parametrize("nesting", NESTINGS)
@pytest.mark.parametrize("seed", range(6))
def test_nesting_changes_nothing(seed, nesting):
    durability = ("sync", "async", "exit")[seed % 3]
    assert observed(seed, NESTINGS[nesting], durability=durability) == observed(seed, flat)


@pytest.mark.parametrize("nesting", ["subgraph", "unsaved", "twice"])
@pytest.mark.parametrize("seed", range(6))
def test_edits_that_start_a_subgraph_over_change_nothing(seed, nesting):
    durability = ("sync", "async", "exit")[seed % 3]
    edited = observed(seed, NESTINGS[nesting], UNATTENDED, edits=True, durability=durability)
    assert edited == observed(seed, flat, UNATTENDED)


def nested(depth):
    graph = chain(Slot, inner=lambda _: {"value": interrupt("?")})
    for _ in range(depth):
        graph = chain(Slot, inner=graph.compile())
    return graph


@pytest.mark.parametrize("is_async", [False, True])
def test_a_hundred_nested_subgraphs_pause_and_resume(saver, is_async):
    graph = nested(100).compile(saver)
    for given in ({}, Command(resume="deep")):
        call = graph.ainvoke if is_async else graph.invoke
        result = asyncio.run(call(given, THREAD)) if is_async else call(given, THREAD)
        assert graph.get_state(THREAD, subgraphs=True).values == {} or result == {"value": "deep"}
    assert result == {"value": "deep"}


def test_a_graph_that_calls_itself_for_ever_is_told_the_limit():
    graph = chain(Slot, again=lambda state: graph.invoke(state)).compile()
    with pytest.raises(GraphRecursionError, match="inside 200 others"):
        graph.invoke({})
