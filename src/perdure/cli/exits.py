"""Exit codes."""

FAILED = 1
WRONG_USAGE = 2
INTERRUPTED = 130  # what a shell reports for Ctrl-C
