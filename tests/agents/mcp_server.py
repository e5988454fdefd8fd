"""An MCP server on stdio."""

import os

from mcp.server import MCPServer
from mcp.server.mcpserver import Context, Image
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations

server = MCPServer("notes", log_level="CRITICAL")
notes = []
READS = ToolAnnotations(read_only_hint=True)


@server.tool(annotations=ToolAnnotations(destructive_hint=False))
def note(config: str) -> str:
    """Keep a note."""
    notes.append(config)
    return f"{len(notes)} kept"


@server.tool(annotations=ToolAnnotations(destructive_hint=True))
def erase() -> str:
    notes.clear()
    return "erased"


@server.tool(annotations=ToolAnnotations(destructive_hint=False))
def fail() -> str:
    raise ToolError("out of paper")


@server.tool(annotations=READS)
def picture() -> Image:
    return Image(data=b"png", format="png")


@server.tool(annotations=READS)
def pid() -> int:
    return os.getpid()


@server.tool(annotations=READS)
def die() -> str:
    os._exit(1)


@server.tool()
def die_writing() -> str:
    os._exit(1)


@server.tool(annotations=READS)
def caller(context: Context) -> str:
    return context.request_context.request.headers["x-caller"]


if __name__ == "__main__":
    server.run()
