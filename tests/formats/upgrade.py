"""A live server of the last release meets this one. Run by `make test-upgrade`, as it needs Git."""

import subprocess
import sys

import pytest

from benchmarks.processes import last_release
from perdure.checkpoint import connect
from perdure.durable import Encryption
from perdure.threads import Threads
from tests.server.servers import Gate, Server, until
from tests.storage.kit import on_disk
from tests.support.databases import new_database

HUSH = "hunter2"


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    return last_release(tmp_path_factory.mktemp("release"))


@pytest.mark.parametrize("key", [{}, {"PERDURE_ENCRYPTION_KEY": Encryption.new_key()}], ids=len)
@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
def test_its_runs_go_on_once_and_it_can_write_no_more(request, released, tmp_path, kind, key):
    gates = {name: Gate(tmp_path / name) for name in ("sync", "exit", "answer")}
    with new_database(request, kind) as db, Server(db, env=released | key) as old:
        client = old.sdk()
        ids = {name: client.threads.create()["thread_id"] for name in (*gates, "waits")}
        for name in ("sync", "exit"):
            given = {"log": ["a"], "do": {"gate": gates[name].path}}
            client.runs.create(ids[name], "steps", input=given, durability=name)
            client.runs.create(ids[name], "steps", input={"log": ["b"], "do": {}})
        do = {"ask": ["Pay?"], "gate_after": gates["answer"].path}
        client.runs.wait(ids["answer"], "steps", input={"do": do})
        client.runs.create(ids["answer"], "steps", command={"resume": "yes"})
        secret = {"configurable": {"api_key": HUSH}}
        do = {"signal": "go", "tell": ["api_key"]}
        client.runs.wait(ids["waits"], "steps", input={"do": do}, config=secret)
        for gate in gates.values():
            gate.reached()

        with connect(db, serde=Encryption(*key.values()) if key else None) as saver:
            threads = Threads(saver)
            for gate in gates.values():
                gate.open()
            until(lambda: all(threads.get(ids[name]).status == "crashed" for name in gates))
            threads.signal(ids["waits"], "go", "came")
        assert kind == "postgres" or HUSH.encode() not in on_disk(db)
        command = [sys.executable, "-m", "perdure", "threads", "--db", db]
        refused = subprocess.run(command, env=released, capture_output=True, text=True)
        assert "Upgrade Perdure" in refused.stderr

        with Server(db, env=key) as new:
            client = new.sdk()
            until(lambda: all(client.threads.get(id)["status"] == "idle" for id in ids.values()))
            logs = {name: client.threads.get(id)["values"]["log"] for name, id in ids.items()}
            assert logs["sync"] == logs["exit"] == ["a", "first", "act", "b", "first", "act"]
            assert logs["answer"] == ["first", "yes"] and HUSH in str(logs["waits"])
            ended = {run["status"] for id in ids.values() for run in client.runs.list(id)}
            assert ended == {"success"}
