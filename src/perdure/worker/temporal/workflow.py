"""All that Temporal knows of a run: one activity, and the id of its thread."""

from __future__ import annotations

from datetime import timedelta

from temporalio import workflow
from temporalio.common import RetryPolicy

ACTIVITY = "perdure.advance"
HEARTBEAT = 1.0  # seconds

# Tasks that were handed to a worker as it died or froze are lost for these times.
SILENCE = timedelta(seconds=5)
DECISION = timedelta(seconds=5)

_LONGEST = timedelta(days=365)
_AGAIN = RetryPolicy(timedelta(seconds=0.5), 1.2, maximum_interval=timedelta(seconds=10))


# Changing what this does would break the replay of open workflows: give the new one a new name.
@workflow.defn(name="perdure.run", sandboxed=False)
class Advance:
    @workflow.run
    async def run(self, thread_id: str) -> str:
        outcome: str = await workflow.execute_activity(
            ACTIVITY,
            thread_id,
            start_to_close_timeout=_LONGEST,
            heartbeat_timeout=SILENCE,
            retry_policy=_AGAIN,
        )
        return outcome
