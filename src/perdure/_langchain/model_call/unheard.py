"""Calls a chat model below LangChain's callbacks, if only the task's watcher would hear them.

It enters where LangChain makes one reply, so the request and the reply are LangChain's own.
"""

from __future__ import annotations

from typing import Any, NamedTuple
from uuid import UUID, uuid4

from langchain_core.callbacks import AsyncCallbackManagerForLLMRun, CallbackManagerForLLMRun
from langchain_core.globals import get_llm_cache
from langchain_core.messages import AIMessageChunk, BaseMessage, convert_to_messages
from langchain_core.outputs import ChatGenerationChunk, LLMResult
from langchain_core.runnables import RunnableBinding

from perdure._drive.scope import TaskScope
from perdure._io.driver import Driver
from perdure._io.sync import drive
from perdure._langchain.audience import has_handlers, is_intact, is_tested, is_unheard
from perdure._langchain.model_call import silence
from perdure._langchain.model_call.clients import Setup, untimed
from perdure._langchain.model_call.openai_replies import OnText, TextRuns, converted_in_place
from perdure._langchain.model_call.watcher import Watcher

_PACKAGES = ("langchain_openai", "langchain_anthropic")  # whose models only report tokens
_OF_RUNNABLES = ("invoke", "ainvoke", "stream", "astream")
_OF_MODELS = (*_OF_RUNNABLES, "generate", "agenerate", "generate_prompt", "agenerate_prompt")
_FOR_TRACERS = ("ls_structured_output_format", "structured_output_format")


class UnheardModel(NamedTuple):
    chat: Any
    options: dict[str, Any]  # those that were bound to it, such as its tools
    patience: float | None  # as in `Setup`

    @classmethod
    def of(cls, setup: Setup, scope: TaskScope, config: Any) -> UnheardModel | None:
        model: Any = setup.runnable
        options: dict[str, Any] = {}
        while isinstance(model, RunnableBinding) and is_intact(model, _OF_RUNNABLES):
            if model.config_factories or has_handlers(model.config.get("callbacks")):
                return None
            options, model = {**model.kwargs, **options}, model.bound
        package = type(model).__module__.partition(".")[0]
        if not (package in _PACKAGES and is_tested(package) and is_intact(model, _OF_MODELS)):
            return None
        if model.cache or get_llm_cache() is not None or not is_unheard(scope, config, model):
            return None  # a cache would answer a stream too
        return cls(
            model, {k: v for k, v in options.items() if k not in _FOR_TRACERS}, setup.patience
        )

    def can_stream(self, io: Driver) -> bool:
        options = {**self.options, "stream": True}
        return bool(self.chat._should_stream(async_api=io.is_async, **options))

    async def reply(
        self, io: Driver, watcher: Watcher, sent: list[Any], on_text: OnText | None
    ) -> Any:
        """With `on_text`, it is streamed to that."""
        from langchain_core.language_models._utils import _normalize_messages

        chat, messages, run_id = self.chat, convert_to_messages(sent), uuid4()
        told: list[str] = []  # text that `on_text` has had, and the watcher has not
        patience = self.patience if on_text else None
        if on_text and patience:
            runs = TextRuns(chat.async_client, on_text)
            chat, told = untimed(chat, async_client=runs), runs.told
        elif self.patience:
            chat = chat.model_copy()
            vars(chat)["_agenerate"] = converted_in_place(self.chat)

        async def take(*_: Any, chunk: Any, **__: Any) -> None:
            watcher.on_llm_new_token(run_id=run_id, chunk=chunk)
            if told:
                told.clear()
            elif on_text is not None:
                await on_text(str(chunk.message.text))

        async def generate() -> Any:
            kind: Any = AsyncCallbackManagerForLLMRun if io.is_async else CallbackManagerForLLMRun
            manager = kind(run_id=run_id, handlers=[], inheritable_handlers=[])
            manager.on_llm_new_token = take if io.is_async else lambda *a, **k: drive(take(*a, **k))
            method = chat._agenerate_with_cache if io.is_async else chat._generate_with_cache
            options = {**self.options, "stream": True} if on_text else self.options
            made = method(_normalize_messages(messages), run_manager=manager, **options)
            return await made if io.is_async else made

        self._announce(watcher, messages, run_id)
        try:
            result = await (
                silence.awaited(generate, watcher, patience) if patience else generate()
            )
        except BaseException as error:
            if told:
                await take(chunk=ChatGenerationChunk(message=AIMessageChunk(content="".join(told))))
            watcher.on_llm_error(error, run_id=run_id)
            raise
        response = LLMResult(generations=[result.generations], llm_output=result.llm_output)
        watcher.on_llm_end(response, run_id=run_id)
        return result.generations[0].message

    def _announce(self, watcher: Watcher, messages: list[BaseMessage], run_id: UUID) -> None:
        """In the words of LangChain's callback, so that a replay finds the same request."""
        from langchain_core.language_models.chat_models import _format_for_tracing  # slow to import

        watcher.on_chat_model_start(
            None,
            [_format_for_tracing(messages)],
            run_id=run_id,
            invocation_params=self.chat._get_invocation_params(**self.options),
            metadata={**self.chat._get_ls_params(**self.options), **(self.chat.metadata or {})},
        )
