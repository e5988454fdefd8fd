"""What each stored database holds of the server's. The graph here must stay as it is."""

from pathlib import Path
from typing import TypedDict

from perdure.graph import START, StateGraph
from perdure.types import interrupt

TARGET, ROOT = f"{__name__}:graph", Path(__file__).parents[2]
ASSISTANT, PAUSED, QUEUED = (f"00000000-0000-4000-8000-00000000000{n}" for n in range(3))


class State(TypedDict, total=False):
    asks: bool
    said: str


def greet(state, config):
    name = interrupt("Who?") if state["asks"] else "all"
    return {"said": f"{config['configurable']['greeting']}, {name}"}


graph = StateGraph(State).add_node(greet).add_edge(START, "greet").compile()


def serve(where, *flags):
    # Here, so that the server that loads this file has neither to import.
    from tests.formats.threads import KEY
    from tests.server.servers import Server

    return Server(where, TARGET, *flags, cwd=ROOT, env={"PERDURE_ENCRYPTION_KEY": KEY.hex()})


def write(where):
    with serve(where) as server:
        client = server.sdk()
        client.assistants.create(
            "graph", {"configurable": {"greeting": "Hi"}}, assistant_id=ASSISTANT
        )
        client.assistants.update(ASSISTANT, config={"configurable": {"greeting": "Hello"}})
        client.threads.create(thread_id=PAUSED, metadata={"shop": "eu"})
        client.runs.wait(PAUSED, ASSISTANT, input={"asks": True})
        client.crons.create(ASSISTANT, schedule="0 9 1 1 *", input={"asks": False})
    with serve(where, "--no-worker") as server:
        server.sdk().runs.create(QUEUED, ASSISTANT, input={"asks": False}, if_not_exists="create")
