import asyncio

import pytest

from perdure.agents import (
    Budget,
    OutputValidationError,
    PlanAndExecute,
    Reflexion,
    SelfRefine,
    Team,
    TreeOfThoughts,
)
from perdure.testing import crash_everywhere, replay
from tests.agents.conftest import Way
from tests.agents.scripts import (
    Bank,
    add,
    asked,
    call,
    calls_made,
    events_of,
    model,
    scripted,
    tool_replies,
)

PAY = call("pay", amount=5)


def step(id, tool, **args):
    return {"id": id, "tool": tool, "args": args}


def to(worker, task="Do it"):
    return call("delegate", worker=worker, task=task)


def outcome(result):
    return result.output, result.stop_reason


def test_react_stops_at_its_bound():
    agent = scripted(*[call("add", a=1, b=1)] * 9, tools=[add], max_turns=3)
    result = agent.run_sync("Loop")
    assert (result.stop_reason, calls_made(agent), len(tool_replies(result))) == ("max_turns", 3, 3)


def test_plan_and_execute_works_through_its_plan_with_tools(way):
    replies = {"steps": ["Add", "Check", "Gloat"]}, call("add", a=2, b=3), "It is 5", "Right", "5"
    agent = scripted(*replies, tools=[add], architecture=PlanAndExecute(max_steps=2))
    result = way.run(agent, "2 + 3?")
    assert outcome(result) == ("5", "max_steps")
    assert "Result: It is 5" in asked(agent, 3) and asked(agent, 3).endswith("alone: Check")
    assert "Result: Right" in asked(agent) and "Gloat" not in asked(agent)
    assert ([m.text for m in result.messages], result.usage.model_calls) == (["2 + 3?", "5"], 5)


def test_rewoo_feeds_results_to_later_calls_without_the_model(way):
    steps = [step("E1", "add", a=1, b=2), step("E2", "add", a="{{E1}}", b="{{E1}}")]
    steps += [step("E3", "add", a="x", b=0), step("E4", "add", a="{{E3}}", b=0)]
    agent = scripted({"steps": steps}, "Six.", tools=[add], architecture="rewoo")
    assert (way.run(agent, "Go").output, calls_made(agent)) == ("Six.", 2)
    assert '"{{E1}}"}): 6' in asked(agent) and "Not run, since E3 failed" in asked(agent)


def test_rewoo_sends_back_a_plan_that_could_never_run():
    circle = {"steps": [step("E1", "add", a="{{E1}}", b=1)]}
    agent = scripted(circle, {"steps": []}, "Nothing.", tools=[add], architecture="rewoo")
    assert agent.run_sync("Go").output == "Nothing." and "no earlier step" in asked(agent, 1)


def test_reflexion_tries_again_with_a_lesson_that_lasts_for_the_session(way):
    first = "4", {"score": 0.1, "feedback": "Off by one"}, "Count twice.", "5", {"score": 0.9}
    agent = scripted(*first, "7", {"score": 1}, "9", {"score": 1}, architecture="reflexion")
    assert outcome(way.run(agent, "2 + 3?", session_id="s")) == ("5", "completed")
    assert "Off by one" in asked(agent, 2) and "Count twice." in asked(agent, 3)
    way.run(agent, "3 + 4?", session_id="s")
    way.run(agent, "4 + 5?", session_id="other")
    assert "Count twice." in asked(agent, 5) and "Count twice." not in asked(agent, 7)


def test_reflexion_gives_its_best_attempt_at_its_bound():
    replies = "Better", {"score": 0.5}, "Lesson", "Worse", {"score": 0.2}
    agent = scripted(*replies, architecture=Reflexion(max_attempts=2))
    assert outcome(agent.run_sync("Go")) == ("Better", "max_attempts")


def test_self_refine_revises_until_it_finds_no_fault(way):
    replies = "One", "No issues of tone, but too short", "Two", "No issues found."
    agent = scripted(*replies, architecture="self-refine")
    assert outcome(way.run(agent, "Write")) == ("Two", "completed")
    assert "One" in asked(agent, 2) and "too short" in asked(agent, 2)
    bounded = scripted("One", "Bad", "Two", architecture=SelfRefine(max_rounds=1))
    assert outcome(way.run(bounded, "Write")) == ("Two", "max_rounds")


def thinker(messages):
    """Calls run side by side, so the reply depends on the prompt and not on its turn."""
    prompt = messages[-1].text
    if "Propose" in prompt:
        return '{"thoughts": ["left", "right", "a third"]}'
    if "Score" in prompt:
        return f'{{"score": {0.4 * ("1. right" in prompt) + 0.6 * ("2. left" in prompt)}}}'
    return " ".join(line for line in prompt.splitlines() if line[:1].isdigit())


@pytest.mark.parametrize(
    ("depth", "expected", "calls"),
    [(5, ("1. right 2. left", "completed"), 7), (1, ("1. right", "max_depth"), 4)],
)
def test_tree_of_thoughts_follows_the_best_line(way, depth, expected, calls):
    tree = TreeOfThoughts(branch_factor=2, beam_width=1, max_depth=depth)
    result = way.run(scripted(*[thinker] * 9, architecture=tree), "Find the way")
    assert (outcome(result), result.usage.model_calls) == (expected, calls)


def test_a_router_gives_the_conversation_to_one_agent(way):
    billing, tech = scripted("Refunded.", description="Money"), scripted("Reboot.")
    choices = model({"route": "sales"}, {"route": "billing"}, {"route": "tech: 2"})
    team = Team.router({"billing": billing, "tech: 2": tech}, model=choices)
    assert way.run(team, "Refund me", session_id="s").output == "Refunded."
    assert "billing: Money" in asked(team, 0) and calls_made(tech) == 0
    assert way.run(team, "It is broken", session_id="s").output == "Reboot."
    assert asked(tech) == "Help.\nRefund me\nRefunded.\nIt is broken"


def test_a_router_that_cannot_choose_falls_back_or_fails():
    def team(**options):
        return Team.router({"a": scripted("A")}, model=model("Hm"), output_retries=0, **options)

    assert team(fallback_route="a").run_sync("Go").output == "A"
    with pytest.raises(OutputValidationError):
        team().run_sync("Go")


def test_a_supervisor_delegates_side_by_side_and_resumes_a_workers_approval(way):
    bank = Bank()
    workers = {"clerk": scripted(PAY, "Paid.", tools=[bank.pay]), "poet": scripted("A poem.")}
    lead = model([to("clerk", "Pay 5"), to("poet"), to("nobody")], "Both done.")
    team = Team.supervisor(workers=workers, model=lead)
    paused = way.run(team, "Pay and rhyme", session_id="s")
    assert [question.value["tool"] for question in paused.pending] == ["pay"]
    assert paused.usage.model_calls == 3
    result = way.resume(team, "s", True)
    paid, poem, refused = tool_replies(result)
    assert (paid, poem, result.output, bank.paid()) == ("Paid.", "A poem.", "Both done.", [5])
    assert "'clerk' or 'poet'" in refused and asked(workers["clerk"], 0) == "Help.\nPay 5"
    assert [*map(calls_made, (team, *workers.values())), result.usage.model_calls] == [2, 2, 1, 5]


def test_a_workers_failure_stops_the_team_which_then_resumes(way):
    worker = scripted(ValueError("the model is down"), "Worked.")
    team = Team.supervisor({"w": worker}, model=model(to("w"), "Done."))
    with pytest.raises(ValueError, match="is down"):
        way.run(team, "Go", session_id="s")
    assert tool_replies(way.resume(team, "s")) == ["Worked."]


def test_one_budget_covers_a_team_of_teams():
    worker = scripted(*[call("add", a=1, b=1)] * 20, "Added.", tools=[add])
    inner = Team.supervisor({"w": worker}, model=model(to("w"), "Inner."))
    team = Team.supervisor({"t": inner}, model=model(to("t"), "Outer."), budget=Budget(tokens=600))
    paused = team.run_sync("Go", session_id="s")
    assert paused.pending[0].value["limit"] == "tokens" and 0 < calls_made(worker) < 10
    assert paused.usage.total_tokens == paused.pending[0].value["used"]
    assert team.resume_sync("s", budget=Budget(tokens=10**6)).output == "Outer."
    assert calls_made(worker) == 21


@pytest.mark.parametrize(
    "given", ['"arguments": {"n": 1}', '"args": {"n": NaN}', '"args": {"n": 1, "n": 2}']
)
def test_rewoo_runs_no_plan_whose_arguments_are_unclear(given):
    paid = []

    def pay(n: float = 0):
        paid.append(n)

    plan = '{"steps": [{"id": "E1", "tool": "pay", %s}]}'
    plans = plan % given, plan % '"args": {"n": 7}'
    scripted(*plans, "Paid.", tools=[pay], architecture="rewoo").run_sync("Go")
    assert paid == [7]


def test_a_members_budget_holds_under_its_teams(way):
    def worker(name, calls):
        script = [*[call("add", a=1, b=1)] * calls, "Added."]
        return scripted(*script, tools=[add], name=name, budget=Budget(steps=8))

    workers = {"a": worker("a", 2), "b": worker("b", 2), "c": worker("c", 9)}
    lead = model(*map(to, workers), "Done.")
    team = Team.supervisor(workers, model=lead, budget=Budget(steps=1000))
    assert way.run(team, "Go", session_id="s").pending[0].value["used"] == 8
    assert [*map(calls_made, workers.values())] == [3, 3, 4]
    assert way.resume(team, "s", budget=Budget(steps=2000)).output == "Done."


def test_a_calls_budget_replaces_an_agents_own_in_its_tool_loop_too():
    options = {"tools": [add], "architecture": "self-refine", "budget": Budget(steps=2)}
    agent = scripted(call("add", a=1, b=1), "Two.", "No issues.", **options)
    assert agent.run_sync("Go", budget=Budget(steps=99)).output == "Two."


def test_an_actor_revises_until_its_critic_approves(way):
    def team(**options):
        critic = scripted({"score": 0.3, "feedback": "Too dull"}, {"score": 0.95})
        return Team.actor_critic(scripted("Draft", "Final"), critic, **options)

    pair = team()
    assert outcome(way.run(pair, "Write")) == ("Final", "completed")
    assert "Too dull" in asked(pair.architecture.actor) and "Final" in asked(
        pair.architecture.critic
    )
    assert outcome(way.run(team(max_rounds=1), "Write")) == ("Draft", "max_rounds")


def test_debaters_read_each_other_and_a_judge_decides(way):
    ann, bob, judge = (
        scripted("Tea", "Still tea"),
        scripted("Coffee", "Mocha"),
        scripted("Tea wins"),
    )
    assert way.run(Team.debate([ann, bob], judge=judge), "Which?").output == "Tea wins"
    assert "Tea" not in asked(bob, 0) and "Tea" in asked(bob, 1) and "Coffee" in asked(ann, 1)
    assert "Still tea" in asked(judge) and "Mocha" in asked(judge)


def test_a_debate_ends_once_all_agree():
    team = Team.debate([scripted("Tea."), scripted("tea")], judge=scripted(), rounds=5)
    assert team.run_sync("Which?").output == "Tea."


def test_a_swarm_hands_off_and_the_last_speaker_keeps_the_session(way):
    front = scripted(
        [call("handoff", target="back", message="VIP"), call("add", a=1, b=1)], tools=[add]
    )
    back = scripted(call("handoff", target="nobody"), "Solved.", "Welcome.")
    team = Team.swarm({"front": front, "back": back}, "front")
    assert way.run(team, "Help me", session_id="s").output == "Solved."
    assert "Help me" in asked(back, 0) and "VIP" in asked(back, 0)
    assert (way.run(team, "Thanks", session_id="s").output, calls_made(front)) == ("Welcome.", 1)


def test_a_swarm_stops_passing_the_request_around():
    a, b = scripted(call("handoff", target="b"), "Mine."), scripted(call("handoff", target="a"))
    events = events_of(Team.swarm({"a": a, "b": b}, max_handoffs=2).stream("Go"))
    assert [e.payload["target"] for e in events if e.kind == "architecture_event"] == ["b", "a"]
    assert outcome(events[-1].payload["result"]) == ("Mine.", "max_handoffs")


def test_agents_build_on_a_blackboard_in_the_coordinators_order(way):
    agents = {"finder": scripted("A clue"), "solver": scripted("A theory")}
    lead = model(
        {"agent": "finder"}, {"agent": "solver", "task": "Explain"}, {"agent": None}, "Case closed"
    )
    team = Team.blackboard(agents, model=lead)
    assert outcome(way.run(team, "Who did it?")) == ("Case closed", "completed")
    assert "A clue" in asked(agents["solver"]) and "Explain" in asked(agents["solver"])
    assert "A clue" in asked(team) and "A theory" in asked(team)


def test_a_blackboard_goes_to_its_decider_at_its_bound():
    offices = {"coordinator": scripted({"agent": "a"}), "decider": scripted("Decided")}
    team = Team.blackboard({"a": scripted("Note")}, max_rounds=1, **offices)
    assert outcome(team.run_sync("Go")) == ("Decided", "max_rounds")


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda a: Team.supervisor({}), "1 or more"),
        (lambda a: Team.supervisor({"w": "agent"}), "must be an Agent"),
        (lambda a: Team.debate([a]), "2 or more"),
        (lambda a: Team.debate([a, a], rounds=0), "rounds must be"),
        (lambda a: Team.swarm([a, a], "third"), "entry_agent is 'third'"),
        (lambda a: Team.swarm([a, Team.debate([a, a])]), "must be a ReAct agent"),
        (lambda a: Team.actor_critic(a, a, approval_threshold=9), "from 0 to 1"),
    ],
)
def test_a_malformed_team_is_refused(make, words):
    with pytest.raises((TypeError, ValueError), match=words):
        make(scripted())


class Twice:
    name = "twice"

    def build(self, flow):
        flow.step("guess", self.guess, to=["guess", "finish"])

    async def guess(self, turn):
        await asyncio.sleep(0.001)
        guesses = turn.notes.setdefault("guesses", [])
        guesses += await turn.gather([self.one])
        return "guess" if len(guesses) < 2 else turn.finish(f"{turn.task}: {guesses}")

    async def one(self, turn):
        await asyncio.sleep(0.001)
        return await turn.ask("Guess.", int)


def test_an_architecture_of_ones_own_needs_only_a_name_and_steps(way):
    assert way.run(scripted("1", "2", architecture=Twice()), "Dice").output == "Dice: [1, 2]"


def scenario(name, bank, pays):
    """Makes the tool calls `pays` on its way, and then answers "End"."""

    def payer(*later, first=(), **options):
        return scripted(*first, *pays, *later, tools=[bank.pay, add], **options)

    match name:
        case "react":
            return payer("End")
        case "plan-and-execute":
            return payer("Paid", "End", first=[{"steps": ["Pay"]}], architecture=name)
        case "rewoo":
            plan = {"steps": [step("E1", "add", a=2, b=3), step("E2", "pay", amount="{{E1}}")]}
            return scripted(plan, "End", tools=[add, bank.pay], architecture=name)
        case "reflexion":
            return payer("Paid", {"score": 0}, "Lesson", "End", {"score": 1}, architecture=name)
        case "self-refine":
            return payer("Paid", "Bad", "End", architecture=SelfRefine(max_rounds=1))
        case "tree-of-thoughts":
            tree = TreeOfThoughts(branch_factor=2, max_depth=1)
            return payer("End", first=[thinker] * 3, architecture=tree)
        case "router":
            return Team.router({"a": payer("End")}, model=model({"route": "a"}))
        case "supervisor":
            return Team.supervisor({"a": payer("Paid")}, model=model(to("a"), "End"))
        case "actor-critic":
            return Team.actor_critic(payer("End"), scripted({"score": 1}))
        case "debate":
            return Team.debate([payer("Paid"), scripted("No")], model=model("End"), rounds=1)
        case "swarm":
            return Team.swarm({"a": scripted(call("handoff", target="b")), "b": payer("End")})
        case "blackboard":
            lead = model({"agent": "a"}, "End")
            return Team.blackboard({"a": payer("Paid")}, model=lead, max_rounds=1)


# A crash test takes the square of a run's length. The rest call tools through the first three.
PAYING = ["react", "rewoo", "supervisor"]
ALL = [*PAYING, "plan-and-execute", "reflexion", "self-refine", "tree-of-thoughts", "router"]
ALL += ["actor-critic", "debate", "swarm", "blackboard"]


@pytest.mark.parametrize("name", ALL)
def test_an_approval_surfaces_at_the_top_and_resumes_there(name):
    bank = Bank()
    agent = scenario(name, bank, [PAY])
    assert agent.architecture.name == name and agent.run_sync("Go", session_id="s").interrupted
    assert (agent.resume_sync("s", True).output, bank.paid(), bank.attempts) == ("End", [5], 1)


@pytest.mark.parametrize("name", ALL)
def test_it_replays_and_notices_other_instructions(name, monkeypatch):
    way = Way(is_async=ALL.index(name) % 2 == 1)
    agent, today = scenario(name, Bank(), [PAY]), scenario(name, bank := Bank(), [PAY])
    way.run(agent, "Go", session_id="s")
    replay(today, agent.graph.checkpointer).check()
    way.resume(agent, "s", True)
    (result := replay(today, agent.graph.checkpointer)).check()
    assert (result.values["output"], bank.attempts, calls_made(today)) == ("End", 0, 0)
    monkeypatch.setitem(scripted.__kwdefaults__, "instructions", "Hinder.")
    changed = scenario(name, bank, [PAY])
    assert "Hinder." in replay(changed, agent.graph.checkpointer).divergence.diff


@pytest.mark.parametrize("name", ALL)
@pytest.mark.slow("supervisor", "reflexion", "self-refine", "debate")
def test_it_survives_a_crash_at_every_write(name):
    bank = Bank()
    agent = scenario(name, bank, [PAY] if name in PAYING else [])

    def afresh():
        """New scripts and an empty bank. Compiling again would take as long as the trial."""
        bank.by_key.clear()
        for one in (agent, *getattr(agent.architecture, "members", {}).values()):
            one.model.given = model(*one.model.given.replies)
        return agent

    assert crash_everywhere(afresh, {"prompt": "Go"}, [True], observe=bank.paid) > 10
    assert bank.paid() == ([5] if name in PAYING else [])


def test_calls_that_could_swap_their_records_are_refused(way):
    class Hasty:
        name = "hasty"

        def build(self, flow):
            flow.step("both", self.both)

        async def both(self, turn):
            calls = (turn.use_tools([{**call("nap"), "id": id}]) for id in "ab")
            _, second = await asyncio.gather(*calls, return_exceptions=True)
            raise second

    async def nap():
        await asyncio.sleep(0.01)

    with pytest.raises(RuntimeError, match=r"turn\.gather"):
        way.run(scripted(architecture=Hasty(), tools=[nap]), "Go")
