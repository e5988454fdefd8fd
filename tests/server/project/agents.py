"""The graphs that the tests' servers serve, written as a LangGraph user would."""

import asyncio
import operator
import os
import signal
import time
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, TypedDict

from langgraph.config import get_stream_writer
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import interrupt

from perdure.durable import sleep, wait_for


class State(TypedDict, total=False):
    log: Annotated[list, operator.add]
    do: dict


@dataclass
class Context:
    tone: str = "plain"


@dataclass
class UsersContext(Context):
    user_id: str = ""


def first(state):
    return {"log": ["first"]}


async def act(state, config, runtime):
    """Does what the input's `do` says."""
    do, said = state.get("do") or {}, []
    for n in range(do.get("emit", 0)):
        get_stream_writer()({"n": n, "pad": "x" * do.get("pad", 0)})
        await asyncio.sleep(0)
    if "gate" in do:
        get_stream_writer()("waiting")
        Path(do["gate"] + ".reached").touch()
        while not os.path.exists(do["gate"]):
            await asyncio.sleep(0.02)
    if "ask" in do:
        terms = {"allowed": do.get("allowed"), "response_schema": int if "number" in do else None}
        said += [interrupt(question, **terms) for question in do["ask"]]
    if "gate_after" in do:
        Path(do["gate_after"] + ".reached").touch()
        while not os.path.exists(do["gate_after"]):
            await asyncio.sleep(0.02)
    if "block" in do:
        time.sleep(do["block"])
    if "sleep" in do:
        sleep(do["sleep"])
    if "signal" in do:
        said.append(wait_for(do["signal"]))
    if "fail" in do:
        raise ValueError(do["fail"])
    if "die" in do:
        os.kill(os.getpid(), signal.SIGKILL)
    if "remember" in do:
        await runtime.store.aput(("notes",), do["remember"], {"by": "graph"})
    if "tell" in do:
        given = config["configurable"]
        user = given.get("langgraph_auth_user")
        said.append(
            {
                **{key: given.get(key) for key in do["tell"]},
                "tone": runtime.context and runtime.context.tone,
                "owner": runtime.user_id,
                "user": user and [user.identity, user.get("team")],
            }
        )
    return {"log": said or ["act"]}


def build(context=Context):
    builder = StateGraph(State, context_schema=context).add_sequence([first, act])
    return builder.add_edge(START, "first")


steps = build().compile()
personal = build(UsersContext)

nested = StateGraph(State).add_node("inner", build().compile()).add_edge(START, "inner")


def reply(state):
    from perdure.testing import ScriptedModel  # slow to import, and most servers never chat

    model = ScriptedModel(["Hello there, friend"])
    return {"messages": [model.invoke(state["messages"][-1:])]}


chat = StateGraph(MessagesState).add_node(reply).add_edge(START, "reply").compile()


@asynccontextmanager
async def made(config):
    word = config["configurable"].get("word", "unset")
    yield StateGraph(State).add_node("say", lambda _: {"log": [word]}).add_edge(START, "say")


def hang(state):
    while not os.path.exists(state["do"]["gate"]):
        time.sleep(0.02)
    return {"log": ["hang"]}


stuck = StateGraph(State).add_sequence([hang, first]).add_edge(START, "hang")
