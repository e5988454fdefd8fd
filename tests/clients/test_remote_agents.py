"""`a2a_tool` against the A2A SDK's own server, and against a network that loses a reply."""

import threading
from contextlib import contextmanager

import pytest
from a2a import types
from a2a.helpers import new_task_from_user_message, new_text_message
from a2a.server.agent_execution import AgentExecutor
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.routes import create_agent_card_routes, create_jsonrpc_routes
from a2a.server.tasks import InMemoryTaskStore, TaskUpdater
from starlette.applications import Starlette
from starlette.responses import Response

from perdure.agents import Agent, a2a_tool
from perdure.func import entrypoint
from perdure.server import create_app, serving
from perdure.testing import ScriptedModel
from tests.server.servers import until


@contextmanager
def running(app_at):
    with serving.listen("127.0.0.1", 0) as listener:
        server = serving.Server(app_at(url := serving.url_of(listener)))
        (thread := threading.Thread(target=server.serve_on, args=[listener])).start()
        try:
            until(lambda: server.started)
            yield url
        finally:
            server.stop()
            thread.join()


def delegating(url, db, **options):
    remote = a2a_tool(url, name="desk", description="Helps.", **options)
    replies = [{"name": "desk", "args": {"message": "hi"}}, lambda said: said[-1].text]
    return Agent(model=ScriptedModel(replies), tools=[remote], db=db)


class Greeter(AgentExecutor):
    def __init__(self):
        self.heard = []

    async def execute(self, context, event_queue):
        self.heard.append(context.get_user_input())
        updater = TaskUpdater(event_queue, context.task_id, context.context_id)
        if context.current_task is None:
            await event_queue.enqueue_event(new_task_from_user_message(context.message))
            await updater.requires_input(new_text_message("Who?"))
        else:
            await updater.add_artifact([types.Part(text=f"Hello {self.heard[-1]}")])
            await updater.complete()

    async def cancel(self, context, event_queue):
        raise NotImplementedError

    def app(self, url):
        where = types.AgentInterface(url=url, protocol_binding="JSONRPC", protocol_version="1.0")
        card = types.AgentCard(name="greeter", supported_interfaces=[where])
        handler = DefaultRequestHandler(self, InMemoryTaskStore(), card)
        routes = [*create_agent_card_routes(card), *create_jsonrpc_routes(handler, "/")]
        return Starlette(routes=routes)


def test_the_sdks_own_server_asks_and_answers(tmp_path):
    greeter = Greeter()
    with running(greeter.app) as url, delegating(url, tmp_path / "db") as agent:
        (asked,) = agent.run_sync("Go", session_id="s").interrupts
        assert asked.value["question"] == "Who?"
        assert agent.resume_sync("s", "Ann").output == "Hello Ann"
    assert greeter.heard == ["hi", "Ann"]


def test_a_card_cannot_send_the_message_elsewhere(tmp_path):
    greeter = Greeter()
    with (
        running(greeter.app) as elsewhere,
        running(lambda _: Greeter().app(elsewhere)) as url,
        delegating(url, tmp_path / "db") as agent,
    ):
        assert "names only other hosts" in agent.run_sync("Go").output
    assert greeter.heard == []


@pytest.mark.parametrize("idempotent", [True, False])
def test_a_message_whose_reply_is_lost_runs_once(tmp_path, idempotent):
    lost, heard = [], []

    @entrypoint()
    def shout(text: str) -> str:
        heard.append(text)
        return text.upper()

    served = create_app({"shout": shout}, db=tmp_path / "remote")

    async def losing(scope, receive, send):
        async def lose(message):
            lost.append(message)

        if scope.get("method") == "POST" and not lost:
            await served(scope, receive, lose)
            await Response(status_code=502)(scope, receive, send)
        else:
            await served(scope, receive, send)

    with (
        running(lambda _: losing) as url,
        delegating(f"{url}/a2a/shout", tmp_path / "db", idempotent=idempotent) as agent,
    ):
        result = agent.run_sync("Go")
        until(lambda: heard)
    served.close()
    assert heard == ["hi"]
    asked = [one.value["kind"] for one in result.interrupts]
    assert (result.output, asked) == (("HI", []) if idempotent else ("", ["unknown_outcome"]))
