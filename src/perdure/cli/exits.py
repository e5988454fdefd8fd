"""Exit codes, and the error that ends a command with a message instead of a traceback."""

FAILED = 1
WRONG_USAGE = 2
INTERRUPTED = 130  # what a shell reports for Ctrl-C


class UsageError(Exception):
    """The command line, or something that it names, is wrong."""
