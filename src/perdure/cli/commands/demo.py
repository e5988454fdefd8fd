"""`perdure demo`."""

from pathlib import Path
from tempfile import TemporaryDirectory

from perdure._project.errors import UsageError
from perdure.cli.demo.story import DemoFailed, Story
from perdure.cli.exits import FAILED
from perdure.cli.terminal import stderr, stdout


def demo() -> int:
    """Watch an agent survive kill -9. Needs no key."""
    with TemporaryDirectory(prefix="perdure-demo-") as folder:
        try:
            Story(stdout(), Path(folder)).tell()
        except (DemoFailed, UsageError) as error:  # the second if no process got to start
            stderr().error(str(error))
            return FAILED
    return 0
