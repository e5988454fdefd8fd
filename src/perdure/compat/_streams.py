"""Classes of version 3 of `stream_events`, which libraries subclass as they are imported."""

from typing import Any

from perdure._langchain.tools.transformer import StreamV3Only

LifecyclePayload = ProtocolEvent = dict[str, Any]
SubgraphStatus = str
TransformerFactory = Any

_CLASSES = """
    AsyncGraphRunStream AsyncSubgraphRunStream CheckpointsTransformer CustomTransformer
    DebugTransformer GraphRunStream LifecycleTransformer MessagesTransformer StreamChannel StreamMux
    StreamTransformer SubgraphRunStream SubgraphTransformer TasksTransformer UpdatesTransformer
    ValuesTransformer
"""
globals().update({name: type(name, (StreamV3Only,), {}) for name in _CLASSES.split()})
