"""Who may reach the server, what a request may hold, and which URLs the server may call."""

import json
import subprocess
import sys
from contextlib import closing
from http.client import HTTPConnection

import pytest
from fastapi.exceptions import RequestValidationError

from perdure.checkpoint import connect
from perdure.server import wire
from perdure.server.errors import Refused
from perdure.server.urls import AllowList
from tests.server.servers import PROJECT, Server
from tests.server.test_failures import ASKING, serving

JSON = {"Content-Type": "application/json"}


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:1"}, 200),
        ({"Host": "[::1]:1", "Origin": "http://[::1]:1"}, 200),
        ({"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}, 200),
        ({"Host": "rebound.example"}, 403),
        ({"Host": "127.0.0.1.example"}, 403),
        ({"Origin": "http://localhost:1"}, 403),
        ({"Origin": "null"}, 403),
        ({"Origin": "http://["}, 403),
        ({"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "image"}, 403),
    ],
)
def test_a_web_page_cannot_drive_it(http, headers, status):
    assert http.get("/info", headers=headers).status_code == status


def test_bodies_beyond_the_limits_are_refused(http):
    def status(content, headers=JSON):
        response = http.post("/threads", content=content, headers=headers)
        assert response.is_success or isinstance(response.json()["detail"], str)
        return response.status_code

    def nested(depth):
        return b'{"metadata": {"a": %b%b}}' % (b"[" * (depth - 2), b"]" * (depth - 2))

    assert [status(nested(depth)) for depth in (64, 65, 100_000)] == [200, 422, 422]
    assert status(b" " * 2**20 + b"{}") == status(iter([b" " * 2**19] * 3)) == 413
    for value in (b"NaN", b"1e999", b'"\\ud800"', b'"\xff"', b'"%b"' % (b"x" * 70_000)):
        assert status(b'{"metadata": {"a": %b}}' % value) == 422
    assert status("{}".encode("utf-8-sig")) == 200
    assert status(b"{}", {"Content-Type": "text/plain"}) == 415


def arrays_in(schema, path=""):
    if isinstance(schema, dict) and schema.get("type") == "array":
        yield path, schema
    children = enumerate(schema) if isinstance(schema, list) else ()
    for key, child in schema.items() if isinstance(schema, dict) else children:
        yield from arrays_in(child, f"{path}/{key}")


def test_every_list_in_a_request_has_a_limit(http):
    found = dict(arrays_in(http.get("/openapi.json").json()))
    replies = ("LoopReply", "ValidationError")
    open_ended = [path for path, array in found.items() if "maxItems" not in array]
    assert len(found) > 30 and [p for p in open_ended if not any(r in p for r in replies)] == []


WRONG, KEYS = [1] * 1000, dict.fromkeys(map(str, range(20_000)), 1)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/runs/wait", {"assistant_id": "steps", "stream_mode": WRONG * 100}),
        ("/runs/batch", [{"assistant_id": "steps", "config": {"tags": WRONG}}] * 100),
        ("/runs", {"assistant_id": "steps", "command": {"goto": WRONG, "update": WRONG}}),
        ("/threads", {"supersteps": [{"updates": WRONG}] * 100}),
        ("/threads/search", {"extract": KEYS, "select": WRONG, "ids": WRONG}),
        ("/loop/runs", KEYS),
        ("/loop/runs", {"history": [{"tool_calls": WRONG}] * 100, "limits": KEYS}),
        ("/loop/runs", {"tools": [{"name": "a", "http": {"url": "", "headers": KEYS}}]}),
    ],
)
def test_wrong_items_do_not_each_cost_an_error(tmp_path, monkeypatch, path, body):
    counted, init = [], RequestValidationError.__init__

    def counting(self, errors, **rest):
        counted.append(len(errors))
        init(self, errors, **rest)

    monkeypatch.setattr(RequestValidationError, "__init__", counting)
    with connect(tmp_path / "db") as saver, serving(saver, ASKING) as http:
        refused = http.post(path, json=body)
    assert refused.status_code == 422 and len(refused.text) < 2000 and counted[0] < 10


def test_values_are_counted_before_they_are_decoded_and_text_is_one_value():
    with pytest.raises(Refused, match="more than 1,000,000 values"):
        wire.parse(b'["\\\\",' + b"0," * 1_000_000 + b"not even JSON")
    texts = ['",[{\\' * 400_000, "\\", ",,"]
    assert wire.parse(json.dumps(texts).encode()) == texts


def test_a_query_is_limited_too(server, http):
    assert "1,000 items" in http.get("/threads/t/state?select=" + "a," * 1001).text
    with closing(HTTPConnection("127.0.0.1", server.port)) as raw:  # httpx would not send it
        raw.request("GET", "/threads/t/state?select=" + "a" * 66_000)
        assert raw.getresponse().status == 400


def test_json_that_names_a_class_stays_data(client):
    named = [{"lc": 1, "type": "constructor", "id": ["os", "system"]}, {"__type__": "os:system"}]
    assert client.runs.wait(None, "steps", input={"log": named})["log"][:2] == named


def test_another_address_than_loopback_needs_auth(tmp_path):
    command = [
        sys.executable,
        "-m",
        "perdure",
        "serve",
        "--host",
        "0.0.0.0",
        "--db",
        tmp_path / "p",
    ]
    ran = subprocess.run(command, cwd=PROJECT, capture_output=True, text=True, timeout=60)
    assert (ran.returncode, "PERDURE_API_KEY" in ran.stderr) == (2, True)
    assert not list(tmp_path.iterdir())


def test_an_api_key_a_host_name_and_an_origin_can_be_given(tmp_path):
    flags = ("bot=agents.py:chat", "--allow-origin", "http://ui.test", "--allow-host", "api.test")
    flags += ("--allow-host", "https://Proxy.test:8443/")
    with Server(tmp_path / "p.db", *flags, env={"PERDURE_API_KEY": "sesame"}) as server:
        http, page = server.http(), {"Origin": "http://ui.test", "Host": "api.test"}
        keys = [{}, {"X-Api-Key": "sesam"}, {"X-Api-Key": "sesame"}]
        got = [http.get("/assistants/bot", headers=page | key) for key in keys]
        assert [response.status_code for response in got] == [401, 401, 200]
        assert "Content-Location" in got[2].headers["access-control-expose-headers"]
        assert http.get("/ok", headers={"Host": "proxy.test:8443"}).status_code == 200
        asking = page | {"Access-Control-Request-Method": "POST"}
        assert http.options("/threads", headers=asking).status_code == 200
        server.process.terminate()
        assert (server.process.wait(), "sesam" in server.log) == (0, False)


@pytest.mark.parametrize(
    ("url", "allowed"),
    [
        ("https://a.test/hooks", True),
        ("https://A.test:443/hooks/1?x=../y", True),
        ("https://deep.down.b.test/", True),
        ("https://b.test/", False),
        ("https://notb.test/", False),
        ("https://*.b.test/", False),
        ("http://a.test/hooks", False),
        ("https://a.test:444/hooks", False),
        ("https://a.test/hooksy", False),
        ("https://a.test.c.test/hooks", False),
        ("https://a.test@c.test/hooks", False),
        ("https://c.test\\@a.test/hooks", False),
        ("https://a.test/hooks/../admin", False),
        ("https://a.test/hooks/%2e%2E/admin", False),
        ("https://a.test/hooks\r\nX: y", False),
        ("https://a.test:port/hooks", False),
    ],
)
def test_a_url_must_begin_as_an_allowed_one_does(url, allowed):
    assert AllowList(["https://a.test/hooks/", "https://*.b.test"]).allows(url) is allowed
