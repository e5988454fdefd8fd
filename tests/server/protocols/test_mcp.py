"""MCP, with the SDK's client in the protocol's newest revision and in the one before."""

import asyncio
import json
from contextlib import asynccontextmanager

import httpx2
import pytest
from mcp import Client, MCPError, types
from mcp.client.streamable_http import streamable_http_client
from pydantic import BaseModel

from perdure.server.errors import Refused
from perdure.server.protocols.jobs import Question
from perdure.server.protocols.mcp import forms
from tests.server.protocols.conftest import DEEP, in_a_loop

in_both_eras = pytest.mark.parametrize("mode", ["auto", "legacy"])
POSTING = {"content-type": "application/json", "accept": "application/json, text/event-stream"}


@asynccontextmanager
async def connected(served, user="ann", **options):
    headers = {"Authorization": f"Bearer {user}"}
    patient = httpx2.AsyncHTTPTransport(verify=False, retries=8)  # however long a restart takes
    async with httpx2.AsyncClient(headers=headers, timeout=60, transport=patient) as http:
        transport = streamable_http_client(f"{served.url}/mcp", http_client=http)
        async with Client(transport, **options) as client:
            yield client


class User:
    """Fills in each form with the next of these, or declines it for None."""

    def __init__(self, *contents):
        self.contents, self.asked = list(contents), []

    async def __call__(self, context, params):
        self.asked.append(params)
        content = self.contents.pop(0)
        return types.ElicitResult(action="accept" if content else "decline", content=content)


YES = {"answer": True}


def text(result):
    return "\n".join(part.text for part in result.content)


def prompt(said, **more):
    return {"messages": [{"role": "user", "content": said}], **more}


@in_both_eras
@in_a_loop
async def test_each_graph_is_a_tool_that_reports_progress(served, mode):
    told = []

    async def note(progress, total, message):
        told.append(message)

    async with connected(served, mode=mode) as client:
        tools = {tool.name: tool for tool in (await client.list_tools()).tools}
        assert tools["refund"].description == "Pays an order back."
        assert tools["refund"].input_schema["properties"]["nap"]["type"] == "number"
        assert [*tools["refund"].output_schema["properties"]] == ["answers", "paid"]
        assert len(json.dumps(tools["chat"].input_schema)) < 1000
        result = await client.call_tool("refund", {"nap": 0.01}, progress_callback=note)
        assert (
            result.structured_content == json.loads(text(result)) == {"answers": [], "paid": True}
        )
        assert told[:3] == [
            f"Running on thread {result.meta['thread_id']}",
            "Finished approve",
            "Paying",
        ]
        shouted = await client.call_tool("shout", {"input": "hi"})
        assert (text(shouted), shouted.structured_content) == ("HI", {"result": "HI"})
        first = await client.call_tool("chat", prompt("one"))
        second = await client.call_tool("chat", prompt("two", thread_id=first.meta["thread_id"]))
        assert text(second) == "You said two in turn 2"


@in_both_eras
@in_a_loop
async def test_a_question_is_an_elicitation_that_no_model_can_answer(served, mode, ledger):
    user = User(YES, None, YES, {"approved": True})
    async with connected(served, mode=mode, elicitation_callback=user) as client:
        order = {"asks": ["Sure?", "Really?"], "ledger": str(ledger)}
        declined = await client.call_tool("refund", order)
        assert (declined.is_error, declined.meta["status"]) == (True, "asking")
        thread = {"thread_id": declined.meta["thread_id"]}
        answers = {declined.meta["questions"][0]["id"]: True}
        assert (await client.call_tool("perdure_resume", {**thread, "answers": answers})).is_error
        assert ledger.read_text() == ""
        done = await client.call_tool("perdure_resume", thread)
        assert done.structured_content == {"answers": [True, True], "paid": True}
        assert [one.message for one in user.asked] == ["Sure?", "Really?", "Really?"]
        assert user.asked[0].requested_schema["properties"] == {"answer": {"type": "boolean"}}
        assert text(await client.call_tool("chat", prompt("close 7"))) == "The tool says: closed 7"


@in_a_loop
async def test_without_elicitation_a_later_call_answers_once(served, ledger):
    async with connected(served) as client:
        asking = await client.call_tool("refund", {"asks": ["A?", "B?"], "ledger": str(ledger)})

        def answer(asked, given):
            answers = {asked.meta["questions"][0]["id"]: given}
            assert asked.meta["thread_id"] in text(asked)
            thread = {"thread_id": asked.meta["thread_id"]}
            return client.call_tool("perdure_resume", {**thread, "answers": answers})

        assert "The answer was refused" in text(await answer(asking, "perhaps"))
        both = await asyncio.gather(answer(asking, True), answer(asking, True))
        assert [one.meta["questions"][0]["value"] for one in both] == ["B?", "B?"]
        assert "has its answer already" in text(await answer(asking, False))
        for _ in range(2):
            assert (await answer(both[0], True)).structured_content["answers"] == [True, True]
    assert ledger.read_text() == "paid\n"


@in_a_loop
async def test_another_user_reaches_no_call_and_no_tool(served, ann, eve):
    made = ann.post("/assistants", json={"graph_id": "shout", "name": "Ann's own"}).json()
    own = f"Ann_s_own_{made['assistant_id'][-8:]}"
    async with connected(served) as hers, connected(served, "eve") as other:
        assert text(await hers.call_tool(own, {"input": "a"})) == "A"
        assert own not in [tool.name for tool in (await other.list_tools()).tools]
        with pytest.raises(MCPError, match="no tool"):
            await other.call_tool(own, {"input": "a"})
        asking = (await hers.call_tool("refund", {"asks": ["Sure?"]})).meta
        thread, question = {"thread_id": asking["thread_id"]}, asking["questions"][0]["id"]
        for name, more in [
            ("perdure_resume", {"answers": {question: True}}),
            ("perdure_cancel", {}),
            ("refund", {}),
        ]:
            assert "not found" in text(await other.call_tool(name, thread | more))
        (run,) = ann.get(f"/threads/{asking['thread_id']}/runs").json()
        stolen = await other.session.call_tool("refund", request_state=run["run_id"])
        assert "not found" in text(stolen)
        form = {"id": f"{run['run_id']}/{question}", "result": {"action": "accept", "content": YES}}
        assert eve.post("/mcp", json={"jsonrpc": "2.0", **form}).status_code == 404
        assert (await hers.call_tool("perdure_resume", thread)).meta == asking
        assert text(await hers.call_tool("perdure_cancel", thread)) == "The call is cancelled."
    assert ann.get(f"/threads/{asking['thread_id']}/state").json()["interrupts"] == []
    assert served.http().post("/mcp", json={}).status_code == 401


@in_a_loop
async def test_a_failure_is_masked_and_bad_arguments_are_named(served):
    async with connected(served) as client:
        for name, arguments, said in [
            ("refund", {"fail": True}, "An internal error occurred."),
            ("refund", {"nap": "long"}, "nap: 'long' is not of type 'number'"),
            ("refund", {"ledgr": ""}, "refund has no input 'ledgr'"),
            ("shout", {}, "takes one value"),
            ("perdure_resume", {}, "'thread_id' is a required property"),
        ]:
            result = await client.call_tool(name, arguments)
            assert result.is_error and said in text(result) and "hunter2" not in text(result)


@pytest.mark.parametrize(
    ("body", "code"),
    [
        ("{", -32700),
        ("[]", -32600),
        (DEEP, -32600),
        ('{"jsonrpc": "2.0", "id": 1, "method": "fly"}', -32601),
        ('{"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {}}', -32602),
    ],
)
def test_a_malformed_message_gets_the_protocols_error(ann, body, code):
    reply = ann.post("/mcp", content=body, headers=POSTING).text
    assert json.loads(reply.rpartition("data:")[2])["error"]["code"] == code


@in_a_loop
async def test_the_servers_limits_apply(served, ann, full_queue):
    async with connected(served) as client:
        assert "The queue is full" in text(await client.call_tool("shout", {"input": "a"}))
    assert ann.post("/mcp", json={"pad": "x" * 2**20}).status_code == 413
    assert ann.post("/mcp", json={}, headers={"origin": "https://a.example"}).status_code == 403


def test_a_form_has_flat_fields_or_else_takes_json():
    class Flat(BaseModel):
        amount: int
        note: str | None = None

    class Nested(BaseModel):
        inner: Flat

    flat, nested = (Question("id", "?", kind.model_json_schema()) for kind in (Flat, Nested))
    assert forms.form_of(flat)["properties"]["note"] == {"type": "string", "title": "Note"}
    assert forms.answer_in(flat, {"amount": 1}) == {"amount": 1}
    assert forms.form_of(nested)["properties"]["answer"]["type"] == "string"
    assert forms.answer_in(nested, {"answer": '{"inner": {}}'}) == {"inner": {}}
    with pytest.raises(Refused, match="must be JSON"):
        forms.answer_in(nested, {"answer": "yes"})
