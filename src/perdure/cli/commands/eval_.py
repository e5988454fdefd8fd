"""`perdure eval`: runs an experiment, or shows and compares stored ones."""

from __future__ import annotations

import asyncio
import math
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Annotated, Any

import typer

from perdure._model.errors import RunFailedError, UnknownThreadError, nearest
from perdure._project import targets
from perdure._project.errors import UsageError
from perdure.cli import experiments, options, terminal
from perdure.cli.exits import FAILED
from perdure.cli.options import option
from perdure.cli.reports import counting, name_failures
from perdure.cli.terminal import stderr

if TYPE_CHECKING:
    from perdure.evals import Experiment

Texts = list[str] | None


def eval_(
    target: Annotated[str | None, typer.Argument(metavar="TARGET", help="As for `run`.")] = None,
    cases: Annotated[
        str | None, typer.Argument(metavar="CASES", help="A .jsonl, .json, .csv or .tsv file.")
    ] = None,
    evaluator: Annotated[
        Texts,
        typer.Option("--evaluator", "-e", metavar="MODULE:NAME", help="A function, or a list."),
    ] = None,
    name: Annotated[
        str | None,
        option("--name", "NAME", "By default the time. A known one goes on."),
    ] = None,
    repeats: Annotated[int, typer.Option(min=1, metavar="N", help="Trials for each case.")] = 1,
    concurrency: Annotated[int, typer.Option(min=1, metavar="N", help="Trials at once.")] = 8,
    allow: Annotated[
        Texts, typer.Option(metavar="NAME", help="Let this effect or destructive tool run.")
    ] = None,
    stub: Annotated[
        Texts, typer.Option(metavar="NAME=MODULE:NAME", help="Call this function in its place.")
    ] = None,
    ignore: Annotated[
        Texts, typer.Option(metavar="NAME", help="Go on although this global or file differs.")
    ] = None,
    compare: Annotated[
        str | None, typer.Option(metavar="NAME", help="Show the change from this experiment.")
    ] = None,
    fail_under: Annotated[
        Texts, typer.Option(metavar="[KEY=]N", help="Exit 1 if this score, or any, is lower.")
    ] = None,
    as_json: options.Json = False,
    db: options.Db = None,
) -> int:
    """Run a graph or an agent on cases, and score it.

    Without TARGET and CASES it runs nothing: it lists the experiments, or shows the one that
    --name names. `perdure eval --compare A B` compares two.
    """
    from perdure import evals

    out, floors = terminal.private_stdout(), [*map(_floor, fail_under or ())]
    if compare and not (cases or name or evaluator):
        target, name = None, target
    is_listing = not (target or name)
    if (target or evaluator) and not (cases and evaluator):
        raise UsageError(
            "Give a target, cases and evaluators: app.py:graph cases.csv -e evals.py:f"
        )
    if is_listing and (compare or floors):
        raise UsageError("Say which experiment to judge, with --name.")
    with options.open_saver(db, create=target is not None) as saver:
        if is_listing:
            experiments.show_list(out, evals.list_experiments(saver), as_json)
            return 0
        try:
            before = evals.get_experiment(saver, compare) if compare else None
            if target is None:
                after = evals.get_experiment(saver, str(name))
            else:
                name = datetime.now(UTC).strftime("%Y%m%d-%H%M%S.%f")[:-3] if name is None else name
                given = {"name": name, "repeats": repeats, "concurrency": concurrency}
                given |= {"allow": allow or (), "stubs": dict(map(_stub, stub or ()))}
                given["ignore"] = ignore or ()
                after = _run(target, str(cases), evaluator or [], saver, given)
            changes = evals.compare(before, after) if before else None
        except (UnknownThreadError, ValueError, TypeError, FileNotFoundError) as error:
            raise UsageError(str(error)) from None
        except RunFailedError as error:
            stderr().error(str(error))
            return FAILED
    experiments.show(out, after, compare, changes, as_json)
    name_failures(_shortfalls(after, floors))
    return 0


def _run(target: str, cases: str, named: list[str], saver: Any, given: Any) -> Experiment:
    from perdure import evals
    from perdure.cli import graphs

    listed, (served, project) = evals.read_cases(cases), graphs.of_target(target)
    found = [targets.find(one, "evaluator") for one in named]
    evaluators = [f for one in found for f in (one if isinstance(one, list | tuple) else [one])]
    with asyncio.Runner() as runner, ExitStack() as stack, warnings.catch_warnings():
        warnings.showwarning = lambda said, *_, **__: stderr().warning(str(said))
        runner.get_loop().set_default_executor(ThreadPoolExecutor(1024))  # for sync nodes
        store = graphs.store_of(saver, project)  # whose index a trial's store takes
        graph = served.graph or stack.enter_context(
            graphs.entered(runner, served, graphs.for_running(served, saver, store, {}, None))
        )
        told = stack.enter_context(counting("trial", f"{given['name']}: "))
        graph = graphs.with_store(graph, store) if project else graph
        return runner.run(
            evals.aevaluate(graph, listed, evaluators, db=saver, on_progress=told, **given)
        )


def _stub(given: str) -> tuple[str, Any]:
    name, equals, source = given.partition("=")
    if not (name and equals):
        raise UsageError(f"--stub takes NAME=file.py:function, not {given!r}.")
    return name, targets.find(source, "function")


def _floor(given: str) -> tuple[str, float]:
    key, _, number = given.rpartition("=")
    try:
        if math.isfinite(least := float(number)):
            return key, least
    except ValueError:
        pass
    raise UsageError(f"--fail-under takes a number such as 0.9, or KEY=0.9, not {given!r}.")


def _shortfalls(experiment: Experiment, floors: list[tuple[str, float]]) -> dict[str, str]:
    scores, found = experiment.scores, {}
    if floors and not experiment.finished:
        return {experiment.name: "it has not finished, so it cannot pass"}
    for named, least in floors:
        for key in [named] if named else scores:
            if key not in scores:
                found[key] = f"there is no such score. {nearest(key, scores)}".replace("?", "")
            elif scores[key] < least and not math.isclose(scores[key], least):
                found[key] = f"{scores[key]:g} is under {least:g}"
    return found
