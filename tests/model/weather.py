"""One half of a conversation with the model at a URL: `start`, or `approve`. Prints JSON."""

import json
import sys

from langchain_openai import ChatOpenAI

from perdure.checkpoint import connect
from perdure.prebuilt import create_react_agent
from perdure.types import Command, interrupt


def local_model(url, max_tokens=60):
    options = {"temperature": 0, "max_tokens": max_tokens}
    return ChatOpenAI(model="smollm2", base_url=url, api_key="not-a-key", **options)


def get_weather(city: str) -> str:
    """Get the weather in a city."""
    interrupt(f"Look up {city}?")
    return f"It is 17 degrees and sunny in {city}."


def main(url, db, action):
    config = {"configurable": {"thread_id": "t"}, "recursion_limit": 8}
    start = {"messages": [("user", "Call get_weather for Oslo.")]}
    input = start if action == "start" else Command(resume=True)
    with connect(db) as saver:
        graph = create_react_agent(local_model(url), [get_weather], checkpointer=saver)
        chunks = [chunk for chunk, _ in graph.stream(input, config, stream_mode="messages")]
        state = graph.get_state(config)
    return {
        "tokens": [chunk.text for chunk in chunks if chunk.type != "tool" and chunk.text],
        "questions": [question.value for question in state.interrupts],
        "messages": [[message.type, message.text] for message in state.values["messages"]],
    }


if __name__ == "__main__":
    print(json.dumps(main(*sys.argv[1:])))
