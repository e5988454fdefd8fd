"""The tests of MCP that wait for a process to start."""

import asyncio
import os
import sys
from uuid import uuid4

import pytest
from mcp import Client, MCPError, StdioServerParameters

from perdure.checkpoint import connect
from perdure.threads import Threads
from tests.server.protocols.conftest import in_a_loop
from tests.server.protocols.test_mcp import YES, User, connected, text


@in_a_loop
async def test_calls_are_picked_up_after_a_kill(served, ledger, gate):
    """An older client reconnects by itself, and a newer one names its call."""
    order = {"asks": ["Sure?"], "ledger": str(ledger), "gate": gate.path}
    thread, old_user, new_user = {"thread_id": str(uuid4())}, User(YES), User(YES)

    async def call(name, arguments):
        async with connected(served, elicitation_callback=new_user) as new:
            return await new.call_tool(name, arguments)

    async with connected(served, mode="legacy", elicitation_callback=old_user) as old:
        lasting = asyncio.create_task(old.call_tool("refund", order))
        await asyncio.to_thread(gate.reached)
        broken = asyncio.create_task(call("refund", order | thread))
        await asyncio.to_thread(gate.reached)
        await asyncio.to_thread(served.restart)
        with pytest.raises(ExceptionGroup):
            await broken
        gate.open()
        assert (await call("perdure_resume", thread)).structured_content["paid"]
        assert (await lasting).structured_content["paid"]
    assert (len(old_user.asked), len(new_user.asked), ledger.read_text()) == (1, 1, "paid\n" * 2)


@in_a_loop
async def test_stdio_serves_the_same_and_keeps_prints_from_the_client(tmp_path):
    (tmp_path / "noisy.py").write_text(
        "from perdure.func import entrypoint\nfrom perdure.types import interrupt\n"
        "print('importing', end='', flush=True)\n"
        "@entrypoint()\ndef greet(word: str):\n"
        "    print('running', end='', flush=True)\n    return f\"{word} {interrupt('Who?')}\"\n"
    )
    arguments = ["-m", "perdure", "serve", "--stdio", "noisy.py:greet", "--max-body", "1"]
    arguments.append("--record")
    env = {key: os.environ[key] for key in ("PYTHONPATH",) if key in os.environ}
    command = StdioServerParameters(command=sys.executable, args=arguments, cwd=tmp_path, env=env)
    user = User({"answer": "Ann"})
    async with Client(command, mode="legacy", elicitation_callback=user) as client:
        assert text(await client.call_tool("greet", {"input": "Hello"})) == "Hello Ann"
        with pytest.raises(MCPError, match="larger than the limit"):
            await client.call_tool("greet", {"input": "x" * 2**20})
    with connect(tmp_path / ".perdure" / "perdure.db") as saver:
        assert any(Threads(saver).calls(one.thread_id) for one in Threads(saver).list())
