"""What the alias has beyond Perdure's public modules: the names that libraries reach for."""

LANGGRAPH_VERSION = "1.3.6"  # the one whose API Perdure has

_HERE = "perdure.compat._private"
_STREAMS = "perdure.compat._streams"


# A module of LangGraph also has each name that it imports for itself, and libraries take them from
# there. So a name that an alias lacks is looked for in these, in this order.
IMPORTED_FROM = (
    *("perdure._model.constants", "perdure.types", "perdure.errors", "perdure.typing"),
    *("perdure.warnings", "perdure.config", "perdure.runtime", "perdure.channels"),
    *("perdure.managed.base", "perdure.pregel", "perdure.pregel.protocol", "perdure.cache.base"),
    *("perdure.checkpoint.base", "perdure.checkpoint.serde.base", "perdure.checkpoint.serde.types"),
    *("perdure.checkpoint.serde.encrypted", "perdure.checkpoint.serde.jsonplus"),
    *("perdure.store.base", "perdure.store.base.batch", "perdure.store.postgres.base", _HERE),
    *("perdure.graph.message", "perdure.graph.state", "perdure.callbacks"),
    *("perdure.prebuilt.tool_node", _STREAMS, "langchain_core.messages"),
    *("langchain_core.runnables", "langchain_core.runnables.config", "langchain_core.tools.base"),
    *("langchain_core.callbacks", "langchain_core.language_models", "langchain_core.embeddings"),
)

# By module and name: "module" if it has the same name there, otherwise "module:name".
ADDED: dict[str, dict[str, str]] = {
    "langgraph._internal": {},
    "langgraph._internal._config": {},
    "langgraph._internal._constants": {},
    "langgraph._internal._runnable": {},
    "langgraph._internal._typing": {},
    "langgraph.channels.binop": {"_get_overwrite": _HERE},
    "langgraph.checkpoint.serde.types": {"_DeltaSnapshot": _HERE},
    "langgraph.prebuilt.chat_agent_executor": {
        "_should_bind_tools": "perdure._langchain.react.models:should_bind_tools"
    },
    "langgraph.pregel._checkpoint": {},
    "langgraph.pregel._read": {},
    "langgraph.store.base": dict.fromkeys(["_ensure_refresh", "_ensure_ttl"], _HERE),
    "langgraph.stream": {},
    "langgraph.stream._mux": {},
    "langgraph.stream._types": {},
    "langgraph.stream.run_stream": {},
    "langgraph.stream.stream_channel": {},
    "langgraph.stream.transformers": {"_TasksLifecycleBase": f"{_STREAMS}:StreamTransformer"},
    "langgraph.utils": {},
    "langgraph.utils.config": {},
    "langgraph.utils.runnable": {},
    "langgraph.version": {"__version__": f"{__name__}:LANGGRAPH_VERSION"},
}
