"""`DeltaChannel`, under its own path."""

from perdure._model.channels import DeltaChannel

__all__ = ["DeltaChannel"]
