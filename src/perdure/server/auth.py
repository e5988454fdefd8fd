"""Who is calling, and what they may touch. Every route asks `Caller.may`, and nothing else."""

from __future__ import annotations

import hmac
import inspect
from asyncio import to_thread
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple
from uuid import UUID

from perdure._api.calls import MAX_USER_ID
from perdure._core import access
from perdure._model import labels
from perdure._model.labels import Labels
from perdure._model.users import User
from perdure._project.auth import wanted_arguments
from perdure._threads.failures import is_http_exception
from perdure.server import failures
from perdure.server.errors import Refused

Resource = Literal["threads", "assistants", "crons", "store"]


class Grant(NamedTuple):
    """The resources that a caller may touch in one way."""

    owner: str | None = None  # only theirs, because no handler has said otherwise
    labels: Labels = frozenset()  # only those whose metadata has these

    def covers(self, owner: str | None, metadata: Mapping[str, Any]) -> bool:
        if not access.is_theirs(self.owner, owner):
            return False
        return not self.labels or self.labels <= labels.of(metadata)


@dataclass(frozen=True)
class Caller:
    user: User | None = None  # None for the operator, who may do anything
    auth: Any = None

    @property
    def identity(self) -> str | None:
        return None if self.user is None else self.user["identity"]

    def handler(self, resource: Resource, action: str) -> Any:
        if self.auth is None:
            return None
        handlers, keys = self.auth._handlers, [(resource, action), (resource, "*"), ("*", action)]
        found = next((handlers[key] for key in keys if key in handlers), self.auth._global_handlers)
        return found[-1] if found else None

    async def may(self, resource: Resource, action: str, value: dict[str, Any]) -> Grant:
        """Run the most specific handler, which may change `value`. Raises 403 if it says no."""
        if self.user is None:
            return Grant()
        if (handler := self.handler(resource, action)) is None:
            return Grant(owner=self.identity)
        context = self.auth.types.AuthContext(
            permissions=self.user.permissions, user=self.user, resource=resource, action=action
        )
        with _refusals(403):
            verdict = await handler(ctx=context, value=value)
            if verdict is False:
                raise Refused(403, f"You may not {action} {resource}.")
            if verdict is None or verdict is True:
                return Grant()
            return Grant(labels=labels.required_by(verdict))


def as_uuid(id: str | None) -> UUID | str | None:
    """Handlers expect UUIDs. A script's thread may have any text as its id."""
    try:
        return UUID(id) if id is not None and str(UUID(id)) == id else id
    except ValueError:
        return id


OPERATOR = object()  # what a `find_user` of our own may return


class Authenticator:
    def __init__(
        self, api_key: str | None, auth: Any, find_user: Callable[[Any], Any] | None
    ) -> None:
        self._key, self._auth, self._find_user = api_key, auth, find_user
        self._wanted = () if auth is None else wanted_arguments(auth)

    async def identify(
        self, headers: Mapping[str, str], argument: Callable[[str], Awaitable[Any]]
    ) -> Caller:
        """`argument` gives each that the `authenticate` handler asks for, of this request."""
        if not (self._key or self._auth or self._find_user) or self._has_key(headers):
            return Caller()
        if self._find_user is not None:
            with _refusals(401):
                found = await _called(partial(self._find_user, await argument("request")))
                return Caller() if found is OPERATOR else Caller(_user(found))
        if self._auth is None:
            raise Refused(
                401,
                "This server needs its API key, as the header X-Api-Key or as a Bearer token.",
                {"WWW-Authenticate": "Bearer"},
            )
        with _refusals(401):
            given = {name: await argument(name) for name in self._wanted}
            found = await _called(partial(self._auth._authenticate_handler, **given))
            return Caller(_user(found), self._auth)

    def _has_key(self, headers: Mapping[str, str]) -> bool:
        scheme, _, token = headers.get("authorization", "").partition(" ")
        given = (headers.get("x-api-key", ""), token.strip() if scheme.lower() == "bearer" else "")
        key = self._key
        return bool(key) and any(
            hmac.compare_digest(one.encode("latin-1"), str(key).encode()) for one in given
        )


async def _called(handler: Callable[[], Any]) -> Any:
    """A sync one may wait for a network, which would stop every stream's heartbeat."""
    found = handler() if inspect.iscoroutinefunction(handler) else await to_thread(handler)
    return await found if inspect.isawaitable(found) else found


def _user(found: Any) -> User:
    fields = {"identity": found} if type(found) in (str, int, UUID) else _fields(found)
    identity = fields.get("identity")
    if not identity or not fields.get("is_authenticated", True):
        raise Refused(401, "The request is not authenticated.")
    if not isinstance(identity, str | int | UUID) or len(str(identity)) > MAX_USER_ID:
        raise TypeError(f"An identity must be text of at most {MAX_USER_ID} characters.")
    return User({**fields, "identity": str(identity)})


def _fields(found: Any) -> dict[str, Any]:
    if isinstance(found, Mapping):
        return dict(found)
    usual = ("identity", "display_name", "is_authenticated", "permissions")
    names = (*getattr(found, "__dict__", ()), *getattr(found, "__slots__", ()), *usual)
    fields = {}
    for name in (name for name in names if not name.startswith("_")):
        with suppress(AttributeError, NotImplementedError):  # Starlette's users may lack `identity`
            fields[name] = getattr(found, name)
    return {"identity": fields.get("username"), **fields}


@contextmanager
def _refusals(status: int) -> Iterator[None]:
    """A handler that fails lets nobody in, and its message, which may quote a token, stays here."""
    try:
        yield
    except Refused:
        raise
    except Exception as error:
        if is_http_exception(error):
            meant: Any = error
            raise Refused(meant.status_code, str(meant.detail), meant.headers) from None
        where = failures.logged(error, "An Auth handler failed")
        if isinstance(error, AssertionError):
            raise Refused(status, f"Access is denied. {where}") from None
        raise Refused(500, f"An Auth handler failed. {where}") from None
