"""What has become of a question, and of the run that brought an answer to it."""

from __future__ import annotations

from perdure._io.sync import SYNC, drive
from perdure._model.control import Command
from perdure._model.records import Answer, Question
from perdure._storage.log import RowLog
from perdure._threads import inspection, run_requests
from perdure._threads.data import to_data
from perdure._threads.inspection import Data


def fate_of(
    log: RowLog, thread_id: str, checkpoint_id: str, id: str
) -> tuple[Question | None, Data]:
    """The question `id` of the step that starts at the checkpoint, and how it stands."""
    # The queue first: an answer moves from there to the log, and must be found in one of them.
    queued = _queued_answer(log, thread_id, id)
    reader = log.reader(thread_id, None)
    moved = drive(reader.newest(SYNC, "")) != checkpoint_id
    saved = drive(reader.load(SYNC, "", checkpoint_id))
    records = inspection.node_records(saved) if saved else []
    question = next((q for r in records for q in r.questions if q.interrupt.id == id), None)
    is_open = not (moved or queued) and any(q.interrupt.id == id for q in inspection.pending(saved))
    receipts = [one for record in records for one in record.receipts if one.interrupt_id == id]
    answer = None if is_open else queued or next(reversed(receipts), None)
    told = answer and to_data({**answer._asdict(), "at": inspection.moment(answer.at)})
    return question, {"open": is_open, "moved": moved, "answer": told}


def _queued_answer(log: RowLog, thread_id: str, id: str) -> Answer | None:
    for run in log.queue.unfinished(thread_id):
        given = id in run.takes and run_requests.input_of(log.queue.request(run.run_id) or {})
        if isinstance(given, Command) and isinstance(given.resume, dict):
            return Answer(id, None, given.resume.get(id), run.user_id, run.created_at, "resume")
    return None
