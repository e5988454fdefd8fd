"""`@tool(approval=Approval(...))`."""

import pytest

from perdure.agents import Agent, Approval, Team, tool
from perdure.durable import effect_key
from perdure.errors import UnknownInterruptError
from perdure.graph import START, MessagesState, StateGraph
from perdure.testing import FakeClock, ScriptedModel
from perdure.threads import Threads
from perdure.worker import Worker
from tests.agents.scripts import call

ANN = {"session_id": "s", "user_id": "ann"}


def respond(messages):
    """Asks for a refund of any number that it is sent, and else repeats what it was told."""
    said = messages[-1]
    return call("refund", amount=int(said.text)) if said.text.isdigit() else f"Heard: {said.text}"


class Shop:
    def __init__(self, saver, approval=None, **options):
        self.paid = {}

        @tool(approval=approval or Approval(allowed=["boss"]))
        def refund(amount: int) -> str:
            """Pay an amount back."""
            assert effect_key() not in self.paid
            self.paid[effect_key()] = amount
            return f"paid {amount}"

        model = ScriptedModel([respond] * 30)
        self.agent = Agent(model=model, tools=[refund], db=saver, name="shop", **options)
        self.threads = Threads(self.agent.graph.checkpointer)

    def question(self, user_id="boss"):
        [question] = self.threads.questions(user_id=user_id)
        return question

    def work(self):
        Worker(self.agent).run_once()

    def last_words(self):
        return self.agent.messages_sync("s", user_id="ann")[-1].text


@pytest.fixture
def stored(saver):
    if saver._log.tables.database is None:
        pytest.skip("Only a database has a queue.")
    return saver


def test_the_customer_chats_on_and_hears_of_the_outcome(saver, way):
    shop = Shop(saver)
    result = way.run(shop.agent, "40", **ANN)
    assert result.stop_reason == "completed" and "pending" in result.output
    assert way.run(shop.agent, "Any news?", **ANN).output == "Heard: Any news?"
    assert (shop.question().value["args"], shop.paid) == ({"amount": 40}, {})
    assert shop.threads.questions(user_id="ann") == []
    with pytest.raises(PermissionError):
        way.resume(shop.agent, "s", True, user_id="ann")
    assert "40" not in str(way.resume(shop.agent, "s", True, user_id="boss").messages)
    assert [*shop.paid.values()] == [40] and "paid 40" in shop.last_words()
    with pytest.raises((UnknownInterruptError, PermissionError)):
        way.resume(shop.agent, "s", True, user_id="boss")


@pytest.mark.parametrize("approved", [True, False])
def test_an_answer_through_threads_is_carried_out_by_a_worker(stored, approved):
    (shop := Shop(stored)).agent.run_sync("40", **ANN)
    shop.threads.answer(thread_id := shop.question().thread_id, approved, user_id="boss")
    with pytest.raises(UnknownInterruptError):
        shop.threads.answer(thread_id, not approved, user_id="boss")
    shop.work()
    assert [*shop.paid.values()] == [40] * approved and shop.threads.questions() == []
    assert ("paid 40" if approved else "denied") in shop.last_words()


def test_the_same_call_is_asked_for_once_and_another_beside_it(stored):
    shop = Shop(stored)
    for amount in ("40", "40", "7"):
        shop.agent.run_sync(amount, **ANN)
    asked = {one.value["args"]["amount"]: one for one in shop.threads.questions(user_id="boss")}
    assert sorted(asked) == [7, 40] and len(shop.agent.pending_sync("s", user_id="boss")) == 2
    shop.threads.answer("s", {asked[7].id: True}, user_id="boss")
    shop.work()
    assert [*shop.paid.values()] == [7] and shop.question().id == asked[40].id


def test_it_escalates_and_then_expires(stored):
    shop = Shop(stored, Approval(allowed="boss", expires_in=3600, escalate_to="chief"))
    with FakeClock() as clock:
        shop.agent.run_sync("40", **ANN)
        assert shop.threads.questions(user_id="chief") == []
        clock.advance(3601)
        shop.work()
        assert shop.question("chief") and shop.threads.questions(user_id="boss") == []
        clock.advance(3601)
        shop.work()
    assert shop.paid == {} and "Nobody approved it in time" in shop.last_words()


def test_approvers_depend_on_the_call_and_an_edit_cannot_get_round_them(saver):
    def approvers(call, context):
        return f"{context.user_id}'s clerk" if call.args["amount"] < 100 else "boss"

    (shop := Shop(saver, Approval(allowed=approvers))).agent.run_sync("40", **ANN)
    clerk = {"user_id": "ann's clerk"}
    with pytest.raises(ValueError, match="someone else"):
        shop.agent.resume_sync("s", {"approved": True, "args": {"amount": 900}}, **clerk)
    shop.agent.resume_sync("s", {"approved": True, "args": {"amount": 30}}, **clerk)
    assert [*shop.paid.values()] == [30]


@pytest.mark.parametrize(("args", "why"), [({"amount": 900}, "someone else"), ({}, "amount")])
def test_an_approver_learns_why_a_queued_answer_was_refused(stored, args, why):
    def approvers(call, context):
        return {"boss", "ann"} - {context.user_id} if call.args["amount"] < 100 else "chief"

    (shop := Shop(stored, Approval(allowed=approvers))).agent.run_sync("40", **ANN)
    asked = shop.question()
    assert asked.refusal is None and asked.approvers == ("boss",)
    shop.threads.answer(asked.thread_id, {"approved": True, "args": args}, user_id="boss")
    shop.work()
    assert why in shop.question().refusal and shop.paid == {}


def test_a_handler_cannot_approve_in_their_place(saver):
    (shop := Shop(saver, approval_handler=lambda _: True)).agent.run_sync("40", **ANN)
    assert shop.paid == {} and shop.question()


@pytest.mark.parametrize("action", ["cancel", "delete"])
def test_the_approval_goes_with_its_session(stored, action):
    (shop := Shop(stored, Approval(allowed="boss"))).agent.run_sync("40", **ANN)
    getattr(shop.threads, action)("s")
    assert bool(shop.threads.questions()) == (action == "cancel")


def test_a_member_of_a_team_asks_for_the_teams_session(stored):
    shop = Shop(None)
    delegate = call("delegate", worker="shop", task="40")
    team = Team.supervisor([shop.agent], model=ScriptedModel([delegate, *[respond] * 3]), db=stored)
    assert team.run_sync("Refund me.", **ANN).stop_reason == "completed"
    team.resume_sync("s", True, user_id="boss")
    assert [*shop.paid.values()] == [40]
    assert "paid 40" in team.messages_sync("s", user_id="ann")[-1].text


def test_inside_another_graph_the_agent_asks_in_place(stored):
    shop = Shop(None)
    ask = lambda _: {"messages": [shop.agent.run_sync("40").output]}  # noqa: E731
    graph = StateGraph(MessagesState).add_node("ask", ask).add_edge(START, "ask").compile(stored)
    graph.invoke({"messages": []}, {"thread_id": "t"}, user_id="ann")
    threads = Threads(stored)
    assert threads.questions(user_id="ann") == []
    threads.answer("t", True, user_id="boss")
    Worker(graph).run_once()
    assert [*shop.paid.values()] == [40]


@pytest.mark.parametrize(
    "options",
    [{"allowed": []}, {"allowed": [7]}, {"expires_in": 0}, {"escalate_to": "chief"}],
)
def test_bad_settings_are_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        Approval(**{"allowed": "boss", **options})
