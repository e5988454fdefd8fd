"""The SQLite dialect: one connection in WAL mode, with every commit synced to disk.

- A signal handler may raise at the entry of any Python function, and after any C call. So nothing
  but a C call ends a transaction, or closes a cursor.
- No connection crosses a `fork`. SQLite would believe that the child has its parent's locks.
"""

from perdure._storage.sqlite.database import DEFAULT_TIMEOUT, SqliteDatabase

__all__ = ["DEFAULT_TIMEOUT", "SqliteDatabase"]
