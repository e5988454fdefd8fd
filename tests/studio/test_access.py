"""Who may see what through Studio, and that without graphs it changes nothing."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient

from perdure.checkpoint import connect
from perdure.checkpoint.memory import InMemorySaver
from perdure.server.app import guarded_app
from perdure.server.settings import Settings
from perdure.server.studio import mount, page, routes, steering
from tests.server.servers import PROJECT, Server, until
from tests.studio.conftest import Script, Studio

SECRET = "ada's own words"
OPERATORS = dict.fromkeys(("limits", "call", "experiments", "experiment"), 403)
FOR_OTHERS = {"about": 200, "threads": 200, "inbox": 200, "overview": 200, **OPERATORS}
FOR_OWNER = {"cancel": 409, "budget": 409, "edit": 404, "case": 403, "replay": 403, **OPERATORS}


def every_route(script, thread):
    """Each with all the arguments that any of them takes."""
    step = script.state("waits", thread).config["configurable"]["checkpoint_id"]
    query = {"id": thread, "question": "none", "index": 0, "number": 0, "name": "none"}
    query |= dict.fromkeys(("first", "second", "head", "step", "checkpoint"), step)
    for route in (*routes.router.routes, *steering.router.routes):
        [method] = route.methods
        body = {"limit": "steps", "amount": 9, "step": "gone"} if method == "POST" else None
        yield {"method": method, "url": f"/studio/api{route.path}", "params": query, "json": body}


def test_a_user_sees_only_their_threads_and_the_questions_that_name_them(tmp_path):
    graphs = {"waits": f"{Path(__file__).parent / 'graphs.py'}:waits"}
    config = {"graphs": graphs, "auth": {"path": f"{PROJECT / 'security.py'}:bare"}}
    (tmp_path / "langgraph.json").write_text(json.dumps(config))
    with connect(tmp_path / "t.db") as saver, Server(tmp_path / "t.db", cwd=tmp_path) as server:
        script, (ada, bob, nobody) = Script(saver), map(server.http, ("ada", "bob", None))
        thread = script.run("waits", {"kind": "question", "given": SECRET}, user_id="ada")
        shared = script.run("waits", {"kind": "reserved", "given": SECRET}, user_id="ada")

        for request in every_route(script, thread):
            name = request["url"].rpartition("/")[2]
            assert nobody.request(**request).status_code == 401
            response = bob.request(**request)
            assert SECRET not in response.text
            assert (name, response.status_code) == (name, FOR_OTHERS.get(name, 404))
            assert (name, ada.request(**request).status_code) == (name, FOR_OWNER.get(name, 200))
        threads = [http.get("/studio/api/overview").json()["threads"] for http in (ada, bob)]
        assert threads == [2, 0]
        assert bob.get("/studio/api/threads").json()["items"] == []

        [asked] = until(lambda: bob.get("/studio/api/inbox").json()["items"])
        assert (asked["value"], asked["thread"]["thread_id"]) == ("Sign it?", shared)
        answer = {"assistant_id": "waits", "command": {"resume": {asked["id"]: "signed"}}}
        bob.post(f"/threads/{shared}/runs/wait", json=answer).raise_for_status()
        assert until(lambda: script.state("waits", shared).values.get("got")) == "signed"

        for path in page.FILES:
            policy = nobody.get(path).raise_for_status().headers["content-security-policy"]
            assert policy.startswith("default-src 'none'")
            assert "unsafe" not in policy
        assert ada.get("/studio/api/threads?after=nonsense").status_code == 422


def test_a_projects_own_front_page_keeps_its_guard():
    own = FastAPI()
    own.get("/")(lambda: SECRET)
    app = guarded_app(Settings(api_key="sesame", app=own), [])
    mount(app, InMemorySaver(), acts=False)
    with TestClient(app, base_url="http://localhost") as http:
        assert http.get("/").status_code == 401
        assert http.get("/", headers={"x-api-key": "sesame"}).json() == SECRET
        assert http.get("/studio/assets/studio.js").status_code == 200


def contents(where):
    if isinstance(where, Path):
        return where.read_bytes()
    with connect(where) as saver:
        query = saver._database.query
        listing = "SELECT tablename FROM pg_tables WHERE schemaname = current_schema()"
        return {name: query(f"SELECT xmin::text FROM {name}") for (name,) in query(listing)}


@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
@pytest.mark.slow("postgres")
def test_without_graphs_it_reads_a_scripts_database_and_writes_nothing(request, tmp_path, kind):
    where = tmp_path / "t.db" if kind == "sqlite" else request.getfixturevalue("postgres_url")
    with connect(where) as saver:
        thread = Script(saver).run("waits", {"kind": "question", "given": SECRET})
        requests = list(every_route(Script(saver), thread))
    before = contents(where)
    with Studio(where) as studio, studio.http() as http:
        codes = {one["url"].rpartition("/")[2]: http.request(**one).status_code for one in requests}
        acting = {route.path[1:] for route in steering.router.routes}
        assert {name for name, code in codes.items() if code != 200} == {
            *acting,
            "call",
            "experiment",
        }
        assert http.post("/threads", json={}).status_code == 404
        assert (
            http.get("/studio/api/step", params={"id": thread}).json()["values"]["given"] == SECRET
        )
        studio.process.send_signal(signal.SIGTERM)
        assert studio.process.wait() == 0
    assert contents(where) == before


def test_it_makes_no_database(tmp_path):
    command = [sys.executable, "-m", "perdure", "studio", "--port", "0"]
    done = subprocess.run([*command, "--db", "absent.db"], cwd=tmp_path, capture_output=True)
    assert done.returncode == 2
    assert b"There is no database at absent.db" in done.stderr
    assert list(tmp_path.iterdir()) == []
