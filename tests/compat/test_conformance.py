"""LangGraph's conformance suite for savers, run under the alias."""

import json

from tests.storage.kit import in_new_process

PROGRAM = """
    import asyncio, json, sys
    import perdure.compat

    perdure.compat.install()

    from langgraph.checkpoint.conformance import checkpointer_test, validate
    from langgraph.checkpoint.memory import InMemorySaver
    from perdure.checkpoint import connect

    async def results(where):
        @checkpointer_test(name="perdure")
        async def saver():
            async with InMemorySaver() if where == "memory" else connect(where) as opened:
                assert type(opened).__module__.startswith("perdure.")
                yield opened

        return (await validate(saver)).to_dict()["results"]

    print(json.dumps([asyncio.run(results(where)) for where in sys.argv[1:]]))
"""


def test_every_saver_has_every_capability_and_passes(tmp_path, postgres_url):
    reports = json.loads(in_new_process(PROGRAM, "memory", tmp_path / "t.db", postgres_url))
    assert len(reports) == 3
    for results in reports:
        assert {"put", "list", "prune", "copy_thread", "delete_for_runs"} <= results.keys()
        for capability, result in results.items():
            assert result["failures"] == []
            assert result["passed"], capability
            assert result["tests_passed"] > 0
