"""A support chat in a FastAPI application, in which a manager approves refunds. It needs no key.

    uvicorn --app-dir examples support:app
    curl -N localhost:8000/chat -H 'x-user: ann' --json '{"text": "Please refund A-1042"}'
    curl localhost:8000/approvals -H 'x-user: maria'
    curl localhost:8000/approvals/THREAD_ID -H 'x-user: maria' --json '{"approved": true}'
    curl localhost:8000/chat -H 'x-user: ann'

LangGraph's HTTP API and Studio are under /agents/. A header stands in for your own sign-in.
"""

import re
from collections.abc import AsyncIterator
from typing import Annotated, Any

from fastapi import Body, Depends, FastAPI, HTTPException, Request
from fastapi.sse import EventSourceResponse, ServerSentEvent

from perdure.agents import Agent, Approval, UnknownSessionError, tool
from perdure.durable import effect_key
from perdure.errors import UnknownInterruptError
from perdure.server import create_app
from perdure.testing import ScriptedModel
from perdure.threads import Threads, UnknownThreadError

payments: dict[str, str] = {}  # by idempotency key, as a payment provider keeps them


@tool(approval=Approval(allowed=["maria"], expires_in=4 * 3600, escalate_to=["head-office"]))
def refund(order: str) -> str:
    """Refund an order in full."""
    payments.setdefault(effect_key(), order)
    return f"Order {order} is refunded."


def pretend(messages: list[Any]) -> Any:
    said = messages[-1].text
    if "no longer waits" in said:
        return said.splitlines()[-1]
    if order := re.search(r"refund ([A-Z]-\d+)", said):
        return {"name": "refund", "args": {"order": order[1]}}
    return "A manager is looking at it." if messages[-1].type == "tool" else "How can I help?"


model = ScriptedModel([pretend] * 10_000)  # or a name, such as "gpt-4.1-mini"
agent = Agent("Help our customers.", model=model, tools=[refund], db="support.db", name="support")
threads = Threads(agent.graph.checkpointer)


def signed_in(request: Request) -> str:
    if not (user := request.headers.get("x-user")):
        raise HTTPException(401)
    return user


User = Annotated[str, Depends(signed_in)]
agents = create_app(agent, auth=signed_in)
app = FastAPI(lifespan=agents.lifespan)
app.mount("/agents", agents)


@app.post("/chat", response_class=EventSourceResponse)
async def say(user: User, text: Annotated[str, Body(embed=True)]) -> AsyncIterator[ServerSentEvent]:
    handle = await agent.astart(text, session_id=f"chat-{user}", user_id=user)
    async for event in handle.aevents():
        if event.mode == "messages" and event.data[0]["type"] == "AIMessageChunk":
            yield ServerSentEvent(data=event.data[0]["content"], id=str(event.id))
        elif event.mode == "end":  # its status is "error" if the run has failed
            yield ServerSentEvent(event="end", data=event.data)


@app.get("/chat")
async def replies(user: User) -> list[str]:
    try:
        messages = await agent.messages(f"chat-{user}", user_id=user)
    except UnknownSessionError:
        return []
    return [message.text for message in messages if message.type == "ai" and message.text]


@app.get("/approvals")
async def approvals(user: User) -> list[dict[str, Any]]:
    questions = await threads.aquestions(user_id=user)
    return [{"thread_id": q.thread_id, "refusal": q.refusal, **q.value} for q in questions]


@app.post("/approvals/{thread_id}")
async def decide(user: User, thread_id: str, approved: Annotated[bool, Body(embed=True)]) -> None:
    try:
        await threads.aanswer(thread_id, approved, user_id=user)
    except (PermissionError, UnknownThreadError):
        raise HTTPException(404) from None
    except UnknownInterruptError as error:
        raise HTTPException(409, str(error)) from None
