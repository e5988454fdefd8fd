"""A project's `http.mount_prefix` and `http.configurable_headers`."""

import json

import pytest
from langgraph_sdk import get_sync_client

from tests.server.servers import Server
from tests.server.test_project import APP

GRAPH = """
from langgraph.graph import START, StateGraph

def make(config):
    given = config["configurable"]
    seen = {key: given[key] for key in given if key.startswith(("x-", "auth", "cookie"))}
    name = given["x-org"]  # so a read without that header has no graph
    return StateGraph(dict).add_node(name, lambda _: seen).add_edge(START, name)
"""
KEY = {"x-api-key": "sesame"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    headers = {"includes": ["X-*", "authorization"], "exclude": ["*-hidden"]}
    http = {"app": "./web.py:app", "mount_prefix": "/my/api/", "configurable_headers": headers}
    project = {"graphs": {"g": "./graph.py:make"}, "http": http}
    (folder / "langgraph.json").write_text(json.dumps(project))
    (folder / "graph.py").write_text(GRAPH)
    (folder / "web.py").write_text(APP)
    with Server(None, cwd=folder, env={"PERDURE_API_KEY": "sesame"}) as started:
        yield started


@pytest.fixture(scope="module")
def client(server):
    with get_sync_client(url=f"{server.url}/my/api", api_key="sesame") as opened:
        yield opened


@pytest.mark.parametrize(
    ("path", "without_key", "with_key"),
    [
        ("/my/api/ok", 200, 200),
        ("/my/api/", 200, 200),
        ("/my/api", 307, 307),
        ("/my/api/studio/assets/studio.js", 200, 200),
        ("/my/api/studio/api/threads", 401, 200),
        ("/my/api/info", 401, 200),
        ("/my/api/own", 401, 200),
        ("/my/api/my/api/ok", 401, 404),
        ("/ok", 200, 200),
        ("/metrics", 401, 200),
        ("/info", 404, 404),
        ("/own", 404, 404),
    ],
)
def test_routes_are_under_the_prefix_and_keep_their_guard(server, path, without_key, with_key):
    with server.http() as http:
        statuses = [http.get(path, headers=headers).status_code for headers in ({}, KEY)]
    assert statuses == [without_key, with_key]


def test_the_schema_and_the_projects_app_know_the_prefix(server):
    with server.http() as http:
        schema = http.get("/my/api/openapi.json", headers=KEY).json()
        assert (schema["info"]["title"], schema["servers"]) == ("Perdure", [{"url": "/my/api"}])
        assert http.get("/my/api/own", headers=KEY).json() == "started"
        assert http.get("/info").json() == {"detail": "The API is under /my/api/."}


def test_a_client_finds_where_to_reconnect_and_any_id(server, client):
    thread = client.threads.create(thread_id="a/b%")["thread_id"]
    with server.http() as http:
        http.base_url, http.headers = f"{server.url}/my/api", KEY | {"x-org": "acme"}
        run = http.post("/threads/a%2Fb%25/runs/wait", json={"assistant_id": "g", "input": {}})
        assert http.get(run.headers["location"]).json() == run.json() == {"x-org": "acme"}
    assert client.threads.get(thread)["status"] == "idle"


def test_a_run_gets_the_chosen_headers_and_never_the_callers_credentials(client):
    names = ["X-Org", "x-org-hidden", "x-tenant-id", "authorization", "cookie", "x-crm-token"]
    options = {"config": {"configurable": {"x-org": "body"}}, "input": {}}
    thread = client.threads.create()["thread_id"]
    seen = client.runs.wait(thread, "g", headers=dict.fromkeys(names, "sent"), **options)
    assert seen == {"x-org": "sent", "x-crm-token": "sent"}
    assert client.runs.list(thread)[0]["kwargs"]["config"]["configurable"] == {"x-org": "sent"}


def test_a_factory_gets_them_for_a_read_too(client):
    org = {"x-org": "acme"}
    assert "acme" in [node["id"] for node in client.assistants.get_graph("g", headers=org)["nodes"]]
    thread = client.threads.create(graph_id="g")["thread_id"]
    client.threads.update_state(thread, {"a": 1}, as_node="acme", headers=org)
    assert client.threads.get_state(thread, headers=org)["values"] == {"a": 1}
