"""Counts what a thread uses, and pauses its run when a budget is spent."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from dataclasses import asdict
from math import inf
from typing import TYPE_CHECKING, Any

from perdure._drive.carried_effects import host_of
from perdure._drive.questions import on_event_loop
from perdure._io.driver import now
from perdure._io.sync import SYNC, drive
from perdure._model.budgets import SHARED, Budget, Spending
from perdure._model.control import Interrupt
from perdure._model.errors import GraphInterrupt, UnknownPriceError
from perdure._model.ids import digest
from perdure._model.records import Question

if TYPE_CHECKING:
    from perdure._drive.run import Run
    from perdure._drive.scope import TaskScope

_OF_MODELS = {"tokens", "cost"}


class Meter:
    """One for a root run and all that runs under it, and one more for a subgraph with a budget."""

    def __init__(self, run: Run, spending: Spending | None = None) -> None:
        outer = run.caller.run.metered() if run.caller else None
        self._run, self._read_at = run, now()
        self._outer: list[Meter] = outer._meters if outer else []
        self._lock: threading.RLock = outer._lock if outer else threading.RLock()
        self._asked: Question | None = None
        self.spending: Spending = spending or Spending()
        if outer is not None:
            with self._lock:
                name = f"{run.setup.name} {run.plan.label}"
                self.spending = outer.spending.subgraphs.setdefault(name, self.spending)

    @property
    def _meters(self) -> list[Meter]:
        """The root's first."""
        return [*self._outer, self]

    def admit(self, scope: TaskScope, work: str | None = None, is_step: bool = False) -> None:
        """Raise the pause, unless each budget allows something new to start under `scope`."""
        root = self._meters[0]
        with self._lock:
            self._tick()
            verdicts = (meter._exhausted(work, is_step) for meter in self._meters)
            if (spent := next(filter(None, verdicts), None)) is None:
                return
            question = root._asked = root._asked or root._question(*spent)
            self.store()
        scope.questions.asked[question.interrupt.id] = question
        raise GraphInterrupt((question.interrupt,))

    def admit_model_call(self, scope: TaskScope) -> None:
        """A task may call models for long without a write, so its earlier calls are stored now.

        A crash then loses the count of one call, as it must of a call that is in flight.
        """
        self.admit(scope)
        journal, earlier = scope.run.root.journal, host_of(scope).usage
        if not (earlier and earlier.calls and journal and journal.writer.background):
            return
        if journal.writer.backlog and not journal.defers and self.left().keys() & _OF_MODELS:
            if on_event_loop(scope):
                journal.commit_in_background()
            else:
                drive(journal.commit(SYNC))

    def _exhausted(self, work: str | None, is_step: bool) -> tuple[str, Any] | None:
        budget, spending, root = self._run.options.budget, self.spending, self._meters[0]
        given = repr(root.spending.budget and Budget(**root.spending.budget).limits())
        if budget is None or spending.spent_under not in (None, given):
            return None
        spending.price(budget.prices or {})
        if budget.cost is not None and spending.unpriced:
            model = next(iter(spending.unpriced))
            raise UnknownPriceError(
                f"The budget limits cost, but the price of model {model!r} is unknown. Go on "
                f"with Budget(cost=..., prices={{{model!r}: (input, output)}}), in dollars "
                "per million tokens."
            )
        if (spent := spending.exhausted(budget, work, is_step)) and self is not root:
            spending.spent_under = given
        return spent

    def _question(self, limit: str, used: Any) -> Question:
        id = digest(f"{self._run.id_of(self._run.step.checkpoint)}/budget")
        asked: Interrupt[Any] = Interrupt({"kind": "budget", "limit": limit, "used": used}, id)
        return Question(asked, "budget", "budget", now())

    def count_step(self) -> None:
        self.count_run(None, is_step=True)

    def count_run(self, work: str | None, is_step: bool = False) -> None:
        with self._lock:
            for meter in self._meters:
                meter.spending.steps += is_step
                if work is not None:
                    meter.spending.count_run(work)
            self.store()

    def count_model(self, name: str | None) -> None:
        with self._lock:
            if name and name not in (spending := self._meters[0].spending).models:
                spending.models = sorted((*spending.models, name))
                self.store()

    def count_tokens(self, model: str, read: int, written: int, cost: float | None) -> None:
        budget = self._run.options.budget
        with self._lock:
            for spending in (meter.spending for meter in self._meters):
                spending.tokens += read + written
                spending.cost += cost or 0.0
                if cost is None:
                    before = spending.unpriced.get(model, (0, 0))
                    spending.unpriced[model] = [before[0] + read, before[1] + written]
                    spending.price((budget and budget.prices) or {})
            self.store()

    def count_children(self, spawn_id: str, used: Sequence[float]) -> None:
        """`used` has what they have used in all, of each of `SHARED`."""
        with self._lock:
            root = self._meters[0].spending
            before, root.children[spawn_id] = root.children.get(spawn_id, [0] * len(used)), [*used]
            for spending in (meter.spending for meter in self._meters):
                for name, old, new in zip(SHARED, before, used, strict=True):
                    more = type(getattr(spending, name))(new - old)
                    setattr(spending, name, getattr(spending, name) + more)
            self.store()

    def left(self) -> dict[str, float]:
        """What is left of each of `SHARED` that a budget limits."""
        left: dict[str, float] = {}
        with self._lock:
            for meter in self._meters:
                budget = meter._run.options.budget
                for name, limit in (budget.limits() if budget else {}).items():
                    if name in SHARED and limit < inf:
                        left[name] = min(left.get(name, inf), limit - getattr(meter.spending, name))
        return left

    def _tick(self) -> None:
        for meter in self._meters:
            before, meter._read_at = meter._read_at, now()
            meter.spending.seconds += max(meter._read_at - before, 0.0)

    def store(self) -> None:
        root = self._meters[0]
        with self._lock:
            self._tick()
            if root._run.journal is not None:
                root._run.journal.writer.stage_spending(asdict(root.spending))


def open_meter(run: Run, stored: dict[str, Any] | None) -> None:
    """Go on counting from `stored`. A call's budget holds until another call gives one."""
    spending = Spending.restored(stored or {})
    run.state.meter = Meter(run, spending)
    if run.options.budget is not None and run.options.budget_given:
        spending.budget = asdict(run.options.budget)
        run.state.meter.store()
    elif spending.budget is not None:
        run.adopt(budget=Budget(**spending.budget))
