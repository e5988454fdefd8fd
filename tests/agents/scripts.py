"""Scripted agents, and tools that note what they did."""

import asyncio
import json

from perdure.agents import Agent, tool
from perdure.durable import effect_key
from perdure.testing import ScriptedModel


def scripted(*replies, instructions="Help.", **options):
    return Agent(instructions, model=model(*replies), **options)


def model(*replies):
    """A reply that is a dict but no tool call is given as JSON."""
    is_data = lambda reply: isinstance(reply, dict) and "args" not in reply  # noqa: E731
    return ScriptedModel([json.dumps(one) if is_data(one) else one for one in replies])


def call(name, /, **args):
    return {"name": name, "args": args}


def asked(agent, number=-1):
    """The text of all that one call of the agent's model was given."""
    return "\n".join(message.text for message in agent.model.chat.calls[number])


def calls_made(agent):
    return len(agent.model.chat.calls)


def tool_replies(result):
    return [message.content for message in result.messages if message.type == "tool"]


def events_of(stream):
    async def collect():
        return [event async for event in stream]

    return asyncio.run(collect())


def text_in(events):
    return [e.payload["chunk"]["text"] for e in events if e.kind == "model_chunk"]


def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


class Bank:
    """Like a payment service, it takes each idempotency key once."""

    def __init__(self):
        self.by_key, self.attempts = {}, 0

        @tool(destructive=True)
        def pay(amount: int) -> str:
            """Pay an amount."""
            self.attempts += 1
            self.by_key[effect_key()] = amount
            return f"paid {amount}"

        self.pay = pay

    def paid(self):
        return sorted(self.by_key.values())
