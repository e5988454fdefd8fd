"""Programs that use libraries built on LangGraph. Each pauses once and is then resumed.

    python alias_programs.py perdure|langgraph PHASE...

prints, as JSON, what each program did in each phase ("start", "resume"), and which modules of
the real LangGraph were loaded. Threads are kept in the working directory.
"""

import asyncio
import json
import sys

if sys.argv[1] == "perdure":
    import perdure.compat

    perdure.compat.install()

from deepagents import create_deep_agent
from langchain.agents import create_agent, middleware
from langchain.agents.structured_output import ToolStrategy
from langchain.tools import ToolRuntime, tool
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.prebuilt import create_react_agent
from langgraph.store.memory import InMemoryStore
from langgraph.types import Command, interrupt
from langgraph_supervisor import create_supervisor
from langgraph_swarm import create_handoff_tool, create_swarm
from pydantic import BaseModel

APPROVE = {"decisions": [{"type": "approve"}]}
effects = []


class Scripted(BaseChatModel):
    """Replies by what the last message contains: with a text, or with (tool, arguments) pairs."""

    script: dict

    @property
    def _llm_type(self):
        return "scripted"

    def bind_tools(self, tools, **kwargs):
        return self

    def _generate(self, messages, stop=None, run_manager=None, **kwargs):
        cue = next(cue for cue in self.script if cue in messages[-1].text)
        reply = self.script[cue]
        if isinstance(reply, Exception):
            raise reply
        if isinstance(reply, str):
            message = AIMessage(reply)
        else:
            calls = [{"name": n, "args": a, "id": f"{cue}/{i}"} for i, (n, a) in enumerate(reply)]
            message = AIMessage("", tool_calls=calls)
        return ChatResult(generations=[ChatGeneration(message=message)])


@tool
def look_up(order: int, runtime: ToolRuntime):
    """Find an order."""
    effects.append(f"look_up {order} after {len(runtime.state['messages'])} messages")
    return "found"


@tool
def refund(order: int):
    """Refund an order."""
    effects.append(f"refund {order}")
    return "refunded"


@tool
def confirmed_refund(order: int):
    """Ask, then refund."""
    effects.append(f"refund {order}, {interrupt(f'refund {order}?')}")
    return "refunded"


@tool
def flaky():
    """Fail once."""
    effects.append("flaky")
    if effects.count("flaky") == 1:
        raise ConnectionError
    return "steady"


def clerk(refunder="refund"):
    steps = {"found": [(refunder, {"order": 7})], "refunded": "Done.", "ejected": "Sorry."}
    return Scripted(script={**steps, "": [("look_up", {"order": 7})]})


def approval():
    return middleware.HumanInTheLoopMiddleware({"refund": True})


def reviewed(answer):
    def program(saver):
        agent = create_agent(
            clerk(), [look_up, refund], middleware=[approval()], checkpointer=saver
        )
        return agent, answer

    return program


def summarized(saver):
    summary = middleware.SummarizationMiddleware(
        Scripted(script={"": "A refund was wanted."}), trigger=("messages", 5), keep=("messages", 2)
    )
    stack = [summary, approval()]
    return create_agent(clerk(), [look_up, refund], middleware=stack, checkpointer=saver), APPROVE


def guarded(saver):
    todos = [{"content": "refund", "status": "in_progress"}]
    script = {
        "help": [("write_todos", {"todos": todos})],
        "todo list": [("flaky", {})],
        "steady": [("confirmed_refund", {"order": 7})],
        "refunded": [("flaky", {})],
        "": "Done.",
    }
    stack = [
        middleware.PIIMiddleware("email"),
        middleware.TodoListMiddleware(),
        middleware.ModelFallbackMiddleware(Scripted(script=script)),
        middleware.ModelRetryMiddleware(max_retries=1, initial_delay=0, on_failure="error"),
        middleware.ToolRetryMiddleware(initial_delay=0),
        middleware.ToolCallLimitMiddleware(tool_name="flaky", thread_limit=1),
        middleware.ModelCallLimitMiddleware(thread_limit=4, exit_behavior="end"),
        middleware.ContextEditingMiddleware(),
    ]
    down = Scripted(script={"": ConnectionError("down")})
    return create_agent(
        down, [flaky, confirmed_refund], middleware=stack, checkpointer=saver
    ), "yes"


class Receipt(BaseModel):
    order: int


def structured(saver):
    script = {"help": [("confirmed_refund", {"order": 7})], "": [("Receipt", {"order": 7})]}
    options = {"response_format": ToolStrategy(Receipt), "checkpointer": saver}
    return create_agent(Scripted(script=script), [confirmed_refund], **options), "yes"


def deep(saver):
    script = {
        "help": [("write_file", {"file_path": "/plan.md", "content": "refund seven"})],
        "refund seven": "All done.",
        "/plan.md": [("task", {"description": "see to it", "subagent_type": "clerk"})],
        "Done.": [("read_file", {"file_path": "/plan.md"})],
    }
    helper = {"name": "clerk", "description": "Refunds.", "system_prompt": "Refund orders."}
    helper |= {"model": clerk(), "tools": [look_up, refund], "interrupt_on": {"refund": True}}
    options = {"subagents": [helper], "checkpointer": saver, "store": InMemoryStore()}
    return create_deep_agent(Scripted(script=script), **options), APPROVE


def supervised(saver):
    worker = create_react_agent(
        clerk("confirmed_refund"), [look_up, confirmed_refund], name="clerk"
    )
    boss = Scripted(script={"help": [("transfer_to_clerk", {})], "": "All done."})
    return create_supervisor([worker], model=boss).compile(saver), "yes"


def deep_in_parallel(saver):
    files = [("write_file", {"file_path": f"/{name}.md", "content": name}) for name in "ab"]
    edit = ("edit_file", {"file_path": "/a.md", "old_string": "a", "new_string": "edited"})
    script = {"help": files, "/b.md": [edit, ("confirmed_refund", {"order": 7})], "": "All done."}
    return create_deep_agent(Scripted(script=script), [confirmed_refund], checkpointer=saver), "yes"


def swarm(saver):
    greeter = Scripted(script={"": [("transfer_to_clerk", {})]})
    agents = [
        create_agent(greeter, [create_handoff_tool(agent_name="clerk")], name="desk"),
        create_agent(clerk("confirmed_refund"), [look_up, confirmed_refund], name="clerk"),
    ]
    return create_swarm(agents, default_active_agent="desk").compile(saver), "yes"


BOTH = [("transfer_to_clerk", {}), ("transfer_to_porter", {})]


def staff():
    refunder = Scripted(script={"refunded": "Refunded.", "": [("confirmed_refund", {"order": 7})]})
    return [
        create_agent(refunder, [confirmed_refund], name="clerk"),
        create_agent(Scripted(script={"": "Carried."}), [], name="porter"),
    ]


def swarm_of_two(saver):
    handoffs = [create_handoff_tool(agent_name=name) for name in ("clerk", "porter")]
    desk = create_agent(Scripted(script={"": BOTH}), handoffs, name="desk")
    return create_swarm([desk, *staff()], default_active_agent="desk").compile(saver), "yes"


def supervised_two(saver):
    boss = Scripted(script={"help": BOTH, "": "All done."})
    return create_supervisor(staff(), model=boss, parallel_tool_calls=True).compile(saver), "yes"


EDIT = {"type": "edit", "edited_action": {"name": "refund", "args": {"order": 8}}}
PROGRAMS = {
    "approved": reviewed(APPROVE),
    "edited": reviewed({"decisions": [EDIT]}),
    "rejected": reviewed({"decisions": [{"type": "reject", "message": "Rejected."}]}),
    **{program.__name__: program for program in (summarized, guarded, structured)},
    **{program.__name__: program for program in (deep, deep_in_parallel, supervised, swarm)},
    **{program.__name__: program for program in (swarm_of_two, supervised_two)},
}


def call(name, phase, saver):
    graph, answer = PROGRAMS[name](saver)
    start = {"messages": [("user", "help ada@example.com")]}
    input = start if phase == "start" else Command(resume=answer)
    return graph, input, {"configurable": {"thread_id": name}}


def outcome(output):
    done, effects[:] = list(effects), []
    return {
        "messages": [f"{message.type}: {message.text}" for message in output.pop("messages")],
        "questions": [asked.value for asked in output.pop("__interrupt__", ())],
        "files": {path: file["content"] for path, file in output.pop("files", {}).items()},
        "state": {key: repr(value) for key, value in output.items()},
        "effects": done,
    }


def run(name, phase):
    with SqliteSaver.from_conn_string("sync.db") as saver:
        graph, input, config = call(name, phase, saver)
        return outcome(graph.invoke(input, config))


async def arun(name, phase):
    async with AsyncSqliteSaver.from_conn_string("async.db") as saver:
        graph, input, config = call(name, phase, saver)
        return outcome(await graph.ainvoke(input, config))


report = {}
for phase in sys.argv[2:]:
    for name in PROGRAMS:
        report[f"{name} sync {phase}"] = run(name, phase)
        report[f"{name} async {phase}"] = asyncio.run(arun(name, phase))
files = {name: vars(module).get("__file__") for name, module in list(sys.modules.items()) if module}
report["real"] = [name for name, file in files.items() if file and "/langgraph/" in file]
print(json.dumps(report))
