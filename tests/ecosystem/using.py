"""Uses libraries whose own tests are not on PyPI, or need fixed ports. Prints what each gives."""

import asyncio
import json
import sys
import warnings
from dataclasses import dataclass

from langchain.agents import AgentState, create_agent
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langchain_core.runnables.config import var_child_runnable_config
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.func import entrypoint
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, ToolRuntime
from langgraph.runtime import CONFIG_KEY_RUNTIME, Runtime, ServerInfo, get_runtime
from langgraph.store.memory import InMemoryStore
from langgraph.types import Command
from pydantic import BaseModel

ANN = {"configurable": {"thread_id": "t", "user": "ann"}}
HI = {"messages": [HumanMessage("I like tea.")]}
MCP_SERVER = """
from mcp.server.fastmcp import FastMCP
server = FastMCP("sums", log_level="ERROR")
@server.tool()
def add(a: int, b: int) -> int:
    return a + b
server.run()
"""


class Model(GenericFakeChatModel):
    def bind_tools(self, tools, **options):
        return self


class Person(BaseModel):
    """Someone."""

    name: str
    age: int


@dataclass
class Caller:
    name: str


def saying(*replies):
    return Model(messages=iter(replies))


def call(name, id="1", /, **arguments):
    return AIMessage("", tool_calls=[{"name": name, "args": arguments, "id": id}])


def patch(tool_name, target, path, value):
    change = {"op": "replace", "path": path, "value": value}
    return call(tool_name, "2", json_doc_id=target, planned_edits="One.", patches=[change])


def texts(state):
    return [message.text for message in state["messages"]]


def deepagents_backend_under_a_runtime_made_by_hand():
    """As its own unit tests give it one."""
    from deepagents.backends import StoreBackend

    store, about = InMemoryStore(), ServerInfo(assistant_id="a", graph_id="g")
    runtime = Runtime(context=Caller("ann"), store=store, server_info=about)
    token = var_child_runnable_config.set({"configurable": {CONFIG_KEY_RUNTIME: runtime}})
    try:
        backend = StoreBackend(namespace=lambda rt: (rt.context.name, rt.server_info.assistant_id))
        backend.write("/note.txt", "tea")
        return store.list_namespaces(), get_runtime().context.name
    finally:
        var_child_runnable_config.reset(token)


def tools_under_a_runtime_made_by_hand():
    @tool
    def who(runtime: ToolRuntime) -> str:
        """Name the caller."""
        return runtime.context.name

    config = {"configurable": {CONFIG_KEY_RUNTIME: Runtime(context=Caller("ann"))}}
    agent = create_agent(saying(call("who"), "Done."), [who])
    alone = ToolNode([who]).invoke({"messages": [call("who")]}, config)
    return texts(alone), texts(agent.invoke(HI, config))


def deepagents_with_files_in_state_and_store():
    from deepagents import create_deep_agent
    from deepagents.backends import CompositeBackend, StateBackend, StoreBackend

    store, kept = InMemoryStore(), StoreBackend(namespace=lambda rt: (rt.context.name,))
    model = saying(
        call("write_file", "1", file_path="/draft.txt", content="tea"),
        call("write_file", "2", file_path="/kept/note.txt", content="milk"),
        call("edit_file", "3", file_path="/draft.txt", old_string="tea", new_string="coffee"),
        call("grep", "4", pattern="coffee"),
        "Done.",
    )
    backend = CompositeBackend(StateBackend(), {"/kept/": kept})
    options = {"store": store, "checkpointer": InMemorySaver(), "context_schema": Caller}
    agent = create_deep_agent(model, backend=backend, **options)
    state = agent.invoke(HI, ANN, context=Caller("ann"))
    return texts(state), list(state["files"]), store.get(("ann",), "/note.txt").value["content"]


def trustcall_repairs_a_call():
    from trustcall import create_extractor

    fix = patch("PatchFunctionErrors", "1", "/age", 30)
    model = saying(call("Person", name="Ann", age="thirty"), fix)
    result = create_extractor(model, tools=[Person]).invoke("Ann is thirty.")
    return [one.model_dump() for one in result["responses"]], result["attempts"]


def trustcall_updates_a_document():
    from trustcall import create_extractor

    extractor = create_extractor(saying(patch("PatchDoc", "Person", "/age", 31)), tools=[Person])
    given = {**HI, "existing": {"Person": {"name": "Ann", "age": 30}}}
    return [one.model_dump() for one in asyncio.run(extractor.ainvoke(given))["responses"]]


def langmem_tools():
    from langmem import create_manage_memory_tool, create_search_memory_tool

    store, place = InMemoryStore(), ("memories", "{user}")
    tools = [create_manage_memory_tool(place), create_search_memory_tool(place)]
    model = saying(call("manage_memory", content="Tea."), call("search_memory", "2", query="x"), "")
    found = texts(create_agent(model, tools, store=store).invoke(HI, ANN))[-2]
    return [(item["namespace"], item["value"], sorted(item)) for item in json.loads(found)]


def langmem_reflects_in_the_background():
    from langmem import ReflectionExecutor, create_memory_store_manager

    store, model = InMemoryStore(), saying(call("Memory", content="Likes tea."))
    manager = create_memory_store_manager(model, namespace=("memories", "{user}"))
    with ReflectionExecutor(manager, store=store) as executor:

        @entrypoint(store=store)
        def chat(given):
            executor.submit(given, after_seconds=0).result(30)

        chat.invoke(HI, ANN)
    return [(item.namespace, item.value) for item in store.search(("memories",))]


def langmem_summarizes():
    from langmem.short_term import SummarizationNode

    class State(MessagesState):
        context: dict

    limits = {"max_tokens": 4, "max_tokens_before_summary": 3, "max_summary_tokens": 1}
    node = SummarizationNode(
        model=saying("Tea."), token_counter=len, output_messages_key="messages", **limits
    )
    builder = StateGraph(State).add_node("short", node).add_edge(START, "short")
    graph = builder.compile(InMemorySaver())
    graph.invoke({"messages": [("user", "a"), ("ai", "b")] * 2 + [("user", "c")]}, ANN)
    state = graph.get_state(ANN).values
    return texts(state), state["context"]["running_summary"].summary


def an_mcp_interceptor_steers_the_agent():
    from langchain_mcp_adapters.client import MultiServerMCPClient

    class State(AgentState):
        total: str

    async def keep(request, handler):
        total = (await handler(request)).content[0].text
        said = ToolMessage(total, tool_call_id=request.runtime.tool_call_id)
        return Command(update={"total": total, "messages": [said]})

    async def run():
        server = {"transport": "stdio", "command": sys.executable, "args": ["-c", MCP_SERVER]}
        tools = await MultiServerMCPClient({"sums": server}, tool_interceptors=[keep]).get_tools()
        agent = create_agent(saying(call("add", a=1, b=2), "Done."), tools, state_schema=State)
        return await agent.ainvoke(HI)

    state = asyncio.run(run())
    return texts(state), state["total"]


USES = [
    deepagents_backend_under_a_runtime_made_by_hand,
    tools_under_a_runtime_made_by_hand,
    deepagents_with_files_in_state_and_store,
    trustcall_repairs_a_call,
    trustcall_updates_a_document,
    langmem_tools,
    langmem_reflects_in_the_background,
    langmem_summarizes,
    an_mcp_interceptor_steers_the_agent,
]

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    print(json.dumps({use.__name__: use() for use in USES}))
