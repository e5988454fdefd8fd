import json

import pytest

from perdure.agents import Agent, Workflow
from perdure.checkpoint import connect
from perdure.evals import CaseError, case_from_thread, evaluate, read_cases
from perdure.func import entrypoint
from perdure.graph import END, START, MessagesState, StateGraph
from perdure.testing import ScriptedModel
from perdure.threads import UnknownThreadError
from perdure.types import Command, interrupt
from tests.evals.samples import graph_of, ran

CASES = [
    {"inputs": {"q": "Zoë, 007\nand\u2028on"}, "outputs": {"a": "007"}, "answers": [True]},
    {"inputs": {"q": "{name}"}},
]
LINES = "".join(json.dumps(case, ensure_ascii=False) + "\n" for case in CASES)
TABLE = 'inputs.q,outputs.a,answers\n"Zoë, 007\nand\u2028on",007,[true]\n{name},,\n'


@pytest.fixture
def read(tmp_path):
    def read(name, content):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_cases(tmp_path / name)

    return read


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("c.jsonl", LINES),
        ("c.JSONL", "\ufeff\r\n" + LINES.replace("\n", "\r\n \r\n").rstrip()),
        ("c.json", json.dumps(CASES, indent=2)),
        ("c.csv", TABLE),
        ("c.csv", "\ufeff\r\n" + TABLE.replace("\n", "\r\n") + ",,\r\n"),
        ("c.csv", 'Input_q; Output_a;Answers;\n"Zoë, 007\nand\u2028on"; 007;[true];\n{name};;;'),
        ("c.tsv", 'inputs.q\toutputs.a\tanswers\n"Zoë, 007\nand\u2028on"\t007\t[true]\n{name}\t\t'),
    ],
)
def test_files_as_people_save_them(read, name, content):
    assert read(name, content) == CASES


def test_a_cell_is_text_unless_it_is_marked_or_a_whole_object(read):
    table = 'id,inputs,outputs.n:JSON,outputs.t\n1,[a] b,2,2\n2,"{""q"": 1}",,x\n'
    assert read("c.csv", table) == [
        {"id": "1", "inputs": "[a] b", "outputs": {"n": 2, "t": "2"}},
        {"id": "2", "inputs": {"q": 1}, "outputs": {"t": "x"}},
    ]


@pytest.mark.parametrize("rows", ["total,Summe\nTotal of my order?,49", "sum,3\nsum,5"])
def test_a_case_may_speak_of_totals(read, rows):
    assert len(read("c.csv", f"inputs,outputs\n{rows}")) == 2


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("c.xlsx", "", "ends in .jsonl"),
        ("c.csv", "", "has no cases"),
        ("c.csv", "inputs\nx\nZoë\n".encode("cp1252"), "line 3: this is not UTF-8"),
        ("c.csv", TABLE.encode("utf-16"), "line 1: this is not UTF-8"),
        ("c.csv", "My cases\n" + TABLE, "line 1: the first row must be the header"),
        ("c.csv", "inputs,expected\na,b", "line 1: unknown column 'expected'. Did you mean"),
        ("c.csv", "inputs,input_q\na,b", "line 1: the columns 'inputs' and 'input_q'"),
        ("c.csv", TABLE + "a,b,,d\n", "line 5: the header has 3 columns, and this row has 4"),
        ("c.csv", TABLE + "a\n", "line 5: the header has 3 columns, and this row has 1"),
        ("c.csv", "inputs,,outputs\na,b,c\n", "line 2: column 2 has a value, and no name"),
        ("c.csv", TABLE + '"a,b,\nc,d,\n', "line 5: unexpected end of data"),
        ("c.csv", TABLE + ",b,\n", "line 5: the row's inputs are empty"),
        ("c.csv", TABLE + "a,b,yes\n", "line 5: the cell under 'answers' is not valid JSON"),
        ("c.csv", TABLE * 2, "line 5: this repeats the header"),
        ("c.csv", TABLE + "Total,7,\n,,\n", "line 5: the row that begins with 'Total' looks"),
        ("c.csv", "id;inputs\n1;4\nGRAND TOTAL:;4", "line 3: .* a spreadsheet's total"),
        ("c.csv", "inputs,outputs\na,b\nTotal (1 case),1 right", "line 3: .* total"),
        ("c.csv", TABLE + "Subtotal,$1.50,\na,b,\n", "line 5: .* total"),
        ("c.csv", TABLE + "Average\nExported today,,\n", "line 5: .* total"),
        ("c.jsonl", LINES + '\n{"inputs": 1,}', "line 4 is not valid JSON.* at column 1[34]"),
        ("c.jsonl", LINES + '{"inputs": 1, "inputs": 2}', "line 3 .* appears twice"),
        ("c.jsonl", LINES + '{"inputs": 1, "ouputs": 2}', "line 3: .* Did you mean 'outputs'"),
        ("c.jsonl", json.dumps(CASES), "line 1: a case is an object"),
        ("c.json", json.dumps(CASES[0]), "must hold a list"),
    ],
)
def test_a_fault_is_named_with_its_line(read, name, content, said):
    with pytest.raises(CaseError, match=said):
        read(name, content)


def at(thread_id):
    return {"configurable": {"thread_id": thread_id}}


def test_a_turn_of_a_session_becomes_a_case_that_repeats_it(tmp_path):
    count = lambda messages: f"{len(messages)} messages"  # noqa: E731
    with Agent("Count.", model=ScriptedModel([count] * 3), db=tmp_path / "a.db") as agent:
        agent.run_sync("Hello", session_id="s", user_id="ann")
        agent.run_sync("Again", session_id="s", user_id="ann")
        case = json.loads(json.dumps(case_from_thread(tmp_path / "a.db", "s")))
        (trial,) = evaluate(agent, [case], [ran], name="a").results
    said = [("user", "Hello"), ("assistant", "2 messages"), ("user", "Again")]
    chat = [{"role": role, "content": text} for role, text in said]
    assert (case["inputs"], case["user_id"]) == ({"messages": chat}, "ann")
    assert trial.outputs["output"] == case["outputs"]["output"] == "4 messages"
    assert case_from_thread(tmp_path / "a.db", "s", turn=0)["inputs"] == {"messages": chat[:1]}
    with pytest.raises(CaseError, match="no turn 2: it has 2"):
        case_from_thread(tmp_path / "a.db", "s", turn=2)
    with pytest.raises(UnknownThreadError):
        case_from_thread(tmp_path / "a.db", "other")


def test_a_case_has_the_answers_and_the_context_of_the_current_branch(saver):
    def ask(state, runtime):
        return {"out": [interrupt("one?"), interrupt("two?"), runtime.context]}

    graph = graph_of(ask, checkpointer=saver)
    graph.invoke({"n": 1}, at("t"), context={"shop": "eu"})
    asking = graph.get_state(at("t")).config
    assert "outputs" not in case_from_thread(saver, "t")
    for input in (Command(resume="old"), Command(resume="older")):
        graph.invoke(input, at("t"))
    graph.invoke(None, asking)
    for input in (Command(resume="a"), Command(resume="b")):
        graph.invoke(input, at("t"))
    case = case_from_thread(saver, "t")
    assert case["answers"] == ["a", "b"]
    (trial,) = evaluate(graph, [case], [ran], name="a").results
    assert trial.outputs == case["outputs"] == {"n": 1, "out": ["a", "b", {"shop": "eu"}]}


def test_threads_of_other_kinds_become_cases(tmp_path):
    class Chat(MessagesState):
        city: str

    def reply(state):
        return {"messages": [("ai", f"{len(state['messages'])} in {state['city']}")]}

    with connect(tmp_path / "a.db") as saver:
        chat = StateGraph(Chat).add_node(reply).add_edge(START, "reply").compile(saver)
        chat.invoke({"messages": "Hi", "city": "Oslo"}, at("chat"))
        chat.invoke({"messages": [("user", "And?")]}, at("chat"))
        functional = entrypoint(saver)(lambda n: n * 2)
        functional.invoke(2, at("functional"))
        flow = Workflow(db=saver).add_node("w", str.upper).add_edge(START, "w").add_edge("w", END)
        flow.run_sync("a", session_id="flow")

        def repeated(target, thread_id):
            case = case_from_thread(saver, thread_id)
            return evaluate(target, [case], [ran], name="a").results[0].outputs, case["outputs"]

        assert repeated(chat, "chat")[0]["messages"][-1].text == "3 in Oslo"
        assert repeated(functional, "functional") == (4, 4)
        assert [one["output"] for one in repeated(flow, "flow")] == ["A", "A"]
