"""When crons tick, on both schedulers, and how Temporal's Schedules follow the database."""

import asyncio
import time
from datetime import UTC, datetime
from types import SimpleNamespace
from uuid import uuid4

import pytest
from temporalio.service import RPCError

from perdure._storage.encryption import Encryption
from perdure.checkpoint import connect
from perdure.server.schedules import CronTimetable, next_tick
from perdure.server.tables.assistants import id_of_graph
from perdure.server.tables.crons import Cron, Crons
from perdure.worker.temporal import Temporal, TemporalScheduler, schedules
from tests.server.servers import until
from tests.server.test_upkeep import queue, serving
from tests.support import temporal

YEARLY, EACH_SECOND = "0 0 1 1 *", "* * * * * *"


@pytest.fixture
def backend(postgres_url):
    with connect(postgres_url) as saver:
        yield serving(saver)


@pytest.fixture
def via():
    return Temporal(temporal.shared_server().address, temporal.new_queue())


@pytest.fixture(params=["embedded", "temporal"])
def worker(request, backend):
    on = request.getfixturevalue("via") if request.param == "temporal" else None
    return lambda: backend.worker(scheduler=on and TemporalScheduler(on))


def add(backend, schedule, next_at=None, **timing):
    order = {"input": {"n": 1}, "metadata": {"note": "CANARY"}}
    body = {"schedule": schedule, "enabled": True, "metadata": {}, "order": order, **timing}
    body["on_run_completed"], at = "keep", time.time()
    next_at = next_at or next_tick(body, at)
    backend.crons.create(
        Cron(id := str(uuid4()), None, None, id_of_graph("g"), at, at, next_at, body)
    )
    return id


def change(backend, id, **timing):
    body = {**(old := backend.crons.get(id)).body, **timing}
    assert backend.crons.update(old, body, next_tick(body, time.time()))


def runs(backend):
    return [status for (status,) in backend.queue.rows.query("SELECT status FROM perdure_runs")]


def utc(text):
    return datetime.fromisoformat(text).replace(tzinfo=UTC).timestamp()


def test_a_time_of_day_does_not_come_again_in_the_hour_that_the_clocks_repeat():
    body = {"schedule": "30 1 * * *", "timezone": "America/New_York", "enabled": True}
    assert next_tick(body, utc("2030-11-03 05:10")) == utc("2030-11-03 05:30")
    assert next_tick(body, utc("2030-11-03 06:10")) == utc("2030-11-04 06:30")


def test_missed_ticks_make_one_run_and_a_damaged_cron_holds_up_no_other(backend, worker, caplog):
    damaged, ended = add(backend, YEARLY, 1.0), add(backend, EACH_SECOND, 2.0, end_time=99.0)
    backend.queue.rows.execute(
        "UPDATE perdure_crons SET body = ? WHERE cron_id = ?", b"\0bad", damaged
    )
    add(backend, EACH_SECOND, enabled=False)
    with worker(), worker():
        until(lambda: "success" in runs(backend) and f"Cron {damaged} cannot" in caplog.text)
    assert (len(runs(backend)), backend.crons.get(ended).next_at) == (1, None)


def test_a_worker_that_runs_once_fires_what_is_due_and_can_be_read(backend, postgres_url):
    with connect(postgres_url, serde=Encryption(Encryption.new_key())) as keyed:
        add(SimpleNamespace(crons=Crons(keyed._log.rows)), YEARLY, 1.0)
    add(backend, YEARLY, 2.0)
    assert (backend.worker().run_once(), runs(backend)) == (1, ["success"])


def described(server, via, cron_id):
    """None if the cron has no Schedule."""
    id = f"{via.task_queue}/cron/{cron_id}"
    try:
        return server.ask(lambda client: client.get_schedule_handle(id).describe())
    except RPCError:
        return None


def coming(server, via, cron_id):
    found = described(server, via, cron_id)
    return [at.timestamp() for at in found.info.next_action_times] if found else []


def test_a_schedule_brings_the_ticks_and_holds_only_ids(backend, via, monkeypatch):
    monkeypatch.setattr(schedules, "_LATE", 1000)  # so that nothing else does
    monkeypatch.setattr(schedules, "_LISTED", 60)
    server, id = temporal.shared_server(), add(backend, EACH_SECOND)
    with backend.worker(scheduler=TemporalScheduler(via)):
        until(lambda: runs(backend).count("success") >= 2)
    listed = until(lambda: [w for w in server.workflows(via.task_queue) if id in w.id])
    history = server.ask(lambda client: client.get_workflow_handle(listed[0].id).fetch_history())
    schedule = until(lambda: described(server, via, id)).raw_description
    for stored in ([schedule], history.events):
        data = b"".join(part.SerializeToString() for part in stored)
        assert (id.encode() in data, b"CANARY" in data) == (True, False)


def passes(schedules, done):
    """Reconciles until `done`, as a worker does."""

    async def main():
        while not await asyncio.to_thread(done):
            await schedules.reconcile()
            await asyncio.sleep(0.05)

    asyncio.run(asyncio.wait_for(main(), 60))


def test_schedules_tick_when_the_embedded_scheduler_would(backend, via):
    server, new_york = temporal.shared_server(), {"timezone": "America/New_York"}
    wanted = {
        # The clocks skip this time, and repeat the next.
        add(backend, "30 2 * 3 0#2", utc("2060-03-14 07:00"), **new_york): "2061-03-13 07:00",
        add(backend, "30 1 * 11 0#1", utc("2060-11-07 05:30"), **new_york): "2061-11-06 05:30",
        add(backend, "0 0 13 * 5", utc("2060-01-02 00:00")): "2060-01-09 00:00",  # either day
        add(backend, "15 0 0 L 2 *", utc("2099-02-28 00:00:15")): "2100-02-28 00:00:15",
    }
    ending = add(backend, YEARLY, utc("2060-01-01"), end_time=utc("2061-06-01"))
    every = lambda: all(coming(server, via, id) for id in (*wanted, ending))  # noqa: E731
    passes(schedules.Schedules(via, CronTimetable(backend)), every)
    for id, second in wanted.items():
        found = until(lambda id=id: coming(server, via, id))
        assert found[:2] == [backend.crons.get(id).next_at, utc(second)]
    assert until(lambda: coming(server, via, ending)) == [utc("2060-01-01"), utc("2061-01-01")]


def test_schedules_catch_up_with_changes_that_no_worker_saw(backend, via, monkeypatch):
    monkeypatch.setattr(schedules, "_RELIST", 0)
    server, timetable = temporal.shared_server(), CronTimetable(backend)
    ids = changed, disabled, deleted, lost, used = [add(backend, YEARLY) for _ in range(5)]

    def agree():
        return all(coming(server, via, id)[:1] == timetable.ticks(id, 1) for id in ids)

    passes(schedules.Schedules(via, timetable), agree)
    change(backend, changed, timezone="Asia/Kolkata")
    change(backend, disabled, enabled=False)
    backend.crons.delete(deleted)
    server.ask(lambda client: client.get_schedule_handle(f"{via.task_queue}/cron/{lost}").delete())
    passes(later := schedules.Schedules(via, timetable), agree)
    passes(later, lambda: not any(described(server, via, id) for id in (disabled, deleted)))

    last = timetable.ticks(used, schedules._LISTED)[-1]  # as if the others had all fired
    backend.queue.rows.execute("UPDATE perdure_crons SET next_at = ? WHERE cron_id = ?", last, used)
    passes(later, agree)


@pytest.mark.slow
def test_runs_and_crons_wait_for_a_temporal_that_is_down_or_has_forgotten(backend, caplog):
    temporal.require()
    with temporal.Server() as server:
        via, id = Temporal(server.address), add(backend, EACH_SECOND)
        with backend.worker(scheduler=TemporalScheduler(via)):
            for has_died in (False, True):
                accepted, before = queue(backend, None).run_id, len(runs(backend))
                if not has_died:
                    until(lambda: "Crons wait" in caplog.text and "Runs wait" in caplog.text)
                    assert runs(backend) == ["pending"]
                server.start()
                until(lambda id=accepted: backend.queue.get(id).status == "success")
                until(lambda: (found := described(server, via, id)) and found.info.num_actions)
                until(lambda before=before: runs(backend).count("success") > before)
                server.stop()
