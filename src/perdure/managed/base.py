"""The base of computed state keys."""

from perdure._model.managed import (
    ManagedValue,
    ManagedValueMapping,
    ManagedValueSpec,
    is_managed_value,
)

__all__ = ["ManagedValue", "ManagedValueMapping", "ManagedValueSpec", "is_managed_value"]
