import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from langchain_core.exceptions import ContextOverflowError
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage

from perdure._langchain.model_call.tokens import estimate as tokens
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
    kept = history.kept(groups, history.first_kept(groups, limit, {}), limit)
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


@pytest.mark.parametrize(
    "block",
    [
        {"type": "input_image", "image_url": "data:image/png;base64," + "A" * 600_000},
        {"type": "file", "mime_type": "application/pdf", "base64": "A" * 600_000},
        {"type": "file", "file": {"file_data": "A" * 600_000}},
        {"type": "document", "source": {"type": "base64", "data": "A" * 600_000}},
        {"type": "input_audio", "input_audio": {"data": "A" * 600_000}},
    ],
    ids=lambda block: block["type"],
)
def test_the_bytes_of_an_attachment_do_not_push_the_conversation_out(block):
    agent = scripted("Hello.", "A lease.", "In May.")
    for prompt in ("Hi.", [{"type": "text", "text": "What is this?"}, block], "When does it end?"):
        agent.run_sync(prompt, session_id="s")
    assert [len(given) for given in agent.model.chat.calls] == [2, 4, 6]


class Window:
    """A provider that reads 3,000 tokens, and counts one for each character."""

    def __init__(self, reports=False):
        self.overflows, self.reports = 0, reports

    def __call__(self, messages):
        if (read := sum(len(message.text) for message in messages)) > 3000:
            self.overflows += 1
            raise ContextOverflowError(f"{read} tokens.")
        usage = {"input_tokens": read, "output_tokens": 1, "total_tokens": read + 1}
        return AIMessage("Noted.", usage_metadata=usage if self.reports else None)


def chat(window, text, turns=20, **options):
    agent = Agent(model=ScriptedModel([window] * 200), max_history_tokens=2000, **options)
    for n in range(turns):
        assert agent.run_sync(f"Fact {n}. {text}", session_id="s").output == "Noted."
    assert f"Fact {turns - 2}." in asked(agent)
    return agent


@pytest.mark.parametrize("history", ["trim", "summarize"])
@pytest.mark.parametrize(("text", "reports"), [("订单" * 150, False), ("x" * 300, True)])
def test_chinese_and_what_the_provider_counts_are_fitted_without_an_overflow(
    history, text, reports
):
    chat(window := Window(reports), text, history=history)
    assert window.overflows == 0


@pytest.mark.parametrize("history", ["trim", "summarize"])
def test_an_overflow_cuts_more_and_is_remembered(history):
    agent = chat(window := Window(), "x" * 300, history=history)
    assert 0 < window.overflows < 10
    if history == "summarize":
        summarized = "".join(m[0].text for m in agent.model.chat.calls if "Write a" in m[0].text)
        assert all(f"Fact {n}." in summarized + asked(agent) for n in range(20))


@pytest.mark.parametrize("history", ["trim", "summarize"])
def test_a_prompt_that_can_never_fit_fails_only_its_own_turn(history):
    agent = Agent(model=ScriptedModel([Window()] * 99), history=history)
    with pytest.raises(ContextOverflowError):
        agent.run_sync("x" * 9000, session_id="s")
    for prompt in ("Never mind.", "Hello?"):
        assert agent.run_sync(prompt, session_id="s").output == "Noted."
    assert "Never mind." in asked(agent)


def test_a_result_that_overflows_is_cut():
    def read() -> str:
        return "x" * 9000

    agent = Agent(model=ScriptedModel([call("read"), *[Window()] * 9]), tools=[read])
    assert agent.run_sync("Read it.").output == "Noted."
    assert "Read it." in asked(agent) and "x" * 1000 + "\n[cut" in asked(agent)


def test_a_steps_prompt_does_not_push_out_the_users_request():
    agent = scripted("Draft.", "No issues.", architecture="self-refine", max_history_tokens=20)
    agent.run_sync("The request. " * 20)
    assert "The request." in asked(agent, 0) and "The request." in asked(agent, 1)


def test_half_a_summary_is_not_kept_and_the_messages_stay_due():
    summaries = [AIMessage("HALF", response_metadata={"finish_reason": "length"})]

    def reply(messages):
        if not messages[0].text.startswith("Write a summary"):
            return "Noted."
        return summaries.pop() if summaries else f"Had the first: {'Fact 0.' in messages[0].text}"

    agent = Agent(model=ScriptedModel([reply] * 30), history="summarize", max_history_tokens=240)
    for n in range(7):
        agent.run_sync(f"Fact {n}. " + "word " * 20, session_id="s")
        assert "HALF" not in asked(agent)
    assert not summaries and "Had the first: True" in asked(agent)
