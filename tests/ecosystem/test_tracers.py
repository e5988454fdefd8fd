"""Real tracers, with exporters in memory."""

import pytest

from tests.ecosystem.running import on_both


@pytest.mark.parametrize("tracer", ["langfuse", "mlflow", "openinference", "openllmetry"])
def test_a_tracer_sees_the_same_trees_as_on_langgraph(tracer, tmp_path):
    theirs, ours = on_both("traced.py", tracer, cwd=tmp_path)
    assert all(any(" > " in path for path in tree) for tree in theirs.values())
    assert ours == theirs
