"""Who is alive: on one machine, across machines, and after a restart of the server."""

import os
import signal
import tempfile
from datetime import timedelta

import pytest

from perdure._storage.tables import Batch
from perdure.checkpoint import connect
from tests.storage.test_postgres_faults import until
from tests.storage.test_processes import PIPELINE, START, Cast
from tests.storage.test_tables import NEW, begin
from tests.support.graphs import THREAD, Log, chain, say
from tests.support.postgres import Server, schema_of

LEASE = 1.5


@pytest.fixture
def cast(postgres_url, tmp_path, tmp_path_factory):
    cast = Cast(postgres_url, tmp_path, tmp_path_factory.getbasetemp() / "bytecode")
    yield cast
    cast.close()


def on_another_machine(cast, folder):
    """All that machines do not share, as far as a lease can tell, is the temporary folder."""
    cast.env["TMPDIR"] = tempfile.mkdtemp(dir=folder)
    return cast.start()


@pytest.fixture
def move_away(monkeypatch, tmp_path):
    return lambda: monkeypatch.setattr(tempfile, "tempdir", tempfile.mkdtemp(dir=tmp_path))


def test_a_frozen_process_loses_its_thread_and_can_change_nothing_when_it_wakes(
    cast, postgres_server
):
    processes = f"{schema_of(cast.url)}.perdure_processes"
    cast.url += "&lease=600"
    frozen = cast.start().run_to("inner1", "pipeline", input=START)
    rival, heir = cast.crowd(2)
    assert rival.run("pipeline")["error"] == "ThreadBusyError"
    frozen.process.send_signal(signal.SIGSTOP)
    postgres_server.sql(f"UPDATE {processes} SET lease = '1 ms'")
    until(lambda: cast.status() == "crashed")
    assert heir.run("pipeline")["log"][-1] == "last"
    before = cast.state("pipeline")
    frozen.process.send_signal(signal.SIGCONT)
    frozen.tell()
    assert frozen.hear()["error"] == "StaleRunError"
    assert (cast.state("pipeline"), cast.status()) == (before, "done")
    assert cast.work() == [*PIPELINE, "inner1"]  # only what was in flight
    assert frozen.run("chat", thread="u", input={"log": ["hi"]})["log"] == ["hi", "re:hi"]


def test_a_long_node_on_another_machine_keeps_its_thread_until_it_is_killed(
    cast, postgres_server, tmp_path
):
    renewed = f"SELECT max(seen_at) FROM {schema_of(cast.url)}.perdure_processes"
    cast.url += f"&lease={LEASE}"
    remote = on_another_machine(cast, tmp_path).run_to("inner1", "pipeline", input=START)
    outlived = postgres_server.sql(renewed)[0][0] + timedelta(seconds=LEASE)
    until(lambda: postgres_server.sql(renewed)[0][0] > outlived and cast.status() == "running")
    remote.kill()
    until(lambda: cast.status() == "crashed")
    assert cast.start().run("pipeline")["log"][-1] == "last"
    assert cast.work() == PIPELINE


def test_a_death_on_another_machine_is_not_guessed_from_a_missing_file(cast, tmp_path):
    cast.url += "&lease=600"
    on_another_machine(cast, tmp_path).run_to("first", "pipeline", input=START).kill()
    assert cast.status() == "running"


def test_a_run_that_ended_without_releasing_is_dead_to_other_machines(postgres_url, move_away):
    with connect(postgres_url, lease=600) as here, connect(postgres_url) as there:
        tables, other = here._log.tables, there._log.tables
        runs = [tables.new_run() for _ in range(2)]
        for run in runs:
            tables.hold(run)
            tables.write(Batch(str(run), run, NEW))
        unheld = begin(tables)
        move_away()
        tables.drop(runs[0])
        until(lambda: not other.alive(runs[0]) and not other.alive(unheld))
        assert other.alive(runs[1])
        here.close()
        until(lambda: not other.alive(runs[1]))


def test_a_lease_runs_anew_from_a_restart():
    with Server() as server:
        url = server.schema_url()
        with connect(url, lease=600) as saver:
            tables = saver._log.tables
            tables.hold(run := tables.new_run())
            tables.write(Batch("t", run, NEW))
            processes = f"{saver._database.schema}.perdure_processes"
            server.sql(f"UPDATE {processes} SET seen_at = now() - interval '1 hour'")
            server.restart()
            with connect(url) as other:
                assert other._log.tables.alive(run)
                server.sql(f"UPDATE {processes} SET lease = interval '1 millisecond'")
                until(lambda: not other._log.tables.alive(run))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_saver_serves_both_sides_of_a_fork(postgres_url):
    with connect(postgres_url) as saver:
        graph = chain(Log, a=say("a")).compile(saver)
        graph.invoke(START, THREAD)
        if (child := os.fork()) == 0:
            try:
                for _ in range(20):
                    graph.invoke(START, {"configurable": {"thread_id": "child"}})
                saver.close()
            finally:
                os._exit(0)
        for _ in range(19):
            graph.invoke(START, THREAD)
        os.waitpid(child, 0)
        for name in ("t", "child"):
            assert (
                graph.get_state({"configurable": {"thread_id": name}}).values["log"] == ["a"] * 20
            )
        assert saver._database.pool.broke_at < 0
