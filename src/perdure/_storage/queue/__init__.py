"""The queue: runs that are committed now, for any worker to perform. Every call blocks.

- A run is `pending`, then `running`, and then over. A thread's next run is the one that has begun
  or, failing that, its oldest due one.
- The write that claims a thread also claims its queued run, under the same token. A worker reads
  the thread's `queue_revision` before the run, and the claim fails if that has risen since.
- Each claim raises `attempts`, and whatever a worker writes afterwards names that number, so one
  that was given up for dead changes nothing.
- A run that has to wait for its thread is parked: it is `pending`, and never due. Parking checks
  the thread's token, and every claim of the thread ends it.
- A transaction on a thread's runs first locks the thread's row.
"""
