import asyncio
import uuid

import pytest
from langchain_core.messages import AIMessage
from langchain_core.tools import tool

from perdure.durable import effect, effect_key
from perdure.errors import EffectChangedError, UnstorableValueError
from perdure.func import entrypoint, task
from perdure.graph import MessagesState
from perdure.prebuilt import ToolNode
from perdure.testing import ScriptedModel
from perdure.types import Command, RetryPolicy, interrupt
from tests.support.graphs import THREAD, Slot, chain

AT_ONCE = RetryPolicy(initial_interval=0, jitter=False, retry_on=Exception)


class Killed(BaseException):
    """Ends a call without an outcome, as the death of its process does."""


class Declined(Exception):
    pass


class Bank:
    def __init__(self, *failures):
        self.calls, self.failures = [], list(failures)

    def charge(self, amount):
        self.calls.append((amount, effect_key()))
        if self.failures:
            raise self.failures.pop(0)
        return f"charge {len(self.calls)}"

    async def acharge(self, amount):
        await asyncio.sleep(0.01 * amount)
        return self.charge(amount)

    @property
    def keys(self):
        return [key for _, key in self.calls]


def graph_of(node, saver):
    return chain(Slot, pay=node).compile(saver)


def test_code_before_an_interrupt_runs_once(saver, durability):
    bank = Bank()
    charge = effect(bank.charge)
    graph = graph_of(lambda _: {"value": [charge(5), charge(5), interrupt("ok?")]}, saver)
    graph.invoke({}, THREAD, durability=durability)
    result = graph.invoke(Command(resume="yes"), THREAD, durability=durability)
    assert result == {"value": ["charge 1", "charge 2", "yes"]}
    assert len(set(bank.keys)) == len(bank.calls) == 2


@pytest.mark.anyio
async def test_concurrent_effects_find_their_own_records(saver):
    bank = Bank()
    charge = effect(bank.acharge)

    async def two(first, second):
        return [await charge(first), await charge(second)]

    async def pay(_):
        return {"value": [await asyncio.gather(two(3, 0), two(1, 0.5)), interrupt("ok?")]}

    graph = graph_of(pay, saver)
    await graph.ainvoke({}, THREAD)
    result = await graph.ainvoke(Command(resume=1), THREAD)
    made = {amount: f"charge {n}" for n, (amount, _) in enumerate(bank.calls, 1)}
    assert len(bank.calls) == 4
    assert result["value"][0] == [[made[3], made[0]], [made[1], made[0.5]]]


def test_a_call_cut_short_is_made_again_with_the_same_key(saver, durability):
    bank = Bank(Killed())
    graph = graph_of(lambda _: {"value": effect(bank.charge)(5)}, saver)
    with pytest.raises(Killed):
        graph.invoke({}, THREAD, durability=durability)
    assert graph.invoke(None, THREAD) == {"value": "charge 2"}
    assert bank.keys[0] == bank.keys[1] == str(uuid.UUID(bank.keys[0]))


def test_keys_differ_between_threads_turns_and_forks(saver):
    bank = Bank()
    graph = graph_of(lambda _: {"value": effect(bank.charge)(5)}, saver)
    graph.invoke({}, THREAD)
    before = list(graph.get_state_history(THREAD))[1].config
    graph.invoke(None, before)
    graph.invoke({}, THREAD)
    graph.invoke({}, {"configurable": {"thread_id": "other"}})
    assert len(set(bank.keys)) == 4


def test_retries_keep_finished_effects_and_the_key_of_the_failed_one(saver):
    first, second = Bank(), Bank(ValueError(), ConnectionError())
    one, two = effect(first.charge, name="one"), effect(second.charge, name="two")
    builder = chain(Slot).add_node(
        "pay", lambda _: {"value": [one(1), two(2)]}, retry_policy=AT_ONCE
    )
    builder.set_entry_point("pay").compile(saver).invoke({}, THREAD)
    assert len(first.calls) == 1
    assert len(second.calls) == 3 and len(set(second.keys)) == 1


def test_a_hand_written_retry_keeps_its_key_and_a_fallback_gets_its_own(saver):
    bank = Bank(TimeoutError(), TimeoutError())
    charge = effect(bank.charge)

    def pay(_):
        for amount in (5, 5, 7):
            try:
                return {"value": charge(amount)}
            except TimeoutError:
                continue
        return None

    graph_of(pay, saver).invoke({}, THREAD)
    assert bank.keys[0] == bank.keys[1] != bank.keys[2]


def test_other_arguments_on_replay_are_refused(saver):
    bank, amounts = Bank(), iter([5, 6, 5])
    charge = effect(bank.charge)
    graph = graph_of(lambda _: {"value": [charge(next(amounts)), interrupt("ok?")]}, saver)
    graph.invoke({}, THREAD)
    with pytest.raises(EffectChangedError, match=r"'pay'.*'charge'.*'amount': 6"):
        graph.invoke(Command(resume=1), THREAD)
    assert graph.invoke(None, THREAD) == {"value": ["charge 1", 1]}
    assert len(bank.calls) == 1


def test_clients_secrets_and_keyword_spelling_do_not_count_as_other_arguments(saver):
    calls = []

    @effect
    def send(client, to, api_key):
        calls.append(to)

    def node(_):
        if calls:
            send(Bank(), to={"b", "a"}, api_key="rotated")
        else:
            send(Bank(), {"a", "b"}, "first")
        interrupt("ok?")

    graph = graph_of(node, saver)
    graph.invoke({}, THREAD)
    graph.invoke(Command(resume=1), THREAD)
    assert calls == [{"a", "b"}]


@pytest.mark.parametrize("by_id", [False, True])
@pytest.mark.parametrize(("edit", "amounts"), [(5, [5]), (6, [5, 6])])
def test_an_edit_repeats_an_effect_only_with_other_arguments(saver, edit, amounts, by_id):
    bank = Bank()
    graph = graph_of(lambda s: {"value": [effect(bank.charge)(s["value"]), interrupt("?")]}, saver)
    graph.invoke({"value": 5}, THREAD)
    for _ in range(2):
        edited = graph.update_state(THREAD, {"value": edit})
    if by_id:
        graph.invoke(None, edited)
    result = graph.invoke(Command(resume="yes"), THREAD)
    assert result == {"value": [f"charge {len(amounts)}", "yes"]}
    assert [amount for amount, _ in bank.calls] == amounts and len(set(bank.keys)) == len(amounts)


@pytest.mark.parametrize(("as_node", "calls"), [(None, 2), ("pay", 3)])
def test_an_edit_ends_the_round_of_a_looping_node_only_if_it_names_it(saver, as_node, calls):
    bank = Bank()
    builder = chain(Slot, pay=lambda _: {"value": [effect(bank.charge)(5), interrupt("?")]})
    graph = builder.add_edge("pay", "pay").compile(saver)
    graph.invoke({}, THREAD)
    graph.invoke(Command(resume=1), THREAD)
    graph.update_state(THREAD, {"value": "edited"}, as_node)
    graph.invoke(None, THREAD)
    assert len(bank.calls) == calls


def test_an_edit_keeps_the_key_of_a_call_that_was_cut_short(saver):
    bank = Bank(Killed())
    graph = graph_of(lambda _: {"value": effect(bank.charge)(5)}, saver)
    with pytest.raises(Killed):
        graph.invoke({}, THREAD)
    graph.update_state(THREAD, {"value": "edited"})
    graph.invoke(None, THREAD)
    assert bank.keys[0] == bank.keys[1]


@pytest.fixture
def in_doubt(saver):
    bank = Bank(Killed())
    charge = effect(on_unknown="ask")(bank.charge)
    graph = graph_of(lambda _: {"value": [charge(5), interrupt("next?")]}, saver)
    with pytest.raises(Killed):
        graph.invoke({}, THREAD)
    (asked,) = graph.invoke(None, THREAD)["__interrupt__"]
    assert asked.value == {
        "kind": "unknown_outcome",
        "effect": "charge",
        "key": bank.keys[0],
        "args": {"amount": 5},
    }
    assert len(bank.calls) == 1
    return graph, bank


def test_a_person_can_give_the_result_of_an_unknown_outcome(in_doubt):
    graph, bank = in_doubt
    paused = graph.invoke(Command(resume={"result": None}), THREAD)
    assert paused["__interrupt__"][0].value == "next?"
    assert graph.invoke(Command(resume="go"), THREAD) == {"value": [None, "go"]}
    assert len(bank.calls) == 1


def test_each_leave_to_retry_holds_for_one_try(in_doubt):
    graph, bank = in_doubt
    bank.failures.append(Killed())
    with pytest.raises(Killed):
        graph.invoke(Command(resume={"retry": True}), THREAD)
    assert graph.invoke(None, THREAD)["__interrupt__"][0].value["kind"] == "unknown_outcome"
    graph.invoke(Command(resume={"retry": True}), THREAD)
    assert graph.invoke(Command(resume="go"), THREAD) == {"value": ["charge 3", "go"]}
    assert len(set(bank.keys)) == 1


@pytest.mark.parametrize("answer", ["yes", {"retry": False}, {"retry": True, "result": 1}, {}])
def test_a_malformed_verdict_leaves_the_question_open(in_doubt, answer):
    graph, bank = in_doubt
    with pytest.raises(ValueError, match="to call it again"):
        graph.invoke(Command(resume=answer), THREAD)
    assert graph.get_state(THREAD).interrupts[0].value["kind"] == "unknown_outcome"
    graph.invoke(Command(resume={"result": 1}), THREAD)
    assert len(bank.calls) == 1


@pytest.mark.parametrize(
    ("error", "asks"),
    [
        (TimeoutError(), True),
        (ValueError(), True),
        (ExceptionGroup("", [Declined()]), True),
        (Declined(), False),
    ],
)
def test_a_retry_policy_repeats_an_ask_effect_only_after_a_clear_failure(saver, error, asks):
    bank = Bank(error)
    charge = effect(bank.charge, on_unknown="ask", failures=[Declined])
    builder = chain(Slot).add_node("pay", lambda _: {"value": charge(5)}, retry_policy=AT_ONCE)
    result = builder.set_entry_point("pay").compile(saver).invoke({}, THREAD)
    assert ("__interrupt__" in result, len(bank.calls)) == (asks, 1 if asks else 2)


@pytest.mark.parametrize("checkpointer", [None, True, False])
def test_effects_are_recorded_in_every_kind_of_subgraph(saver, checkpointer):
    bank = Bank()
    inner = graph_of(lambda _: {"value": [effect(bank.charge)(5), interrupt("?")]}, checkpointer)
    graph = graph_of(inner, saver)
    graph.invoke({}, THREAD)
    assert graph.invoke(Command(resume=1), THREAD) == {"value": ["charge 1", 1]}


def test_effects_work_in_entrypoints_and_tasks(saver):
    bank = Bank()
    charge = effect(bank.charge)
    confirm = task(lambda amount: [charge(amount), interrupt("?")], name="confirm")
    flow = entrypoint(saver)(lambda amount: [charge(amount), *confirm(amount).result()])
    flow.invoke(5, THREAD)
    assert flow.invoke(Command(resume=1), THREAD) == ["charge 1", "charge 2", 1]


@pytest.mark.parametrize("mark", [lambda f, e: tool(e(f)), lambda f, e: e(tool(f))])
def test_a_tool_is_marked_inside_or_outside_its_decorator(saver, mark):
    bank = Bank(Killed())

    def refund(amount: int) -> str:
        """Refund."""
        return bank.charge(amount)

    tools = ToolNode([mark(refund, effect(on_unknown="ask"))])
    graph = chain(MessagesState, tools=tools).compile(saver)
    call = AIMessage("", tool_calls=[{"name": "refund", "args": {"amount": 5}, "id": "1"}])
    with pytest.raises(Killed):
        graph.invoke({"messages": [call]}, THREAD)
    assert graph.invoke(None, THREAD)["__interrupt__"][0].value["args"] == {"amount": 5}
    result = graph.invoke(Command(resume={"result": "done by hand"}), THREAD)
    assert (result["messages"][-1].content, len(bank.calls)) == ("done by hand", 1)


def test_a_wrapped_model_is_paid_once_and_still_streams(saver):
    model = ScriptedModel(["two words"])

    def reply(state):
        message = effect(model.invoke)(state["messages"])
        interrupt("send?")
        return {"messages": [message]}

    graph = chain(MessagesState, reply=reply).compile(saver)
    chunks = list(graph.stream({"messages": ["hi"]}, THREAD, stream_mode="messages"))
    assert [(m.content, about["langgraph_node"]) for m, about in chunks] == [
        ("two ", "reply"),
        ("words", "reply"),
    ]
    assert graph.invoke(Command(resume=1), THREAD)["messages"][-1].content == "two words"
    assert len(model.calls) == 1


def test_an_unstorable_result_names_the_effect_and_leaves_its_outcome_unknown(saver):
    connect = effect(lambda: object(), name="connect", on_unknown="ask")
    graph = graph_of(lambda _: connect(), saver)
    with pytest.raises(UnstorableValueError, match="'connect'"):
        graph.invoke({}, THREAD)
    assert graph.invoke(None, THREAD)["__interrupt__"][0].value["kind"] == "unknown_outcome"


def test_outside_a_run_it_is_a_plain_call_with_a_fresh_key():
    bank = Bank()
    assert effect(bank.charge)(1) == "charge 1"
    assert asyncio.run(effect(bank.acharge)(0)) == "charge 2"
    assert len(set(bank.keys)) == 2
    with pytest.raises(RuntimeError, match="effect_key"):
        effect_key()


def test_what_cannot_be_recorded_is_refused_at_once():
    with pytest.raises(TypeError, match="For a model"):
        effect(lambda: (yield))
    with pytest.raises(ValueError, match="Did you mean 'ask'"):
        effect(on_unknown="asks")
