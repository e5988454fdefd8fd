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
    def get(scratchpad: Progress) -> V: ...


ManagedValueSpec = type[ManagedValue[Any]]
ManagedValueMapping = dict[str, ManagedValueSpec]


def is_managed_value(value: object) -> TypeGuard[ManagedValueSpec]:
    return isinstance(value, type) and issubclass(value, ManagedValue)


class IsLastStepManager(ManagedValue[bool]):
    @staticmethod
    def get(scratchpad: Progress) -> bool:
        return scratchpad.step == scratchpad.stop - 1


class RemainingStepsManager(ManagedValue[int]):
    @staticmethod
    def get(scratchpad: Progress) -> int:
        return scratchpad.stop - scratchpad.step


IsLastStep = Annotated[bool, IsLastStepManager]
RemainingSteps = Annotated[int, RemainingStepsManager]
