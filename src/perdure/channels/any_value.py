"""`AnyValue`, under its own path."""

from perdure._model.channels import AnyValue

__all__ = ["AnyValue"]
