"""A2A, with the SDK's client, and an agent that has a served one as its tool."""

import asyncio
import json
from contextlib import asynccontextmanager
from uuid import uuid4

import httpx
import pytest
from a2a import types
from a2a.client import A2AClientError, ClientConfig, create_client
from a2a.helpers import get_data_parts, get_text_parts, new_data_part
from a2a.utils import errors

from perdure._storage.queue.events import KEEP_EVENTS
from perdure._threads.inspection import newest
from perdure.agents import Agent, a2a_tool
from perdure.checkpoint import connect
from perdure.testing import FakeClock, ScriptedModel
from perdure.threads import Threads
from tests.server.protocols.conftest import DEEP, in_a_loop
from tests.server.servers import until


class Peer:
    def __init__(self, client):
        self.client = client

    def stream(self, content, task=None, id=None, context=None, **configuration):
        part = types.Part(text=content) if isinstance(content, str) else new_data_part(content)
        ids = {"message_id": id or str(uuid4()), "context_id": context, "task_id": task and task.id}
        message = types.Message(role=types.Role.ROLE_USER, parts=[part], **ids)
        request = types.SendMessageRequest(message=message, configuration=configuration)
        return self.client.send_message(request)

    async def send(self, *args, **options):
        (reply,) = [one async for one in self.stream(*args, **options)]
        return reply.task

    def get(self, task):
        return self.client.get_task(types.GetTaskRequest(id=task.id))

    def cancel(self, task):
        return self.client.cancel_task(types.CancelTaskRequest(id=task.id))

    def subscribe(self, task):
        return self.client.subscribe(types.SubscribeToTaskRequest(id=task.id))


@asynccontextmanager
async def peer(served, assistant, user="ann", streaming=False):
    headers = {"Authorization": f"Bearer {user}"}
    async with httpx.AsyncClient(headers=headers, timeout=60, verify=False) as http:
        config = ClientConfig(streaming=streaming, httpx_client=http)
        yield Peer(await create_client(f"{served.url}/a2a/{assistant}", config))


def state(task):
    return types.TaskState.Name(task.status.state).removeprefix("TASK_STATE_").lower()


def said(task):
    return get_text_parts(task.artifacts[0].parts if task.artifacts else task.status.message.parts)


def result(task):
    return get_data_parts(task.artifacts[0].parts)[0]


def test_the_card_describes_the_assistant(served, ann):
    card = ann.get("/a2a/refund/.well-known/agent-card.json").json()
    assert (card["name"], card["description"]) == ("refund", "Pays an order back.")
    assert card["supportedInterfaces"][0]["url"] == f"{served.url}/a2a/refund"
    assert card["defaultInputModes"] == ["application/json"]
    assert ann.get("/.well-known/agent-card.json?assistant_id=refund").json() == card


@in_a_loop
async def test_a_context_is_a_thread_whose_tasks_outlast_their_events(served):
    async with peer(served, "chat") as chat:
        first = await chat.send("one")
        second = await chat.send("two", context=first.context_id)
        assert (state(second), said(second)) == ("completed", ["You said two in turn 2"])
        with connect(served.db) as saver, FakeClock() as clock:
            clock.advance(KEEP_EVENTS + 60)
            saver._log.queue.forget_old()
        assert [await chat.get(first), await chat.get(second)] == [first, second]
        listing = types.ListTasksRequest(context_id=first.context_id, page_size=1)
        page = await chat.client.list_tasks(listing)
        listing.page_token = page.next_page_token
        rest = await chat.client.list_tasks(listing)
        assert [task.id for task in (*page.tasks, *rest.tasks)] == [second.id, first.id]


@in_a_loop
async def test_a_stream_has_the_tokens_and_then_the_result(served):
    async with peer(served, "chat", streaming=True) as chat:
        first, *written, last = [one async for one in chat.stream("hi")]
    assert (state(first.task), state(last.status_update)) == ("working", "completed")
    *tokens, whole = (one.artifact_update for one in written)
    assert [(one.artifact.parts[0].text, one.append) for one in tokens[:2]] == [
        ("You ", False),
        ("said ", True),
    ]
    assert (whole.artifact.parts[0].text, whole.append) == ("You said hi in turn 1", False)


@in_a_loop
async def test_a_message_that_is_sent_again_does_nothing_more(served, ledger):
    async with peer(served, "refund") as refund:
        order, ids = {"asks": ["A?", "B?"], "ledger": str(ledger)}, [str(uuid4()) for _ in "ab"]
        task, same = await asyncio.gather(*(refund.send(order, id=ids[0]) for _ in "ab"))
        assert (task, state(task), said(task)) == (same, "input_required", ["A?"])
        refused = await refund.send("perhaps", task)
        assert (state(refused), said(refused)[1:]) == ("input_required", ["A?"])
        twins = await asyncio.gather(*(refund.send("true", task, id=ids[1]) for _ in "ab"))
        late = await refund.send("true", task, id=ids[1])
        assert [said(one) for one in (*twins, late)] == [["B?"]] * 3
        done = await refund.send(True, task)
        assert (done.id, result(done)) == (task.id, {"answers": [True, True], "paid": True})
        with pytest.raises(errors.UnsupportedOperationError, match="is completed"):
            await refund.send(True, task)
    assert ledger.read_text() == "paid\n"


@in_a_loop
@pytest.mark.slow
async def test_a_task_survives_a_kill_and_is_subscribed_to_again(served, ledger, gate):
    async with peer(served, "refund") as refund, peer(served, "refund", streaming=True) as live:
        task = await refund.send({"asks": ["Sure?"], "ledger": str(ledger), "gate": gate.path})
        await anext(updates := live.stream(True, task, id="approval"))
        await asyncio.to_thread(gate.reached)
        await asyncio.to_thread(served.restart)
        with pytest.raises(A2AClientError):
            [one async for one in updates]
        assert (
            state(await refund.send(True, task, "approval", return_immediately=True)) == "working"
        )
        updates = live.subscribe(task)
        assert state((await anext(updates)).task) == "working"
        gate.open()
        *_, written, last = [one async for one in updates]
        assert state(last.status_update) == "completed"
        assert written.artifact_update.artifact == (await refund.get(task)).artifacts[0]
    assert ledger.read_text() == "paid\n"


@in_a_loop
async def test_a_cancel_stops_work_sleep_and_questions(served, ann, gate):
    async with peer(served, "refund") as refund:
        working = await refund.send({"gate": gate.path}, return_immediately=True)
        await asyncio.to_thread(gate.reached)
        with pytest.raises(errors.UnsupportedOperationError, match="busy"):
            await refund.send({}, context=working.context_id)
        cancelling = asyncio.create_task(refund.cancel(working))
        with connect(served.db) as saver:
            await asyncio.to_thread(until, lambda: saver._log.queue.get(working.id).cancel)
        gate.open()
        assert state(await cancelling) == "canceled"
        sleeping = await refund.send({"nap": 1000}, return_immediately=True)
        ann.get(f"/threads/{sleeping.context_id}/runs/{sleeping.id}/join")
        assert state(await refund.get(sleeping)) == "working"
        for task in (sleeping, await refund.send({"asks": ["Sure?"]})):
            assert state(await refund.cancel(task)) == state(await refund.get(task)) == "canceled"
            thread = ann.get(f"/threads/{task.context_id}").json()
            assert (thread["interrupts"], thread["wake_at"]) == ({}, None)
            with pytest.raises(errors.TaskNotCancelableError):
                await refund.cancel(task)
        asking = await refund.send({"asks": ["Sure?"]})
        await refund.send({"asks": []}, context=asking.context_id)
        assert state(await refund.get(asking)) == "canceled"


@in_a_loop
async def test_a_breakpoint_is_a_question(served):
    async with peer(served, "careful") as careful:
        task, other = await careful.send({}), await careful.send({})
        assert "before pay" in said(task)[0]
        assert result(await careful.send(True, task))["paid"] is True
        assert state(await careful.send("false", other)) == "canceled"


@in_a_loop
async def test_another_user_reaches_no_task_and_no_agent(served, ann, eve):
    async with peer(served, "refund") as hers, peer(served, "refund", "eve", True) as other:
        task = await hers.send({"asks": ["Sure?"]})
        tries = [other.get(task), other.cancel(task), other.send(True, task)]
        for attempt in (*tries, anext(other.subscribe(task))):
            with pytest.raises(errors.TaskNotFoundError, match=f"Task '{task.id}' not found."):
                await attempt
        listing = other.client.list_tasks(types.ListTasksRequest(context_id=task.context_id))
        for attempt in (other.send({}, context=task.context_id), listing):
            with pytest.raises(errors.InvalidParamsError, match="not found"):
                await attempt
        assert await hers.get(task) == task
    own = ann.post("/assistants", json={"graph_id": "shout"}).json()["assistant_id"]
    card = f"/a2a/{own}/.well-known/agent-card.json"
    assert [one.get(card).status_code for one in (ann, eve, served.http())] == [200, 404, 401]
    assert "not found" in sent_by_older_client(eve, own)["error"]["message"]


def sent_by_older_client(http, assistant):
    message = {"messageId": str(uuid4()), "role": "user", "parts": [{"kind": "text", "text": "hi"}]}
    body = {"jsonrpc": "2.0", "id": 1, "method": "message/send", "params": {"message": message}}
    return http.post(f"/a2a/{assistant}", json=body).json()


def test_a_client_of_version_0_3_is_served(ann):
    task = sent_by_older_client(ann, "shout")["result"]
    assert (task["status"]["state"], task["artifacts"][0]["parts"][0]["text"]) == (
        "completed",
        "HI",
    )


@in_a_loop
async def test_a_failure_is_masked_and_bad_input_is_named(served):
    async with peer(served, "refund") as refund:
        failed = await refund.send({"fail": True})
        assert state(failed) == "failed" and said(failed)[0].startswith("An internal error")
        with pytest.raises(errors.ContentTypeNotSupportedError, match="takes a data part"):
            await refund.send("Pay me")
        with pytest.raises(errors.InvalidParamsError, match="no input 'ledgr'"):
            await refund.send({"ledgr": ""})


@pytest.mark.parametrize(
    ("body", "code"),
    [
        ("{", -32700),
        ("{}", -32600),
        (DEEP, -32600),
        ('{"jsonrpc": "2.0", "id": 1, "method": "Fly"}', -32601),
        ('{"jsonrpc": "2.0", "id": 1, "method": "SendMessage", "params": {}}', -32602),
        ('{"jsonrpc": "2.0", "id": 1, "method": "GetTask", "params": {"id": "\\u0000"}}', -32001),
        ('{"jsonrpc": "2.0", "id": 1, "method": "GetTaskPushNotificationConfig"}', -32003),
    ],
)
def test_a_malformed_message_gets_the_protocols_error(ann, body, code):
    headers = {"content-type": "application/json", "a2a-version": "1.0"}
    assert ann.post("/a2a/refund", content=body, headers=headers).json()["error"]["code"] == code


@in_a_loop
async def test_the_servers_limits_apply(served, ann, full_queue):
    async with peer(served, "shout") as shout:
        with pytest.raises(errors.InternalError, match="The queue is full"):
            await shout.send("a")
    assert ann.post("/a2a/shout", json={"pad": "x" * 2**20}).status_code == 413


def delegating(served, saver, message, user="ann"):
    headers = {"Authorization": f"Bearer {user}"} if user else {}
    remote = a2a_tool(f"{served.url}/a2a/chat", name="desk", description="Helps.", headers=headers)
    replies = [{"name": "desk", "args": {"message": message}}, lambda said: said[-1].text]
    return Agent(model=ScriptedModel(replies), tools=[remote], db=saver)


def test_an_agent_passes_on_a_remote_question_and_sends_each_message_once(served, tmp_path):
    user = str(uuid4())
    with connect(tmp_path / "db") as saver:
        paused = delegating(served, saver, "close 9", user).run_sync("Go", session_id="s")
        (asked,) = paused.interrupts
        assert json.loads(asked.value["question"])["args"] == {"account": "9"}
        done = delegating(served, saver, "close 9", user).resume_sync("s", True)
        assert done.output.startswith("The tool says: closed 9")
        stranger = delegating(served, saver, "hi", None).run_sync("Go")
        assert stranger.output == "Error: The remote agent answers with status 401."
    client = served.sdk(user)
    (thread,) = client.threads.search()
    assert len(client.runs.list(thread["thread_id"])) == 2


@in_a_loop
async def test_an_agent_that_is_cut_off_waits_for_the_same_remote_task(served, tmp_path, gate):
    user, message = str(uuid4()), f"hold {gate.path}"
    with connect(tmp_path / "db") as saver:
        running = asyncio.create_task(
            delegating(served, saver, message, user).run("Go", session_id="s")
        )
        await asyncio.to_thread(gate.reached)
        await asyncio.to_thread(until, lambda: "desk.wait" in recorded(saver))
        running.cancel()
        await asyncio.wait([running])
        gate.open()
        done = await delegating(served, saver, message, user).resume("s")
    assert done.output.startswith("The tool says: released")
    assert served.sdk(user).threads.count() == 1


def recorded(saver):
    (thread,) = Threads(saver).list()
    return [one.name for one in newest(saver._log, thread.thread_id).records.values()]
