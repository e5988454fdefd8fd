"""What the alias has beyond Perdure's public modules: the names that libraries reach for."""

LANGGRAPH_VERSION = "1.3.6"  # the one whose API Perdure has

_HERE = "perdure.compat._private"
_CONSTANTS = "perdure._model.constants"
_STREAMS = "perdure.compat._streams"

_CONFIG = {"ensure_config": _HERE, "merge_configs": _HERE, "patch_configurable": _HERE}
_RUNNABLE = {"RunnableCallable": "perdure._langchain.pair:FunctionPair", "RunnableLike": _HERE}
_KEYS = ("CHECKPOINTER", "READ", "RUNTIME", "SEND", "TASK_ID")

# By module and name: "module" if it has the same name there, otherwise "module:name".
ADDED: dict[str, dict[str, str]] = {
    "langgraph._internal": {},
    "langgraph._internal._config": _CONFIG,
    "langgraph._internal._constants": dict.fromkeys(
        ["CONF", "INTERRUPT", "PULL", "PUSH", *(f"CONFIG_KEY_{key}" for key in _KEYS)], _CONSTANTS
    ),
    "langgraph._internal._runnable": _RUNNABLE,
    "langgraph._internal._typing": {"DeprecatedKwargs": _HERE, "MISSING": _CONSTANTS},
    "langgraph.checkpoint.serde.types": {"_DeltaSnapshot": _HERE},
    "langgraph.prebuilt.chat_agent_executor": {
        "_should_bind_tools": "perdure._langchain.react.models:should_bind_tools"
    },
    "langgraph.stream": dict.fromkeys(
        ["ProtocolEvent", "StreamChannel", "StreamTransformer"], _STREAMS
    ),
    "langgraph.stream._types": dict.fromkeys(["ProtocolEvent", "StreamTransformer"], _STREAMS),
    "langgraph.stream.run_stream": dict.fromkeys(
        ["AsyncSubgraphRunStream", "SubgraphRunStream"], _STREAMS
    ),
    "langgraph.stream.stream_channel": {"StreamChannel": _STREAMS},
    "langgraph.stream.transformers": dict.fromkeys(
        ["SubgraphStatus", "_TasksLifecycleBase"], _STREAMS
    ),
    "langgraph.utils": {},
    "langgraph.utils.config": {
        **_CONFIG,
        **dict.fromkeys(["get_config", "get_store"], "perdure.config"),
    },
    "langgraph.utils.runnable": _RUNNABLE,
    "langgraph.version": {"__version__": f"{__name__}:LANGGRAPH_VERSION"},
}
