"""The tools that MCP's conformance suite calls, each as an ordinary graph."""

from typing import Literal, TypedDict

from langchain_core.messages import AIMessage
from pydantic import BaseModel, ConfigDict

from perdure.config import get_stream_writer
from perdure.graph import START, MessagesState, StateGraph
from perdure.types import interrupt


def graph(node, **schemas):
    return StateGraph(MessagesState, **schemas).add_node("node", node).add_edge(START, "node")


def says(*blocks):
    return graph(lambda state: {"messages": [AIMessage(content_blocks=list(blocks))]})


def asks(schema):
    return graph(lambda state: {"messages": [("ai", str(interrupt("?", response_schema=schema)))]})


TEXT = {"type": "text", "text": "Here it is."}
IMAGE = {"type": "image", "base64": "aGk=", "mime_type": "image/png"}
FILE = {"type": "file", "base64": "aGk=", "mime_type": "text/plain"}


def progress(state):
    for done in (0, 50, 100):
        get_stream_writer()(f"{done}%")


class Prompt(TypedDict):
    message: str


class Contact(BaseModel):
    username: str
    email: str


class Defaults(BaseModel):
    name: str = "John Doe"
    age: int = 30
    score: float = 95.5
    status: Literal["active", "inactive", "pending"] = "active"
    verified: bool = True


class address(BaseModel):  # the suite looks for this name
    street: str
    city: str


class Resident(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        json_schema_extra={"$schema": "https://json-schema.org/draft/2020-12/schema"},
    )

    name: str
    home: address


NAMES = ["a", "b", "c"]
TITLED = [{"const": name, "title": name.upper()} for name in NAMES]
CHOICES = {
    "untitledSingle": {"type": "string", "enum": NAMES},
    "titledSingle": {"type": "string", "oneOf": TITLED},
    "legacyEnum": {"type": "string", "enum": NAMES, "enumNames": NAMES},
    "untitledMulti": {"type": "array", "items": {"type": "string", "enum": NAMES}},
    "titledMulti": {"type": "array", "items": {"anyOf": TITLED}},
}

TOOLS = {
    "test_simple_text": says(TEXT),
    "test_image_content": says(IMAGE),
    "test_audio_content": says({"type": "audio", "base64": "aGk=", "mime_type": "audio/wav"}),
    "test_embedded_resource": says(FILE),
    "test_multiple_content_types": says(TEXT, IMAGE, FILE),
    "test_error_handling": graph(lambda state: 1 / 0),
    "test_tool_with_progress": graph(progress),
    "test_elicitation": graph(
        lambda state: print(interrupt("Who?", response_schema=Contact)), input_schema=Prompt
    ),
    "test_elicitation_sep1034_defaults": asks(Defaults),
    "test_elicitation_sep1330_enums": asks({"type": "object", "properties": CHOICES}),
    "json_schema_2020_12_tool": graph(lambda state: None, input_schema=Resident),
    "test_reconnection": says(TEXT),
}
globals().update(TOOLS)
