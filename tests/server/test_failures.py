"""What clients still get when the project's code or a stored record is at fault."""

import threading
from contextlib import contextmanager
from datetime import UTC, datetime

import pytest
from fastapi.testclient import TestClient
from langgraph_sdk import Auth

from perdure._project.graphs import Served
from perdure._project.project import Project
from perdure.checkpoint import connect
from perdure.durable import wait_for
from perdure.server.app import api_app
from perdure.server.backend import Backend
from perdure.server.settings import Settings
from perdure.types import interrupt
from tests.support.graphs import THREAD, Log, chain

ASKING = chain(Log, ask=lambda _: interrupt("?"))


@pytest.fixture
def saver(tmp_path):
    with connect(tmp_path / "p.db") as saver:
        ASKING.compile(saver, name="g", version="1").invoke({"log": [1]}, THREAD)
        yield saver


@contextmanager
def serving(saver, graph, **settings):
    backend = Backend(saver, Project({"g": Served.of("g", graph, "g")}))
    app = api_app(Settings(**settings), backend)
    with TestClient(app, "http://localhost", raise_server_exceptions=False) as http:
        yield http


def needs_a_key(config):
    return config["configurable"]["api_key"] and ASKING


MIGRATING = ASKING.compile(version="2", migrations={"1": lambda values: values["gone"]})


@pytest.mark.parametrize(("graph", "edit"), [(needs_a_key, 409), (MIGRATING, 422)])
def test_a_thread_is_read_as_it_is_stored_if_its_graph_fails(saver, graph, edit):
    with serving(saver, graph) as http:
        [listed] = http.post("/threads/search", json={}).json()
        state, history = (http.get(f"/threads/t/{part}").json() for part in ("state", "history"))
        assert listed["values"] == state["values"] == history[0]["values"] == {"log": [1]}
        assert state["interrupts"][0]["value"] == "?"
        assert http.post("/threads/t/state", json={"values": {"log": [2]}}).status_code == edit


def test_a_factory_that_fails_is_named(saver):
    with serving(saver, needs_a_key) as http:
        assert "graph 'g' raised KeyError" in http.get("/assistants/g/schemas").json()["detail"]


def test_a_damaged_thread_spoils_no_list(saver):
    saver._database.execute("UPDATE perdure_checkpoints SET body = x'00'")
    ASKING.compile(saver, name="g").invoke({"log": [2]}, {"thread_id": "sound"})
    with connect(saver._database.where) as other, serving(other, ASKING) as http:
        listed = {one["thread_id"]: one for one in http.post("/threads/search", json={}).json()}
        assert listed["sound"]["values"] == {"log": [2]}
        assert listed["t"]["error"]["error"] == "DamagedRecordError"
        assert http.post("/threads/count", json={"values": {"log": [2]}}).json() == 1
        assert http.get("/threads/t/state").status_code == 409


def test_a_thread_that_waits_past_the_last_date_is_listed(saver):
    waiting = chain(Log, wait=lambda _: wait_for("x", timeout=datetime.max.replace(tzinfo=UTC)))
    waiting.compile(saver).invoke({}, {"thread_id": "patient"})
    with serving(saver, ASKING) as http:
        [patient] = http.post("/threads/search", json={"ids": ["patient"]}).json()
    assert patient["wake_at"].startswith("9999-12-31")


def test_an_unforeseen_error_is_a_sentence_too(saver, monkeypatch):
    monkeypatch.setattr("perdure.server.views.thread_json", lambda *_: {}["hunter2"])
    with serving(saver, ASKING) as http:
        failed = http.get("/threads/t")
    assert (failed.status_code, "hunter2" in failed.json()["detail"]) == (500, False)


def test_a_sync_authenticate_handler_holds_up_no_other_request(saver):
    auth, entered, answered = Auth(), threading.Event(), threading.Event()

    @auth.authenticate
    def slowly():
        entered.set()
        return "patient" if answered.wait(60) else "gave up"

    def meanwhile():
        entered.wait(60)
        http.get("/ok")
        answered.set()

    with serving(saver, ASKING, auth=auth) as http:
        (other := threading.Thread(target=meanwhile)).start()
        assert http.get("/info").json()["user_id"] == "patient"
        other.join()
