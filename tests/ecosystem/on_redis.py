"""Pauses, resumes and reads threads through the real RedisSaver, and prints what came of it.

No package that the tests may install has Redis's JSON and search modules. So the server is
fakeredis, and `search` below answers the one query that fakeredis cannot.
"""

import json
import operator
import re
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Annotated, Any

from fakeredis import FakeRedis
from langchain_core.documents import Document
from langchain_core.messages import AIMessage
from langgraph.checkpoint.redis import RedisSaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command, Send, interrupt
from redis.commands.search.document import Document as Found

redis = FakeRedis()


def search(query):
    """Checkpoints by their tags, the newest first."""
    tags = re.findall(r"@(\w+):\{(.*?)\}", query.query_string())
    assert len(tags) == query.query_string().count("@"), query.query_string()
    stored = [redis.json().get(key) for key in redis.keys("checkpoint:*")]
    kept = [one for one in stored if all(one[k] == v.replace("\\", "") for k, v in tags)]
    kept.sort(key=lambda one: one["checkpoint_id"], reverse=True)
    for one in kept:
        one |= {"$.checkpoint": json.dumps(one["checkpoint"]), "$.metadata": one["metadata"]}
    return SimpleNamespace(docs=[Found("", **one) for one in kept[: query._num]])


@dataclass
class Order:
    item: str


class State(MessagesState):
    log: Annotated[list, operator.add]
    kept: Any


def conversation(saver, thread, kept):
    def keep(_):
        return {"kept": kept, "messages": [AIMessage("Hello.", id="hello")]}

    inner = StateGraph(State).add_node("ask", lambda _: {"log": [interrupt("Sure?")]})
    builder = StateGraph(State).add_node(keep).add_edge(START, "keep")
    builder.add_node("inner", inner.add_edge(START, "ask").compile())
    builder.add_node("sent", lambda number: {"log": [number]})
    builder.add_conditional_edges("keep", lambda _: ["inner", Send("sent", 1), Send("sent", 2)])
    graph, config = builder.compile(saver), {"configurable": {"thread_id": thread}}
    (asked,) = graph.invoke({"log": []}, config)["__interrupt__"]
    waiting = graph.get_state(config).next
    graph.invoke(Command(resume="yes"), config)
    values = graph.get_state(config).values
    return [asked.value, waiting, values["log"], repr(values["messages"]), values["kept"] == kept]


def steps_in_history(saver, length):
    builder = StateGraph(int).add_node("count", lambda number: number + 1).add_edge(START, "count")
    builder.add_conditional_edges("count", lambda number: "count" if number < length else "__end__")
    graph, config = builder.compile(saver), {"configurable": {"thread_id": "long"}}
    graph.invoke(0, config)
    return [shot.metadata["step"] for shot in graph.get_state_history(config)]


if __name__ == "__main__":
    saver = RedisSaver(redis_client=redis)
    saver.checkpoints_index.search = search
    saver.checkpoint_writes_index.search = lambda _: SimpleNamespace(docs=[])  # for history
    saver.checkpoints_index.create = saver.checkpoint_writes_index.create = lambda **_: None
    saver.cluster_mode = False
    saver.setup()
    samples = ["text", {"raw": b"\xff"}, [Document("A page.")], Order("tea"), {1, 2}]
    seen = {repr(kept): conversation(saver, f"t{n}", kept) for n, kept in enumerate(samples)}
    print(json.dumps({**seen, "history": steps_in_history(saver, 210)}))
