"""Graphs whose errors quote a password, in each place where a project's code can raise."""

from typing import Annotated, TypedDict

from langchain_core.tools import tool
from langgraph.graph import START, StateGraph
from langgraph.types import RetryPolicy, interrupt
from langgraph_sdk import Auth
from pydantic import TypeAdapter
from starlette.applications import Starlette
from starlette.responses import PlainTextResponse
from starlette.routing import Mount, Route, WebSocketRoute

SECRET = "postgresql://app:pw-55502@db/app"


def checked(old, new):
    if new == ["poison"]:
        raise ValueError(SECRET)
    return old + new


class State(TypedDict, total=False):
    how: str
    log: Annotated[list, checked]


@tool
def look_up() -> str:
    """Fails."""
    raise ConnectionError(SECRET)


def work(state):
    match state["how"]:
        case "tool":
            look_up.invoke({})
        case "repr":  # pydantic's errors have a repr that is all message
            TypeAdapter(int).validate_python(SECRET)
        case "permission":
            raise PermissionError(SECRET)
        case "meant":
            raise Auth.exceptions.HTTPException(402, "Your plan has run out.")
        case "ask":
            interrupt("How many?", response_schema=int)
    return {"log": ["worked"]}


def build(**options):
    return StateGraph(State).add_node(work, **options).add_edge(START, "work")


retry = RetryPolicy(initial_interval=0, jitter=False, max_attempts=2, retry_on=ConnectionError)
plain = build(retry_policy=retry).compile()
nested = StateGraph(State).add_node("inner", plain).add_edge(START, "inner")
handled = build(error_handler=lambda state, error: {"log": ["handled"]})


def made():
    raise ConnectionError(SECRET)


def embed(texts):
    raise ValueError(SECRET)


class Upstream(Exception):
    status_code, detail = 502, SECRET


auth = Auth()


@auth.authenticate
async def authenticate(authorization):
    name = (authorization or "").removeprefix("Bearer ")
    assert name != "asserted", SECRET
    if name == "upstream":
        raise Upstream(SECRET)
    return name


async def greet(socket):
    await socket.accept()
    await socket.send_text("mine")
    await socket.close()


def mine(request):
    return PlainTextResponse("mine")


routes = [Route("/mine", mine), Route("/ok", mine), WebSocketRoute("/socket", greet)]
app = Starlette(routes=[*routes, Mount("/files", PlainTextResponse("mine"))])
