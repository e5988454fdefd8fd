import asyncio

import pytest


class Way:
    """Runs agents by their blocking methods or by their async ones."""

    def __init__(self, is_async):
        self.is_async = is_async

    def run(self, agent, *args, **options):
        if self.is_async:
            return asyncio.run(agent.run(*args, **options))
        return agent.run_sync(*args, **options)

    def resume(self, agent, *args, **options):
        if self.is_async:
            return asyncio.run(agent.resume(*args, **options))
        return agent.resume_sync(*args, **options)


@pytest.fixture(params=["sync", "async"])
def way(request):
    return Way(request.param == "async")
