"""Records conversations, and replays them on one core. Run: python -m benchmarks.replays"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.processes import load
from benchmarks.workloads import prose
from perdure.agents import Agent
from perdure.checkpoint import connect
from perdure.testing import ScriptedModel, replay

SECONDS_FOR_1000, BYTES_PER_BYTE = 60, 2
RULES = "You answer for a tea shop.\nBe polite.\nLook an order up before you speak of it."


def look_up(order: str) -> str:
    """Where an order is."""
    return f"Order {order} has left the warehouse."


def clerk(rules, script=(), db=None):
    return Agent(rules, model=ScriptedModel(script), tools=[look_up], db=db, name="clerk")


def converse(saver, id):
    """Three turns, with four calls of the model and one of a tool."""
    script = ["Hello.", {"name": "look_up", "args": {"order": id}}, "It is on its way.", "Goodbye."]
    agent = clerk(RULES, script, saver)
    for said in ("Hi.", f"Where is {id}?", "Thanks."):
        agent.run_sync(said, session_id=id)


def replays(folder, count):
    ids = [f"order-{n}" for n in range(count)]
    with connect(folder / "threads.db") as saver:
        for id in ids:
            converse(saver, id)
        same, changed = clerk(RULES), clerk(RULES.replace("polite", "brief"))
        began = time.process_time()
        ok = sum(replay(same, saver, id).ok for id in ids)
        took = time.process_time() - began
        named = sum("+ Be brief." in str(replay(changed, saver, id).divergence) for id in ids)
    is_quick = took < SECONDS_FOR_1000 * count / 1000
    yield (
        f"{ok:,} of {count:,} replay as recorded, in {took:.1f} s of CPU",
        ok == count and is_quick,
    )
    yield f"{named:,} name the word that has changed", named == count


def size(folder, turns=200):
    path, said = folder / "chat.db", prose(2 * turns, 1024)
    with connect(path) as saver:
        agent = clerk(RULES, said[1::2], saver)
        for text in said[::2]:
            agent.run_sync(text, session_id="chat")
    ratio = path.stat().st_size / (text_bytes := len("".join(said).encode()))
    line = f"a recorded chat of {turns} turns and {text_bytes:,} bytes of text"
    yield f"{line}: {ratio:.2f} bytes on SQLite for each", ratio < BYTES_PER_BYTE


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--conversations", type=int, default=1000)
    count, missed = parser.parse_args().conversations, 0
    with tempfile.TemporaryDirectory() as folder:
        for line, is_met in (*replays(Path(folder), count), *size(Path(folder))):
            print(f"{line}{'' if is_met else '  MISSED'}")
            missed += not is_met
    print(load())
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
