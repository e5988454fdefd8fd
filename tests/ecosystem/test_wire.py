"""`perdure serve` answers as `langgraph dev` does, when both serve the same project."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from uuid import uuid4

import httpx
import pytest

from tests.ecosystem.project.graphs import VALUES
from tests.server.servers import until

QUIET = {
    "LANGSMITH_TRACING": "false",
    "LANGGRAPH_CLI_NO_ANALYTICS": "1",
    "LANGGRAPH_NO_VERSION_CHECK": "true",
}
HELLO = {"messages": [{"type": "human", "content": "Hi", "id": "question"}]}
LOST_THERE = {"fraction": "1/3", "complex": "1j", "zone": "Asia/Tokyo", "secret": "*" * 10}
ID = r"[0-9a-f]{8}(-?[0-9a-f]{4}){3}-?[0-9a-f]{12}"
NOW = r"\d{4}-\d\d-\d\dT[\d:]+\.\d+\+00:00"

# What their server notes about itself and the request, in metadata and configs.
BOOKKEEPING = re.compile(
    r"\.(metadata|configurable|\d)\.(__\w+|langgraph_(api_\w+|auth_\w+|host|plan|request_id|version)"
    r"|x-request-id|run_attempt|created_by|user_id)$"
    r"|config\.configurable\.(run|graph|assistant)_id$|\.metadata\.thread_id$"
)


@contextmanager
def serving(folder, *command):
    shutil.copytree(Path(__file__).with_name("project"), folder)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    # With a key of LangSmith's, `langgraph dev` would report to it.
    own = {k: v for k, v in os.environ.items() if not k.startswith(("LANGC", "LANGG", "LANGS"))}
    command = [sys.executable, "-m", *command, "--port", str(port)]
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(command, cwd=folder, env=own | QUIET, stdout=log, stderr=log) as server,
        httpx.Client(base_url=f"http://127.0.0.1:{port}/my/api", timeout=60) as http,
    ):

        def is_up():
            assert server.poll() is None, (folder / "log").read_text()
            with suppress(httpx.TransportError):
                return http.get("/ok").is_success

        try:
            until(is_up, 120)
            yield http
        finally:
            server.kill()


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    root, dev = tmp_path_factory.mktemp("served"), ("dev", "--no-browser", "--no-reload")
    with (
        serving(root / "theirs", "langgraph_cli", *dev) as theirs,
        serving(root / "ours", "perdure", "serve") as ours,
    ):
        yield theirs, ours


@pytest.fixture
def alike(servers):
    """Checks that all that `ask(http)` gets from their server, it also gets from ours."""

    def check(ask, but=()):
        texts = (json.dumps(ask(http)) for http in servers)
        theirs, ours = (json.loads(re.sub(f"{ID}|{NOW}", "*", text)) for text in texts)
        found = {at: pair for at, *pair in differences(theirs, ours) if not BOOKKEEPING.search(at)}
        assert {at: pair for at, pair in found.items() if not at.startswith(but)} == {}
        return ours

    return check


def differences(theirs, ours, at=""):
    """An object of ours may have more keys, and may leave out a null."""
    if isinstance(theirs, dict) and isinstance(ours, dict):
        for key in theirs:
            yield from differences(theirs[key], ours.get(key), f"{at}.{key}")
    elif isinstance(theirs, list) and isinstance(ours, list) and len(theirs) == len(ours):
        for index, pair in enumerate(zip(theirs, ours, strict=True)):
            yield from differences(*pair, f"{at}.{index}")
    elif theirs != ours or type(theirs) is not type(ours):
        yield at, theirs, ours


def events(response):
    for line in response.iter_lines():
        if line.startswith("event:"):
            name = line.removeprefix("event:").strip()
        elif line.startswith("data:") and name != "end":
            yield name, json.loads(line.removeprefix("data:"))


def streamed(http, graph, path="/runs/stream", **fields):
    body = {"assistant_id": graph, "input": HELLO, **fields}
    with http.stream("POST", path, json=body) as response:
        return list(events(response.raise_for_status()))


def new_thread(http, graph=None):
    path = f"/threads/{http.post('/threads', json={}).json()['thread_id']}"
    if graph:
        http.post(f"{path}/runs/wait", json={"assistant_id": graph, "input": HELLO})
    return path


@pytest.mark.parametrize("name", [name for name in VALUES if name not in LOST_THERE])
def test_a_value_has_the_same_form(alike, name):
    sent = alike(lambda http: streamed(http, "sends", input={"out": name}, stream_mode="custom"))
    assert [event for event, _ in sent] == ["metadata", "custom"]


@pytest.mark.parametrize(("name", "text"), LOST_THERE.items())
def test_a_value_that_they_send_as_null_is_text(servers, name, text):
    options = {"input": {"out": name}, "stream_mode": "custom"}
    assert [streamed(http, "sends", **options)[1][1]["value"] for http in servers] == [None, text]


MODES = "values updates messages messages-tuple custom tasks checkpoints debug"


@pytest.mark.parametrize("mode", [[], *MODES.split()], ids=str)
@pytest.mark.parametrize("graph", ["chat", "nested", "asks", "fails"])
def test_a_run_streams_the_same_events(alike, graph, mode):
    options = {"stream_mode": mode, "stream_subgraphs": graph == "nested"}
    alike(lambda http: streamed(http, graph, f"{new_thread(http)}/runs/stream", **options))


@pytest.mark.parametrize("graph", ["chat", "asks", "fails"])
@pytest.mark.parametrize(
    ("part", "but"),
    [
        ("", (".config", ".error.message")),
        ("/state", ()),
        ("/history?limit=10", ()),
        ("/runs", (".0.kwargs", ".0.metadata")),  # ours hold only what the request gave
    ],
)
def test_a_thread_reads_the_same(alike, graph, part, but):
    alike(lambda http: http.get(new_thread(http, graph) + part).json(), but)


@pytest.mark.parametrize("graph", ["chat", "asks", "fails"])
@pytest.mark.parametrize("more", [{}, {"stream_mode": []}], ids=str)
def test_a_run_has_the_same_result(alike, graph, more):
    body = {"assistant_id": graph, "input": HELLO, **more}
    alike(lambda http: http.post("/runs/wait", json=body).json())


def test_an_answer_has_the_same_result(alike):
    body = {"assistant_id": "asks", "command": {"resume": "yes"}}
    result = alike(
        lambda http: http.post(f"{new_thread(http, 'asks')}/runs/wait", json=body).json()
    )
    assert result["out"] == "yes"


def test_a_state_update_follows_an_edit_and_no_run(alike):
    def ask(http):
        thread = new_thread(http, "chat")
        with http.stream("GET", f"{thread}/stream?stream_modes=state_update") as response:
            http.post(f"{thread}/runs/wait", json={"assistant_id": "chat", "input": HELLO})
            edit = http.post(f"{thread}/state", json={"values": {"out": 1}, "as_node": "node"})
            return edit.json(), next(events(response))

    _, (name, data) = alike(ask, but=".1.1.state.metadata.graph_id")
    assert (name, data["state"]["values"]["out"]) == ("state_update", 1)


NAMED = "@hourly @daily @midnight @weekly @monthly @yearly @annually @DAILY @never @reboot"
FIELDS = "30 9 * * 1-5|0 0 L * *|0 0 1 jan mon|0 0 * * 7|0 0 * * 5#2|0 0 ? * mon|0 0 *"


@pytest.mark.parametrize("schedule", [*NAMED.split(), *FIELDS.split("|")])
def test_a_cron_ticks_at_the_same_time(alike, schedule):
    def ask(http):
        made = http.post("/runs/crons", json={"assistant_id": "chat", "schedule": schedule})
        if not made.is_success:
            return made.status_code
        http.delete(f"/runs/crons/{made.json()['cron_id']}")
        return datetime.fromisoformat(made.json()["next_run_date"]).timestamp()

    alike(ask)


def test_a_graph_gets_the_same_headers(alike):
    headers = dict.fromkeys(["X-Org", "x-org-hidden", "x-api-key", "authorization"], "header")
    body = {"assistant_id": "headers", "input": {}, "config": {"configurable": {"x-org": "body"}}}
    seen = alike(
        lambda http: [*http.post("/runs/wait", json=body, headers=headers).json()["out"].items()]
    )
    assert seen == [["x-org", "header"]]


def test_the_prefix_is_in_the_same_places(alike):
    def ask(http):
        body = {"assistant_id": "chat", "input": HELLO}
        sent = http.post(f"{new_thread(http)}/runs/stream", json=body).headers
        paths = ("/ok", "/metrics", "/info", "/my/api/info", "/my/apiinfo")
        statuses = [http.get(http.base_url.join(path)).status_code for path in paths]
        return statuses, sent["location"], sent["content-location"]

    assert alike(ask)[0] == [200, 200, 404, 200, 404]


@pytest.mark.parametrize("part", ["", "/graph", "/schemas", "/subgraphs"])
def test_an_assistant_reads_the_same(alike, part):
    def ask(http):
        (found,) = http.post("/assistants/search", json={"graph_id": "nested"}).json()
        return http.get(f"/assistants/{found['assistant_id']}{part}").json()

    alike(ask, but=".state_schema.title")


def thread_protocol(http, graph):
    """Each channel's events of a run, and of the one that answers it if it asks."""
    thread, found = f"/threads/{uuid4()}", {}

    def send(method, **params):
        body = {"id": 1, "method": method, "params": params}
        assert http.post(f"{thread}/commands", json=body).json()["type"] == "success"

    send("run.start", assistant_id=graph, input=HELLO)
    wanted = {"channels": ["values", "messages", "lifecycle", "input"]}
    with http.stream("POST", f"{thread}/stream/events", json=wanted) as response:
        for event in (json.loads(s[5:]) for s in response.iter_lines() if s.startswith("data:")):
            method, ns, data = (
                event["method"],
                event["params"]["namespace"],
                event["params"]["data"],
            )
            if method == "values":  # theirs stores a model's text as blocks
                data = {**data, "messages": [one["type"] for one in data["messages"]]}
            found.setdefault(method, []).append({"namespace": ns, "data": data})
            if method == "lifecycle" and not ns and data["event"] == "interrupted":
                id = found["input.requested"][0]["data"]["interrupt_id"]
                send("input.respond", namespace=[], interrupt_id=id, response="Yes")
            elif method == "lifecycle" and not ns and data["event"] != "running":
                return found
    raise AssertionError("The stream has ended.")


@pytest.mark.parametrize("graph", ["chat", "calls", "asks", "nested", "fails"])
def test_the_events_of_the_thread_protocol(alike, graph):
    # Theirs gives the model's reply an id of its own, in place of "reply".
    but = (".messages.0.data.id",) if graph in ("chat", "nested") else ()
    assert alike(lambda http: thread_protocol(http, graph), but)["values"]
