"""The recipe of docs/protocols.md. Prints the events of a question and of its answer."""

import json

from ag_ui_langgraph import LangGraphAgent, add_langgraph_fastapi_endpoint
from fastapi import FastAPI
from fastapi.testclient import TestClient
from langchain_core.language_models import GenericFakeChatModel
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import interrupt


async def reply(state):
    model = GenericFakeChatModel(messages=iter([f"You said {interrupt('Sure?')}"]))
    return {"messages": [await model.ainvoke(state["messages"])]}


graph = StateGraph(MessagesState).add_node(reply).add_edge(START, "reply").compile(InMemorySaver())
add_langgraph_fastapi_endpoint(app := FastAPI(), LangGraphAgent(name="shop", graph=graph), "/agent")


def run(http, forwarded):
    messages = [{"id": "1", "role": "user", "content": "Hi"}]
    empty = {"state": {}, "tools": [], "context": []}
    body = {"threadId": "t", "runId": "r", "messages": messages, "forwardedProps": forwarded}
    lines = http.post("/agent", json=body | empty).text.splitlines()
    events = (json.loads(line[5:]) for line in lines if line.startswith("data:"))
    return [
        [one["type"], one.get("delta", one.get("value"))] for one in events if one["type"] != "RAW"
    ]


with TestClient(app) as http:
    print(json.dumps([run(http, {}), run(http, {"command": {"resume": "yes"}})]))
