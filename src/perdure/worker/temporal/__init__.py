"""A scheduler on Temporal, for clusters. It needs the extra `temporal`, and Postgres.

The database says what is due, and its fencing says who may write. Temporal queues that work for
whichever worker has room, times it, and retries it when a worker falls silent. So a workflow that
is lost is started again, and one too many finds nothing to do.

`dispatch` starts a `workflow` for each thread that is due, and `scheduler` performs its activity.
`schedules` keeps a Temporal Schedule for each cron.
"""

from perdure._model.extras import install_command

try:
    import temporalio  # noqa: F401
except ImportError as error:
    raise ImportError(f"Temporal needs its SDK: {install_command('temporal')}") from error

from perdure.worker.temporal.connection import Temporal
from perdure.worker.temporal.scheduler import TemporalScheduler

__all__ = ["Temporal", "TemporalScheduler"]
