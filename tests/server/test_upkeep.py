"""Deletion, retention and key rotation reach the server's rows, with no server up."""

import asyncio
import json
import re
from contextlib import closing
from pathlib import Path
from typing import TypedDict

import pytest

from perdure._memory import served
from perdure._model.errors import ThreadBusyError
from perdure._project.graphs import Served
from perdure._project.project import Project
from perdure._storage import live, schema
from perdure._storage.encryption import Encryption
from perdure._storage.log import NO_GRAPH
from perdure._storage.queue.events import Chunk, Event
from perdure._storage.queue.settling import RunEnding, RunOutcome, settle
from perdure._storage.tables import Batch, Claim, QueuedClaim, Release
from perdure._threads.submitting import submit
from perdure.agents import Memory
from perdure.cache.sqlite import SqliteCache
from perdure.checkpoint import connect
from perdure.durable import Retention, sleep
from perdure.graph import START, StateGraph
from perdure.server.backend import Backend
from perdure.server.tables.assistants import id_of_graph
from perdure.server.tables.crons import Cron
from perdure.testing import FakeClock
from tests.cli.conftest import folder, here  # noqa: F401
from tests.server.test_crash_points import work
from tests.storage.kit import on_disk
from tests.support.databases import new_database
from tests.support.graphs import chain


class State(TypedDict):
    n: int


BUILDER = StateGraph(State).add_node("add", lambda s: {"n": s["n"] + 1}).add_edge(START, "add")
TABLES = ("threads", "labels", "runs", "events", "crons")
OLD, NEW = Encryption.new_key(), Encryption.new_key()


@pytest.fixture(params=["sqlite", "postgres"])
def db(request):
    with new_database(request, request.param) as where:
        yield where


@pytest.fixture
def backend(db):
    with connect(db) as saver:
        yield serving(saver)


def serving(saver):
    return Backend(saver, Project({"g": Served("g", BUILDER.compile())}))


def queue(backend, id, **order):
    assistant = backend.assistants.get(id_of_graph("g"))
    submit(backend.log, [draft := backend.draft(assistant, {"input": {"n": 1}, **order}, id)])
    return draft.run


def claim(backend, run, token, release=None):
    """As a worker's first write does."""
    row = backend.log.tables.thread(run.thread_id)
    taken = Claim(row.run, "g", None, row.updated_at, row.owner)
    queued = QueuedClaim(run.run_id, 1, row.queue_revision, True)
    backend.log.tables.write(Batch(run.thread_id, token, taken, queued_run=queued, release=release))
    return backend.queue.get(run.run_id)


def fill(backend, id, owner="alice"):
    """A thread with rows in every table. Returns its run, which has every sealed column."""
    backend.catalog.create(backend.new_thread(id, owner, {"topic": id}))
    config = {"configurable": {"thread_id": id}}
    BUILDER.compile(backend.saver).invoke({"n": 1}, config)
    run = queue(backend, id, webhook="http://127.0.0.1/hook")
    run = claim(backend, run, backend.log.tables.new_run(), Release("done", None, 0.0))
    chunk = Chunk(run.run_id, id, 1, [Event(n, "values", b"{}") for n in (1, 2)])
    output, error = map(backend.log.rows.pack, ({"n": 2}, {"why": "none"}))
    settle(
        backend.log,
        [chunk],
        [RunEnding(run, RunOutcome("success", output, error, keeps_request=True))],
    )
    body = {"of": id, "order": {}}
    backend.crons.create(Cron(f"of {id}", owner, id, id_of_graph("g"), 0, 0, None, body))
    return run


def counts(backend):
    return {t: backend.queue.rows.query(f"SELECT count(*) FROM perdure_{t}")[0][0] for t in TABLES}


@pytest.fixture
def command(request, db):
    return lambda *arguments: request.getfixturevalue("here")(*arguments, "--db", str(db))


def forget(db):
    with Memory(db) as memory:
        assert memory.forget(user_id="alice").sessions == 1


@pytest.mark.parametrize("db", ["sqlite"], indirect=True)
@pytest.mark.parametrize("kind", ["cron", "assistant", "run"])
def test_what_is_deleted_leaves_the_file(db, backend, kind):
    run = fill(backend, "t")
    table, delete, id = {
        "cron": ("body FROM perdure_crons", backend.crons.delete, "of t"),
        "assistant": ("body FROM perdure_crons", backend.assistants.delete, id_of_graph("g")),
        "run": ("hook FROM perdure_runs", backend.queue.delete, run),
    }[kind]
    [(blob,)] = backend.queue.rows.query(f"SELECT {table}")
    assert blob in on_disk(Path(db))
    delete(id)
    assert blob not in on_disk(Path(db))


@pytest.mark.parametrize("way", ["saver", "command", "forget"])
def test_a_deleted_thread_takes_its_rows_and_no_others(db, backend, command, way):
    fill(backend, "kept", "bob")
    before = counts(backend)
    assert all(before.values())
    fill(backend, "doomed\x1b")
    queue(backend, "doomed\x1b")
    with connect(db) as saver:
        delete = {
            "saver": saver.delete_thread,
            "command": lambda id: command("delete", id),
            "forget": lambda _: forget(db),
        }[way]
        delete("doomed\x1b")
        assert counts(backend) == before and backend.catalog.get("kept").metadata

        backend.catalog.create(backend.new_thread("yet to run", "alice", {"a": 1}))
        queue(backend, "yet to run")
        delete("yet to run")
        assert counts(backend) == before


def belongings(backend, user):
    """One of each thing that a user can have outside their own threads."""
    order = {"input": {"about": f"{user}'s asthma"}, "user": {"identity": user, "jwt": "hunter2"}}
    body = {"graph_id": "g", "config": {"api_key": "hunter2"}, "context": {}}
    backend.assistants.create(user, user, {**body, "name": "first"})
    backend.assistants.revise(backend.assistants.get(user), {**body, "name": "second"})
    backend.crons.create(Cron(user, user, None, id_of_graph("g"), 0, 0, 9e9, {"order": order}))
    backend.store.put((*served.home_of(user), "notes"), "k", {"of": user})
    queue(backend, None, **order)
    return queue(backend, "shared", **order)


@pytest.fixture
def keyed(monkeypatch, db):
    if "://" in str(db):
        monkeypatch.setenv("PERDURE_ENCRYPTION_KEY", NEW)


def test_export_and_forget_reach_all_that_the_server_keeps_for_a_user(db, keyed, backend):
    backend.catalog.create(backend.new_thread("shared", "carol", {}))
    belongings(backend, "a")
    before = counts(backend), backend.assistants.all(None), backend.store.list_namespaces()
    belongings(backend, "a.b")
    with Memory(db) as memory:
        data = json.loads(json.dumps(memory.export(user_id="a.b").to_dict()))
        assert [cron["order"] for cron in data["crons"]] == [{"input": {"about": "a.b's asthma"}}]
        assert [one["name"] for one in data["assistants"]] == ["first", "second"]
        assert [run["order"]["input"] for run in data["runs"]] == [{"about": "a.b's asthma"}] * 2
        assert [item["value"] for item in data["items"]] == [{"of": "a.b"}]
        assert "hunter2" not in str(data)
        memory.forget(user_id="a.b", sessions=False)
        assert backend.crons.get("a.b")
        memory.forget(user_id="a.b")
    after = counts(backend), backend.assistants.all(None), backend.store.list_namespaces()
    assert after == before
    assert backend.queue.rows.query("SELECT count(*) FROM perdure_assistant_versions") == [[3]]


def test_forget_names_a_run_of_the_users_that_is_under_way_on_anothers_thread(db, keyed, backend):
    backend.catalog.create(backend.new_thread("shared", "carol", {}))
    tables = backend.log.tables
    live.enter(tables, token := tables.new_run(), NO_GRAPH)
    run = claim(backend, belongings(backend, "alice"), token)
    with Memory(db) as memory:
        with pytest.raises(ThreadBusyError, match="shared"):
            memory.forget(user_id="alice")
        settle(backend.log, (), [RunEnding(run, RunOutcome("success", keeps_request=True))])
        live.leave(tables, token)
        memory.forget(user_id="alice")
    assert backend.queue.last_kept("shared", begun=True) is None and backend.catalog.get("shared")


def test_forget_empties_the_node_cache_in_its_file(tmp_path):
    with connect(path := tmp_path / "db") as saver, closing(SqliteCache(path=path)) as cache:
        cache.set({(key := (("node",), "digest")): ("her asthma", None)})
        Memory(saver).forget(user_id="alice")
        assert cache.get([key]) == {}


def test_a_thread_ages_out_with_its_rows_unless_a_run_is_queued(backend):
    fill(backend, "queued")
    queue(backend, "queued", after_seconds=3600)
    before = counts(backend)
    fill(backend, "idle")
    for dry_run in (True, False):
        report = backend.saver.apply_retention(Retention(max_age=0), dry_run=dry_run)
        assert (report.threads_deleted, report.threads_spared) == (1, 1)
    assert counts(backend) == before

    # As if the run were queued just after the pass had looked.
    with pytest.raises(ThreadBusyError):
        backend.log.delete("queued", "idle")
    assert counts(backend) == before


def test_a_claimed_run_keeps_its_thread_for_as_long_as_its_worker_lives(backend, command):
    fill(backend, "other")
    fill(backend, "t")
    tables = backend.log.tables
    live.enter(tables, token := tables.new_run(), NO_GRAPH)
    try:
        claim(backend, queue(backend, "t"), token)
        before = counts(backend)
        with pytest.raises(ThreadBusyError):
            backend.saver.delete_thread("t")
        assert "is busy" in command("delete", "other", "t").err
        assert counts(backend) == before
    finally:
        live.leave(tables, token)
    backend.saver.prune(["t", "other"], strategy="delete")
    assert not any(counts(backend).values())


def test_credentials_are_kept_only_while_their_thread_will_wake(db):
    napping = chain(State, nap=lambda _: sleep(86_400) and None).compile()
    with connect(db) as saver, FakeClock() as clock:
        backend = Backend(saver, Project({"g": Served("g", napping)}))
        made = [queue(backend, None, config={"token": "t0"}, on_completion="keep") for _ in "ab"]
        asyncio.run(work(backend))

        def kept():
            clock.advance(61)
            backend.queue.forget_old()
            return [
                "t0" in str(backend.queue.parts(run.run_id, "request", "shown")) for run in made
            ]

        assert kept() == [True, True]
        backend.log.cancel(made[0].thread_id)
        assert kept() == [False, True]


def test_emptying_a_history_keeps_the_thread_and_the_output(backend):
    backend.catalog.create(backend.new_thread("t", None, {"a": 1}))
    run, stateless = queue(backend, "t"), queue(backend, None)
    asyncio.run(work(backend))
    backend.saver.delete_for_runs([run.run_id])
    assert backend.catalog.get("t")[2:6:3] == ({"a": 1}, "new") and not list(
        backend.saver.list(None)
    )
    assert backend.queue.parts(stateless.run_id, "output") == [{"n": 2}]


def test_upkeep_adds_no_table_and_notices_a_server_that_comes_later(db):
    with connect(db, serde=Encryption(NEW)) as saver:
        BUILDER.compile(saver).invoke({"n": 1}, {"configurable": {"thread_id": "t"}})
        assert saver.reencrypt().complete
        assert saver.apply_retention(Retention(max_age=0)).threads_deleted == 1
        assert not saver._database.tables() & {"perdure_runs", "perdure_crons"}
        with connect(db) as other:
            fill(backend := serving(other), "t")
            saver.delete_thread("t")
            assert not any(counts(backend).values())


def everything(backend, run):
    parts = backend.queue.parts(run.run_id, "shown", "request", "error", "output", "hook")
    lists = backend.queue.events.after(run.run_id, 0), backend.crons.all(None)
    assistant = backend.assistants.versions(id_of_graph("g"))
    return [*parts, *lists, assistant, backend.catalog.get(run.thread_id).metadata]


@pytest.mark.parametrize("old", [[], [OLD]], ids=["plain", "rotated"])
def test_the_old_key_can_be_dropped_after_reencrypt(db, old, monkeypatch):
    monkeypatch.setattr("perdure._storage.reencryption._BATCH", 2)
    with connect(db, serde=Encryption(*old) if old else None) as saver:
        backend = serving(saver)
        made = [fill(backend, id) for id in ("a", "b\x00", "c")]
        before = [everything(backend, run) for run in made]
        assert all(map(all, before))
    with connect(db, serde=Encryption(NEW, *old)) as saver:
        first, second = saver.reencrypt(), saver.reencrypt()
        assert first.complete and second.complete and second.records == 0
    with connect(db, serde=Encryption(NEW, require_encrypted=True)) as saver:
        backend = serving(saver)
        assert [everything(backend, run) for run in made] == before


def test_reencrypt_names_a_row_that_it_cannot_read_and_does_the_rest(db, command, monkeypatch):
    with connect(db, serde=Encryption(OLD)) as saver:
        fill(backend := serving(saver), "t")
        backend.queue.rows.execute("UPDATE perdure_crons SET body = ?", b"\x00damaged")
    monkeypatch.setenv("PERDURE_ENCRYPTION_KEY", f"{NEW},{OLD}")
    result = command("reencrypt")
    assert result.code == 1 and "cron 'of t': A record is damaged" in result.err
    with connect(db, serde=Encryption(NEW)) as saver:
        assert serving(saver).assistants.all(None)
        report = saver.reencrypt()
        assert (report.complete, list(report.server_left)) == (False, ["cron 'of t'"])


def test_reencrypt_undoes_no_change_of_the_servers(db):
    with connect(db) as saver, connect(db, serde=Encryption(NEW)) as rotating:
        fill(backend := serving(saver), "t")
        together = rotating._log.rows.together

        def after_a_change(statements):
            del rotating._log.rows.together
            backend.catalog.update(backend.catalog.get("t"), {"topic": "new"})
            return together(statements)

        rotating._log.rows.together = after_a_change
        rotating.reencrypt()
        assert backend.catalog.get("t").metadata == {"topic": "new"}


def test_every_sealed_column_beside_the_log_is_declared():
    for table in schema.TABLES.values():
        if table.group in ("queue", "server"):
            assert tuple(re.findall(r"(\w+) \{blob\}", table.columns)) == table.sealed
