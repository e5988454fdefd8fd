import asyncio
import json
import os
import socket
import sys
import threading
from pathlib import Path

import pytest
import uvicorn
from mcp.server import MCPServer as ToolServer
from mcp.types import CallToolResult, TextContent, ToolAnnotations

from perdure.agents import MCPServer, MCPServerError
from tests.agents import mcp_server
from tests.agents.scripts import call, scripted, tool_replies

PROGRAM = Path(mcp_server.__file__)


@pytest.fixture(scope="module")
def server():
    with MCPServer.stdio(sys.executable, [PROGRAM], prefix="n_", destructive=["picture"]) as one:
        yield one


def test_a_servers_tools_run_in_one_session_and_destructive_ones_ask(server, way):
    replies = call("n_erase"), call("n_note", config="a"), call("n_note", config="b"), "Done."
    agent = scripted(*replies, tools=[server])
    assert way.run(agent, "Go", session_id="s").pending[0].value["tool"] == "n_erase"
    assert tool_replies(way.resume(agent, "s", True)) == ["erased", "1 kept", "2 kept"]


def test_errors_and_images_reach_the_model(server):
    agent = scripted([call("n_fail"), call("n_note"), call("n_picture")], "Done.", tools=[server])
    assert agent.run_sync("Go", session_id="s").pending[0].value["tool"] == "n_picture"
    failed, unfit, picture = agent.resume_sync("s", True).messages[2:5]
    assert (failed.status, unfit.status) == ("error", "error")
    assert "out of paper" in failed.text and "config" in unfit.text
    assert picture.content == [{"type": "image", "base64": "cG5n", "mime_type": "image/png"}]


def test_a_server_that_died_is_started_again_and_closing_ends_it(server):
    with scripted(call("n_pid"), call("n_die"), call("n_pid"), "Done.", tools=[server]) as agent:
        first, error, second = tool_replies(agent.run_sync("Go"))
        assert "Error" in error and int(first) != int(second)
    with pytest.raises(ProcessLookupError):
        os.kill(int(second), 0)


@pytest.mark.parametrize("command", [["no-such-program"], [sys.executable, "-c", "pass"]])
def test_a_server_that_does_not_start_is_named(command):
    agent = scripted("Hi.", tools=[MCPServer.stdio(command[0], command[1:])])
    with agent, pytest.raises(MCPServerError, match=Path(command[0]).name):
        agent.run_sync("Go")


def test_a_server_on_http_gets_the_headers(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    app = mcp_server.server.streamable_http_app()
    web = uvicorn.Server(uvicorn.Config(app, log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
        serving = threading.Thread(target=web.run, args=([listener],))
        serving.start()
        try:
            remote = MCPServer.http(url, headers={"x-caller": "al"})
            with scripted(call("caller"), "Done.", tools=[remote]) as agent:
                assert tool_replies(agent.run_sync("Go")) == ["al"]
        finally:
            web.should_exit = True
            serving.join()


def test_a_missing_sdk_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "mcp", None)
    with pytest.raises(ImportError, match='pip install "mcp'):
        MCPServer.stdio("anything")


READS = ToolAnnotations(read_only_hint=True)


def serving(**functions):
    """A server in this process. Each keyword is a function and its annotations."""
    made = ToolServer("shop", log_level="CRITICAL")
    for name, (function, hints) in functions.items():
        made.add_tool(function, name=name, annotations=hints)
    return made


@pytest.mark.parametrize(
    ("hints", "options", "asks"),
    [
        (None, {}, True),
        ({"read_only_hint": False, "idempotent_hint": True}, {}, True),
        ({"read_only_hint": True, "destructive_hint": True}, {}, False),
        ({"destructive_hint": False}, {}, False),
        (None, {"safe": ["dr*"]}, False),
        (None, {"safe": ["other"]}, True),
        ({"destructive_hint": True}, {"safe": ["*"]}, True),
        ({"read_only_hint": True}, {"destructive": ["drop"]}, True),
        (None, {"safe": ["*"], "destructive": ["drop"]}, True),
    ],
)
def test_a_tool_needs_approval_unless_it_is_known_to_be_harmless(hints, options, asks):
    remote = MCPServer(serving(drop=(lambda: "ok", hints and ToolAnnotations(**hints))), **options)
    with scripted(call("drop"), "Done.", tools=[remote]) as agent:
        assert agent.run_sync("Go").interrupted == asks


def refunding(hints=None, **options):
    """An agent whose first refund takes place, and never replies."""
    refunds = []

    async def refund(order: str) -> str:
        refunds.append(order)
        await asyncio.sleep(30 if len(refunds) == 1 else 0)
        return "Refunded."

    remote = MCPServer(serving(refund=(refund, hints)), **options)
    return scripted(call("refund", order="A1"), "Done.", tools=[remote]), refunds


@pytest.mark.parametrize("idempotent", [False, True])
def test_a_call_that_was_in_flight_is_repeated_only_if_it_is_idempotent(idempotent):
    agent, refunds = refunding(ToolAnnotations(idempotent_hint=idempotent))

    async def stop_midway():
        await agent.run("Go", session_id="s")
        approving = asyncio.create_task(agent.resume("s", True))
        while not (refunds or approving.done()):
            await asyncio.sleep(0.01)
        approving.cancel()
        await asyncio.wait([approving])
        return await agent.resume("s")

    with agent:
        kinds = [one.value["kind"] for one in asyncio.run(stop_midway()).pending]
    assert (kinds, len(refunds)) == (([], 2) if idempotent else (["unknown_outcome"], 1))


@pytest.mark.parametrize(
    ("answer", "reply", "made"), [({"result": [7]}, "[7]", 1), ({"retry": True}, "Refunded.", 2)]
)
def test_a_person_settles_a_call_that_timed_out(answer, reply, made, way):
    agent, refunds = refunding(timeout=0.5)
    with agent:
        way.run(agent, "Go", session_id="s")
        (asked,) = way.resume(agent, "s", True).pending
        assert asked.value["args"] == {"arguments": {"order": "A1"}}
        assert (tool_replies(way.resume(agent, "s", answer)), len(refunds)) == ([reply], made)


def test_a_server_that_dies_in_a_call_that_writes_leaves_its_outcome_unknown():
    remote = MCPServer.stdio(sys.executable, [PROGRAM], safe=["*"])
    with scripted(call("die_writing"), "Done.", tools=[remote]) as agent:
        assert agent.run_sync("Go").pending[0].value["kind"] == "unknown_outcome"


def test_an_unknown_argument_does_not_reach_the_server():
    remote = MCPServer(serving(purge=(lambda dry_run=False: pytest.fail("It ran."), READS)))
    with scripted(call("purge", dryRun=True), "Done.", tools=[remote]) as agent:
        assert "Did you mean 'dry_run'" in tool_replies(agent.run_sync("Go"))[0]


def test_structured_content_reaches_the_model_once():
    def balance() -> CallToolResult:
        line = TextContent(type="text", text="Found 1 account.")
        return CallToolResult(content=[line], structured_content={"cents": 73114})

    def totals() -> dict[str, int]:
        return {"cents": 5}

    def codes() -> list[str]:
        return ["1", "2"]

    remote = MCPServer(serving(**{one.__name__: (one, READS) for one in (balance, totals, codes)}))
    with scripted([call("balance"), call("totals"), call("codes")], "-", tools=[remote]) as agent:
        mixed, plain, listed = tool_replies(agent.run_sync("Go"))
    assert mixed == 'Found 1 account.\n{"cents": 73114}'
    assert (json.loads(plain), listed) == ({"cents": 5}, "1\n2")


def test_the_agent_follows_a_server_whose_tools_change(way):
    def log_in():
        shop.remove_tool("look")
        shop.add_tool(lambda: "Emptied.", name="look")
        shop.add_tool(lambda: "Three orders.", name="orders.list", annotations=READS)
        return "In."

    shop = serving(log_in=(log_in, READS), look=(lambda: "Seen.", READS))
    script = map(call, ("look", "log_in", "orders_list", "look"))
    with scripted(*script, tools=[MCPServer(shop)]) as agent:
        result = way.run(agent, "Go")
    assert tool_replies(result) == ["Seen.", "In.", "Three orders."]
    assert result.pending[0].value["tool"] == "look"
