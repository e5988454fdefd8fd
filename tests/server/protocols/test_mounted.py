"""The protocols in `create_app`, under a prefix, in an application that never runs its lifespan."""

import json
import sys
from contextlib import closing
from uuid import uuid4

import pytest
from fastapi import FastAPI
from starlette.testclient import TestClient

from perdure.func import entrypoint
from perdure.graph import START, StateGraph
from perdure.server import create_app, protocols
from perdure.types import interrupt
from tests.server.project.security import ruled
from tests.server.protocols.test_a2a import sent_by_older_client
from tests.server.protocols.test_mcp import POSTING
from tests.support.graphs import Log


@entrypoint()
def shout(text: str) -> str:
    return text.upper()


@pytest.fixture
def http(tmp_path):
    agents = create_app({"shout": shout}, db=tmp_path / "db", auth=lambda request: "ann")
    (app := FastAPI()).mount("/my/agents", agents)
    with TestClient(app, base_url="https://shop.example/my/agents") as client:
        yield client
    agents.close()


def test_each_protocol_is_served(http):
    start = {"id": 1, "method": "run.start", "params": {"assistant_id": "shout", "input": "a"}}
    run_id = http.post("/threads/t/commands", json=start).json()["result"]["run_id"]
    assert http.get(f"/threads/t/runs/{run_id}/join").json() == "A"
    params = {"name": "shout", "arguments": {"input": "b"}}
    call = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}
    reply = json.loads(http.post("/mcp", json=call, headers=POSTING).text.rpartition("data:")[2])
    assert reply["result"]["structuredContent"] == {"result": "B"}
    card = http.get("/a2a/shout/.well-known/agent-card.json").json()
    assert card["supportedInterfaces"][0]["url"] == "https://shop.example/my/agents/a2a/shout"
    assert sent_by_older_client(http, "shout")["result"]["status"]["state"] == "completed"


def test_without_its_sdk_a_protocol_says_what_to_install(http, monkeypatch):
    protocols._imported.cache_clear()
    monkeypatch.setitem(sys.modules, "perdure.server.protocols.a2a.http", None)
    response = http.post("/a2a/shout", json={})
    assert response.status_code == 501 and 'pip install "a2a-sdk' in response.json()["detail"]


def test_auth_handlers_decide_who_answers_questions_that_are_asked_together(tmp_path):
    both = StateGraph(Log)
    for name in "ab":
        both.add_node(name, lambda _, name=name: {"log": [interrupt(name)]}).add_edge(START, name)

    def send(user, data, task=""):
        said = {"messageId": str(uuid4()), "role": "ROLE_USER", "parts": [{"data": data}]}
        params = {"message": {**said, "taskId": task}}
        body = {"jsonrpc": "2.0", "id": 1, "method": "SendMessage", "params": params}
        headers = {"Authorization": f"Bearer {user}", "a2a-version": "1.0"}
        return http.post("/a2a/both", json=body, headers=headers).json()

    with closing(create_app({"both": both}, tmp_path / "db", auth=ruled)) as app:
        http = TestClient(app)
        task = send("ann@shop", {"log": []})["result"]["task"]
        asked = task["status"]["message"]["parts"][-1]["data"]["questions"]
        answers = {one["id"]: one["value"].upper() for one in asked}
        assert send("eve@rival", answers, task["id"])["error"]["code"] == -32001
        assert "each of the ids" in send("bob@shop", True, task["id"])["error"]["message"]
        done = send("bob@shop", answers, task["id"])["result"]["task"]
    assert done["artifacts"][0]["parts"] == [{"data": {"log": ["A", "B"]}}]
