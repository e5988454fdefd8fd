"""`create_app`, mounted in an application that has auth of its own."""

import re

import pytest
from fastapi import FastAPI
from prometheus_client.parser import text_string_to_metric_families
from starlette.applications import Starlette
from starlette.authentication import AuthCredentials, AuthenticationBackend, SimpleUser
from starlette.middleware import Middleware
from starlette.middleware.authentication import AuthenticationMiddleware
from starlette.routing import Mount
from starlette.testclient import TestClient

from perdure.checkpoint import connect
from perdure.durable import Budget, Limit
from perdure.graph import START, StateGraph
from perdure.server import create_app
from perdure.testing import FakeClock, ScriptedModel
from perdure.types import Command, interrupt
from tests.support.graphs import Log, chain
from tests.threads.conftest import BUILDER, at

WHO = chain(Log, who=lambda _, runtime: {"log": [runtime.user_id]}).compile(name="who")
RUN = {"assistant_id": "who", "input": {"log": []}}


@pytest.fixture
def made(tmp_path):
    apps = []

    def make(graphs=WHO, db=tmp_path / "db", **options):
        apps.append(create_app(graphs, db=db, **options))
        return apps[-1]

    yield make
    for app in apps:
        app.close()


class ByHeader(AuthenticationBackend):
    async def authenticate(self, connection):
        if name := connection.headers.get("x-user"):
            return AuthCredentials(), SimpleUser(name)
        return None


def with_function(made):
    (app := FastAPI()).mount("/agents", made(auth=lambda request: request.headers.get("x-user")))
    return app


def with_middleware(made):
    middleware = [Middleware(AuthenticationMiddleware, backend=ByHeader())]
    return Starlette(routes=[Mount("/agents", made())], middleware=middleware)


def test_a_run_takes_its_assistant_as_any_replica_has_left_it(made):
    saying = chain(Log, say=lambda _, config: {"log": [config["configurable"].get("word")]})
    with (
        TestClient(made({"who": saying})) as one,
        TestClient(made({"who": saying, "more": saying}, worker=False)) as other,
    ):
        assert one.post("/runs/wait", json=RUN).json() == {"log": [None]}
        other.patch("/assistants/who", json={"config": {"configurable": {"word": "new"}}})
        assert one.post("/runs/wait", json=RUN).json() == {"log": ["new"]}
        id = other.get("/assistants/more").json()["assistant_id"]
        refused = one.post("/runs", json={"assistant_id": id}).json()["detail"]
        assert refused == "Graph 'more' not found. The graphs here: who."


def test_an_auth_function_can_read_the_body(made):
    async def by_signature(request):
        return "ann" if request.headers["x-signed"] == (await request.body()).decode() else None

    with TestClient(made(auth=by_signature)) as client:

        def post(signed, body='{"thread_id": "t"}'):
            headers = {"x-signed": signed, "content-type": "application/json"}
            return client.post("/threads", content=body, headers=headers)

        assert post("").status_code == 401
        assert post('{"thread_id": "t"}').json()["thread_id"] == "t"
        assert post("", b" " * (25 * 2**20 + 1)).status_code == 413


def test_a_user_of_an_auth_function_gets_the_id_of_an_error(made):
    failing = chain(Log, fail=lambda _: 1 / 0).compile(name="who")
    with TestClient(made(failing, auth=lambda _: "ann")) as client:
        reply = client.post("/runs/wait", json=RUN)
    assert reply.headers["content-location"].endswith(f"/runs/{reply.json()['__error__']['id']}")


@pytest.mark.parametrize("application", [with_function, with_middleware])
def test_it_serves_under_a_prefix_for_the_applications_users(made, application):
    with TestClient(application(made), base_url="https://shop.example/agents") as client:
        ann, bob = ({"headers": {"x-user": name}} for name in ("ann", "bob"))
        assert client.post("/threads", json={}).status_code == 401
        path = f"/threads/{client.post('/threads', json={}, **ann).json()['thread_id']}"
        reply = client.post(f"{path}/runs/wait", json=RUN, **ann)
        assert reply.json() == {"log": ["ann"]}
        assert reply.headers["content-location"].startswith(path)
        assert [client.get(path, **who).status_code for who in (ann, bob)] == [200, 404]
        assert "perdure_threads" not in client.get("/metrics", **ann).text

        page = client.get("/", **ann)
        script = page.url.join(re.search(r'src="(.+?)"', page.text)[1])
        assert script.path.startswith("/agents/") and client.get(script).status_code == 200
        assert path[9:] in client.get("/studio/api/threads", **ann).text
        assert path[9:] not in client.get("/studio/api/threads", **bob).text


def test_a_client_joins_a_run_that_the_application_started(made, tmp_path):
    builder = chain(Log, ask=lambda _: {"log": [interrupt("Pay?")]})
    with connect(tmp_path / "own") as saver:
        graph = builder.compile(saver, name="ask")
        with TestClient(made(graph, db=None)) as client:

            def joined(input):
                handle = graph.start(input, at("t"))
                return client.get(f"/threads/t/runs/{handle.run_id}/join").json()

            assert joined({})["__interrupt__"][0]["value"] == "Pay?"
            assert joined(Command(resume="yes")) == {"log": ["yes"]}


def test_without_any_auth_only_this_machine_gets_in(made):
    (app := FastAPI()).mount("/agents", made(worker=False))
    near, far = TestClient(app), TestClient(app, client=("203.0.113.9", 1))
    assert near.post("/agents/threads", json={}).status_code == 200
    assert far.post("/agents/threads", json={}).status_code == 401
    proxied = {"x-forwarded-for": "203.0.113.9"}
    assert near.post("/agents/threads", json={}, headers=proxied).status_code == 401


def test_its_worker_does_the_runs_that_the_application_starts(made, tmp_path):
    with connect(tmp_path / "own.db") as saver:
        graph = BUILDER.compile(saver)
        agents = made({"jobs": graph}, db=None)
        with TestClient(FastAPI(lifespan=agents.lifespan)):
            assert graph.start({}).result(60) == {"log": ["done"]}


@pytest.mark.parametrize(
    ("graphs", "options", "words"),
    [({}, {}, "one or more"), (BUILDER.compile(), {}, "name"), (WHO, {"db": None}, "needs db=")],
)
def test_bad_arguments_are_refused(made, graphs, options, words):
    with pytest.raises(ValueError, match=words):
        made(graphs, **options)


def test_the_metrics_tell_of_threads_runs_models_and_limits(made, tmp_path):
    model = ScriptedModel(["Hello."] * 2)
    speak = StateGraph(Log).add_edge(START, "speak")
    speak.add_node("speak", lambda _: model.invoke("Hi") and None, limit=Limit("metered", rate=9))
    with connect(tmp_path / "db") as saver, FakeClock() as clock:
        client, jobs = TestClient(made(db=saver, worker=False)), BUILDER.compile(saver, name="jobs")
        speak = speak.compile(saver, name="metered", budget=Budget(prices={"scripted": (1, 1)}))
        speak.invoke({}, at("done"))
        jobs.invoke({"asks": [{"value": "?"}]}, at("asks"))
        jobs.invoke({"naps": 100}, at("naps"))
        clock.advance(200)
        jobs.start({})
        clock.advance(30)
        text = client.get("/metrics").text
    samples = [s for family in text_string_to_metric_families(text) for s in family.samples]
    found = {
        (s.name.removeprefix("perdure_"), *sorted(s.labels.values())): s.value for s in samples
    }
    assert [found["threads", one] for one in ("done", "paused", "queued", "error")] == [1, 2, 1, 0]
    kinds = ("queued_run", "overdue_thread", "open_question")
    assert [round(found[f"oldest_{kind}_age_seconds",]) for kind in kinds] == [30, 130, 230]
    assert found["run_duration_seconds_count", "done", "metered"] == 1
    assert found["run_duration_seconds_count", "error", "metered"] == 0
    assert found["node_duration_seconds_count", "metered", "speak"] == 1
    assert found["limit_wait_seconds_count", "metered"] == 1
    assert found["tokens_total", "metered", "output", "scripted"] > 0
    assert found["cost_dollars_total", "metered", "scripted"] > 0
