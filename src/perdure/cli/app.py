"""The table of commands, and how their errors become messages and exit codes."""

from __future__ import annotations

from typing import Annotated

import typer

from perdure import __version__
from perdure._model.errors import StorageError, ThreadBusyError, UnstorableValueError
from perdure._project import environment
from perdure._project.errors import UsageError
from perdure.cli import tracing
from perdure.cli.commands import (
    cancel,
    check,
    copy,
    delete,
    demo,
    diff,
    draw,
    eval_,
    export,
    fork,
    import_,
    new,
    prune,
    python,
    reencrypt,
    replay,
    retry,
    run,
    serve,
    signal,
    studio,
    threads,
    worker,
)
from perdure.cli.exits import FAILED, WRONG_USAGE
from perdure.cli.terminal import Screen, stderr, stdout

app = typer.Typer(
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

for command in (
    new.new,
    run.run,
    threads.threads,
    threads.show,
    threads.history,
    serve.serve,
    studio.studio,
    worker.worker,
    cancel.cancel,
    retry.retry,
    check.check,
    replay.replay,
    fork.fork,
    delete.delete,
    prune.prune,
    reencrypt.reencrypt,
    export.export,
    copy.copy,
    draw.draw,
    demo.demo,
    python.python,
):
    app.command()(command)
app.command(context_settings={"ignore_unknown_options": True})(diff.diff)  # a step may be -1
app.command(context_settings={"ignore_unknown_options": True})(signal.signal)  # or a payload
app.command("eval")(eval_.eval_)
app.command("import")(import_.import_)


@app.callback(invoke_without_command=True)
def perdure(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """Run agent graphs durably, and inspect their threads. Start with `perdure demo`."""
    if version:
        stdout().say(f"perdure {__version__}")
        raise typer.Exit
    if context.invoked_subcommand is None:
        stderr().paragraph(context.get_help())
        raise typer.Exit(WRONG_USAGE)
    # Under --reload, each new process reads the file as it is then.
    if context.invoked_subcommand != "demo" and "--reload" not in context.obj:
        for note in environment.load(context.obj):
            stderr().warning(note)
    if context.invoked_subcommand in ("run", "eval", "worker", "serve", "studio"):
        tracing.enable_if_asked()


def dispatch(arguments: list[str]) -> int:
    try:
        return app(arguments, prog_name="perdure", standalone_mode=False, obj=arguments) or 0
    except UsageError as error:
        stderr().error(str(error))
        return WRONG_USAGE
    except (StorageError, ThreadBusyError, UnstorableValueError, OSError) as error:
        stderr().error(str(error))
        return FAILED
    except Exception as error:
        # The parser's errors quote what was typed. Their class moves between Typer's releases.
        if not hasattr(error, "format_message"):
            raise
        _explain_usage(stderr(), error.format_message(), getattr(error, "ctx", None))
        return WRONG_USAGE


def _explain_usage(screen: Screen, message: str, context: typer.Context | None) -> None:
    screen.error(message)
    screen.say((f"See `{context.command_path if context else 'perdure'} --help`.", "dim"))
