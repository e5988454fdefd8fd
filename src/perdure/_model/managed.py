"""State keys that the runtime computes for each step, and never stores."""

from abc import ABC, abstractmethod
from typing import Annotated, Any, Generic, NamedTuple, TypeGuard, TypeVar

V = TypeVar("V")


class Progress(NamedTuple):
    step: int
    stop: int  # the last step number that the recursion limit allows


class ManagedValue(ABC, Generic[V]):
    """Annotate a key with a subclass to have `get` compute it."""

    @staticmethod
    @abstractmethod
    def get(scratchpad: Progress) -> V:
        """Computes the value that a node reads, from the run's position."""


ManagedValueSpec = type[ManagedValue[Any]]
"""A subclass of `ManagedValue`, as it stands in the annotation of a state key."""
ManagedValueMapping = dict[str, ManagedValueSpec]
"""The computed keys of a state, each with the class that computes it."""


def is_managed_value(value: object) -> TypeGuard[ManagedValueSpec]:
    """Whether this is a subclass of `ManagedValue`."""
    return isinstance(value, type) and issubclass(value, ManagedValue)


class IsLastStepManager(ManagedValue[bool]):
    """Computes the value of a state key of type `IsLastStep`."""

    @staticmethod
    def get(scratchpad: Progress) -> bool:
        """Whether this step is the last that the recursion limit allows."""
        return scratchpad.step == scratchpad.stop - 1


class RemainingStepsManager(ManagedValue[int]):
    """Computes the value of a state key of type `RemainingSteps`."""

    @staticmethod
    def get(scratchpad: Progress) -> int:
        """How many steps the recursion limit still allows."""
        return scratchpad.stop - scratchpad.step


IsLastStep = Annotated[bool, IsLastStepManager]
"""The type of a state key that is true in the last step that the recursion limit allows."""
RemainingSteps = Annotated[int, RemainingStepsManager]
"""The type of a state key that holds how many steps the recursion limit still allows."""
