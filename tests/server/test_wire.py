"""Forms that LangGraph's clients expect. tests/ecosystem compares them with its real server."""

import json
import re
from collections import deque, namedtuple
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pytest
from pydantic import create_model

from perdure._storage.queue.events import Event
from perdure._threads.plain_json import dumps
from perdure.server.frames import Frames
from perdure.server.schedules import next_tick
from perdure.types import Send


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (b"hi\xff", '"aGn/"'),
        (timedelta(days=1, milliseconds=500), "86400.5"),
        (Decimal("12.50"), "12.5"),
        (Decimal(10**30 + 1), str(10**30 + 1)),
        (Decimal("1E+999999999"), "null"),
        (Decimal("sNaN"), "null"),
        ({b"b", b"a"}, '["YQ==","Yg=="]'),
        (deque([Decimal(1)]), "[1]"),
        (namedtuple("Point", "x y")(1, 2), '{"x":1,"y":2}'),
        (create_model("Scan", image=bytes)(image=b"hi"), '{"image":"aGk="}'),
        (Send("node", 1), '{"node":"node","args":1}'),
        (re.compile("a+"), '"a+"'),
        (UTC, '"UTC"'),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_value_has_langgraphs_form(value, text):
    assert dumps(value).decode() == text


@pytest.mark.parametrize(
    ("schedule", "tick"),
    [
        ("@hourly", "2031-03-04T06:00"),
        ("@daily", "2031-03-05T00:00"),
        ("@Midnight", "2031-03-05T00:00"),
        ("@weekly", "2031-03-09T00:00"),
        ("@monthly", "2031-04-01T00:00"),
        ("@yearly", "2032-01-01T00:00"),
        ("@annually", "2032-01-01T00:00"),
        ("0 0 ? * mon", "2031-03-10T00:00"),
    ],
)
def test_a_schedule_may_be_a_name(schedule, tick):
    tuesday = datetime(2031, 3, 4, 5, 30, tzinfo=UTC).timestamp()
    found = next_tick({"schedule": schedule, "enabled": True}, tuesday)
    assert datetime.fromtimestamp(found, UTC).isoformat().startswith(tick)


def test_whole_messages_of_a_subgraph_have_the_plain_names():
    data = json.dumps([{"id": "1", "type": "ai", "content": "Hi"}, {}]).encode()
    made = Frames(["messages", "messages-tuple"]).of(Event(1, "messages", data, ("inner:1",)))
    assert [*dict(made)] == ["messages/metadata", "messages/complete", "messages|inner:1"]
