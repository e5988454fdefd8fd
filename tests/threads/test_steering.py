"""What `Threads` changes, and what a plain worker makes of that."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest

from perdure.checkpoint import connect
from perdure.checkpoint.memory import InMemorySaver
from perdure.errors import UnknownInterruptError
from perdure.testing import FakeClock
from perdure.threads import ThreadMovedError, Threads, UnknownThreadError
from perdure.types import Command
from perdure.worker import Worker
from tests.support.graphs import Log, chain, say
from tests.threads.conftest import BUILDER, at

TWO = {"asks": [{"value": "Pay 1?"}, {"value": "Pay 1000?"}]}


@dataclass
class Verdict:
    ok: bool


def log_of(graph, thread_id="t"):
    return graph.get_state(at(thread_id)).values["log"]


def test_a_signal_a_fork_and_a_deletion_need_only_an_id(saver):
    graph, threads = BUILDER.compile(saver, name="jobs"), Threads(saver)
    graph.invoke({"waits": True}, at("t"), user_id="ann")
    copy = threads.fork("t", "copy")
    assert (copy.status, copy.user_id, copy.next) == ("paused", "ann", ("work",))
    threads.signal("t", "go", 7)
    assert Worker(graph).run_once() == 1 and log_of(graph) == [7, "done"]
    threads.delete("t")
    assert [one.thread_id for one in threads.list()] == ["copy"]
    with pytest.raises(UnknownThreadError):
        threads.signal("t", "go")


def test_retry_has_a_worker_go_on_after_an_error_or_a_cancel(saver, tmp_path):
    graph, threads = BUILDER.compile(saver, name="jobs"), Threads(saver)
    (outage := tmp_path / "outage").touch()
    with FakeClock() as clock:
        with pytest.raises(LookupError):
            graph.invoke({"fails": str(outage), "naps": 60}, at("t"))
        outage.unlink()
        assert threads.retry("t") and threads.get("t").status == "queued"
        assert Worker(graph).run_once() == 1 and not threads.retry("t")
        assert threads.cancel("t")
        clock.advance(60)
        assert Worker(graph).run_once() == 0
        assert threads.retry("t") and Worker(graph).run_once() == 1
    assert (threads.get("t").status, threads.retry("t")) == ("done", False)


def test_retry_passes_no_breakpoint_and_no_question(saver):
    BUILDER.compile(saver, interrupt_before=["work"]).invoke({}, at("breakpoint"))
    BUILDER.compile(saver).invoke(TWO, at("question"))
    assert not any(map(Threads(saver).retry, ("breakpoint", "question")))


def test_an_answer_is_queued_for_a_worker_with_the_last_calls_config(jobs):
    graph, threads = jobs
    config = {"configurable": {"thread_id": "t", "shop": "eu"}}
    graph.invoke({"asks": [{"value": "Ok?", "allowed": ["boss"]}]}, config, user_id="ann")
    for refused in ("ann", "stranger", None):
        with pytest.raises(PermissionError):
            threads.answer("t", True, user_id=refused)
    threads.answer("t", Verdict(True), user_id="boss")
    assert (threads.get("t").status, threads.questions()) == ("queued", [])
    assert [one.thread_id for one in threads.list(status="queued")] == ["t"]
    assert threads.list(status="paused") == []
    assert Worker(graph).run_once() == 1
    assert log_of(graph) == [Verdict(True), "eu"]
    assert [one.by for one in graph.get_answers(at("t"))] == ["boss"]


def test_of_answers_that_race_one_is_taken_and_the_others_are_told_at_once(db, jobs):
    graph, threads = jobs
    graph.invoke(TWO, at("t"))

    def click(number):
        with connect(db) as saver:
            try:
                Threads(saver).answer("t", number)
            except UnknownInterruptError:
                return []
            return [number]

    with ThreadPoolExecutor(6) as pool:
        (winner,) = (number for taken in pool.map(click, range(6)) for number in taken)
    assert Worker(graph).run_once() == 1
    assert [one.value for one in threads.questions()] == ["Pay 1000?"]
    assert [one.answer for one in graph.get_answers(at("t"))] == [winner]


def test_a_queued_answer_never_goes_to_a_later_question(jobs):
    graph, threads = jobs
    graph.invoke(TWO, at("t"))
    threads.answer("t", "yes")
    graph.invoke(Command(resume="by a script"), at("t"))
    Worker(graph).run_once()
    view = threads.get("t")
    assert (view.status, [one.value for one in view.questions]) == ("paused", ["Pay 1000?"])


def test_an_answer_that_came_in_time_counts_however_late_its_worker_is(jobs):
    graph, threads = jobs
    with FakeClock() as clock:
        for id in ("t", "late"):
            graph.invoke({"asks": [{"value": "Ok?", "expires_in": 60, "default": "no"}]}, at(id))
        threads.answer("t", "yes")
        clock.advance(61)
        with pytest.raises(UnknownInterruptError, match="expired"):
            threads.answer("late", "yes")
        Worker(graph).run_once()
    assert (log_of(graph), log_of(graph, "late")) == (["yes", "done"], ["no", "done"])


def test_cancelling_a_queued_answer_opens_its_question_again(jobs):
    graph, threads = jobs
    graph.invoke(TWO, at("t"))
    threads.answer("t", "yes")
    assert threads.cancel("t") and not threads.cancel("t")
    assert Worker(graph).run_once() == 0
    assert [one.value for one in threads.get("t").questions] == ["Pay 1?"]


def test_a_second_press_of_continue_passes_no_breakpoint_that_nobody_saw(stored):
    graph, threads = chain(Log, a=say("a"), b=say("b")).compile(stored, name="g"), Threads(stored)
    graph.invoke({"log": []}, at("t"), interrupt_before=["a", "b"])
    seen = threads.get("t").checkpoint_id
    threads.resume("t", checkpoint_id=seen)
    for _ in ("queued", "over"):
        with pytest.raises(ThreadMovedError):
            threads.resume("t", checkpoint_id=seen)
        Worker(graph).run_once()
    assert (log_of(graph), threads.get("t").next) == (["a"], ("b",))


def test_a_plain_invoke_and_its_readers_make_no_queue(stored, jobs):
    graph, threads = jobs
    graph.invoke({"waits": True}, at("t"))
    threads.signal("t", "go")
    assert threads.list() and Worker(graph).run_once() == 1 and not threads.cancel("t")
    assert "perdure_runs" not in stored._database.tables()


def test_a_saver_in_memory_says_that_it_has_no_queue():
    BUILDER.compile(saver := InMemorySaver()).invoke(TWO, at("t"))
    with pytest.raises(TypeError, match="Only SQLite and Postgres have a queue"):
        Threads(saver).answer("t", "yes")
