import asyncio
import json
import operator
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from threading import Event
from typing import Annotated, TypedDict

import pytest
from langchain_core.messages import AIMessage

from perdure.agents import Workflow
from perdure.agents.memory import Fact, Memory, memory_tools
from perdure.checkpoint.memory import InMemorySaver
from perdure.errors import StorageError, ThreadBusyError
from perdure.graph import START, MessagesState, StateGraph
from perdure.prebuilt import ToolNode, ToolRuntime
from perdure.store.memory import InMemoryStore
from perdure.testing import FakeClock, crash_everywhere
from perdure.types import Command, interrupt
from tests.agents.scripts import call, scripted


class State(TypedDict, total=False):
    said: Annotated[list, operator.add]


def graph_of(node, schema=State, **options):
    return StateGraph(schema).add_node("n", node).add_edge(START, "n").compile(**options)


def thread(name):
    return {"configurable": {"thread_id": name}}


def year(number):
    return datetime(number, 1, 1, tzinfo=UTC)


def objects(facts):
    return [fact.object for fact in facts]


def spans(facts):
    return [(f.object, f.valid_from.year, f.valid_until and f.valid_until.year) for f in facts]


@pytest.fixture
def alice():
    return Memory().for_user("alice")


def test_recall_answers_what_was_true_and_what_was_believed(saver):
    alice = Memory(saver).for_user("alice")
    with FakeClock(year(2021)) as clock:
        alice.remember("alice", "lives_in", "Paris", valid_from=year(2020))
        clock.advance(year(2025) - year(2021))
        alice.remember(Fact("Alice", "Lives in", "Berlin", valid_from=year(2023)))
        assert objects(alice.recall_facts("lives")) == ["Berlin"]
        assert objects(alice.recall_facts("lives", valid_at=year(2022))) == ["Paris"]
        assert objects(alice.recall_facts("lives", valid_at=year(2023))) == ["Berlin"]
        assert alice.recall_facts("lives", valid_at=year(2019)) == []
        believed = alice.recall_facts("lives", valid_at=year(2024), known_at=year(2024))
        assert spans(believed) == [("Paris", 2020, None)]
        assert alice.recall_facts("lives", known_at=year(2024)) == believed
        assert alice.recall_facts("lives", valid_at=year(2020), known_at=year(2020)) == []
    assert spans(alice.history()) == [("Paris", 2020, 2023), ("Berlin", 2023, None)]


def test_a_fact_learnt_late_takes_its_place_in_the_past(alice):
    alice.remember("alice", "lives_in", "Berlin", valid_from=year(2023))
    alice.remember("alice", "lives_in", "Paris", valid_from=year(2020))
    alice.remember("alice", "lives_in", "Paris", valid_from=year(2024))
    alice.remember("alice", "works_at", "Acme", valid_from=year(2021))
    found = spans(alice.history("alice", "lives_in"))
    assert found == [("Paris", 2020, 2023), ("Berlin", 2023, 2024), ("Paris", 2024, None)]


def test_a_correction_hides_the_mistake_but_keeps_its_record(alice):
    with FakeClock(year(2024)) as clock:
        alice.remember("alice", "born_in", "Lyon", valid_from=year(1990))
        clock.advance(days=1)
        alice.remember("alice", "born_in", "Lille", valid_from=year(1990))
    assert objects(alice.history()) == ["Lille"]
    assert objects(alice.history(known_at=year(2024))) == ["Lyon"]
    assert [entry["object"] for entry in alice.export().entries] == ["Lyon", "Lille"]


def test_the_later_of_two_facts_wins_while_the_clock_stands_still(alice):
    with FakeClock():
        for number in range(20):
            alice.remember("alice", "count", number)
            assert objects(alice.recall_facts()) == [number]


def test_facts_that_do_not_replace_hold_together_and_repeats_are_one(alice):
    for drink in ("tea", "coffee", "Tea"):
        alice.remember("alice", "likes", drink, replace=False, sources=[drink])
    found = alice.recall_facts("likes")
    assert [(f.object, f.sources) for f in found] == [
        ("coffee", ("coffee",)),
        ("tea", ("tea", "Tea")),
    ]


def test_a_retraction_ends_a_fact_or_says_that_it_never_held(alice):
    paris = alice.remember("alice", "lives_in", "Paris", valid_from=year(2020))
    rome = alice.remember("alice", "lives_in", "Rome", valid_from=year(2022))
    alice.remember("alice", "lives_in", "Rome", valid_from=year(2023))
    before = datetime.now(UTC)
    alice.retract(rome)
    assert spans(alice.history()) == [("Paris", 2020, None)]
    alice.retract(paris.id, valid_until=year(2021))
    assert spans(alice.history()) == [("Paris", 2020, 2021)]
    assert objects(alice.recall_facts(known_at=before)) == ["Rome"]


@pytest.mark.parametrize("value", ["a\0b", "\ud800", 7, 2**70, 0.5, True, False, 0])
def test_an_object_comes_back_with_its_type(saver, value):
    alice = Memory(saver).for_user("alice")
    stored = alice.remember("alice", "has", value)
    (found,) = alice.recall_facts()
    assert found == stored and found.object == value and type(found.object) is type(value)


@pytest.mark.parametrize(
    ("query", "best"),
    [
        ("Where does she live?", "Paris"),
        ("ALLERGY", "peanuts"),
        ("what is alice's peanut problem", "peanuts"),
        ("寿司", "東京の寿司が好き"),
        ("हिन्दी", "हिन्दी"),
    ],
)
def test_keyword_recall_puts_the_best_match_first(alice, query, best):
    alice.remember("alice", "allergies", "peanuts")
    alice.remember("alice", "lives_in", "Paris")
    alice.remember("alice", "note", "東京の寿司が好き")
    alice.remember("alice", "speaks", "हिन्दी")
    alice.remember("alice", "works_at", "Acme")
    assert alice.recall_facts(query)[0].object == best
    assert alice.recall_facts("what is in the submarine") == []


@pytest.mark.parametrize(
    ("query", "stored"),
    [
        ("서울", "서울에 살고 있다"),
        ("서울은", "서울에서는 바쁘다"),
        ("집", "집으로 간다"),
        ("고양이", "고양이들을 키운다"),
        ("Python", "Python을 쓴다"),
        ("Zurich", "Zürich"),
        ("Zürich", "Zurich"),
        ("cafes", "café"),
        ("Lodz", "Łódź"),
        ("Istanbul", "İstanbul"),
        ("Αθηνα", "Αθήνα"),
    ],
)
def test_keyword_recall_sees_through_particles_and_accents(alice, query, stored):
    for n, text in enumerate([stored, "부산에 친구가 있다", "Genève"]):
        alice.remember("alice", f"note{n}", text)
    assert [fact.object for fact in alice.recall_facts(query)] == [stored]


def test_keyword_recall_prefers_the_exact_accents(alice):
    for n, word in enumerate(["mà", "má", "ma"]):
        alice.remember("alice", f"note{n}", word)
    assert alice.recall_facts("má")[0].object == "má"


def embed(texts):
    topics = (("eat", "pasta"), ("home", "Paris"))
    return [[float(any(word in text for word in words)) for words in topics] for text in texts]


def test_an_embedder_recalls_by_meaning_and_embeds_a_fact_once(saver):
    seen = []
    memory = Memory(saver, embedder=lambda texts: seen.extend(texts) or embed(texts))
    alice = memory.for_user("alice")
    alice.remember("alice", "likes", "pasta")
    alice.remember("alice", "lives_in", "Paris")
    assert objects(alice.recall_facts("eat")) == ["pasta", "Paris"]
    assert seen == ["alice likes pasta", "alice lives in Paris", "eat"]
    ask = graph_of(
        lambda _, runtime: {"said": objects(runtime.memory.recall_facts("home", limit=1))},
        store=memory.store,
    )
    assert ask.invoke({}, user_id="alice") == {"said": ["Paris"]}


def test_facts_from_before_the_embedder_are_recalled_by_meaning_too(alice):
    alice.remember("alice", "likes", "pasta")
    alice.remember("alice", "lives_in", "Paris")
    found = Memory(alice.store, embedder=embed).recall_facts("eat", user_id="alice")
    assert objects(found) == ["pasta", "Paris"]


def test_no_slip_reaches_another_users_facts():
    memory = Memory()
    alice, bob = memory.for_user("alice"), memory.for_user("bob")
    fact = alice.remember("alice", "pin", "1234")
    for method in (memory.recall_facts, memory.history, memory.export, memory.forget):
        for nobody in ({}, {"user_id": None}, {"user_id": ""}, {"user_id": 7}):
            with pytest.raises(ValueError, match="whose memory"):
                method(**nobody)
        with pytest.raises(TypeError, match="userid"):
            method(userid="alice")
    with pytest.raises(TypeError, match="userid"):
        bob.remember("a", "b", "c", userid="alice")
    for cross in (
        lambda: bob.recall_facts(user_id="alice"),
        lambda: bob.for_user("alice"),
        lambda: bob.remember(fact),
    ):
        with pytest.raises(PermissionError):
            cross()
    with pytest.raises(LookupError):
        bob.retract(fact)
    assert alice.recall_facts() == [fact] and bob.recall_facts() == []


@pytest.mark.parametrize(
    ("args", "fields", "problem"),
    [
        (("alice likes tea",), {}, "predicate must be text"),
        (("a", " ", "c"), {}, "predicate must have"),
        (("a", "b", {"c": 1}), {}, "object must be"),
        (("a", "b", float("nan")), {}, "finite"),
        (("a", "b", "c"), {"valid_from": "last week"}, "valid_from='last week'"),
        (("a", "b", "c"), {"valid_until": date(2001, 1, 1)}, "must come after"),
        (("a", "b", "c"), {"confidence": 80}, "from 0 to 1"),
    ],
)
def test_a_bad_fact_is_refused_and_stores_nothing(alice, args, fields, problem):
    with pytest.raises((TypeError, ValueError), match=problem):
        alice.remember(*args, **fields)
    assert alice.export().entries == []


def test_facts_outlive_the_stores_default_ttl():
    memory = Memory(InMemoryStore(ttl={"default_ttl": 0}))
    memory.remember("a", "b", "c", user_id="alice")
    assert objects(memory.recall_facts(user_id="alice")) == ["c"]


def test_runtime_memory_says_what_it_lacks():
    def node(_, runtime):
        runtime.memory.remember("a", "b", "c")

    with pytest.raises(RuntimeError, match="needs a store"):
        graph_of(node).invoke({}, user_id="alice")
    with pytest.raises(RuntimeError, match="needs a user"):
        graph_of(node, store=InMemoryStore()).invoke({}, userid="alice")


@pytest.mark.parametrize("durability", ["sync", "async"])
def test_a_node_that_runs_again_after_a_crash_records_nothing_twice(durability):
    def make():
        memory = Memory()

        async def node(_, runtime):
            for city in ("Paris", "Berlin", "Paris"):
                await runtime.memory.aremember("alice", "lives_in", city)
            await runtime.memory.aretract(await runtime.memory.aremember("alice", "likes", "tea"))
            interrupt("Go on?")

        def observe():
            entries = memory.export(user_id="alice").entries
            assert [e["object"] for e in entries] == ["Paris", "Berlin", "Paris", "tea", "tea"]
            return objects(memory.recall_facts(user_id="alice"))

        return graph_of(node, store=memory.store), observe

    assert crash_everywhere(make, {}, [True], user_id="alice", durability=durability) > 3


def test_each_turn_records_its_own_statement():
    memory = Memory()

    def node(state, runtime):
        runtime.memory.remember("alice", "lives_in", state["said"][-1])

    for graph in (graph_of(node), graph_of(node, checkpointer=InMemorySaver())):
        graph.store = memory.store
        for city in ("Paris", "Berlin", "Paris"):
            graph.invoke({"said": [city]}, thread("t"), user_id="alice")
        assert objects(memory.history(user_id="alice")) == ["Paris", "Berlin", "Paris"]
        memory.forget(user_id="alice")


def test_concurrent_writers_lose_nothing(saver):
    alice = Memory(saver).for_user("alice")

    async def write(first):
        await asyncio.gather(*(alice.aremember("a", "count", first + n) for n in range(10)))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda first: asyncio.run(write(first)), range(0, 40, 10)))
    assert sorted(entry["object"] for entry in alice.export().entries) == list(range(40))
    assert len(alice.recall_facts()) == 1


def test_processes_share_a_file_and_load_no_langchain(tmp_path):
    script = """if True:
        import sys
        from typing import TypedDict
        from perdure.graph import START, StateGraph
        from perdure.store.sqlite import SqliteStore
        assert "perdure._memory" not in sys.modules
        def node(state, runtime):
            for n in range(20):
                runtime.memory.remember("a", "saw", f"{sys.argv[2]}{n}", replace=False)
        builder = StateGraph(TypedDict("S", {"x": int})).add_node(node).add_edge(START, "node")
        builder.compile(store=SqliteStore(sys.argv[1])).invoke({}, user_id="alice")
        assert "langchain_core" not in sys.modules
    """
    path = tmp_path / "m.db"
    writers = [subprocess.Popen([sys.executable, "-c", script, path, name]) for name in "xy"]
    assert [writer.wait() for writer in writers] == [0, 0]
    with Memory(path) as memory:
        assert len(memory.recall_facts(user_id="alice", limit=None)) == 40


def test_export_and_forget_cover_one_users_facts_and_sessions(saver):
    memory = Memory(saver)
    graph = graph_of(lambda _: interrupt("?") and None, checkpointer=saver)
    said = [Decimal("1.5"), {(1, 2): timedelta(1)}, b"x", AIMessage("hi")]
    for user in ("alice", "bob"):
        memory.remember(user, "likes", "tea", user_id=user)
        graph.invoke({"said": said}, thread(f"{user}-1"), user_id=user)
        graph.invoke({"said": [user]}, thread(f"{user}-2"), user_id=user)
    graph.invoke(Command(resume=1), thread("alice-2"), user_id="alice")
    exported = json.loads(json.dumps(memory.export(user_id="alice").to_dict()))
    assert "bob" not in str(exported) and exported["facts"][0]["object"] == "tea"
    first, second = exported["sessions"]
    assert (first["session_id"], first["status"], second["status"]) == ("alice-1", "paused", "done")
    assert first["values"]["said"][0] == "1.5" and first["values"]["said"][3]["content"] == "hi"

    assert memory.forget(user_id="alice") == (1, 2)
    assert list(graph.get_state_history(thread("alice-1"))) == []
    left = memory.export(user_id="alice")
    assert left.facts == left.entries == left.sessions == []
    kept = memory.export(user_id="bob")
    assert (len(kept.facts), len(kept.sessions)) == (1, 2)


def test_forget_names_a_running_session_and_deletes_the_rest():
    saver, running, go = InMemorySaver(), Event(), Event()
    alice = Memory(saver).for_user("alice")
    alice.remember("a", "b", "c")
    graph = graph_of(lambda _: running.set() or (go.wait() and None), checkpointer=saver)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(graph.invoke, {}, thread("live"), user_id="alice")
        running.wait()
        try:
            with pytest.raises(ThreadBusyError, match="live"):
                alice.forget()
        finally:
            go.set()
    assert alice.forget() == (0, 1)


def test_a_node_can_forget_all_but_its_own_session():
    def node(state, runtime):
        return {"said": [runtime.memory.forget().sessions]} if state["said"] else None

    graph = graph_of(node, checkpointer=InMemorySaver(), store=InMemoryStore())
    graph.invoke({"said": []}, thread("old"), user_id="alice")
    assert graph.invoke({"said": ["bye"]}, thread("new"), user_id="alice")["said"] == ["bye", 1]


def test_tools_work_on_the_memory_of_the_runs_user():
    def count(runtime: ToolRuntime) -> int:
        """Count the facts."""
        return len(runtime.memory.recall_facts())

    graph = graph_of(ToolNode([*memory_tools(), count]), MessagesState, store=InMemoryStore())

    def call(user, name, **args):
        asked = AIMessage("", tool_calls=[{"name": name, "args": args, "id": "1"}])
        return graph.invoke({"messages": [asked]}, user_id=user)["messages"][-1]

    call("alice", "remember", subject="user", predicate="likes", object="tea", user_id="bob")
    assert json.loads(call("alice", "recall", query="tea").content)[0]["object"] == "tea"
    assert "No stored fact" in call("bob", "recall", query="tea", user_id="alice").content
    assert [call(user, "count").content for user in ("alice", "bob")] == ["1", "0"]
    refused = call("alice", "recall", valid_at="yesterday")
    assert refused.status == "error" and "valid_at='yesterday'" in refused.content


def test_a_workflows_memory_is_the_one_that_its_nodes_write_to():
    flow = Workflow("notes", memory=True, store=InMemoryStore())
    flow.add_node("note", lambda city, runtime: runtime.memory.remember("a", "in", city).id)
    flow.add_edge(START, "note").run_sync("Oslo", user_id="alice")
    assert objects(flow.memory.recall_facts(user_id="alice")) == ["Oslo"]


@pytest.mark.parametrize("make", [Workflow, scripted])
def test_a_memory_and_a_store_that_would_hold_different_facts_are_refused(make):
    with pytest.raises(ValueError, match="memory=True"):
        make(memory=Memory(), store=InMemoryStore())
    with pytest.raises(TypeError, match="SqliteStore"):
        make(store="app.db")


def test_an_agents_facts_go_to_the_store_that_a_server_gives_it():
    noting = call("remember", subject="user", predicate="likes", object="tea")
    store = InMemoryStore()
    served = scripted(noting, "Noted.", memory=True).graph.copy({"store": store})
    served.invoke({"prompt": "I like tea."}, thread("t"), user_id="alice")
    assert objects(Memory(store).recall_facts(user_id="alice")) == ["tea"]


def test_closing_an_agent_closes_a_memory_that_it_opened(tmp_path):
    with scripted(memory=tmp_path / "m.db") as agent:
        agent.memory.remember("a", "b", "c", user_id="alice")
    with pytest.raises(StorageError, match="closed"):
        agent.memory.recall_facts(user_id="alice")
