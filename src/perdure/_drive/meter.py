"""Counts what a thread uses, and pauses its run when a budget is spent."""

from __future__ import annotations

import threading
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from perdure._io.driver import now
from perdure._model.budgets import Budget, Spending
from perdure._model.control import Interrupt
from perdure._model.errors import GraphInterrupt, UnknownPriceError
from perdure._model.ids import digest
from perdure._model.records import Question

if TYPE_CHECKING:
    from perdure._drive.run import Run
    from perdure._drive.scope import TaskScope


class Meter:
    """One for a root run and all that runs under it."""

    def __init__(self, root: Run, spending: Spending | None = None) -> None:
        self.spending = spending or Spending()
        self._root = root
        self._read_at = now()
        self._asked: Question | None = None
        self._lock = threading.RLock()

    def admit(self, scope: TaskScope, work: str | None = None, is_step: bool = False) -> None:
        """Raise the pause, unless the budget allows something new to start under `scope`."""
        budget, spending = scope.run.options.budget, self.spending
        assert budget is not None
        with self._lock:
            self._tick()
            spending.price(budget.prices or {})
            if budget.cost is not None and spending.unpriced:
                model = next(iter(spending.unpriced))
                raise UnknownPriceError(
                    f"The budget limits cost, but the price of model {model!r} is unknown. Go on "
                    f"with Budget(cost=..., prices={{{model!r}: (input, output)}}), in dollars "
                    "per million tokens."
                )
            if (spent := spending.exhausted(budget, work, is_step)) is None:
                return
            question = self._asked = self._asked or self._question(*spent)
            self._store()
        scope.questions.asked[question.interrupt.id] = question
        raise GraphInterrupt((question.interrupt,))

    def _question(self, limit: str, used: Any) -> Question:
        id = digest(f"{self._root.id_of(self._root.step.checkpoint)}/budget")
        asked: Interrupt[Any] = Interrupt({"kind": "budget", "limit": limit, "used": used}, id)
        return Question(asked, "budget", "budget", now())

    def count_step(self) -> None:
        with self._lock:
            self.spending.steps += 1
            self._store()

    def count_run(self, work: str | None, is_step: bool = False) -> None:
        with self._lock:
            self.spending.steps += is_step
            if work is not None:
                self.spending.count_run(work)
            self._store()

    def count_model(self, name: str | None) -> None:
        with self._lock:
            if name and name not in self.spending.models:
                self.spending.models = sorted((*self.spending.models, name))
                self._store()

    def count_tokens(self, model: str, read: int, written: int, cost: float | None) -> None:
        with self._lock:
            spending = self.spending
            spending.tokens += read + written
            if cost is None:
                before = spending.unpriced.get(model, (0, 0))
                spending.unpriced[model] = [before[0] + read, before[1] + written]
            spending.cost += cost or 0.0
            self._store()

    def _tick(self) -> None:
        before, self._read_at = self._read_at, now()
        self.spending.seconds += max(self._read_at - before, 0.0)

    def _store(self) -> None:
        self._tick()
        if self._root.journal is not None:
            self._root.journal.writer.stage_spending(asdict(self.spending))

    def store(self) -> None:
        with self._lock:
            self._store()


def open_meter(run: Run, stored: dict[str, Any] | None) -> None:
    """Go on counting from `stored`. A call's budget holds until another call gives one."""
    spending = Spending(**(stored or {}))
    run.state.meter = Meter(run, spending)
    if run.options.budget is not None and run.options.budget_given:
        spending.budget = asdict(run.options.budget)
        run.state.meter.store()
    elif spending.budget is not None:
        run.adopt(budget=Budget(**spending.budget))
