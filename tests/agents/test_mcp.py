import os
import socket
import sys
import threading
from pathlib import Path

import pytest
import uvicorn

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
    with pytest.raises(ImportError, match=r"perdure\[mcp\]"):
        MCPServer.stdio("anything")
