"""The pure decisions of `_core`, as tables."""

import pytest

from perdure._core import access, outcome, resume, status
from perdure._model.control import Interrupt
from perdure._model.errors import UnknownInterruptError
from perdure._model.records import (
    NEVER,
    Answer,
    Checkpoint,
    Failure,
    Frontier,
    Question,
    Saved,
    TaskKey,
    TaskRecord,
)

A, B = "a" * 32, "b" * 32
FAILURE = Failure("KeyError()", "", "KeyError")


def question(id, **terms):
    return Question(Interrupt("?", id), f"/{id}#0", **terms)


def asking(*questions, answered=(), **more):
    receipts = [Answer(id, "?", "yes", None, 0.0, "resume") for id in answered]
    answers = dict.fromkeys(answered, "yes")
    return TaskRecord("node", questions=questions, answers=answers, receipts=receipts, **more)


@pytest.mark.parametrize(
    ("user", "owner", "allowed", "theirs", "may_answer"),
    [
        (None, "ann", None, True, True),
        (None, "ann", ["boss"], True, False),
        ("ann", "ann", None, True, True),
        ("ann", "ann", ["boss"], True, False),
        ("boss", "ann", ["boss"], False, True),
        ("bob", "ann", None, False, False),
        ("bob", None, None, False, False),
    ],
)
def test_access(user, owner, allowed, theirs, may_answer):
    assert access.is_theirs(user, owner) == theirs
    assert access.may_answer(question(A, allowed=allowed), user, not theirs) == may_answer


@pytest.mark.parametrize(
    ("stored", "in_queue", "failed_to_start", "wakes", "shown"),
    [
        ("new", None, False, False, "new"),
        ("new", "later", False, False, "queued"),
        ("new", None, True, False, "error"),
        ("done", "due", True, False, "queued"),
        ("done", "held", False, False, "running"),
        ("running", "due", False, False, "running"),
        ("crashed", "due", False, False, "crashed"),
        ("paused", "due", False, False, "queued"),
        ("paused", "later", False, True, "paused"),
        ("stopped", None, False, False, "paused"),
        ("error", "later", False, False, "error"),
        ("error", None, False, True, "queued"),
    ],
)
def test_status(stored, in_queue, failed_to_start, wakes, shown):
    assert status.status_of(stored, in_queue, failed_to_start, wakes) == shown


@pytest.mark.parametrize(
    ("source", "begun", "answering", "rewound", "starts", "forks"),
    [
        ("loop", True, False, False, None, False),
        ("loop", True, True, False, {}, False),
        ("loop", True, True, True, {}, True),
        ("loop", False, False, False, {}, True),
        ("update", False, False, False, {}, False),
        ("update", True, False, False, {}, True),
        ("fork", False, False, False, {"/inner": ("ns", "id")}, True),
    ],
)
def test_forking(source, begun, answering, rewound, starts, forks):
    checkpoint = Checkpoint("id", "", None, 0, source, {}, Frontier())
    saved = Saved(checkpoint, {"node": TaskRecord("node")} if begun else {})
    assert resume.forks(saved, answering, rewound, starts) == forks


ONE, BOTH = asking(question(A)), asking(question(A), question(B))
REFUSED = UnknownInterruptError


@pytest.mark.parametrize(
    ("record", "given", "stored", "taken", "follows_input", "bound"),
    [
        (ONE, "yes", "paused", [], False, [A]),
        (ONE, "yes", "paused", [], True, [A]),
        (ONE, {A: "yes"}, "running", [], False, [A]),
        (ONE, "yes", "paused", [A], False, REFUSED),
        (ONE, {A: "yes"}, "paused", [A], False, REFUSED),
        (ONE, {B: "yes"}, "paused", [], False, REFUSED),
        (BOTH, "yes", "paused", [], False, REFUSED),
        (BOTH, {B: "yes"}, "paused", [A], False, [B]),
        (asking(question(A), answered=[A]), "yes", "running", [], False, REFUSED),
        (asking(question(A), answered=[A]), "yes", "error", [], False, REFUSED),
        (asking(question(A), answered=[A], error=FAILURE), "no", "error", [], False, [A]),
        (asking(question(A, until=5.0)), "yes", "paused", [], False, REFUSED),
        (asking(question(A, allowed=["boss"])), "yes", "paused", [], False, PermissionError),
        (asking(question(A, kind="sleep", until=50.0)), "yes", "paused", [], False, REFUSED),
        (None, "yes", "paused", [], False, []),
        (None, "yes", "paused", ["checkpoint"], False, REFUSED),
        (None, "yes", "done", [], False, REFUSED),
        (None, "yes", "running", [], True, None),
    ],
)
def test_binding_an_answer(record, given, stored, taken, follows_input, bound):
    arguments = ([("node", record)], given, resume.Sender("t", None, False, 10.0), stored, taken)
    if isinstance(bound, type):
        with pytest.raises(bound):
            resume.bind(*arguments, follows_input)
    else:
        assert resume.bind(*arguments, follows_input) == bound


@pytest.mark.parametrize(
    ("stored", "kind", "attempt", "goes_on"),
    [
        ("crashed", None, 2, True),
        ("stopped", None, 2, True),
        ("paused", None, 2, False),
        ("done", None, 2, False),
        ("error", "StorageError", 20, True),
        ("error", "StorageError", 21, False),
        ("error", "KeyError", 2, False),
    ],
)
def test_a_queued_run_after_its_worker_is_lost(stored, kind, attempt, goes_on):
    failure = kind and Failure("StorageError(a lookalike)", "", kind)
    assert resume.goes_on_after(stored, failure, attempt) == goes_on


@pytest.mark.parametrize(
    ("refused", "failure", "pending", "answers"),
    [(set(), FAILURE, [A], {A: "yes"}), ({A}, None, [A], {})],
    ids=["the node failed", "the answer did not fit"],
)
def test_a_failure_opens_the_last_question_again(refused, failure, pending, answers):
    open = outcome.OpenQuestions(None, reopened={A: question(A, until=5.0)}, refused=refused)
    record = outcome.failed(asking(question(A), answered=[A]), failure, open, is_root=True)
    assert ([q.interrupt.id for q in record.pending()], record.answers) == (pending, answers)
    assert (record.error, record.questions[0].until) == (failure, 5.0 if refused else None)


def test_a_pause_for_a_budget_keeps_the_earlier_deadlines():
    spent = question(B, kind="budget")
    open = outcome.OpenQuestions(None, asked={B: spent})
    record = outcome.paused(asking(question(A, until=5.0)), [spent.interrupt], open, is_root=True)
    assert [(q.interrupt.id, q.until) for q in record.questions] == [(B, None), (A, 5.0)]


NAP, SIGNAL = asking(question(A, kind="sleep", until=5.0)), asking(question(A, signal="go"))


@pytest.mark.parametrize(
    ("stored", "unfinished", "by_worker", "due"),
    [
        ("paused", [NAP, SIGNAL], False, 5.0),
        ("paused", [SIGNAL], False, NEVER),
        ("paused", [ONE], True, None),
        ("error", [NAP], True, None),
        ("stopped", [None], True, 0.0),
        ("stopped", [None], False, None),
        ("stopped", [SIGNAL], False, 0.0),
        ("stopped", [SIGNAL, None], False, None),
    ],
)
def test_when_a_thread_is_due(stored, unfinished, by_worker, due):
    assert outcome.due_at(stored, unfinished, by_worker) == due


@pytest.mark.parametrize(
    ("key", "parts"),
    [
        ("pay", ("pay", "pay", None, False)),
        ("pay:12", ("pay:12", "pay", 12, False)),
        ("pay:12|0:a:b|c", ("pay:12", "pay", 12, True)),
    ],
)
def test_task_keys(key, parts):
    assert TaskKey.of(key) == parts
