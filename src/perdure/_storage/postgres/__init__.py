"""The Postgres dialect. Nothing else imports psycopg, and this is imported only when it is used.

- No state lives in a server session, so a pooler may give each transaction another one.
- A batch of any size is one round trip. Every statement in it is fenced, so a batch that is
  refused changes nothing, needs no rollback, and can share its transaction with others.
- A transaction that is not safe to repeat carries a receipt, which can commit only once.
"""

from perdure._model.extras import install_command

try:
    import psycopg  # noqa: F401
except ImportError as error:
    raise ImportError(
        f"Postgres needs the psycopg driver: {install_command('postgres')}"
    ) from error
