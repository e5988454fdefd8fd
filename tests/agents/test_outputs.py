from dataclasses import dataclass
from datetime import date
from typing import TypedDict

import pytest
from pydantic import BaseModel, field_validator

from perdure.agents import OutputValidationError, Team
from perdure.prebuilt import ToolRuntime
from tests.agents.scripts import add, asked, call, calls_made, model, scripted


class City(BaseModel):
    name: str
    people: int

    @field_validator("people")
    @classmethod
    def positive(cls, people):
        if people <= 0:
            raise ValueError("nobody lives there")
        return people


@dataclass
class Day:
    on: date


OSLO, TEXT = City(name="Oslo", people=7), '{"name": "Oslo", "people": 7}'


@pytest.mark.parametrize(
    "reply",
    [
        TEXT,
        f"```json\n{TEXT}\n```",
        f"As [1] says {{roughly}}:\n```\n{TEXT}\n```\nSee [2].",
        f'Not {{"name": "Bergen", "people": 3}} but {TEXT}',
        call("City", name="Oslo", people=7),
    ],
)
def test_json_is_found_in_the_reply(reply):
    agent = scripted(reply, output_schema=City)
    assert agent.run_sync("Which?").parsed == OSLO
    assert calls_made(agent) == 1 and '"people"' in asked(agent)


@pytest.mark.parametrize(
    ("schema", "reply", "parsed"),
    [
        (Day, '{"on": "2024-02-29"}', Day(date(2024, 2, 29))),
        (list[City], f"Here: [{TEXT}]", [OSLO]),
        (int, "42", 42),
        ({"type": "object", "required": ["a"]}, '{"b": 2} {"a": 1}', {"a": 1}),
    ],
)
def test_a_schema_is_any_type_or_a_json_schema(schema, reply, parsed):
    assert scripted(reply).run_sync("Go", output_schema=schema).parsed == parsed


DRAFT = '{"name": "Draft", "people": 1}'


@pytest.mark.parametrize(
    "reply",
    [
        f'<think>Perhaps {DRAFT}? No.</think>{{"name": "Oslo", "people": "many"}}',
        f"Perhaps {DRAFT}?</think>I cannot tell.",
        f"<thinking>Perhaps {DRAFT}",
        f'<think step="1">{DRAFT}',
        f"<analysis>{DRAFT}</analysis>None.",
        f"<seed:think>{DRAFT}</seed:think>None.",
        f"◁think▷{DRAFT}◁/think▷None.",
        f"<|channel|>analysis<|message|>{DRAFT}<|end|><|channel|>final<|message|>None.",
        f'{DRAFT}\nNo, rather:\n{{"name": "Oslo", "people": 0}}',
        f'{DRAFT}\nNo, rather:\n{{"name": "Oslo", "people": None}}',
        f"{DRAFT}\nNo, rather: {{'name': 'Oslo'}}",
        f'{DRAFT}\nNo, rather: [{{"name": "Oslo", "people": 7}}]',
        f"{TEXT}\nAnother would be {DRAFT}",
        f"It is {TEXT}, and not {DRAFT}.",
        f'{{"name": Oslo, "near": {DRAFT}}}',
        f"{DRAFT} {'{x} ' * 300} {TEXT}",
    ],
)
def test_a_draft_or_an_aside_is_not_taken_for_the_answer(reply):
    agent = scripted(reply, TEXT, output_schema=City)
    assert (agent.run_sync("Which?").parsed, calls_made(agent)) == (OSLO, 2)


@pytest.mark.parametrize(
    "reply", ["[3, 5]\n\nFrom the table [1].", "It is [3, 5], see [1, 2]", "None match [1]."]
)
def test_a_footnote_is_not_taken_for_a_list(reply):
    assert scripted(reply, "[3, 5]").run_sync("Which?", output_schema=list[int]).parsed == [3, 5]


def test_an_answer_may_follow_reasoning_or_quote_its_tag():
    agent = scripted(f"<think>{DRAFT}</think>\n{TEXT}", '["</think>"]')
    assert agent.run_sync("Which?", output_schema=City).parsed == OSLO
    assert agent.run_sync("Which?", output_schema=list[str]).parsed == ["</think>"]


def test_a_run_that_reaches_its_bound_has_no_typed_result():
    agent = scripted(call("add", a=1, b=2), tools=[add], output_schema=City, max_turns=1)
    result = agent.run_sync("Which?")
    assert (result.stop_reason, result.parsed) == ("max_turns", None)


def test_a_failure_goes_back_to_the_model_with_the_error(way):
    replies = call("add", a=3, b=4), "Oslo!", {"name": "Oslo", "people": 0}, TEXT
    agent = scripted(*replies, tools=[add], output_schema=City)
    result = way.run(agent, "Which?")
    assert (result.parsed, result.output, result.usage.model_calls) == (OSLO, TEXT, 4)
    assert "no valid JSON" in asked(agent, 2) and "nobody lives there" in asked(agent, 3)
    assert "which gave: 7" in asked(agent, 3)
    assert [message.text for message in result.messages] == ["Which?", "", "7", TEXT]


def test_the_retries_are_bounded_and_the_session_goes_on():
    agent = scripted("a", f'{{"cities": [{TEXT}, ', "Fine.")
    with pytest.raises(OutputValidationError, match="in 2 tries") as raised:
        agent.run_sync("Which?", session_id="s", output_schema=City, output_retries=1)
    assert raised.value.raw.startswith('{"cities"') and calls_made(agent) == 2
    assert agent.run_sync("Anything", session_id="s").output == "Fine."


def test_a_runs_schema_replaces_the_agents_for_that_run_alone():
    agent = scripted("[1]", TEXT, output_schema=City)
    assert agent.run_sync("Go", session_id="s", output_schema=list[int]).parsed == [1]
    assert agent.run_sync("Go", session_id="s").parsed == OSLO


def test_a_team_asks_its_member_for_the_shape():
    expert = scripted(TEXT)
    team = Team.router({"geo": expert}, model=model({"route": "geo"}), output_schema=City)
    assert team.run_sync("Which?").parsed == OSLO and '"people"' in asked(expert)


def test_the_standard_librarys_typed_dict_describes_an_output_and_a_parameter():
    class Point(TypedDict):
        x: int

    def shift(point: Point, runtime: ToolRuntime[None, Point]) -> int:
        return point["x"] + 1

    agent = scripted(call("shift", point={"x": "1"}), '[{"x": "2"}]', tools=[shift])
    result = agent.run_sync("Go", output_schema=list[Point])
    assert (result.messages[2].text, result.parsed) == ("2", [{"x": 2}])
