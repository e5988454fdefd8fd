"""What a compiled graph says about itself: its drawing and its schemas."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from perdure._api import hook
from perdure._model.constants import START
from perdure._model.deprecation import deprecated
from perdure._model.snapshots import Config
from perdure._plan.plan import Plan

if TYPE_CHECKING:
    from pydantic import BaseModel

    from perdure._langchain import schemas
    from perdure._langchain.drawing import Drawing

    Model = type[BaseModel]
    JsonSchema = dict[str, Any]
else:

    class _Schemas:
        """Stands for the module, which loads pydantic, until one of its functions is needed."""

        def __getattr__(self, name: str) -> Any:
            return getattr(hook.langchain().schemas, name)

    schemas = _Schemas()


class Describing:
    _plan: Plan
    name: str
    channels: dict[str, Any]
    context_schema: Any

    def get_graph(self, config: Config | None = None, *, xray: int | bool = False) -> Drawing:
        """The nodes and edges, to draw. `xray` opens all subgraphs, or so many levels of them."""
        drawing: Drawing = hook.langchain().drawing.graph_of(self, config, xray)
        return drawing

    async def aget_graph(
        self, config: Config | None = None, *, xray: int | bool = False
    ) -> Drawing:
        """The nodes and edges, to draw. The async form of `get_graph`."""
        return self.get_graph(config, xray=xray)

    def _repr_mimebundle_(self, **_: Any) -> dict[str, str]:
        return {"text/plain": repr(self), "image/svg+xml": self.get_graph().draw_svg()}

    @property
    def InputType(self) -> Any:
        """The type of the graph's input."""
        return self._plan.input_type

    @property
    def OutputType(self) -> Any:
        """The type of the output if that is one bare value, and not a dict of keys."""
        output = self._plan.output
        return self.channels[output.keys[0]].ValueType if output.bare else None

    @property
    def input_schema(self) -> Model:
        """A pydantic model of the graph's input."""
        return self.get_input_schema()

    @property
    def output_schema(self) -> Model:
        """A pydantic model of what `invoke` returns."""
        return self.get_output_schema()

    def get_input_schema(self, config: Config | None = None) -> Model:
        """Returns a pydantic model of the graph's input."""
        return schemas.model_of(f"{self.name}Input", self.InputType)

    def get_output_schema(self, config: Config | None = None) -> Model:
        """Returns a pydantic model of what `invoke` returns."""
        name, output = f"{self.name}Output", self._plan.output
        if output.bare:
            return schemas.model_of(name, self.OutputType)
        fields = {key: (self.channels[key].ValueType, None) for key in output.keys}
        return schemas.model_with(name, fields)

    def get_input_jsonschema(self, config: Config | None = None) -> JsonSchema:
        """Returns the JSON Schema of the graph's input."""
        if self._plan.entry != START:
            return schemas.json_of(self.get_input_schema(config))
        return schemas.state_json(f"{self.name}Input", self._plan.input_type, self.channels)

    def get_output_jsonschema(self, config: Config | None = None) -> JsonSchema:
        """Returns the JSON Schema of what `invoke` returns."""
        if self._plan.entry != START:
            return schemas.json_of(self.get_output_schema(config))
        return schemas.state_json(f"{self.name}Output", self._plan.output_type, self.channels)

    def get_context_jsonschema(self) -> JsonSchema | None:
        """Returns the JSON Schema of `context_schema`, or None if the graph has none."""
        schema = self.context_schema
        return None if schema is None else schemas.context_json(schema)

    def config_schema(self, *, include: Sequence[str] | None = None) -> Model:
        """Returns a pydantic model of the config. Deprecated: use `get_context_jsonschema`."""
        deprecated("config_schema", "get_context_jsonschema")
        return self._config_model(include)

    def get_config_jsonschema(self, *, include: Sequence[str] | None = None) -> JsonSchema:
        """Returns the config's JSON Schema. Deprecated: use `get_context_jsonschema`."""
        deprecated("get_config_jsonschema", "get_context_jsonschema")
        return schemas.json_of(self._config_model(include))

    def _config_model(self, include: Sequence[str] | None) -> Model:
        return schemas.config_model(f"{self.name}Config", self.context_schema, include or ())
