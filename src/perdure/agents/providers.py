"""From a name such as "gpt-4.1-mini" or "anthropic:claude-haiku-4-5" to a chat model."""

from __future__ import annotations

import os
import re
from importlib import import_module
from typing import Any, NamedTuple

from perdure._model.errors import SetupError
from perdure._model.extras import install_command


class ModelConfigError(SetupError, ValueError):
    """A model's name, package or key is wrong or missing."""


class _Provider(NamedTuple):
    names: str  # a pattern for the names that need no prefix
    model_class: str
    key: str


_PROVIDERS = {
    "openai": _Provider(r"gpt-|chatgpt-|o\d|ft:", "ChatOpenAI", "OPENAI_API_KEY"),
    "anthropic": _Provider(r"claude-", "ChatAnthropic", "ANTHROPIC_API_KEY"),
}


def split(name: str) -> tuple[str, str]:
    """The provider, and its own name for the model."""
    for provider, known in _PROVIDERS.items():
        if re.match(known.names, name):
            return provider, name
    provider, _, model = name.partition(":")
    if not (provider and model):
        raise ModelConfigError(
            f"Cannot tell who serves the model {name!r}. Write 'provider:name', such as "
            "'openai:gpt-4.1-mini', or pass a LangChain chat model."
        )
    return provider, model


def load(name: str, **options: Any) -> Any:
    """`options` go only to the providers that are known here, since others take different ones."""
    provider, model = split(name)
    if provider not in _PROVIDERS:
        return _through_langchain(provider, model)
    known = _PROVIDERS[provider]
    module = _imported(f"langchain_{provider}", name, install_command(provider))
    if not (os.environ.get(known.key) or "api_key" in options):
        raise ModelConfigError(
            f"The model {name!r} needs a key. Set the environment variable {known.key}, or pass "
            f"model={known.model_class}(model={model!r}, api_key=...)."
        )
    return getattr(module, known.model_class)(model=model, **options)


def _through_langchain(provider: str, model: str) -> Any:
    name = f"{provider}:{model}"
    chat_models = _imported("langchain.chat_models", name, "pip install langchain")
    try:
        return chat_models.init_chat_model(model, model_provider=provider)
    except (ImportError, ValueError) as error:
        raise ModelConfigError(f"Cannot make the model {name!r}: {error}") from error


def _imported(module: str, name: str, command: str) -> Any:
    try:
        return import_module(module)
    except ImportError as error:
        raise ModelConfigError(
            f"The model {name!r} needs a package that is not installed: {command}"
        ) from error
