"""OpenTelemetry spans for runs, nodes, tools and model calls. Off until `enable` is called."""

from __future__ import annotations

from typing import TYPE_CHECKING

from perdure._model.extras import install_command

if TYPE_CHECKING:
    from opentelemetry.trace import TracerProvider

__all__ = ["disable", "enable"]


def enable(provider: TracerProvider | None = None, *, content: bool = False) -> None:
    """Trace the runs that start in this process from now on.

    Without a `provider`, spans go to the global one. If none is set by the first run, they are
    exported by OTLP over HTTP, as the standard `OTEL_*` variables say. With `content`, spans also
    hold messages, tools' arguments and results, and the text of errors.
    """
    try:
        from perdure.tracing import _switch
    except ModuleNotFoundError as error:
        if not (error.name or "").startswith("opentelemetry"):
            raise
        raise ImportError(f"Tracing needs OpenTelemetry: {install_command('otel')}") from error
    _switch.turn_on(provider, content)


def disable() -> None:
    """Trace no further runs. Those under way finish their spans."""
    from perdure._drive import bridge

    bridge.installed = getattr(bridge.installed, "untraced", bridge.installed)
