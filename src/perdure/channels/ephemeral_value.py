"""`EphemeralValue`, under its own path."""

from perdure._model.channels import EphemeralValue

__all__ = ["EphemeralValue"]
