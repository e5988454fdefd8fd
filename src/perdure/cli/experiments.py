"""Shows experiments and their differences."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from perdure._threads.plain_json import plain
from perdure.cli import render
from perdure.cli.reports import counted
from perdure.cli.terminal import Screen, stderr

if TYPE_CHECKING:
    from perdure.evals import Difference, Experiment, Summary

_SHOWN = 10  # trials or cases of one kind


def show_list(out: Screen, found: Sequence[Summary], as_json: bool) -> None:
    if as_json:
        out.json(plain(found))
        return
    width = max((len(one.name) for one in found), default=0)
    for one in found:
        scores = "  ".join(f"{key} {mean:.3f}" for key, mean in one.scores.items())
        out.say((one.name.ljust(width), "bold"), f"  {_trials(one)}  {scores}")
    if not found:
        stderr().say("There are no experiments yet. See `perdure eval --help`.")


def show(
    out: Screen,
    experiment: Experiment,
    baseline: str | None,
    changes: Mapping[str, Difference] | None,
    as_json: bool,
) -> None:
    if as_json:
        out.json(plain(experiment) | ({"comparison": plain(changes)} if changes else {}))
        return
    out.say((experiment.name, "bold"), f": {_trials(experiment)}{_usage(experiment)}")
    width = max(map(len, experiment.scores), default=0)
    for key, mean in experiment.scores.items():
        out.say(f"  {key.ljust(width)}  ", (f"{mean:.3f}", "bold"))
    _show_lowest(out, experiment)
    for key, change in (changes or {}).items():
        out.say()
        out.say((key, "bold"), f", from {baseline}, over {counted(change.cases, 'case')}")
        _show_change(out, change, experiment.cases)


def _trials(one: Summary) -> str:
    ended = "" if one.finished else f"{one.ended:,} of "
    return f"{ended}{counted(one.total, 'trial')}" + f", {one.failed:,} failed" * bool(one.failed)


def _usage(one: Summary) -> str:
    cost = "cost unknown" if one.cost is None else f"${one.cost:,.4f}"
    used = f", {counted(one.tokens, 'token')}, {cost}" if one.tokens else ""
    return used + ("" if one.latency is None else f", {one.latency:.2f} s a trial")


def _show_lowest(out: Screen, experiment: Experiment) -> None:
    """Those that failed, and then those with a score of 0."""
    lowest = [one for one in experiment.results if one.error or 0 in one.scores.values()]
    for trial in sorted(lowest, key=lambda one: not one.error)[:_SHOWN]:
        out.say()
        out.summary((f"Case {trial.case}", "bold"), f"  {render.glance(plain(trial.inputs))}")
        for line in (trial.error or "").splitlines()[:_SHOWN]:
            out.say((f"  {line}", "red"))
        for key in () if trial.error else (k for k, score in trial.scores.items() if not score):
            out.summary(f"  {key} is 0. {trial.comments.get(key, '')}".rstrip())
        out.say((f"  thread {trial.thread_id}", "dim"))
    if len(lowest) > _SHOWN:
        out.say(f"... and {len(lowest) - _SHOWN:,} more, which --json lists.")


def _show_change(out: Screen, change: Difference, cases: Sequence[Mapping[str, Any]]) -> None:
    verdict = ("no clear change", "yellow")
    if not change.low <= 0 <= change.high:
        verdict = ("better", "green") if change.low > 0 else ("worse", "red")
    means = f"{change.before:.3f} to {change.after:.3f}: {change.difference:+.3f}"
    out.say(f"  {means} (95% interval {change.low:+.3f} to {change.high:+.3f}), ", verdict)
    for word, numbers in (("worse", change.worse), ("better", change.better)):
        for number in numbers[:_SHOWN]:
            out.summary(
                f"  {word:6}  case {number}  {render.glance(plain(cases[number]['inputs']))}"
            )
        if len(numbers) > _SHOWN:
            out.say(f"  {word:6}  ... and {len(numbers) - _SHOWN:,} more")
