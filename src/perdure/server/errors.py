"""How the server says no."""

from __future__ import annotations

from collections.abc import Mapping

from perdure._model.errors import PerdureError


class Refused(PerdureError):
    """Becomes a response with this status, and with the message under `detail`."""

    def __init__(self, status: int, detail: str, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(detail)
        self.status, self.detail, self.headers = status, detail, headers


def not_found(kind: str, id: str) -> Refused:
    """Also for what is another user's, so that nobody learns that it exists."""
    return Refused(404, f"{kind} {id!r:.200} not found.")
