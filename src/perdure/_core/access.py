"""Who may do what with a thread. The engine, `Threads`, agents and the server all ask here.

A user of None is the operator: the program itself, or a server's caller with the API key.
"""

from __future__ import annotations

from perdure._model.constants import ANONYMOUS
from perdure._model.records import Question, Status


def is_theirs(user: str | None, owner: str | None) -> bool:
    """Whether `user` may read and steer the thread. One without an owner is the operator's."""
    return user is None or user == owner


def owner_in_run(owner: str | None, user: str | None, status: Status) -> str | None:
    """A user gets a thread that holds nothing yet. What the operator has begun stays theirs.

    Only an agent's call without a user may go on with that, since the operator named none either.
    """
    return user if owner is None and (status == "new" or user == ANONYMOUS) else owner


def may_answer(question: Question, user: str | None, is_guest: bool) -> bool:
    """A guest is a user whose thread it is not. A question that names its approvers binds all."""
    return not is_guest if question.allowed is None else user in question.allowed
