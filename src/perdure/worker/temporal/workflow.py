"""All that Temporal knows of a run or a tick: one activity, and the id of its thread or cron."""

from __future__ import annotations

from datetime import timedelta

from temporalio import workflow
from temporalio.common import RetryPolicy

ADVANCE, FIRE = "perdure.advance", "perdure.fire"
HEARTBEAT = 1.0  # seconds

# Tasks that were handed to a worker as it died or froze are lost for these times.
SILENCE = timedelta(seconds=5)
DECISION = timedelta(seconds=5)

_LONGEST, _FIRING = timedelta(days=365), timedelta(seconds=60)
_ONCE = RetryPolicy(maximum_attempts=1)
_AGAIN = RetryPolicy(timedelta(seconds=0.5), 1.2, maximum_interval=timedelta(seconds=10))


# Changing what these do would break the replay of open workflows: give the new one a new name.
@workflow.defn(name="perdure.run", sandboxed=False)
class Advance:
    @workflow.run
    async def run(self, thread_id: str) -> str:
        outcome: str = await workflow.execute_activity(
            ADVANCE,
            thread_id,
            start_to_close_timeout=_LONGEST,
            heartbeat_timeout=SILENCE,
            retry_policy=_AGAIN,
        )
        return outcome


@workflow.defn(name="perdure.tick", sandboxed=False)
class Tick:
    @workflow.run
    async def run(self, cron_id: str) -> None:
        # Local, so that it waits for no run to end. If it fails the cron is late, and is started.
        await workflow.execute_local_activity(
            FIRE, cron_id, start_to_close_timeout=_FIRING, retry_policy=_ONCE
        )
