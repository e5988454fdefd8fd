"""An experiment whose process is killed once in its target, and once in an evaluator."""

import json
import os
import signal
from pathlib import Path

from langchain_core.messages import AIMessage

from perdure.durable import Budget
from perdure.evals import evaluate
from perdure.graph import StateGraph
from perdure.testing import ScriptedModel
from perdure.types import interrupt
from tests.evals.samples import Sum, correct, doubles

USAGE = {"input_tokens": 9, "output_tokens": 1, "total_tokens": 10}


def note(what, n, dies=False):
    with open("calls", "a") as calls:
        print(what, n, file=calls)
    if dies and not Path(what).exists():
        Path(what).touch()
        os.kill(os.getpid(), signal.SIGKILL)


def prepare(state, store):
    store.put(("notes",), "n", {"n": state["n"] * interrupt("times?")})
    ScriptedModel([AIMessage("", usage_metadata=USAGE)]).invoke("Hello")
    note("prepare", state["n"])


def finish(state, store):
    note("finish", state["n"], dies=state["n"] == 2)
    return {"out": store.get(("notes",), "n").value["n"] + interrupt("plus?")}


def judge(inputs):
    note("judge", inputs["n"], dies=inputs["n"] == 3)
    return True


if __name__ == "__main__":
    target = StateGraph(Sum).add_sequence([prepare, finish]).set_entry_point("prepare")
    target = target.compile(budget=Budget(prices={"scripted": (1e6, 1e6)}))
    cases = [{**case, "answers": [2, 0]} for case in doubles(1, 2, 3, 4)]
    found = evaluate(target, cases, [correct, judge], name="a", db="e.db", concurrency=1)
    print(
        json.dumps(
            [found.scores, found.tokens, found.cost, [t.latency is None for t in found.results]]
        )
    )
