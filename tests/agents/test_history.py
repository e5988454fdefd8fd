from hypothesis import given, settings
from hypothesis import strategies as st
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langchain_core.messages.utils import count_tokens_approximately as tokens

from perdure.agents import Agent, history
from perdure.testing import ScriptedModel
from tests.agents.scripts import asked, call, events_of, scripted, text_in

ROUNDS = st.lists(st.lists(st.integers(0, 3000), min_size=1, max_size=3), max_size=4)


def conversation(exchanges):
    messages = []
    for n, rounds in enumerate(exchanges):
        messages += [AIMessage("An answer.")] * bool(n) + [HumanMessage(f"Question {n}")]
        for sizes in rounds:
            ids = [f"{len(messages)}-{k}" for k in range(len(sizes))]
            messages.append(AIMessage("", tool_calls=[{**call("f"), "id": id} for id in ids]))
            pairs = zip(ids, sizes, strict=True)
            messages += [ToolMessage("x" * size, tool_call_id=id) for id, size in pairs if size]
    return messages


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(ROUNDS, min_size=1, max_size=4), st.integers(200, 3000))
def test_any_conversation_fits_with_its_calls_and_results_together(exchanges, limit):
    groups = history.groups(conversation(exchanges))
    kept = history.kept(groups, history.first_kept(groups, limit), limit)
    assert tokens(kept) <= limit
    assert kept[0].type == "human" and f"Question {len(exchanges) - 1}" in [m.text for m in kept]
    waiting = set()
    for message in kept:
        if message.type == "tool":
            waiting.remove(message.tool_call_id)
        else:
            assert not waiting
            waiting = {one["id"] for one in getattr(message, "tool_calls", ())}
    assert not waiting
    whole = [message for group in groups for message in group]
    assert kept == whole or tokens(whole) > limit


def test_old_exchanges_are_trimmed_for_the_model_and_kept_in_the_session():
    agent = scripted(*["Noted."] * 8, max_history_tokens=100)
    for n in range(8):
        result = agent.run_sync(f"Fact {n}. " + "word " * 20, session_id="s")
    assert "Fact 0" not in asked(agent) and "Fact 6" in asked(agent) and "Help." in asked(agent)
    assert len(result.messages) == 16


def test_old_exchanges_are_summarized_once_each_and_not_streamed():
    summarized = []

    def reply(messages):
        if not messages[0].text.startswith("Write a summary"):
            return "Noted."
        summarized.append(messages[0].text)
        return f"SUMMARY-{len(summarized)}"

    model = ScriptedModel([reply] * 30)
    agent = Agent("Help.", model=model, history="summarize", max_history_tokens=240)
    for n in range(12):
        events = events_of(agent.stream(f"Fact {n}. " + "word " * 20, session_id="s"))
        assert text_in(events) == ["Noted."]
        assert tokens(model.calls[-1]) <= 240
    assert 1 < len(summarized) < 6 and "SUMMARY-1" in summarized[1]
    assert f"SUMMARY-{len(summarized)}" in asked(agent)
    everything = "".join(summarized) + asked(agent)
    assert [everything.count(f"Fact {n}.") for n in range(12)] == [1] * 12
