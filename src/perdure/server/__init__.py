"""The HTTP API that LangGraph's clients speak, over the thread service and the queue.

A request passes `guard` (Host, Origin, size) and `auth`, and one of `routes` then reads or writes.
A worker takes the queued runs, and `hosting` gives it the project. Only `app`, `embedding`,
`guard`, `routes` and `serving` need FastAPI, so a worker can serve the queue without.
"""

from typing import TYPE_CHECKING, Any

from perdure._model.extras import install_command

if TYPE_CHECKING:
    from perdure.server.embedding import create_app

__all__ = ["create_app"]


def __getattr__(name: str) -> Any:
    if name != "create_app":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        from perdure.server.embedding import create_app
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"create_app() needs the extra `server`: {install_command('server')}"
        ) from error
    return create_app
