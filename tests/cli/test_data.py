import json
from collections import Counter, deque, namedtuple
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from enum import IntEnum
from pathlib import PurePosixPath

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from langchain_core.messages import AIMessage
from pydantic import SecretStr

from perdure._threads.data import to_data
from perdure.cli import render


class Level(IntEnum):
    HIGH = 2


class Unprintable:
    def __repr__(self):
        raise RuntimeError


CASES = [
    ([float("nan"), float("-inf"), 1.5], ["NaN", "-Infinity", 1.5]),
    (bytearray(b"hi"), {"__type__": "bytes", "base64": "aGk="}),
    ({10, 9}, [9, 10]),
    (frozenset({1, "a"}), ["a", 1]),
    ({1: "a", None: "b", (1, "x"): "c"}, {"1": "a", "null": "b", '[1, "x"]': "c"}),
    ({1: "a", "1": "b"}, {"__type__": "dict", "items": [[1, "a"], ["1", "b"]]}),
    ("é\udc80", "é\\udc80"),
    ([2**70, 2**20_000], [2**70, hex(2**20_000)]),
    (datetime(2026, 1, 2, tzinfo=UTC), "2026-01-02T00:00:00+00:00"),
    ((Decimal("1.10"), timedelta(hours=1), PurePosixPath("a/b")), ["1.10", "1:00:00", "a/b"]),
    (deque([Counter("aa"), namedtuple("Pair", "a b")(1, 2)]), [{"a": 2}, [1, 2]]),
    (np.array([[1.0, np.nan]]), [[1.0, "NaN"]]),
    (np.longdouble(1.5), "1.5"),
    (SecretStr("key"), "**********"),
    (Level.HIGH, {"__type__": f"{__name__}:Level", "name": "HIGH", "value": 2}),
    (KeyError("k"), {"__type__": "builtins:KeyError", "value": ["k"]}),
    (range(3), {"__type__": "builtins:range", "repr": "range(0, 3)"}),
    (Unprintable(), {"__type__": f"{__name__}:Unprintable"}),
]


@pytest.mark.parametrize(("value", "data"), CASES, ids=range(len(CASES)))
def test_a_value_reads_as_data(value, data):
    assert json.dumps(to_data(value)) == json.dumps(data)


def test_a_cycle_is_cut_and_a_repeated_value_is_not():
    shared = [1]
    cycle = [shared, shared]
    cycle.append(cycle)
    assert to_data(cycle) == [[1], [1], "..."]


def test_the_deepest_storable_value_is_kept_whole():
    value = 1
    for _ in range(199):
        value = {"a": value}
    assert to_data(value) == value
    assert render.compact(value).count("a") == 199


def test_a_message_reads_as_who_said_what():
    message = AIMessage("One\nTwo", tool_calls=[{"name": "add", "args": {"a": 1}, "id": "1"}])
    lines = render.block(to_data([message]), "")
    assert [line[-1] for line in lines] == [" ai: One", "Two calls add(a: 1)"]


keys = st.one_of(
    st.none(), st.integers(), st.floats(), st.binary(), st.text(st.characters()), st.datetimes()
)
values = st.recursive(
    keys | st.frozensets(keys) | st.decimals() | st.complex_numbers(),
    lambda inner: st.lists(inner) | st.dictionaries(keys | st.just("__type__"), inner),
    max_leaves=12,
)


@settings(derandomize=True, deadline=None, max_examples=50, suppress_health_check=list(HealthCheck))
@given(values)
def test_any_value_becomes_strict_json(value):
    data = to_data(value)
    assert json.loads(json.dumps(data, allow_nan=False, ensure_ascii=False).encode()) == data
    assert list(render.block(data))
