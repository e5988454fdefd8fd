"""Fuzzing of the parsers. `make fuzz` runs it."""
