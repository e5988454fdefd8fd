"""Runs and crons across kill -9, and across processes that share a database."""

from datetime import datetime

import pytest

from tests.server.servers import Gate, Process, Server, for_secrets, until


def finished(client, thread):
    until(lambda: client.threads.get(thread)["status"] != "busy")
    return client.threads.get(thread)["values"]["log"]


@pytest.mark.slow("sqlite", "temporal")
def test_after_kill_9_every_accepted_run_finishes_once_and_in_order(db, tmp_path):
    gates = {name: Gate(tmp_path / name) for name in ("sync", "async", "exit", "answer", "user")}
    with Server(db, "--config", "bare.json", env=for_secrets(db)) as server:
        client = server.sdk("ada@red")
        ids = {name: client.threads.create()["thread_id"] for name in gates}
        for name in ("sync", "async", "exit"):
            client.runs.wait(ids[name], "steps", input={"log": ["old"]})
            given = {"log": ["a"], "do": {"gate": gates[name].path}}
            client.runs.create(ids[name], "steps", input=given, durability=name)
            for word in "bc":
                client.runs.create(ids[name], "steps", input={"log": [word], "do": {}})
        do = {"ask": ["one?"], "gate_after": gates["answer"].path}
        client.runs.wait(ids["answer"], "steps", input={"do": do})
        client.runs.create(
            ids["answer"], "steps", command={"resume": "y", "update": {"log": ["u"]}}
        )
        do = {"gate": gates["user"].path, "tell": ["api_key"]}
        config = {"configurable": {"api_key": "k"}}
        stream = client.runs.stream(ids["user"], "steps", input={"do": do}, config=config)
        seen = [next(stream), next(stream)]
        for gate in gates.values():
            gate.reached()
        server.kill()
        for gate in gates.values():
            gate.open()
        server.start()
        for name in ("sync", "async", "exit"):
            log = finished(client, ids[name])
            assert log == [step for word in ("old", *"abc") for step in (word, "first", "act")]
        assert finished(client, ids["answer"]) == ["first", "u", "y"]
        seen += stream  # the client reconnects by itself
        told = seen[-2].data["log"][-1]
        assert (told["user"], told["api_key"], seen[-1].event) == (["ada@red", "red"], "k", "end")
        assert [part.id for part in seen[:-1]] == [str(n) for n in range(len(seen) - 1)]
        assert {r["status"] for id in ids.values() for r in client.runs.list(id)} == {"success"}


@pytest.mark.parametrize("db", ["postgres", "temporal"], indirect=True)
@pytest.mark.slow("temporal")
def test_a_replica_without_a_worker_streams_and_cancels_the_runs_of_a_worker(db, gate):
    with Server(db, "--no-worker") as api, api.sdk() as client:
        thread = client.threads.create()["thread_id"]
        given = {"do": {"emit": 2, "gate": gate.path}}
        stream = client.runs.stream(thread, "steps", input=given, stream_mode="custom")
        run_id = next(stream).data["run_id"]
        with Process("worker", "--db", db, "--drain-timeout", "0") as worker:
            assert [next(stream).data for _ in range(3)][-1] == "waiting"
            worker.process.terminate()
            assert worker.process.wait() == 0
            # Handed back or, if the worker ran out of time for that, left as after a crash.
            assert client.runs.get(thread, run_id)["status"] in ("pending", "running")
            worker.restart()
            assert [next(stream).data for _ in range(3)][-1] == "waiting"
            client.runs.cancel(thread, run_id, wait=True)
            assert [part.event for part in stream] == ["end"]
            assert client.runs.get(thread, run_id)["status"] == "interrupted"
            assert finished(client, thread) == ["first"]


@pytest.mark.slow("sqlite", "temporal")
def test_a_cron_fires_once_per_tick_with_two_servers_and_a_crash(server, client, thread):
    with Server(server.db, env=for_secrets(server.db)) as other:
        cron = client.crons.create_for_thread(thread, "steps", schedule="* * * * * *", input={})
        until(lambda: len(client.runs.list(thread)) >= 3)
        other.kill()
        until(lambda: len(client.runs.list(thread)) >= 4)
        client.crons.delete(cron["cron_id"])
        log, runs = finished(client, thread), client.runs.list(thread, limit=1000)
    made = sorted(int(datetime.fromisoformat(x["created_at"]).timestamp()) for x in (cron, *runs))
    # A late run may share a second with the next, but the nth cannot come before the nth tick.
    assert all(second >= made[0] + number for number, second in enumerate(made))
    assert log == ["first", "act"] * len(runs)
    assert {run["metadata"]["cron_id"] for run in runs} == {cron["cron_id"]}


@pytest.mark.slow("temporal")
def test_a_webhook_is_retried_and_follows_no_redirect(server, client, hooks):
    hooks.got.clear()
    run = client.runs.create(None, "steps", input={}, webhook=f"{hooks.url}/hooks/a?t=hush")
    until(lambda: len(hooks.got) == 2)
    assert "hush" not in server.log
    assert [path for path, _ in hooks.got] == ["/hooks/a?t=hush"] * 2
    body = hooks.got[1][1]
    assert (body["run_id"], body["status"]) == (run["run_id"], "success")
    assert body["values"] == {"log": ["first", "act"]}


@pytest.mark.slow
def test_a_run_that_kills_its_workers_is_given_up(tmp_path):
    db = tmp_path / "p.db"
    with Server(db, "--no-worker") as api, api.sdk() as client:
        thread = client.threads.create()["thread_id"]
        client.runs.create(thread, "steps", input={"do": {"die": True}})
        for _ in range(3):
            try:
                with Process("worker", "--db", db, "--max-crashes", "1", "--once") as worker:
                    worker.process.wait()
            except AssertionError:  # it died before it was seen to be ready
                continue
        [run] = client.runs.list(thread)
        assert "died" in client.runs.join(thread, run["run_id"])["__error__"]["message"]
        assert client.threads.get(thread)["status"] == "error"
