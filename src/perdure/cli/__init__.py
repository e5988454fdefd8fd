"""The `perdure` command.

`app` lists the commands, and each has a module in `commands`. They read threads through
`perdure._threads`, and print through `terminal`.
"""

import sys


def main() -> None:
    if sys.argv[1:2] == ["python"]:
        # Before any parsing: every later argument is Python's, `--` and `--help` included.
        from perdure.cli.commands.python import python

        python(sys.argv[2:])
    try:
        from perdure.cli.app import dispatch

        sys.exit(dispatch(sys.argv[1:]))
    except KeyboardInterrupt:
        from perdure.cli.exits import INTERRUPTED

        sys.exit(INTERRUPTED)
