import asyncio

import pytest

from perdure.func import entrypoint, task
from perdure.types import Command, RetryPolicy, interrupt
from tests.support.graphs import THREAD, Log, chain


def test_finished_tasks_do_not_run_again_after_a_pause_or_an_error(saver, durability):
    ran = []
    double = task(lambda n: ran.append(n) or 2 * n, name="double")

    @entrypoint(saver)
    def flow(numbers):
        doubled = [future.result() for future in [double(n) for n in numbers]]
        return sum(doubled) / interrupt("by?")

    flow.invoke([1, 2], THREAD, durability=durability)
    with pytest.raises(ZeroDivisionError):
        flow.invoke(Command(resume=0), THREAD, durability=durability)
    assert (flow.invoke(Command(resume=2), THREAD), sorted(ran)) == (3, [1, 2])


@pytest.mark.anyio
async def test_parallel_tasks_get_their_own_answers(saver):
    @task
    async def ask(question):
        return question, interrupt(question)

    @entrypoint(saver)
    async def flow(questions):
        return await asyncio.gather(*map(ask, questions))

    asked = (await flow.ainvoke(["a", "b"], THREAD))["__interrupt__"]
    answers = {one.id: one.value.upper() for one in asked}
    assert await flow.ainvoke(Command(resume=answers), THREAD) == [("a", "A"), ("b", "B")]


def test_previous_is_what_the_last_call_saved(saver):
    @entrypoint(saver)
    def total(n, *, previous=None):
        return entrypoint.final(value=previous, save=(previous or 0) + n)

    assert [total.invoke(n, THREAD) for n in (1, 2, 3)] == [None, 1, 3]


def test_a_task_is_retried_alone_and_streams_as_it_ends():
    failures = [ConnectionError()]

    @task(retry_policy=RetryPolicy(initial_interval=0, jitter=False))
    def fetch():
        if failures:
            raise failures.pop()
        return "page"

    graph = chain(Log, node=lambda _: {"log": [fetch().result()]}).compile()
    assert list(graph.stream({})) == [{"fetch": "page"}, {"node": {"log": ["page"]}}]


def test_waiting_parents_cannot_starve_their_children():
    @task
    def descend(depth):
        return depth and descend(depth - 1).result() + 1

    flow = entrypoint()(lambda depth: descend(depth).result())
    assert flow.invoke(40, {"max_concurrency": 1}) == 40


def test_a_task_needs_a_run():
    with pytest.raises(RuntimeError, match="'lonely' outside"):
        task(print, name="lonely")()
