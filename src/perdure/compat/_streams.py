"""Classes of version 3 of `stream_events`. LangChain subclasses them as it is imported."""

from typing import Any

from perdure._langchain.tools.transformer import StreamV3Only

ProtocolEvent = dict[str, Any]
SubgraphStatus = str


class StreamTransformer(StreamV3Only): ...


class _TasksLifecycleBase(StreamTransformer): ...


class StreamChannel(StreamV3Only): ...


class SubgraphRunStream(StreamV3Only): ...


class AsyncSubgraphRunStream(StreamV3Only): ...
