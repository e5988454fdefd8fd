"""The real provider packages, against a mock that refuses what the providers refuse."""

import pytest

from perdure._langchain.model_call import call
from tests.agents.provider_mock import Provider
from tests.langchain.model_call.ways import Way


@pytest.fixture(scope="package")
def _server():
    with Provider() as running:
        yield running
        running.shutdown()


@pytest.fixture
def provider(_server, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(call, "_FIRST_WAIT", 0.0)
    _server.reset()
    return _server


@pytest.fixture(params=["openai", "anthropic", "openai streamed", "anthropic streamed"])
def each(request, provider):
    return Way(provider, request.param.split()[0], "streamed" in request.param)


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def gpt(request, provider):
    return Way(provider, "openai", request.param)


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def claude(request, provider):
    return Way(provider, "anthropic", request.param)
