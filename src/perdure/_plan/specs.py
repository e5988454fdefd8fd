"""What a builder has been told, before it is checked."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from perdure._model.channels import BaseChannel, LastValue
from perdure._model.limits import Limit
from perdure._model.managed import ManagedValueSpec
from perdure._model.policies import CachePolicy, RetryPolicy, TimeoutPolicy, TracePolicy
from perdure._plan.schema import Key, keys_of


@dataclass(eq=False, repr=False)
class Policies:
    retry_policy: RetryPolicy | Sequence[RetryPolicy] | None = None
    cache_policy: CachePolicy | None = None
    timeout: TimeoutPolicy | None = None
    error_handler: Any = None


@dataclass(eq=False, kw_only=True)
class StateNodeSpec(Policies):
    runnable: Any  # a Runnable, or the `Action` of a plain callable
    input_schema: Any
    metadata: dict[str, Any] | None = None
    ends: tuple[str, ...] | dict[str, str] = ()
    defer: bool = False
    trace_policy: TracePolicy | None = None
    limits: tuple[Limit, ...] = ()


class BranchSpec(NamedTuple):
    path: Any  # as `StateNodeSpec.runnable`
    ends: dict[Hashable, str] | None
    input_schema: Any = None


class Blueprint:
    """The schemas, nodes and edges of a state graph."""

    def __init__(
        self, state_schema: Any, context_schema: Any, input_schema: Any, output_schema: Any
    ) -> None:
        self.state_schema = state_schema
        self.context_schema = context_schema
        self.input_schema = input_schema or state_schema
        self.output_schema = output_schema or state_schema
        self.nodes: dict[str, StateNodeSpec] = {}
        self.edges: set[tuple[str, str]] = set()
        self.waiting_edges: set[tuple[tuple[str, ...], str]] = set()
        self.branches: defaultdict[str, dict[str, BranchSpec]] = defaultdict(dict)
        self.schemas: dict[Any, dict[str, Key]] = {}
        self.channels: dict[str, BaseChannel] = {}
        self.managed: dict[str, ManagedValueSpec] = {}
        self.node_defaults = Policies()
        self._add_schema(state_schema)
        self._add_schema(self.input_schema, allow_managed=False)
        self._add_schema(self.output_schema, allow_managed=False)

    def _add_schema(self, schema: Any, allow_managed: bool = True) -> None:
        if schema in self.schemas:
            return
        keys = keys_of(schema)
        title = getattr(schema, "__name__", schema)
        for name, key in keys.items():
            if not isinstance(key, BaseChannel):
                if not allow_managed:
                    raise ValueError(
                        f"Invalid managed channels detected in {title}: {name}. Managed channels "
                        "are not permitted in Input/Output schema. Move it to the state schema."
                    )
                self.managed[name] = key
            elif self.channels.setdefault(name, key) != key and type(key) is not LastValue:
                raise ValueError(
                    f"Channel {name!r} already exists with a different type than {title} gives "
                    "it. Give the key the same reducer in the state schema."
                )
        self.schemas[schema] = keys
