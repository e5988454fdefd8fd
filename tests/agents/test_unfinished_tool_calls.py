"""A new prompt on an unfinished session: the model hears of every call that had finished."""

import pytest

from perdure.agents import Team
from tests.agents.scripts import Bank, add, asked, call, model, scripted

SUM, PAY = call("add", a=1, b=2), call("pay", amount=5)
DELEGATE = call("delegate", worker="clerk", task="Add and pay.")
TOLD = '- add({"a": 1, "b": 2}): 3'


def clerk(*replies, **options):
    return scripted(*replies, tools=[add, Bank().pay], **options)


def supervised(**options):
    lead = model(DELEGATE, "Stopped.")
    return Team.supervisor({"clerk": clerk(SUM, PAY)}, model=lead, **options)


def side_by_side(**options):
    lead = model(DELEGATE, "Stopped.")
    return Team.supervisor({"clerk": clerk([SUM, PAY])}, model=lead, **options)


def nested(**options):
    return Team.supervisor({"clerk": supervised()}, model=model(DELEGATE, "Stopped."), **options)


def routed(**options):
    routes = {"clerk": clerk(SUM, PAY), "desk": scripted("Stopped.")}
    return Team.router(routes, model=model({"route": "clerk"}, {"route": "desk"}), **options)


def planned(**options):
    calls = enumerate([SUM, PAY])
    steps = [{"id": f"E{n}", "tool": one["name"], "args": one["args"]} for n, one in calls]
    return clerk({"steps": steps}, {"steps": []}, "Stopped.", architecture="rewoo", **options)


@pytest.mark.parametrize("make", [supervised, side_by_side, nested, routed, planned])
def test_the_model_hears_what_an_unfinished_run_had_done(make, saver, way):
    agent = make(db=saver)
    assert way.run(agent, "Add and pay.", session_id="s").interrupted
    result = way.run(agent, "Never mind.", session_id="s")
    note, *rest = [message.text for message in result.messages[-3:]]
    assert (note.splitlines()[1:], rest) == ([TOLD], ["Never mind.", "Stopped."])
    assert TOLD in asked(agent)


def test_the_calls_of_earlier_runs_are_not_told_again():
    lead = model(DELEGATE, "Added.", DELEGATE, "Stopped.")
    worker = clerk(SUM, "3", PAY)
    team = Team.supervisor({"clerk": worker}, model=lead)
    for prompt in ("Add.", "Pay.", "Never mind."):
        result = team.run_sync(prompt, session_id="s")
    assert result.output == "Stopped." and "broken off" not in asked(team)
