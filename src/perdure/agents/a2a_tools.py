"""`a2a_tool`: a remote agent of the A2A protocol as a tool."""

from __future__ import annotations

from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

from langchain_core.tools import BaseTool, ToolException

from perdure._api.effects import effect
from perdure._drive.questions import interrupt
from perdure._model.extras import install_command
from perdure.agents.functions import tool


def a2a_tool(
    url: str,
    *,
    name: str,
    description: str,
    headers: Mapping[str, str] | None = None,
    idempotent: bool = False,
    destructive: bool = False,
    timeout: float = 600.0,
) -> BaseTool:
    """A tool that gives a task to the agent whose card is under `url`, and returns its result.

    The message is recorded like an effect, so a run that recovers waits for the same task. If it is
    unknown whether the message arrived, a person is asked, unless the agent is `idempotent` and
    drops a message whose id it knows, as Perdure's do. The agent's questions pause the run.
    `timeout` is the seconds to wait for each reply.
    """
    if find_spec("a2a") is None:
        raise ModuleNotFoundError(f"a2a_tool() needs the A2A SDK: {install_command('a2a')}")
    if not url.startswith(("http://", "https://")):
        raise ValueError(f"a2a_tool() takes an agent's http or https URL, not {url!r:.100}.")
    from perdure.agents.a2a_client import RemoteAgent

    agent = RemoteAgent(url, dict(headers or {}), timeout, idempotent)
    send = effect(
        agent.send, name=name, on_unknown="retry" if idempotent else "ask", failures=ToolException
    )
    wait = effect(agent.wait, name=f"{name}.wait", failures=ToolException)

    async def delegate(message: str) -> str:
        task: Any = await send(message, None)
        while isinstance(task, dict) and "state" in task:
            match task["state"]:
                case "working":
                    task = await wait(task)
                case "input_required":
                    asked = {"kind": "remote_question", "tool": name, "question": task["told"]}
                    task = await send(interrupt({**asked, "data": task["data"]}), task)
                case "completed":
                    return str(task["told"])
                case state:
                    raise ToolException(f"The remote task is {state}. {task['told']}".strip())
        return str(task)  # what a person has given as the result of a message in doubt

    return tool(delegate, name=name, description=description, destructive=destructive)
