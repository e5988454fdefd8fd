import asyncio
import threading

import pytest

from perdure.agents import Permissions, PerUserPermissions, Team, Workflow, tool
from perdure.checkpoint.memory import InMemorySaver
from perdure.errors import UnknownInterruptError
from perdure.types import interrupt
from tests.agents.scripts import Bank, add, asked, call, model, scripted, tool_replies


@pytest.fixture
def bank():
    return Bank()


def payer(bank, **options):
    return scripted(call("pay", amount=5), "Over.", tools=[bank.pay, add], name="payer", **options)


@pytest.mark.parametrize(
    ("answer", "paid", "told"),
    [
        (True, [5], "paid 5"),
        ("yes", [5], "paid 5"),
        ({"approved": True}, [5], "paid 5"),
        (False, [], "denied"),
        ("no", [], "denied"),
        ("Too much.", [], "Too much."),
        ({"approved": False, "reason": "Too much."}, [], "Too much."),
        ({"approved": False, "args": {"amount": 2}}, [], "denied"),
        ({"args": {"amount": 2}}, [2], 'changed the arguments to {"amount": 2}'),
    ],
)
def test_a_destructive_call_waits_for_its_answer(bank, answer, paid, told):
    agent = payer(bank)
    paused = agent.run_sync("Pay", session_id="s")
    (question,) = paused.pending
    expected = {"kind": "approval", "agent": "payer", "tool": "pay", "args": {"amount": 5}}
    assert paused.interrupted and question.value.items() >= expected.items() and not bank.paid()
    assert agent.resume_sync("s", answer).output == "Over."
    assert bank.paid() == paid and told in asked(agent)


@pytest.mark.parametrize(
    "answer",
    [None, 1, {}, {"approved": "no"}, {"amount": 2}, {"args": {"amount": "x"}}, {"args": {"n": 1}}],
)
def test_an_unclear_answer_leaves_the_question_open(bank, answer):
    agent = payer(bank)
    paused = agent.run_sync("Pay", session_id="s")
    with pytest.raises(ValueError, match=r"Answer a request|do not fit"):
        agent.resume_sync("s", answer)
    assert bank.paid() == [] and asyncio.run(agent.pending("s")) == paused.pending
    agent.resume_sync("s", True)
    assert bank.paid() == [5]


def test_a_second_approval_pays_nothing(bank, way):
    agent = payer(bank)
    way.run(agent, "Pay", session_id="s")
    assert [way.resume(agent, "s", True).output for _ in range(2)] == ["Over.", "Over."]
    assert bank.attempts == 1


def test_parallel_calls_are_answered_each_by_its_id(bank, way):
    agent = scripted([call("pay", amount=n) for n in (1, 2, 3)], "Over.", tools=[bank.pay])
    ids = {q.value["args"]["amount"]: q.id for q in way.run(agent, "Pay", session_id="s").pending}
    with pytest.raises(UnknownInterruptError, match=r"Session 's'.*answer=\{question.id"):
        way.resume(agent, "s", True)
    assert [q.id for q in way.resume(agent, "s", {ids[1]: True, ids[2]: False}).pending] == [ids[3]]
    way.resume(agent, "s", True)
    assert (bank.paid(), bank.attempts) == ([1, 3], 2)


def test_an_approved_tool_can_ask_a_question_of_its_own():
    @tool(destructive=True)
    def wipe() -> str:
        return interrupt("Which disk?")

    agent = scripted(call("wipe"), "Over.", tools=[wipe])
    agent.run_sync("Wipe", session_id="s")
    assert agent.resume_sync("s", True).pending[0].value == "Which disk?"
    assert tool_replies(agent.resume_sync("s", "sdb")) == ["sdb"]


@pytest.mark.parametrize(
    ("later", "answer"),
    [
        ({"permissions": Permissions(auto_approve=["pay"])}, False),
        ({"approval_handler": lambda call, user: True}, False),
        ({"permissions": Permissions(deny=["pay"])}, True),
    ],
)
def test_after_a_change_of_policy_either_no_holds(bank, later, answer):
    saver = InMemorySaver()
    payer(bank, db=saver).run_sync("Pay", session_id="s")
    assert payer(bank, db=saver, **later).resume_sync("s", answer).output == "Over."
    assert bank.paid() == []


def test_a_new_prompt_drops_the_pending_call_and_tells_the_model(bank):
    agent = payer(bank)
    agent.run_sync("Pay", session_id="s")
    assert agent.run_sync("Never mind", session_id="s").output == "Over."
    kinds = [message.type for message in agent.model.chat.calls[-1]]
    assert kinds == ["system", "human", "ai", "tool", "human"]
    agent.resume_sync("s", True)
    assert bank.paid() == []


@pytest.mark.parametrize("durability", ["sync", "exit"])
def test_a_new_prompt_keeps_the_result_of_a_call_that_had_finished(bank, tmp_path, durability):
    def agent():
        calls = [call("pay", amount=5), call("add", a=1, b=2)]
        return scripted(calls, "Over.", tools=[bank.pay, add], db=tmp_path / "a.db")

    with agent() as first:
        assert first.run_sync("Pay", session_id="s").interrupted
    with agent() as second:
        config = {"configurable": {"thread_id": "s"}}
        state = second.graph.invoke({"messages": ["Never mind"]}, config, durability=durability)
    assert [m.text for m in state["messages"]] == ["Pay", "", "3", "Never mind", "Over."]
    assert asked(second).count("No result") == 1 and bank.paid() == []


def test_a_policy_or_a_handler_may_leave_out_the_user(bank, way):
    policy = PerUserPermissions({"ada": lambda call: "ask"}, Permissions(deny=["*"]))
    agent = payer(bank, permissions=policy, approval_handler=lambda call: call.tool == "pay")
    way.run(agent, "Pay", user_id="ada")
    assert bank.paid() == [5]


def test_rules_that_could_never_apply_are_refused_at_once(bank):
    with pytest.raises(TypeError, match="approval_handler"):
        payer(bank, approval_handler=lambda: True)
    with pytest.raises(TypeError, match="A policy is"):
        payer(bank, permissions=lambda tool, args, user: "deny")
    with pytest.raises(TypeError, match="policy for 7 would never apply"):
        PerUserPermissions({7: Permissions(deny=["*"])})
    with pytest.raises(TypeError, match="'pay' is destructive"):
        Workflow("w").add_node("pay", bank.pay)


@pytest.mark.parametrize(
    ("lists", "pay", "plain"),
    [
        ({}, "asks", "runs"),
        ({"allow": ["add"]}, "denied", "runs"),
        ({"allow": []}, "denied", "denied"),
        ({"allow": "pay"}, "asks", "denied"),
        ({"deny": ["p*"], "auto_approve": ["*"]}, "denied", "runs"),
        ({"auto_approve": ["pay"], "ask": [add]}, "runs", "asks"),
    ],
)
def test_lists_of_tools_decide(bank, lists, pay, plain):
    def outcome(wanted):
        agent = scripted(wanted, "Over.", tools=[bank.pay, add], permissions=Permissions(**lists))
        if (result := agent.run_sync("Go")).interrupted:
            return "asks"
        return "denied" if "denied" in tool_replies(result)[0] else "runs"

    assert [outcome(call("pay", amount=5)), outcome(call("add", a=1, b=1))] == [pay, plain]
    assert bank.paid() == ([5] if pay == "runs" else [])


@pytest.mark.parametrize(("user", "paid"), [("boss", [5]), ("clerk", []), (None, [])])
def test_each_user_has_their_policy(bank, way, user, paid):
    policies = {"boss": Permissions(auto_approve=["pay"])}
    agent = payer(bank, permissions=PerUserPermissions(policies, Permissions(deny=["pay"])))
    assert not way.run(agent, "Pay", user_id=user).interrupted
    assert bank.paid() == paid


def test_edited_arguments_must_pass_the_policy_too(bank):
    agent = payer(bank, permissions=lambda call, user: "ask" if call.args["amount"] < 9 else "deny")
    agent.run_sync("Pay", session_id="s")
    agent.resume_sync("s", {"args": {"amount": 100}})
    assert bank.paid() == []


def test_a_handler_answers_in_place_of_a_person(bank, way):
    seen = []

    async def handler(call, user_id):
        seen.append((call.tool, call.args, user_id, threading.current_thread()))
        return {"args": {"amount": 1}}

    assert way.run(payer(bank, approval_handler=handler), "Pay", user_id="al").output == "Over."
    assert (seen[0][:3], bank.paid()) == (("pay", {"amount": 5}, "al"), [1])
    assert (seen[0][3] is threading.main_thread()) == way.is_async


@pytest.mark.parametrize("option", ["approval_handler", "permissions"])
@pytest.mark.parametrize("faulty", [lambda c, u: 1 / 0, lambda c, u: None, lambda c: 1])
def test_a_failing_handler_or_policy_denies(bank, option, faulty, caplog):
    result = payer(bank, **{option: faulty}).run_sync("Pay")
    assert bank.paid() == [] and "denied" in tool_replies(result)[0] and "failed" in caplog.text


def test_a_handler_is_asked_once_although_the_tool_pauses():
    consulted = []
    wipe = tool(lambda: interrupt("Sure?"), name="wipe", destructive=True)
    handler = lambda call, user: not consulted.append(call)  # noqa: E731
    agent = scripted(call("wipe"), "Over.", tools=[wipe], approval_handler=handler)
    agent.run_sync("Wipe", session_id="s")
    assert (agent.resume_sync("s", "Yes").output, len(consulted)) == ("Over.", 1)


@pytest.mark.parametrize(
    ("own", "teams", "paid"),
    [
        ({}, {"approval_handler": lambda call, user: True}, [5]),
        ({}, {"permissions": Permissions(allow=["pay"], auto_approve=["pay"])}, [5]),
        (
            {"permissions": Permissions(auto_approve="*")},
            {"permissions": Permissions(deny="*")},
            [],
        ),
        (
            {"permissions": Permissions(deny="*")},
            {"permissions": Permissions(auto_approve="*")},
            [],
        ),
    ],
)
def test_a_teams_rules_cover_its_members_and_the_stricter_wins(bank, way, own, teams, paid):
    lead = model(call("delegate", worker="w", task="Pay"), "Led.")
    team = Team.supervisor({"w": payer(bank, **own)}, model=lead, **teams)
    assert (way.run(team, "Go").output, bank.paid()) == ("Led.", paid)
