"""`BinaryOperatorAggregate`, under its own path."""

from perdure._model.channels import BinaryOperatorAggregate

__all__ = ["BinaryOperatorAggregate"]
