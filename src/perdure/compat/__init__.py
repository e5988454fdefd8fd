"""For programs and libraries that were written for LangGraph."""

from perdure.compat._alias import install

__all__ = ["install"]
