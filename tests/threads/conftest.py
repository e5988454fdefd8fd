import operator
import os
from typing import Annotated, TypedDict

import pytest

from perdure.checkpoint import connect
from perdure.durable import sleep, wait_for
from perdure.graph import START, StateGraph
from perdure.threads import Threads
from perdure.types import interrupt
from tests.support.databases import new_database


class Job(TypedDict, total=False):
    asks: list
    fails: str  # while this file exists
    waits: bool
    naps: float
    log: Annotated[list, operator.add]


def work(state, config):
    if state.get("fails") and os.path.exists(state["fails"]):
        raise LookupError("no stock")
    said = [interrupt(**question) for question in state.get("asks", ())]
    if state.get("naps"):
        sleep(state["naps"])
    said += [wait_for("go")] if state.get("waits") else []
    return {"log": [*said, config["configurable"].get("shop", "done")]}


BUILDER = StateGraph(Job).add_node(work).add_edge(START, "work")


def at(thread_id, **more):
    return {"configurable": {"thread_id": thread_id}, **more}


@pytest.fixture(params=["sqlite", "postgres"])
def db(request):
    with new_database(request, request.param) as where:
        yield where


@pytest.fixture
def stored(db):
    with connect(db) as saver:
        yield saver


@pytest.fixture
def jobs(stored):
    """A graph and the threads of its database."""
    return BUILDER.compile(stored, name="jobs"), Threads(stored)
