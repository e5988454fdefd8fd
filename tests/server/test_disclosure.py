"""With auth, an exception's text is for the log and the operator, and the project's routes too."""

import json
import re
from typing import get_args

import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from perdure.server.routes.accepting import Mode
from tests.server.conftest import receiving_hooks
from tests.server.servers import PROJECT, Server, until
from tests.support.databases import new_database

KEY, SECRET = "the-operators-key", "pw-55502"


@pytest.fixture(scope="module")
def hooks():
    with receiving_hooks() as receiver:
        yield receiver


@pytest.fixture(scope="module")
def faulty(request, hooks):
    options = ("--config", "faults.json", "--allow-url", f"{hooks.url}/told")
    with (
        new_database(request, "sqlite") as db,
        Server(db, *options, env={"PERDURE_API_KEY": KEY}) as started,
    ):
        yield started


def run_on_a_new_thread(http, graph, how, **options):
    thread = http.post("/threads", json={}).json()["thread_id"]
    run = {"assistant_id": graph, "input": {"how": how}, **options}
    return thread, http.post(f"/threads/{thread}/runs/stream", json=run)


def readings(http, thread, run):
    """Every way to read of the run afterwards, by path."""
    own, newest = f"/threads/{thread}", http.get(f"/studio/api/timeline?id={thread}").json()
    paths = [own, f"{own}/state?subgraphs=true", f"{own}/history", f"{own}/runs", run]
    paths += [f"{run}/join", f"{run}/stream", "/studio/api/threads", "/studio/api/inbox"]
    paths += [f"/studio/api/{part}?id={thread}" for part in ("thread", "timeline")]
    paths += [f"/studio/api/step?id={thread}&step={row['id']}" for row in newest.get("rows", ())]
    found = {path: http.get(path).raise_for_status().text for path in paths}
    search = {"ids": [thread], "extract": {"why": "error.message"}}
    found["search"] = http.post("/threads/search", json=search).raise_for_status().text
    with http.stream("GET", f"{own}/stream", headers={"Last-Event-ID": "-"}) as stream:
        found["all runs"] = ""
        for line in stream.iter_lines():
            found["all runs"] += line
            if "run_done" in line:
                break
    return found


@pytest.mark.parametrize(
    ("graph", "how"),
    [
        *(("plain", how) for how in ("tool", "repr", "permission")),
        *((graph, "tool") for graph in ("nested", "handled", "made")),
    ],
)
def test_no_way_out_shows_a_user_the_text_of_an_error(faulty, graph, how):
    ann, operator = faulty.http("ann"), faulty.http(KEY)
    everything = {"stream_mode": get_args(Mode), "stream_subgraphs": True}
    thread, stream = run_on_a_new_thread(ann, graph, how, **everything)
    run = stream.headers["Content-Location"]
    run_id, shown = run.rpartition("/")[2], readings(operator, thread, run)
    assert SECRET in shown[f"{run}/stream"]
    assert [path for path, text in readings(ann, thread, run).items() if SECRET in text] == []
    assert SECRET not in stream.text and f"under the id {run_id}" in stream.text
    assert re.search(f"{run_id}.*{SECRET}", faulty.log, re.DOTALL)
    if graph != "handled":
        hers, whole = (http.get(f"{run}/join").json()["__error__"] for http in (ann, operator))
        assert SECRET in whole["message"] and hers == {**whole, "message": hers["message"]}
        assert hers["id"] == run_id and run_id in hers["message"]
    if graph == "plain":
        assert SECRET in shown[f"/threads/{thread}"] and SECRET in shown["/studio/api/threads"]
        assert run_id in ann.get(f"/threads/{thread}/state").json()["tasks"][0]["error"]


def test_a_thread_that_goes_on_after_an_error_does_not_replay_its_text(faulty):
    thread, _ = run_on_a_new_thread(ann := faulty.http("ann"), "plain", "tool")
    again = {"assistant_id": "plain", "stream_mode": ["checkpoints", "debug"]}
    stream = ann.post(f"/threads/{thread}/runs/stream", json=again)
    assert SECRET not in stream.text
    assert SECRET in faulty.http(KEY).get(stream.headers["Location"]).text


@pytest.mark.parametrize(("caller", "sees"), [("ann", False), (KEY, True)])
def test_a_webhook_is_told_what_whoever_chose_it_may_see(faulty, hooks, caller, sees):
    webhook = f"{hooks.url}/told"
    thread, _ = run_on_a_new_thread(faulty.http(caller), "plain", "tool", webhook=webhook)
    [body, *_] = until(lambda: [body for _, body in hooks.got if body.get("thread_id") == thread])
    assert (body["error"]["error"], SECRET in str(body)) == ("ConnectionError", sees)


def test_a_request_that_runs_the_projects_code_points_to_the_log(faulty):
    thread, _ = run_on_a_new_thread(faulty.http("ann"), "plain", "well")
    for method, path, body in [
        ("POST", f"/threads/{thread}/state", {"values": {"log": ["poison"]}}),
        ("PUT", "/store/items", {"namespace": ["a"], "key": "b", "value": {"c": "d"}}),
        ("POST", "/store/items/search", {"query": "a"}),
        *(("GET", f"/assistants/made/{part}", None) for part in ("schemas", "graph", "subgraphs")),
    ]:
        hers, whole = (faulty.http(who).request(method, path, json=body) for who in ("ann", KEY))
        assert hers.is_client_error and SECRET not in hers.text and SECRET in whole.text, path
        assert re.search(r"the id (\S+)\.", hers.text)[1] in faulty.log


@pytest.mark.parametrize(("caller", "status"), [("asserted", 401), ("upstream", 500)])
def test_an_auth_handler_speaks_only_through_an_http_exception(faulty, caller, status):
    refused = faulty.http(caller).get("/info")
    assert (refused.status_code, SECRET in refused.text) == (status, False)
    assert re.search(r"the id (\S+)\.", refused.text)[1] in faulty.log


def test_what_is_meant_for_a_user_reaches_them(faulty):
    thread, stream = run_on_a_new_thread(ann := faulty.http("ann"), "plain", "meant")
    assert "Your plan has run out." in stream.text
    assert "Your plan has run out." in ann.get(f"/threads/{thread}").json()["error"]["message"]
    thread, _ = run_on_a_new_thread(ann, "plain", "ask")
    for path, body, told in [
        ("runs/wait", {"command": {"resume": "many"}}, "valid integer"),
        ("runs/wait", {"command": {"resume": {"0" * 32: 1}}}, "already-consumed"),
        ("state", {"as_node": "wrok", "values": {}}, "Did you mean 'work'"),
    ]:
        reply = ann.post(f"/threads/{thread}/{path}", json={"assistant_id": "plain", **body})
        assert told in reply.text
    item = {"namespace": ["a.b"], "key": "k", "value": {}}
    assert "Invalid label" in ann.put("/store/items", json=item).text
    assert "$near" in ann.post("/store/items/search", json={"filter": {"a": {"$near": 1}}}).text


def heard_on_the_socket(server, **options):
    with connect(f"ws://127.0.0.1:{server.port}/socket", proxy=None, **options) as socket:
        return socket.recv()


def test_the_projects_own_routes_need_credentials(faulty):
    for path in ("/mine", "/ok", "/files/any"):
        assert faulty.http().get(path).status_code == 401
        assert faulty.http("ann").get(path).text == "mine"
    with pytest.raises(InvalidStatus, match="403"):
        heard_on_the_socket(faulty)
    assert heard_on_the_socket(faulty, additional_headers={"Authorization": "Bearer ann"}) == "mine"


def test_a_project_can_open_its_own_routes_and_no_others(tmp_path):
    project = json.loads((PROJECT / "faults.json").read_text().replace('"./', f'"{PROJECT}/'))
    project["http"]["enable_custom_route_auth"] = False
    (file := tmp_path / "langgraph.json").write_text(json.dumps(project))
    with Server(tmp_path / "db", "--config", file) as server:
        assert server.http().get("/mine").text == heard_on_the_socket(server) == "mine"
        assert server.http().get("/info").status_code == 401
