import pytest
from langchain_core.messages import HumanMessage

from perdure.durable import effect, effect_key, sleep, wait_for
from perdure.func import entrypoint, task
from perdure.prebuilt import create_react_agent
from perdure.testing import CrashUnsafeError, FakeClock, ScriptedModel, crash_everywhere
from perdure.types import interrupt
from tests.support.graphs import Log, Slot, beside, chain, say


def shop(protect):
    def make():
        charges = {}

        def charge():
            return charges.setdefault(effect_key() if protect == "key" else len(charges), 5)

        paid = {"none": charge, "key": effect(charge), "ask": effect(charge, on_unknown="ask")}
        paid["keyless"] = effect(charge)
        return chain(Slot, pay=lambda _: {"value": paid[protect]()}), lambda: len(charges)

    return make


@pytest.mark.parametrize("protect", ["none", "keyless"])
def test_an_unprotected_side_effect_is_caught(protect):
    with pytest.raises(CrashUnsafeError, match=r"before write \d, at 'pay'.*observed is 2 instead"):
        crash_everywhere(shop(protect), {})


@pytest.mark.parametrize("protect", ["key", "ask"])
def test_a_protected_one_passes(protect):
    assert crash_everywhere(shop(protect), {}) >= 8


def test_a_check_that_would_prove_nothing_is_refused():
    builder = chain(Slot, ask=lambda _: {"value": interrupt("Refund?")})
    with pytest.raises(TypeError, match="such as `lambda: graph`"):
        crash_everywhere(builder.compile(), {})
    with pytest.raises(TypeError, match=r"make_graph must return a graph.*not None"):
        crash_everywhere(lambda: None, {})
    with pytest.raises(ValueError, match="waits for an answer to 'Refund\\?'"):
        crash_everywhere(lambda: builder, {})
    assert crash_everywhere(lambda: builder, {}, answers=[]) > 0


def test_a_side_effect_that_shows_in_the_state_needs_no_observer():
    def make(checkpointer):
        sent = []
        return chain(Slot, send=lambda _: sent.append(1) or {"value": len(sent)}).compile(
            checkpointer
        )

    with pytest.raises(CrashUnsafeError, match=r"state\['value'\] is 2 instead of 1"):
        crash_everywhere(make, {})


def test_a_graph_that_never_ends_the_same_way_is_told_apart():
    runs = []
    with pytest.raises(CrashUnsafeError, match="undisturbed"):
        crash_everywhere(lambda: chain(Slot, a=lambda _: runs.append(1)), {}, observe=runs.copy)


@pytest.mark.parametrize("durability", ["sync", "async", "exit"])
@pytest.mark.slow("async")
def test_answers_signals_sleeps_and_deadlines_survive_every_crash(durability):
    def patient(_):
        first = interrupt("first?")
        sleep(7 * 86400)
        return {"log": [first, wait_for("paid"), interrupt("?", expires_in=60, default="nobody")]}

    def make():
        inner = chain(Log, patient=patient).compile()
        builder = beside(Log, inner=inner, other=say("other"))
        return builder.add_node("end", lambda s: seen.append(s)).add_edge("inner", "end")

    seen = []
    crash_everywhere(make, {}, ["yes", 5], durability=durability)
    assert seen[-1] == {"log": ["yes", 5, "nobody", "other"]}


def test_a_scripted_agent_and_an_entrypoint_survive_every_crash():
    def make():
        refunds = {}

        @effect
        def refund(order: int) -> str:
            """Refund an order."""
            return refunds.setdefault(effect_key(), f"refund {order}")

        calls = [{"name": "refund", "args": {"order": n}} for n in (1, 2)]
        agent = create_react_agent(ScriptedModel([calls, "Done."]), [refund])
        ask = task(lambda text: agent.invoke({"messages": [text]})["messages"], name="ask")
        return entrypoint()(lambda text: ask(text).result()), lambda: sorted(refunds.values())

    assert crash_everywhere(make, "Refund both") > 20


def test_a_scripted_model_goes_on_after_the_replies_in_the_conversation():
    def script():
        return ScriptedModel(["one", lambda messages: f"heard {messages[-1].content}"])

    first = script().invoke("hi")
    later = script()
    assert later.invoke([first, HumanMessage("two")]).content == "heard two"
    with pytest.raises(IndexError, match="used up"):
        later.invoke("more")


def test_a_scripted_stream_adds_up_to_its_reply():
    call = {"name": "f", "args": {"x": 1}}
    text, tools = (list(ScriptedModel([reply]).stream("hi")) for reply in ("a b  c", call))
    assert [chunk.content for chunk in text] == ["a ", "b  ", "c"]
    assert tools[-1].tool_calls[0].items() >= call.items()


def test_a_clock_moves_only_forward():
    with pytest.raises(ValueError, match="forward"):
        FakeClock().advance(-1)
