"""What `Threads` shows, with no graph's code."""

from datetime import UTC, datetime

import pytest

from perdure._threads import diagnosis
from perdure.durable import wait_for
from perdure.graph import START, StateGraph
from perdure.testing import FakeClock
from perdure.threads import Threads, UnknownThreadError
from perdure.types import interrupt
from tests.threads.conftest import BUILDER, Job, at


@pytest.fixture
def threads(saver, tmp_path):
    graph, other = BUILDER.compile(saver, name="jobs"), BUILDER.compile(saver, name="other")
    graph.invoke({}, at("done", metadata={"shop": "eu", "size": 2}), user_id="ann")
    other.invoke({"asks": [{"value": "Own?"}]}, at("own"), user_id="ann")
    asked = {
        "value": {"pay": 5},
        "allowed": ["boss"],
        "expires_in": datetime(2100, 1, 1, tzinfo=UTC),
    }
    graph.invoke({"asks": [asked]}, at("boss's", metadata={"shop": "us"}), user_id="bob")
    graph.invoke({"asks": [{"value": "Nobody's?"}]}, at("script"))
    graph.invoke({"waits": True}, at("waits"), user_id="bob")
    with pytest.raises(LookupError):
        graph.invoke({"fails": str(tmp_path)}, at("failed"))
    return Threads(saver)


def ids(found):
    return [one.thread_id for one in found]


def test_a_view_says_where_a_thread_stands(threads):
    paused, failed, done = map(threads.get, ("boss's", "failed", "done"))
    assert (paused.status, paused.graph, paused.user_id) == ("paused", "jobs", "bob")
    assert (paused.next, paused.error, paused.metadata) == (("work",), None, {"shop": "us"})
    (asked,) = paused.questions
    assert (asked.thread_id, asked.value, asked.approvers) == ("boss's", {"pay": 5}, ("boss",))
    assert asked.deadline == datetime(2100, 1, 1, tzinfo=UTC)
    assert (failed.status, failed.error) == ("error", "LookupError('no stock')")
    assert (done.status, done.next, done.questions) == ("done", (), ())
    assert threads.get("waits").questions == ()


@pytest.mark.parametrize(
    ("filters", "found"),
    [
        ({}, ["failed", "waits", "script", "boss's", "own", "done"]),
        ({"status": "paused", "user_id": "bob"}, ["waits", "boss's"]),
        ({"graph": "other"}, ["own"]),
        ({"metadata": {"shop": "eu", "size": 2.0}}, ["done"]),
        ({"status": "queued"}, []),
        ({"status": "paused", "limit": 1}, ["waits"]),
    ],
)
def test_filters(threads, filters, found):
    assert ids(threads.list(**filters)) == found


def test_pages_miss_and_repeat_nothing(threads):
    first = threads.list(limit=4)
    assert first + threads.list(after=first[-1]) == threads.list()
    assert threads.list(after=first[1].cursor, limit=2) == first[2:]


def test_each_user_gets_the_questions_that_they_may_answer(threads):
    whose = {user: ids(threads.questions(user_id=user)) for user in ("ann", "bob", "boss", None)}
    assert whose == {
        "ann": ["own"],
        "bob": [],
        "boss": ["boss's"],
        None: ["script", "boss's", "own"],
    }
    with FakeClock(datetime(2100, 1, 2, tzinfo=UTC)):
        assert threads.questions(user_id="boss") == []


@pytest.mark.parametrize("method", ["get", "cancel", "retry", "fork", "delete", "resume"])
def test_anothers_thread_is_like_none(threads, method):
    for thread_id in ("boss's", "script", "missing"):
        with pytest.raises(UnknownThreadError, match="not found"):
            getattr(threads, method)(thread_id, user_id="boss")
    assert len(threads.list()) == 6


@pytest.mark.parametrize("wrong", [{"status": "busy"}, {"limit": -1}, {"after": "nowhere"}])
def test_a_wrong_argument_is_named(threads, wrong):
    with pytest.raises(ValueError, match=next(iter(wrong))):
        threads.list(**wrong)


@pytest.mark.anyio
async def test_the_async_forms_are_the_same(threads):
    assert await threads.alist(user_id="ann") == threads.list(user_id="ann")
    assert await threads.aget("own") == threads.get("own")
    assert await threads.aquestions() == threads.questions()


def test_a_signal_that_an_edit_has_carried_over_is_listed_once(saver):
    def work(_state):
        return {"log": [wait_for("go"), interrupt("Sure?")]}

    graph = StateGraph(Job).add_node(work).add_edge(START, "work").compile(saver)
    graph.signal(at("t"), "go", 1)
    graph.invoke({}, at("t"))
    graph.update_state(at("t"), {"naps": 0}, as_node=START)
    shown = diagnosis.explained(saver._log, saver._log.thread("t"))
    assert [(one["source"], one["answer"]) for one in shown["answers"]] == [("signal", 1)]
