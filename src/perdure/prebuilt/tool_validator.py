"""`ValidationNode`."""

from perdure._langchain.tools.validation import ValidationNode

__all__ = ["ValidationNode"]
