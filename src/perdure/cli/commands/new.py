"""`perdure new`."""

import shlex
from importlib.resources import files
from pathlib import Path
from typing import Annotated

import typer

from perdure._project.errors import UsageError
from perdure.cli.terminal import stdout


def new(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="Where the project goes.")],
) -> None:
    """Make a small project that runs with no key: an agent and its tests."""
    templates = {
        folder / template.name.removesuffix(".template"): template
        for template in files("perdure.cli").joinpath("starter").iterdir()
    }
    if folder.exists() and not folder.is_dir():
        raise UsageError(f"{folder} is a file. Name a folder for the project.")
    if taken := sorted(path.name for path in templates if path.exists() or path.is_symlink()):
        raise UsageError(
            f"{folder} already has {', '.join(taken)}, so nothing was written. Name a new folder."
        )
    folder.mkdir(parents=True, exist_ok=True)
    for path, template in templates.items():
        path.write_bytes(template.read_bytes())
    screen = stdout()
    screen.say(f"The project is in {folder}, and its README.md says more. To try it:")
    screen.say(f"  cd {shlex.quote(str(folder))}")
    screen.say("""  perdure run support --input '{"prompt": "Please refund A-1042."}'""")
