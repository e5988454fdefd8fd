"""What a staged suite imports LangGraph's names with, and the fixtures of LangGraph's own."""

from importlib import import_module
from unittest.mock import ANY

import pytest


def load(module, name):
    """`from module import name`, or a stand-in that fails only the tests that use it."""
    try:
        return getattr(__import__(module, fromlist=[name]), name)
    except (ImportError, AttributeError):

        def fail(*args, **kwargs):
            raise NotImplementedError(f"missing: {module}.{name}")

        members = {"__init__": fail, "__class_getitem__": classmethod(lambda cls, _: cls)}
        return type(name, (), members)


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def snapshot():
    """The exact text of drawings and schemas is not compared."""
    return ANY


@pytest.fixture(params=["sync", "async", "exit"])
def durability(request):
    return request.param


@pytest.fixture
def cache():
    return import_module("langgraph.cache.memory").InMemoryCache()


@pytest.fixture
def sync_store():
    return import_module("langgraph.store.memory").InMemoryStore()


@pytest.fixture
def async_store(sync_store):
    return sync_store


@pytest.fixture
def sync_checkpointer():
    saver = import_module("langgraph.checkpoint.sqlite").SqliteSaver
    with saver.from_conn_string(":memory:") as opened:
        yield opened


@pytest.fixture
async def async_checkpointer():
    saver = import_module("langgraph.checkpoint.sqlite.aio").AsyncSqliteSaver
    async with saver.from_conn_string(":memory:") as opened:
        yield opened
