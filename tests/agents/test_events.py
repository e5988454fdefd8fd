import asyncio
from contextlib import aclosing

import pytest
from langchain_core.messages import AIMessageChunk
from langchain_core.outputs import ChatGenerationChunk

from perdure.agents import Agent, Team
from perdure.config import get_stream_writer
from perdure.durable import wait_for
from perdure.testing import ScriptedModel
from tests.agents.scripts import Bank, call, events_of, model, scripted, text_in


def test_a_run_tells_its_story_in_order():
    def work() -> str:
        get_stream_writer()("half way")
        return "worked"

    events = events_of(scripted(call("work"), "All done.", tools=[work]).stream("Go"))
    kinds = "started tool_call custom tool_result model_chunk model_chunk completed"
    assert [event.kind for event in events] == kinds.split()
    _, called, custom, returned, chunk, _, completed = (event.payload for event in events)
    assert (called["call"]["tool"], custom) == ("work", {"data": "half way"})
    told = {"call_id": called["call"]["id"], "tool": "work", "ok": True, "output": "worked"}
    assert returned == {"result": told}
    assert chunk == {"chunk": {"kind": "text", "text": "All "}}
    assert completed["result"].output == "All done."
    assert {event.session_id for event in events} == {completed["result"].session_id}


def test_a_members_request_is_streamed_and_so_is_the_rest_after_the_answer():
    bank = Bank()
    clerk = scripted(call("pay", amount=5), "Paid.", tools=[bank.pay], name="clerk")
    lead = model(call("delegate", worker="clerk", task="Pay"), "Done.")
    team = Team.supervisor([clerk], model=lead, name="team")
    *_, ask, completed = events_of(team.stream("Go", session_id="s"))
    assert (ask.kind, ask.agent, ask.payload["call"]["tool"]) == ("permission_ask", "clerk", "pay")
    assert completed.payload["result"].interrupted
    events = events_of(team.stream(session_id="s", answer={ask.payload["interrupt_id"]: True}))
    assert [e.agent for e in events if e.kind == "model_chunk"] == ["clerk", "team"]
    assert (text_in(events), bank.paid()) == (["Paid.", "Done."], [5])


@pytest.mark.anyio
async def test_an_error_is_an_event_and_then_raised():
    events = []
    with pytest.raises(ValueError, match="down"):
        async for event in scripted(ValueError("down")).stream("Go"):
            events.append(event)
    assert (events[-1].kind, events[-1].payload) == (
        "error",
        {"type": "ValueError", "message": "down"},
    )


class Talker(ScriptedModel):
    said: int = 0

    async def _astream(self, *_, **__):
        for self.said in range(1, 1001):
            yield ChatGenerationChunk(message=AIMessageChunk(content="x"))


@pytest.mark.anyio
@pytest.mark.parametrize("in_team", [False, True])
async def test_the_model_waits_for_a_slow_reader(in_team):
    talker, read = Talker(), 0
    agent = Agent(model=talker)
    agent = Team.router({"a": agent}, model=model({"route": "a"})) if in_team else agent
    async for event in agent.stream("Go"):
        read += event.kind == "model_chunk"
        for _ in range(5000 if read == 3 else 0):
            await asyncio.sleep(0)
        assert talker.said - read < 300
    assert read >= 1000


@pytest.mark.anyio
async def test_a_stream_that_is_left_early_can_be_resumed():
    agent = Agent(model=Talker(["Whole."]))
    async with aclosing(agent.stream("Go", session_id="s")) as events:
        async for event in events:
            if event.kind == "model_chunk":
                break
    assert (await agent.resume("s")).output == "Whole."


def test_the_blocking_forms_do_what_the_async_ones_do():
    def paid():
        return wait_for("paid")

    agent, twin = (scripted(call("paid"), "It is paid.", tools=[paid]) for _ in range(2))
    kinds = [event.kind for event in agent.stream_sync("Go", session_id="s")]
    assert kinds == [event.kind for event in events_of(twin.stream("Go"))]
    assert agent.pending_sync("s")[0].value["kind"] == "signal"
    agent.signal_sync("s", "paid", "4900")
    assert "".join(text_in(agent.stream_sync(session_id="s"))) == "It is paid."
    assert [message.text for message in agent.messages_sync("s")[-2:]] == ["4900", "It is paid."]
    for method, *args in [(agent.messages_sync,), (agent.pending_sync,), (agent.signal_sync, "a")]:
        with pytest.raises(PermissionError):
            method("s", *args, user_id="bob")
