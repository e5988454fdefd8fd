"""The programs in examples/ do what their docstrings say. `refund.py` is tested in tests/cli."""

import json
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from starlette.testclient import TestClient

from benchmarks.processes import perdure, until
from perdure.checkpoint import connect
from perdure.testing import replay
from perdure.threads import Threads

EXAMPLES = Path(__file__).parent.parent / "examples"
DONE = {"count": 30, "summarised": 29, "failures": ["Document 13 is damaged."]}


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_batch_runs_in_one_process():
    command = perdure("run", f"{EXAMPLES}/documents.py:batch", "--input", '{"count": 30}', "--json")
    assert json.loads(subprocess.check_output([*command, "--record"]))["values"] == DONE
    example = runpy.run_path(str(EXAMPLES / "documents.py"))
    with connect(".perdure/perdure.db") as saver:
        for thread in Threads(saver).list():
            replay(example[thread.graph], saver, thread.thread_id).check()


def test_a_batch_runs_on_a_worker():
    targets = [f"{EXAMPLES}/documents.py:{name}" for name in ("batch", "summariser")]
    with subprocess.Popen(perdure("worker", *targets, "--db", "batch.db")) as worker:
        try:
            said = subprocess.check_output([sys.executable, EXAMPLES / "documents.py", "30"])
        finally:
            worker.kill()
    assert said.decode().splitlines()[-1] == str(DONE)


def test_a_manager_approves_a_refund_while_the_customer_chats():
    support = runpy.run_path(str(EXAMPLES / "support.py"))
    ann, maria = ({"headers": {"x-user": name}} for name in ("ann", "maria"))
    with support["agent"], TestClient(support["app"]) as client:
        assert client.get("/chat", **ann).json() == []
        for text in ("Please refund A-1042", "Any news?"):
            streamed = client.post("/chat", json={"text": text}, **ann).text
            assert streamed.count("data: ") > 1
            assert 'event: end\ndata: {"status": "done"}' in streamed
        assert client.get("/approvals", **ann).json() == []
        [approval] = client.get("/approvals", **maria).json()
        path, yes = f"/approvals/{approval['thread_id']}", {"json": {"approved": True}}
        codes = [client.post(path, **yes, **who).status_code for who in (ann, maria, maria)]
        assert codes == [404, 200, 409]
        assert until(lambda: client.get("/chat", **ann).json()[-1] == "Order A-1042 is refunded.")
        assert until(lambda: support["threads"].get("chat-ann").status == "done")
        replay(support["agent"], "support.db", "chat-ann").check()
        assert [*support["payments"].values()] == ["A-1042"]
        assert client.get("/agents/threads/chat-ann", **maria).status_code == 404
        assert client.get("/agents/threads/chat-ann").status_code == 401
