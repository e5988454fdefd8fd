"""Perdure beside other libraries: python -m benchmarks.peers [WORKLOAD ...]

agent, agent-stream: 5 model calls and 4 tool calls, against a mock in another process.
step, step-sync: a loop of 1,000 trivial steps with no storage.

Each library has a process of its own, and they take short turns at checked runs. The median CPU
time is shown, with the median ratio to the first library's in the same round.

A library that is not installed is skipped. `make bench-peers` installs them all.
"""

import argparse
import asyncio
import inspect
import json
import os
import random
import subprocess
import sys
import time
from contextlib import ExitStack
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib import import_module, metadata
from statistics import median
from threading import Thread
from typing import TypedDict
from uuid import uuid4

MODEL, SYSTEM, PROMPT, SIZE = "gpt-4.1-mini", "Be helpful.", "Count to four.", 1000
ROUND, WARM_UP = 0.25, 2  # seconds of CPU, and rounds
WORDS = [f"w{n} " for n in range(199)] + ["end"]
QUIET = {"LANGSMITH_TRACING": "false", "OTEL_SDK_DISABLED": "true", "DO_NOT_TRACK": "1"}
QUIET |= {"OPENAI_AGENTS_DISABLE_TRACING": "1", "PYDANTIC_AI_NO_BANNER": "1", "NO_PROXY": "*"}


class Mock(BaseHTTPRequestHandler):
    """Asks for four tool calls in turn, and gives the answer only if their results are right."""

    protocol_version, disable_nagle_algorithm, wbufsize = "HTTP/1.1", True, 1 << 20

    def do_POST(self):
        asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        results = [m["content"] for m in asked["messages"] if m["role"] == "tool"]
        n, stream = len(results), asked.get("stream")
        if not asked.get("tools") or results != [str(i + 1) for i in range(n)]:
            return self.send_error(400, "A call without tools, or a wrong tool result")
        function = {"name": "add_one", "arguments": json.dumps({"n": n})}
        call = {"index": 0, "id": f"call_{n}", "type": "function", "function": function}
        texts = WORDS if stream else ["".join(WORDS)]
        parts = [{"tool_calls": [call]}] if n < 4 else [{"content": text} for text in texts]
        parts[0]["role"] = "assistant"
        end = {"index": 0, "finish_reason": "tool_calls" if n < 4 else "stop"}
        read = random.randrange(50, 5000)  # so that no library can remember a price
        usage = {"prompt_tokens": read, "completion_tokens": 10, "total_tokens": read + 10}
        kind = "chat.completion.chunk" if stream else "chat.completion"
        head = {"id": uuid4().hex, "object": kind, "created": 1, "model": MODEL}
        if stream:
            choices = [{"index": 0, "delta": p} for p in parts] + [end | {"delta": {}}]
            events = [{"choices": [c]} for c in choices] + [{"choices": [], "usage": usage}]
            body = "".join(f"data: {json.dumps(head | e)}\n\n" for e in events) + "data: [DONE]\n\n"
        else:
            body = json.dumps(head | {"choices": [end | {"message": parts[0]}], "usage": usage})
        self.send_response_only(200)
        self.send_header("Content-Type", "text/event-stream" if stream else "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return self.wfile.write(body.encode())


async def add_one(n: int) -> str:
    """Add one to a number."""
    return str(n + 1)


def floor_agent():
    schema = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
    tools = [{"type": "function", "function": {"name": "add_one", "parameters": schema}}]
    create = partial(import_module("openai").AsyncOpenAI().chat.completions.create, tools=tools)

    async def texts(stream):
        messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": PROMPT}]
        while True:
            reply = await create(model=MODEL, messages=messages, stream=stream)
            choices = [c async for chunk in reply for c in chunk.choices] if stream else []
            parts = [c.delta for c in choices] or [reply.choices[0].message]
            if not (calls := [call for part in parts for call in part.tool_calls or ()]):
                return [part.content for part in parts]
            messages.append({"role": "assistant", "tool_calls": [c.model_dump() for c in calls]})
            for call in calls:
                result = await add_one(**json.loads(call.function.arguments))
                messages.append({"role": "tool", "tool_call_id": call.id, "content": result})

    return texts


def event_agent(package):
    """Perdure and loomflow have one API. A new user a run keeps loomflow from recalling others."""
    options = {"auto_extract": False} if package == "loomflow" else {}  # or it makes a sixth call
    agent = import_module(package).Agent(SYSTEM, model=MODEL, tools=[add_one], **options)

    async def texts(stream):
        if not stream:
            return [(await agent.run(PROMPT, user_id=uuid4().hex)).output]
        events = agent.stream(PROMPT, user_id=uuid4().hex)
        return [e.payload["chunk"]["text"] async for e in events if e.kind == "model_chunk"]

    return texts


def chat_model_loop():
    """The floor of whatever calls its model through LangChain."""
    model = import_module("langchain_openai").ChatOpenAI(model=MODEL, stream_usage=True)
    bound, kinds = model.bind_tools([add_one]), import_module("langchain_core.messages")

    async def texts(stream):
        sent = [kinds.SystemMessage(SYSTEM), kinds.HumanMessage(PROMPT)]
        while True:
            parts = (
                [p async for p in bound.astream(sent)] if stream else [await bound.ainvoke(sent)]
            )
            if not (calls := [call for part in parts for call in part.tool_calls]):
                return [part.content for part in parts]
            sent.append(kinds.AIMessage("", tool_calls=calls))
            for call in calls:
                sent.append(
                    kinds.ToolMessage(await add_one(**call["args"]), tool_call_id=call["id"])
                )

    return texts


def langchain_agent():
    model = import_module("langchain_openai").ChatOpenAI(model=MODEL, stream_usage=True)
    agent = import_module("langchain.agents").create_agent(model, [add_one], system_prompt=SYSTEM)

    async def texts(stream):
        if not stream:
            return [(await agent.ainvoke({"messages": [PROMPT]}))["messages"][-1].content]
        events = agent.astream({"messages": [PROMPT]}, stream_mode="messages")
        return [message.content async for message, _ in events if message.type != "tool"]

    return texts


def pydantic_agent():
    ai = import_module("pydantic_ai")
    agent = ai.Agent(f"openai-chat:{MODEL}", instructions=SYSTEM, tools=[add_one])

    async def texts(stream):
        if not stream:
            return [(await agent.run(PROMPT)).output]
        async with agent.run_stream(PROMPT) as result:
            return [text async for text in result.stream_text(delta=True, debounce_by=None)]

    return texts


def openai_agent():
    sdk = import_module("agents")
    model = sdk.OpenAIChatCompletionsModel(MODEL, import_module("openai").AsyncOpenAI())
    agent = sdk.Agent("count", instructions=SYSTEM, model=model, tools=[sdk.function_tool(add_one)])

    async def texts(stream):
        if not stream:
            return [(await sdk.Runner.run(agent, PROMPT)).final_output]
        events = sdk.Runner.run_streamed(agent, PROMPT).stream_events()
        raw = (event.data async for event in events if event.type == "raw_response_event")
        return [data.delta async for data in raw if data.type == "response.output_text.delta"]

    return texts


def graph_step(package, sync=False):
    def shaped(function):
        async def awaited(state):
            return function(state)

        return function if sync else awaited

    graph = import_module(f"{package}.graph").StateGraph(TypedDict("Count", {"n": int}))
    graph.add_node("step", shaped(lambda s: {"n": s["n"] + 1})).add_edge("__start__", "step")
    graph.add_conditional_edges("step", shaped(lambda s: "step" if s["n"] < SIZE else "__end__"))
    app = graph.compile()
    return partial(app.invoke if sync else app.ainvoke, {"n": 0}, {"recursion_limit": 2 * SIZE})


def pydantic_step():
    graphs = import_module("pydantic_graph")

    class Step(graphs.BaseNode):
        async def run(self, ctx) -> "Step | graphs.End":
            ctx.state["n"] += 1
            return Step() if ctx.state["n"] < SIZE else graphs.End(ctx.state)

    g = graphs.GraphBuilder(state_type=dict, input_type=Step, output_type=dict)
    g.add(g.node(Step), g.edge_from(g.start_node).to(Step))
    run = g.build().run
    return lambda: run(state={"n": 0}, inputs=Step())


def burr_step():
    burr = import_module("burr.core")
    step = burr.action(reads=["n"], writes=["n"])(lambda state: state.update(n=state["n"] + 1))
    more = burr.Condition.lmda(lambda state: state["n"] < SIZE, ["n"])
    builder = burr.GraphBuilder().with_actions(step=step, done=burr.Result("n"))
    graph = builder.with_transitions(("step", "step", more), ("step", "done")).build()
    app = burr.ApplicationBuilder().with_graph(graph).with_state(n=0).with_entrypoint("step")
    return lambda: app.build().run(halt_after=["done"])[1]


def llama_step():
    flows, events = import_module("workflows"), import_module("workflows.events")

    class Tick(events.Event):
        n: int

    class Loop(flows.Workflow):
        @flows.step
        async def count(self, ev: events.StartEvent | Tick) -> Tick | events.StopEvent:
            return Tick(n=ev.n + 1) if ev.n + 1 < SIZE else events.StopEvent({"n": ev.n + 1})

    return partial(Loop(timeout=None).run, n=0)


AGENTS = {
    "openai": floor_agent,
    "langchain-openai": chat_model_loop,
    "perdure": partial(event_agent, "perdure.agents"),
    "langchain": langchain_agent,
    "pydantic-ai-slim": pydantic_agent,
    "openai-agents": openai_agent,
    "loomflow": partial(event_agent, "loomflow"),
}
STEPS = {name: partial(graph_step, name) for name in ("perdure", "langgraph")}
SYNC_STEPS = {name: partial(step, sync=True) for name, step in STEPS.items()}
STEPS |= {"pydantic-graph": pydantic_step, "llama-index-workflows": llama_step}
WORKLOADS = {  # the libraries, the arguments of a run, its result and the unit
    "agent": (AGENTS, [False], ["".join(WORDS)], "ms/run"),
    "agent-stream": (AGENTS, [True], WORDS, "ms/run"),
    "step": (STEPS, [], {"n": SIZE}, "µs/step"),
    "step-sync": (SYNC_STEPS | {"apache-burr": burr_step}, [], {"n": SIZE}, "µs/step"),
}


def measure(workload, library):
    """For each line of input, prints the CPU ms of a run: also the µs of one of 1,000 steps."""
    libraries, arguments, want, _ = WORKLOADS[workload]
    run = libraries[library]()

    async def repeat():
        runs, began = 0, time.process_time()
        while (spent := time.process_time() - began) < ROUND:
            got = run(*arguments)
            got = await got if inspect.isawaitable(got) else got
            if (list(filter(None, got)) if isinstance(got, list) else got) != want:
                raise AssertionError(f"{library} gave {got!r:.200}")
            runs += 1
        return 1000 * spent / runs

    with asyncio.Runner() as runner:
        for _ in sys.stdin:
            print(runner.run(repeat()), flush=True)


def one_round(child):
    print(file=child.stdin, flush=True)
    return float(child.stdout.readline())


def compare(workload, rounds, env):
    libraries, *_, unit = WORKLOADS[workload]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "env": env}
    with ExitStack() as stack:
        children = {}
        for name in libraries:
            command = [sys.executable, "-m", "benchmarks.peers", workload, "--child", name]
            try:
                label = f"{name} {metadata.version(name)}"
                children[label] = stack.enter_context(subprocess.Popen(command, **pipes))
            except metadata.PackageNotFoundError:
                print(f"{workload}: skipped {name}, which is not installed")
        timed = [[*map(one_round, children.values())] for _ in range(WARM_UP + rounds)][WARM_UP:]
    for n, label in enumerate(children):
        cpu, ratio = median(one[n] for one in timed), median(one[n] / one[0] for one in timed)
        print(f"{workload:13}{label:30}{cpu:7.1f} {unit} {ratio:5.1f}x", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--child", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        measure(args.workloads[0], args.child)
        return
    with ThreadingHTTPServer(("127.0.0.1", 0), Mock) as mock:
        Thread(target=mock.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{mock.server_port}/v1"
        env = {k: v for k, v in os.environ.items() if not k.startswith(("OPENAI", "LANG"))}
        env |= QUIET | {"OPENAI_BASE_URL": url, "OPENAI_API_KEY": "x"}
        for workload in args.workloads:
            compare(workload, args.rounds, env)


if __name__ == "__main__":
    main()
