"""The error that ends a command with a message instead of a traceback."""


class UsageError(Exception):
    """The command line, or something that it names, is wrong."""
