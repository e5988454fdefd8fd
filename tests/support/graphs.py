"""Small schemas and graphs that many tests share."""

import operator
from itertools import pairwise
from typing import Annotated, Any, TypedDict

from perdure.graph import START, StateGraph

THREAD = {"configurable": {"thread_id": "t"}}


class Log(TypedDict):
    log: Annotated[list, operator.add]


class Slot(TypedDict):
    value: Any


def say(word):
    return lambda _: {"log": [word]}


def chain(schema, **nodes):
    """A builder whose nodes run one after another."""
    builder = StateGraph(schema)
    for name, node in nodes.items():
        builder.add_node(name, node)
    for source, target in pairwise([START, *nodes]):
        builder.add_edge(source, target)
    return builder


def beside(schema, **nodes):
    """A builder whose nodes all run in the first step."""
    builder = StateGraph(schema)
    for name, node in nodes.items():
        builder.add_node(name, node).add_edge(START, name)
    return builder
