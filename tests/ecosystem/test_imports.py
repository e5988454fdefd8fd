"""What the libraries of scanned.txt import from LangGraph, the alias has."""

import sys
from pathlib import Path

from tests.ecosystem.running import on_both

# The workings of LangGraph's engine, which nothing here could stand for. See docs/alias.md.
REFUSED = [
    "from langgraph._internal import _pydantic",
    "from langgraph._internal._constants import CONFIG_KEY_SCRATCHPAD",
    "from langgraph.pregel._messages import StreamMessagesHandler",
    "from langgraph.pregel._write import ChannelWrite",
    "from langgraph.pregel._write import ChannelWriteEntry",
]


def test_every_import_that_works_on_langgraph_works_under_the_alias():
    theirs, ours = on_both("imported.py", Path(sys.prefix, "scanned"))
    working = [statement for statement, fails in theirs.items() if not fails]
    assert len(working) > 150
    assert [statement for statement in working if ours[statement]] == REFUSED
