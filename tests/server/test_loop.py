"""The stateless loop, through a real server process and the real provider packages."""

import asyncio
import gzip
import json
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from perdure.server.loop import outbound
from perdure.server.loop.keys import keys_of
from perdure.server.loop.routes import allowed_urls
from perdure.server.loop.schemas import Schemas
from perdure.server.loop.shapes import PROVIDER_URLS, Http
from perdure.server.settings import Settings
from perdure.server.urls import AllowList
from tests.server.loop_mocks import Answers, Hangs, Mock
from tests.server.servers import Server
from tests.support.provider_replies import Says, calls

KEY = "sk-request-0123456789abcdef"
ASKED = [{"role": "user", "content": "Refund order 7"}]
GET, REFUND = ("get_order", {"order": 7}), ("refund", {"order": 7, "amount": 5})
FIELDS = {"run_id", "status", "output", "messages", "deferred", "usage", "error"}


@pytest.fixture(scope="module")
def mocks():
    """The server may call the first, and not the second."""
    with Mock() as allowed, Mock() as other:
        yield allowed, other


@pytest.fixture(scope="module")
def loop_server(mocks, tmp_path_factory):
    """Its environment offers keys, endpoints and tracing, none of which a run may use."""
    (allowed, other), folder = mocks, tmp_path_factory.mktemp("loop")
    secrets = "OPENAI_API_KEY OPENAI_ORG_ID OPENAI_PROJECT_ID ANTHROPIC_API_KEY LANGSMITH_API_KEY"
    places = "OPENAI_BASE_URL OPENAI_PROXY ANTHROPIC_BASE_URL ANTHROPIC_PROXY LANGSMITH_ENDPOINT"
    env = dict.fromkeys([*secrets.split(), "ANTHROPIC_AUTH_TOKEN"], "the-servers-own")
    env |= dict.fromkeys(places.split(), other.url)
    env |= {"LANGSMITH_TRACING_V2": "true"}  # to the loopback mock above
    env |= {"OPENAI_LOG": "debug", "ANTHROPIC_LOG": "debug"}
    env |= {f"{name}_CUSTOM_HEADERS": "X-Own: the-servers-own" for name in ("OPENAI", "ANTHROPIC")}
    options = ("--loop-only", "--allow-url", f"{allowed.url}/ok")
    with Server(None, *options, env=env, cwd=folder) as server:
        yield server
    assert list(folder.iterdir()) == []


class Caller:
    def __init__(self, http, mock, path="/runs"):
        self.http, self.mock, self.path = http, mock, path
        self.provider, self.streams = "openai", False

    def body(self, **changes):
        base = f"{self.mock.url}/ok"
        read = {"url": f"{base}/get_order", "headers": {"Authorization": "Bearer for-tools"}}
        return {
            "turn_id": "turn-1",
            "model": {"provider": self.provider, "name": "mock", "api_key": KEY, "base_url": base},
            "prompt": "You handle refunds.",
            "history": ASKED,
            "tools": [
                {"name": "refund", "description": "Pays.", "parameters": {}, "effect": "write"},
                {"name": "get_order", "parameters": {}, "effect": "read", "http": read},
            ],
            "limits": {"steps": 8, "tool_calls": 20, "tokens": 50000, "seconds": 60},
            "output_schema": None,
            "stream": self.streams,
            **changes,
        }

    def post(self, body):
        response = self.http.post(self.path, json=body)
        assert KEY[3:14] not in response.text
        return response

    def run(self, *replies, **changes):
        if replies:
            self.mock.script["model"] = list(replies)
        response = self.post(self.body(**changes))
        assert response.status_code == 200, response.text
        reply = self._done(response.text) if self.streams else response.json()
        assert set(reply) == FIELDS
        return reply

    def _done(self, text):
        frames = [frame.split("\n") for frame in text.split("\n\n") if frame.startswith("event")]
        self.events = [(name[7:], json.loads(data[6:])) for name, data in frames]
        *before, (last, reply) = self.events
        assert last == "done" and "done" not in dict(before)
        assert before[0] == ("started", {"run_id": reply["run_id"]})
        assert [data for name, data in before if name == "message"] == reply["messages"]
        return reply


@pytest.fixture
def caller(loop_server, mocks):
    for mock in mocks:
        mock.reset()
    mocks[0].script["get_order"] = [{"total": 5}]
    with loop_server.http() as http:
        yield Caller(http, mocks[0])
    assert not mocks[1].seen
    assert KEY[3:14] not in loop_server.log


@pytest.fixture(params=["openai", "anthropic", "openai stream", "anthropic stream"])
def each(request, caller):
    caller.provider, caller.streams = request.param.split()[0], "stream" in request.param
    return caller


def answered(reply, content="done"):
    ids = [call["call_id"] for call in reply["deferred"]]
    return [
        *reply["messages"],
        *({"role": "tool", "tool_call_id": i, "content": content} for i in ids),
    ]


def test_reads_are_called_and_a_write_comes_back_to_the_caller(each):
    first = each.run(calls(GET), calls(REFUND))
    assert (first["status"], first["output"], first["error"]) == ("deferred", None, None)
    asked, result, last = first["messages"]
    (call,) = asked["tool_calls"]
    assert call["type"] == "function" and json.loads(call["function"]["arguments"]) == GET[1]
    assert result == {"role": "tool", "tool_call_id": call["id"], "content": '{"total": 5}'}
    (deferred,) = first["deferred"]
    assert deferred.pop("idempotency_key")
    id = last["tool_calls"][0]["id"]
    assert deferred == {"call_id": id, "name": "refund", "arguments": REFUND[1]}
    tokens = {"input_tokens": 200, "output_tokens": 20, "total_tokens": 220}
    assert first["usage"] == {**tokens, "steps": 2, "tool_calls": 2}
    (read,) = each.mock.seen["get_order"]
    assert read.body == GET[1] and read.headers["authorization"] == "Bearer for-tools"

    second = each.run(Says("Refunded."), history=ASKED + answered(first, "paid back"))
    assert (second["status"], second["output"]) == ("completed", "Refunded.")
    assert second["messages"] == [{"role": "assistant", "content": "Refunded."}]
    told = json.dumps(each.mock.seen["model"][-1].body)
    assert all(part in told for part in ("You handle refunds.", "order 7", "paid back", "Pays."))
    if each.streams:
        assert [data["text"] for name, data in each.events if name == "text"] == [
            "Refu",
            "nded",
            ".",
        ]


def test_only_the_requests_key_reaches_the_model_and_nothing_else_gets_it(each):
    each.run(calls(GET), Says("ok"))
    for seen in each.mock.seen["model"]:
        signed = {k: v for k, v in seen.headers.items() if k in ("authorization", "x-api-key")}
        assert list(signed.values()) == [KEY if each.provider == "anthropic" else f"Bearer {KEY}"]
    assert "the-servers-own" not in str(each.mock.seen)
    assert KEY not in str(each.mock.seen["get_order"])


def test_each_of_many_requests_at_once_uses_its_own_key(caller):
    caller.mock.script["model"] = [Says("ok")]

    def run(n):
        body = caller.body(prompt=f"key-number-{n}")
        body["model"]["api_key"] = body["prompt"]
        return caller.post(body).json()["status"]

    with ThreadPoolExecutor(10) as pool:
        assert list(pool.map(run, range(10))) == ["completed"] * 10
    for seen in caller.mock.seen["model"]:
        assert seen.headers["authorization"] == f"Bearer {seen.body['messages'][0]['content']}"


@pytest.mark.parametrize("declared", [{}, {"effect": None}, {"effect": "write"}])
def test_a_tool_that_is_not_declared_a_read_is_never_called(caller, declared):
    tools = caller.body()["tools"]
    tools[0] = {"name": "refund", "http": {"url": f"{caller.mock.url}/ok/refund"}, **declared}
    reply = caller.run(calls(REFUND, GET), tools=tools)
    assert [call["name"] for call in reply["deferred"]] == ["refund"]
    assert [message["role"] for message in reply["messages"]] == ["assistant", "tool"]
    assert "refund" not in caller.mock.seen


@pytest.mark.parametrize(
    ("answer", "status"),
    [
        ("deferred", "deferred"),
        (Answers(200, b"deferred\n"), "deferred"),
        ({"status": "deferred"}, "deferred"),
        (Answers(202, b'{"status": "deferred", "ticket": 3}'), "deferred"),
        ({"order": 7, "status": "deferred"}, "completed"),
    ],
)
def test_a_read_can_defer(caller, answer, status):
    caller.mock.script["get_order"] = [answer]
    reply = caller.run(calls(GET), Says("ok"))
    assert reply["status"] == status
    key = caller.mock.seen["get_order"][0].headers["idempotency-key"]
    assert [call["idempotency_key"] for call in reply["deferred"]] == [key][: status == "deferred"]


def test_a_retried_turn_gets_the_same_keys_and_a_repeated_call_another(caller):
    def keys(*replies, **changes):
        reply = caller.run(*replies, **changes)
        return reply, [call["idempotency_key"] for call in reply["deferred"]]

    first, (one, two) = keys(calls(REFUND, REFUND))
    respelt = ("refund", '{ "amount": 5.0, "order": 7 }')
    retried, again = keys(calls(GET), calls(respelt, REFUND))
    assert again == [one, two] and one != two
    assert retried["deferred"][0]["call_id"] != first["deferred"][0]["call_id"]
    others = [
        *keys(calls(REFUND), history=ASKED + answered(first))[1],
        *keys(calls(REFUND), turn_id="turn-2")[1],
        *keys(calls(("refund", {"order": 7, "amount": 6})))[1],
    ]
    assert len({one, two, *others}) == 5


def test_keys_do_not_change_between_releases():
    call = {"function": {"name": "refund", "arguments": '{"order": 7}'}}
    assert keys_of("turn-1", [], [call]) == ["fefa205e-4fee-0447-6052-01e9881167e4"]


def tool_calls(*ids):
    made = [{"id": id, "function": {"name": "refund", "arguments": "{}"}} for id in ids]
    return {"role": "assistant", "content": None, "tool_calls": made}


def result(id):
    return {"role": "tool", "tool_call_id": id, "content": {"ok": True}}


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"history": [*ASKED, tool_calls("a", "b"), result("b")]}, "['a'] are unanswered"),
        ({"history": [*ASKED, tool_calls("a"), *ASKED, result("a")]}, "['a'] are unanswered"),
        ({"history": [*ASKED, tool_calls("a"), result("z")]}, "'z', which is unknown"),
        ({"history": [*ASKED, tool_calls("a"), result("a"), result("a")]}, "already answered"),
        ({"history": [*ASKED, tool_calls("a", "a")]}, "two calls with the id"),
        ({"history": [*ASKED, result(KEY)]}, "'[key]', which is unknown"),
        ({"history": [], "prompt": None}, "a history, a prompt or both"),
        ({"turn_id": None}, "turn_id: Field required"),
        ({"model": {"provider": "openai", "name": "m"}}, "api_key: Field required"),
        ({"model": {"provider": "openai", "name": "m", "api_key": ""}}, "own key"),
        ({"model": {"provider": "openai", "name": "m", "api_key": KEY + "\n"}}, "own key"),
        ({"model": {"provider": KEY, "name": "m", "api_key": [KEY]}}, "provider"),
        ({"model": KEY}, "model"),
        ({"tools": [{"name": "a"}, {"name": "a"}]}, "two tools are named 'a'"),
        ({"tools": [{"name": "a", "effect": "Read"}]}, "effect"),
        ({"tools": [{"name": "a", "http": {"url": "", "headers": {"Host": "h"}}}]}, "Host itself"),
        ({"tools": [{"name": "a", "http": {"url": "", "headers": {"A": "b\nc"}}}]}, "headers.A"),
        ({"limits": {"step": 3}}, "limits.step"),
        ({"limits": {"seconds": 0}}, "limits.seconds"),
        ({"output_schema": {"type": "thing"}}, "no valid JSON Schema"),
        ({"output_schema": {"pattern": "("}}, "is not a 'regex'"),
    ],
)
def test_a_bad_request_is_a_422_and_calls_nothing(caller, changes, problem):
    response = caller.post(caller.body(**changes))
    assert response.status_code == 422 and problem in response.json()["detail"]
    assert not caller.mock.seen


def test_urls_outside_the_allow_list_are_refused(caller, mocks):
    allowed, other = (mock.url for mock in mocks)
    hidden = f"{allowed}@{other.removeprefix('http://')}/ok"
    for url in (f"{other}/ok", f"{allowed}/okay", f"{allowed}/ok/../no", hidden):
        bodies = caller.body(), caller.body()
        bodies[0]["model"]["base_url"] = bodies[1]["tools"][1]["http"]["url"] = url
        for response in map(caller.post, bodies):
            assert response.status_code == 422 and "--allow-url" in response.text
    assert not caller.mock.seen


def test_no_redirect_is_followed(each, mocks):
    away = Answers(307, headers=[("location", f"{mocks[1].url}/ok/completions")])
    each.mock.script["get_order"] = [away]
    reply = each.run(calls(GET), away)
    assert "redirect" in reply["messages"][1]["content"]
    assert reply["status"] == "failed" and "redirect" in reply["error"]["message"]


@pytest.mark.parametrize("status", [400, 401])
def test_a_providers_error_does_not_echo_the_key(each, status):
    said = {"error": {"message": f"Bad request from {KEY}, or {KEY[:16]}***"}}
    reply = each.run(Answers(status, json.dumps(said).encode()))
    assert (reply["status"], reply["error"]["code"]) == ("failed", "model_error")
    assert f"HTTP {status}" in reply["error"]["message"]
    assert ("Bad request from [key]" in reply["error"]["message"]) == (status == 400)


def test_a_busy_provider_is_asked_again(each):
    busy = Answers(429, b"{}", [("retry-after-ms", "1")])
    assert each.run(busy, Says("ok"))["output"] == "ok"
    assert each.run(busy)["status"] == "failed"


@pytest.mark.parametrize(
    ("answer", "told"),
    [
        (Answers(404, b"no such order"), "HTTP 404. no such order"),
        (Answers(200, b"x" * (2**20 + 1)), "larger than 1,048,576 bytes"),
        (Answers(200, gzip.compress(b"x" * 2**21), [("content-encoding", "gzip")]), "compressed"),
        (Answers(200, b"half", [("content-length", "99")]), "could not be reached"),
    ],
    ids=["error", "large", "compressed", "cut"],
)
def test_a_tool_that_fails_is_reported_to_the_model(caller, answer, told):
    caller.mock.script["get_order"] = [answer]
    reply = caller.run(calls(GET), Says("Sorry."))
    assert reply["status"] == "completed" and told in reply["messages"][1]["content"]


@pytest.mark.parametrize("status", [400, 401, 500])
def test_a_tools_secrets_and_its_tracebacks_do_not_reach_the_model(caller, loop_server, status):
    tools, said = caller.body()["tools"], b"Stack: for-tools at /get_order?key=k-55501"
    tools[1]["http"]["url"] += "?key=k-55501"
    caller.mock.script["get_order?key=k-55501"] = [Answers(status, said)]
    told = caller.run(calls(GET), Says("Sorry."), tools=tools)["messages"][1]["content"]
    assert f"HTTP {status}" in told and ("Stack" in told) == (status == 400)
    assert not any(secret in told + loop_server.log for secret in ("for-tools", "k-55501"))


def test_a_tool_gets_only_so_long(monkeypatch):
    monkeypatch.setattr(outbound, "TOOL_SECONDS", 0.5)
    with Mock() as mock:  # its own, since the call may arrive after the test
        mock.script["slow"] = [Hangs()]
        calling = outbound.Outbound(AllowList([mock.url]))
        told = asyncio.run(calling.call_tool(Http(url=f"{mock.url}/slow"), "slow", {}, "k"))
    assert "did not answer within 0.5 seconds" in told


@pytest.mark.parametrize("streams", [False, True])
def test_a_malformed_call_goes_back_to_the_model_and_is_not_deferred(caller, streams):
    caller.streams = streams
    wrong = calls(("refund", '{"amount": 50'), ("refund", '{"amount": NaN}'), ("erase", {}))
    reply = caller.run(wrong, Says("Sorry."))
    assert (reply["status"], reply["deferred"]) == ("completed", [])
    assert [m["content"][:6] for m in reply["messages"][1:4]] == ["Error:"] * 3
    assert caller.run(history=ASKED + reply["messages"] + ASKED)["status"] == "completed"


def test_a_call_of_a_void_reply_is_not_deferred_and_changes_no_later_key(each):
    (expected,) = each.run(calls(REFUND))["deferred"]
    for ending in ("length", "schema_enforcement_failed"):
        reply = each.run(calls(REFUND, ending=ending), calls(REFUND))
        assert [one["idempotency_key"] for one in reply["deferred"]] == [
            expected["idempotency_key"]
        ]
        assert len(reply["messages"]) == 1 and "did not run" in str(
            each.mock.seen["model"][-1].body
        )
    reply = each.run(calls(REFUND, ending="schema_enforcement_failed"))
    assert (reply["error"]["code"], reply["usage"]["steps"]) == ("invalid_reply", 3)
    assert reply["deferred"] == reply["messages"] == []


@pytest.mark.parametrize("schema", [None, {"type": "integer"}])
def test_a_refusal_or_a_filtered_reply_is_no_answer(each, schema):
    bad = {"refusal": Says(refusal="No."), "content_filter": Says("1", ending="content_filter")}
    for code, says in bad.items():
        reply = each.run(says, output_schema=schema)
        assert (reply["status"], reply["error"]["code"], reply["output"]) == ("failed", code, None)
        assert reply["usage"]["steps"] == 1


def test_an_unknown_argument_goes_back_to_the_model(caller):
    options = {"type": "object", "properties": {"dry_run": {"type": "boolean"}}}
    parameters = {"type": "object", "properties": {"order": {}, "options": options}}
    tools = [{"name": "refund", "parameters": parameters}]
    wrong = [("refund", {"order": 7, "dryRun": True}), ("refund", {"options": {"dryRun": True}})]
    right = ("refund", {"order": 7, "options": {"dry_run": True}})
    reply = caller.run(calls(*wrong), calls(right), tools=tools)
    assert [call["arguments"] for call in reply["deferred"]] == [right[1]]
    assert all("dryRun is unknown" in message["content"] for message in reply["messages"][1:3])


def test_thinking_goes_back_between_steps_and_between_requests(each):
    first = each.run(calls(GET, thinking="Look."), calls(REFUND, thinking="Pay."))
    assert each.run(Says("Done."), history=ASKED + answered(first))["output"] == "Done."
    assert ("Pay." in str(each.mock.seen["model"][-1].body)) == (each.provider == "anthropic")


def test_a_history_that_providers_would_refuse_is_sent_mended(each):
    rows = {**result("a"), "content": [{"type": "text", "size": 3}]}
    history = [*ASKED, tool_calls("a"), rows, tool_calls("a"), {**result("a"), "content": []}]
    history += [{"role": "assistant", "content": []}, {"role": "user", "content": ""}]
    history[1]["tool_calls"][0]["function"] = {"name": "old.name", "arguments": "{,"}
    assert each.run(Says("ok"), history=history)["output"] == "ok"


def test_a_reply_that_was_cut_off_defers_nothing(each):
    reply = each.run(Says("So", [REFUND], "length"), limits={"tokens": 50})
    assert (reply["status"], reply["deferred"]) == ("limit_reached", [])
    assert reply["messages"] == [{"role": "assistant", "content": "So"}]
    sent = each.mock.seen["model"][0].body
    assert sent.get("max_completion_tokens", sent.get("max_tokens")) == 50
    if each.streams:
        reply = each.run(Says("So", [REFUND], "cut"))
        assert (reply["status"], reply["deferred"], reply["messages"]) == ("failed", [], [])


@pytest.mark.parametrize(
    ("limits", "steps", "reads"),
    [({"steps": 2}, 2, 2), ({"tool_calls": 1}, 2, 1), ({"tokens": 300}, 3, 3)],
)
def test_a_limit_ends_the_run_with_a_history_that_can_go_on(caller, limits, steps, reads):
    reply = caller.run(calls(GET), limits=limits)
    assert (reply["status"], [reply["error"]["code"]]) == ("limit_reached", list(limits))
    assert [len(caller.mock.seen[name]) for name in ("model", "get_order")] == [steps, reads]
    assert caller.run(Says("ok"), history=ASKED + reply["messages"])["output"] == "ok"


@pytest.mark.parametrize("streams", [False, True])
def test_the_time_limit_stops_a_call_that_hangs(caller, streams):
    caller.streams, hangs = streams, Hangs()
    reply = caller.run(hangs, limits={"seconds": 0.5})
    assert (reply["status"], reply["error"]["code"]) == ("limit_reached", "seconds")
    assert hangs.dropped.wait(30) or not hangs.reached.is_set()


def test_output_is_validated_and_a_misfit_goes_back_to_the_model(each):
    schema = {"type": "object", "properties": {"paid": {"type": "integer"}}, "required": ["paid"]}
    reply = each.run(Says('{"paid": "5"}'), Says('Here: {"paid": 5}'), output_schema=schema)
    assert (reply["status"], reply["output"], len(reply["messages"])) == (
        "completed",
        {"paid": 5},
        1,
    )
    assert "is not of type 'integer'" in str(
        each.mock.seen["model"][1].body["messages"][-1]["content"]
    )
    reply = each.run(Says("No."), output_schema=schema)
    assert (reply["status"], reply["error"]["code"]) == ("failed", "invalid_output")
    assert reply["usage"]["steps"] == 3


def test_a_schema_fetches_nothing(caller, mocks, tmp_path):
    reply = caller.run(Says("{}"), output_schema={"$ref": f"{mocks[1].url}/schema"})
    assert reply["status"] == "failed" and "cannot be used" in reply["error"]["message"]
    (file := tmp_path / "schema.json").write_text("{}")
    base = {"$schema": f"{mocks[1].url}/draft", "$id": f"{mocks[1].url}/root"}
    for schema in ({"$ref": file.as_uri()}, {**base, "$ref": "a"}, {**base, "$dynamicRef": "b"}):
        assert caller.run(Says("{}"), output_schema=schema)["status"] == "failed"
    assert not mocks[1].seen


BACKTRACKS, LONG = "^(a+)+$", "a" * 60 + "!"
DOUBLING = {f"d{n}": {"allOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(60)}


@pytest.mark.parametrize(
    ("schema", "output", "problem"),
    [
        ({"pattern": BACKTRACKS}, LONG, "2 seconds"),
        ({"patternProperties": {BACKTRACKS: {}}}, {LONG: 1}, "2 seconds"),
        ({"$defs": {**DOUBLING, "d60": {}}, "$ref": "#/$defs/d0"}, 1, "2 seconds"),
        ({"$ref": "#"}, 1, "in a circle"),
    ],
)
def test_a_schema_without_end_fails_its_own_run_and_no_other(caller, schema, output, problem):
    reply = caller.run(Says(json.dumps(output)), output_schema=schema)
    assert reply["error"]["code"] == "invalid_output" and problem in reply["error"]["message"]
    assert caller.run(Says('"ab"'), output_schema={"pattern": "^(?!b)a"})["output"] == "ab"


def test_a_slow_check_holds_up_no_other_and_ends_with_its_run():
    async def both():
        schemas = Schemas()
        await asyncio.gather(schemas.check({}), schemas.check({}))
        quick, stuck = schemas._idle
        slow = asyncio.create_task(schemas.find({"pattern": BACKTRACKS}, json.dumps(LONG)))
        await asyncio.sleep(0)
        assert await schemas.find({"type": "integer"}, "1") == 1 and not slow.done()
        slow.cancel()
        await asyncio.wait([slow])
        assert stuck.returncode is not None and quick.returncode is None
        await schemas.close()
        assert quick.returncode is not None

    asyncio.run(both())


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("waits_for", ["model", "get_order"])
def test_a_client_that_disconnects_stops_the_run(caller, loop_server, streams, waits_for):
    caller.mock.script["model"] = [calls(GET)]
    caller.mock.script[waits_for] = [hangs := Hangs()]
    body = json.dumps(caller.body(stream=streams))
    head = f"Host: localhost\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
    with socket.create_connection(("127.0.0.1", loop_server.port)) as client:
        client.sendall(f"POST /runs HTTP/1.1\r\n{head}\r\n\r\n{body}".encode())
        assert hangs.reached.wait(30)
    assert hangs.dropped.wait(20)  # sooner than any limit would end it
    assert caller.http.get("/ok").json() == {"ok": True}
    assert len(caller.mock.seen["model"]) == 1 and "Traceback" not in loop_server.log


def test_loop_only_serves_two_routes_behind_the_guard(caller):
    assert set(caller.http.get("/openapi.json").json()["paths"]) == {"/runs", "/ok"}
    assert caller.http.post("/threads", json={}).status_code == 404
    foreign = {"Origin": "http://page.invalid"}
    assert caller.http.post("/runs", json=caller.body(), headers=foreign).status_code == 403


def test_the_whole_server_has_the_loop_behind_its_key_and_stores_nothing(caller, tmp_path):
    options = ("--allow-url", caller.mock.url)
    with Server(tmp_path / "p.db", *options, env={"PERDURE_API_KEY": "operator"}) as server:
        with server.http() as http:
            assert http.post("/loop/runs", json=caller.body()).status_code == 401
        with server.http("operator") as http:
            reply = Caller(http, caller.mock, "/loop/runs").run(calls(GET), Says("Refunded."))
            assert reply["output"] == "Refunded."
            assert http.post("/threads/search", json={}).json() == []
    stored = b"".join(file.read_bytes() for file in tmp_path.iterdir() if file.is_file())
    assert KEY.encode() not in stored and b"order 7" not in stored
    assert "operator" not in str(caller.mock.seen)


def test_by_default_only_the_providers_are_allowed():
    assert allowed_urls(Settings()).patterns == tuple(PROVIDER_URLS.values())
    own = AllowList(["http://localhost:1"])
    assert allowed_urls(Settings(allowed_urls=own)).patterns == own.patterns
