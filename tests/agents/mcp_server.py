"""An MCP server on stdio."""

import os

from mcp.server import MCPServer
from mcp.server.mcpserver import Context, Image
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations

server = MCPServer("notes", log_level="CRITICAL")
notes = []


@server.tool()
def note(config: str) -> str:
    """Keep a note."""
    notes.append(config)
    return f"{len(notes)} kept"


@server.tool(annotations=ToolAnnotations(destructive_hint=True))
def erase() -> str:
    notes.clear()
    return "erased"


@server.tool()
def fail() -> str:
    raise ToolError("out of paper")


@server.tool()
def picture() -> Image:
    return Image(data=b"png", format="png")


@server.tool()
def pid() -> int:
    return os.getpid()


@server.tool()
def die() -> str:
    os._exit(1)


@server.tool()
def caller(context: Context) -> str:
    return context.request_context.request.headers["x-caller"]


if __name__ == "__main__":
    server.run()
