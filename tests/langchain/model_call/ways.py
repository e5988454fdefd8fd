"""Runs each kind of agent on one provider: blocking and whole, or async and streamed."""

import asyncio
from dataclasses import dataclass, field

from perdure.agents import Agent
from perdure.graph import START, MessagesState, StateGraph
from perdure.prebuilt import ToolNode, create_react_agent, tools_condition
from tests.agents.provider_mock import Provider
from tests.agents.scripts import events_of

LOOPS = ["agent", "react_v1", "react_v2", "react_hooked"]


@dataclass
class Way:
    provider: Provider
    name: str
    streams: bool
    paid: list = field(default_factory=list)

    def chat(self, *replies, **options):
        self.provider.script += replies
        return self.provider.chat(self.name, **options)

    @property
    def pay(self):
        def pay(amount: float = 0) -> str:
            """Pay an amount."""
            self.paid.append(amount)
            return "Paid."

        return pay

    def run(self, agent, prompt="Go", **options):
        if not self.streams:
            return agent.run_sync(prompt, **options)
        return events_of(agent.stream(prompt, **options))[-1].payload["result"]

    def invoke(self, graph, messages=("Go",), **options):
        input = {"messages": list(messages)}
        if not self.streams:
            return graph.invoke(input, **options)

        async def last():
            chunks = graph.astream(input, stream_mode=["messages", "values"], **options)
            return [chunk async for mode, chunk in chunks if mode == "values"][-1]

        return asyncio.run(last())

    def converse(self, loop, chat, tools, history=("Go",)):
        """The messages after one run of a kind of agent."""
        if loop == "agent":
            return self.run(Agent(model=chat, tools=tools), list(history)).messages
        options = {"post_model_hook": lambda _: {}} if "hooked" in loop else {"version": loop[-2:]}
        return self.invoke(create_react_agent(chat, tools, **options), history)["messages"]


def own_loop(model_node, tools):
    builder = StateGraph(MessagesState).add_node("model", model_node).add_node(ToolNode(tools))
    builder.add_edge(START, "model").add_conditional_edges("model", tools_condition)
    return builder.add_edge("tools", "model")
