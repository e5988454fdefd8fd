"""Summarises many documents on any number of workers, within a provider's limits. It needs no key.

In one process:

    perdure run examples/documents.py:batch --input '{"count": 200}'

On several, of which you may kill any:

    perdure worker examples/documents.py:batch examples/documents.py:summariser --db batch.db
    python examples/documents.py 5000
"""

import sys
from typing import TypedDict

from langchain_core.language_models import ParrotFakeChatModel

from perdure.checkpoint import connect
from perdure.durable import ChildError, Limit, spawn
from perdure.graph import START, StateGraph
from perdure.threads import Threads
from perdure.types import RetryPolicy

PROVIDER = Limit("provider", concurrency=20, rate=50)
model = ParrotFakeChatModel()  # put your provider's chat model here


class Document(TypedDict, total=False):
    number: int
    summary: str


class Batch(TypedDict, total=False):
    count: int
    summarised: int
    failures: list[str]


def read(number: int) -> str:
    if number % 100 == 13:
        raise ValueError(f"Document {number} is damaged.")
    return f"The text of document {number}."


def summarise(state: Document) -> Document:
    return {"summary": model.invoke(f"Summarise: {read(state['number'])}").text}


def summarise_all(state: Batch) -> Batch:
    documents = [{"number": number} for number in range(state["count"])]
    outputs = spawn(summariser, documents, on_error="collect")
    failures = [output.message for output in outputs if isinstance(output, ChildError)]
    return {"summarised": len(outputs) - len(failures), "failures": failures}


summariser = (
    StateGraph(Document)
    .add_node(summarise, limit=PROVIDER, retry_policy=RetryPolicy())
    .add_edge(START, "summarise")
    .compile(name="summariser")
)
builder = StateGraph(Batch).add_node(summarise_all).add_edge(START, "summarise_all")
batch = builder.compile(name="batch")

if __name__ == "__main__":
    with connect("batch.db") as saver:
        count = int(sys.argv[1])
        # With the key, a second call of this script follows the same job.
        handle = builder.compile(saver, name="batch").start({"count": count}, key=f"all {count}")
        while True:
            try:
                print(handle.result(timeout=2))
                break
            except TimeoutError:
                print(Threads(saver).children(handle.thread_id))
