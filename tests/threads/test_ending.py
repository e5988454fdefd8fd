"""A queued run that is done stores its last step, its last events and its end in one commit."""

import pytest
from langchain_core.callbacks import BaseCallbackHandler

from perdure._storage.queue.settling import settle
from perdure._storage.tables import Batch, Claim
from perdure.checkpoint import connect
from perdure.errors import GraphDrained, StorageError
from perdure.threads import Threads
from perdure.worker import Worker
from tests.support.graphs import Log, chain, say


@pytest.fixture
def before_the_commit(monkeypatch):
    """Has a function called once, when a worker is about to store a run's last write."""

    def install(meddle):
        waiting = [meddle]

        def late(log, chunks, endings):
            if waiting and any(ending.last_batch for ending in endings):
                waiting.pop()(log, endings[0])
            return settle(log, chunks, endings)

        monkeypatch.setattr("perdure.worker.recording.settle", late)

    return install


def counted(calls):
    def node(_):
        calls.append(len(calls))
        return {"log": [calls[-1]]}

    return node


def told(handle):
    return [(event.id, event.mode, event.data) for event in handle.events()]


def test_they_are_one_transaction_and_leave_no_trace_in_the_lease(postgres_url):
    with connect(postgres_url) as saver:
        graph = chain(Log, a=say("a")).compile(saver, name="g")
        handles = [graph.start({}) for _ in range(5)]
        assert Worker(graph).run_once() == 5
        sql = (
            "SELECT count(*) FROM perdure_runs r JOIN perdure_threads t USING (thread_id) "
            "JOIN perdure_events e USING (run_id) JOIN perdure_checkpoints c "
            "ON c.thread = t.key AND c.id = r.checkpoint WHERE t.status = 'done' AND t.events = 2 "
            "AND t.queued_for IS NULL AND r.xmin = t.xmin AND r.xmin = e.xmin AND r.xmin = c.xmin"
        )
        assert saver._log.rows.query(sql) == [[5]]
        assert [handle.result() for handle in handles] == [{"log": ["a"]}] * 5
        assert not saver._log.tables._lease._named


def test_a_run_that_was_fenced_off_tells_nothing_of_its_last_step(stored, before_the_commit):
    def take_over(log, ending):
        batch = ending.last_batch
        row = log.tables.thread(batch.thread_id)
        claim = Claim(batch.run, row.graph, None, row.updated_at, None, row.settings)
        log.tables.write(Batch(batch.thread_id, log.tables.new_run(), claim))

    before_the_commit(take_over)
    graph = chain(Log, a=counted([])).compile(stored, name="g")
    handle = graph.start({})
    with Worker(graph, poll=0.02):
        assert handle.result(60) == {"log": [1]}
    assert told(handle) == [(1, "updates", {"a": {"log": [1]}}), (2, "end", {"status": "done"})]


def test_the_last_step_is_kept_if_the_shared_commit_fails(stored, before_the_commit):
    def fail(*_):
        raise StorageError("The disk is full.")

    before_the_commit(fail)
    graph = chain(Log, a=counted(calls := [])).compile(stored, name="g")
    handle = graph.start({})
    with Worker(graph, poll=0.02):
        assert (handle.result(60), calls) == ({"log": [0]}, [0])


def test_the_run_ends_once_if_the_shared_commit_is_repeated(stored, monkeypatch):
    def twice(*arguments):
        settle(*arguments)
        return settle(*arguments)

    monkeypatch.setattr("perdure.worker.recording.settle", twice)
    graph = chain(Log, a=counted(calls := [])).compile(stored, name="g")
    handles = [graph.start({}, {"configurable": {"thread_id": "t"}}) for _ in range(2)]
    with Worker(graph, poll=0.02):
        assert [handle.result(60) for handle in handles] == [{"log": [0]}, {"log": [0, 1]}]
    assert (calls, [mode for _, mode, _ in told(handles[0])]) == ([0, 1], ["updates", "end"])


def test_a_cancel_that_comes_too_late_keeps_the_result(stored, before_the_commit):
    before_the_commit(lambda log, ending: log.queue.cancel(ending.run, "interrupt"))
    graph = chain(Log, a=say("a")).compile(stored, name="g")
    handle = graph.start({})
    Worker(graph).run_once()
    assert (handle.result(0), Threads(stored).get(handle.thread_id).status) == (
        {"log": ["a"]},
        "done",
    )


def test_the_last_step_is_kept_if_its_output_is_refused(stored, monkeypatch):
    def refuse(*_):
        raise GraphDrained("no output")

    graph = chain(Log, a=say("a")).compile(stored, name="g")
    handle = graph.start({})
    monkeypatch.setattr("perdure.worker.attempt.Attempt._success", refuse)
    Worker(graph).run_once()
    assert graph.get_state({"configurable": {"thread_id": handle.thread_id}})[:2] == (
        {"log": ["a"]},
        (),
    )
    assert [mode for _, mode, _ in told(handle)] == ["updates", "end"]


def test_a_callback_hears_of_the_end_only_when_it_is_stored(stored):
    class Looks(BaseCallbackHandler):
        def on_chain_end(self, outputs, *, parent_run_id=None, **_):
            if parent_run_id is None:
                seen.append(Threads(stored).list()[0].next)

    seen = []
    graph = chain(Log, a=say("a")).compile(stored, name="g")
    graph.start({})
    Worker(graph.with_config(callbacks=[Looks()])).run_once()
    assert seen == [()]
