"""Upgrades what format 1 sealed, when it is read. It told some things only by their text."""

from __future__ import annotations

import re
from typing import Any

from perdure._model.records import PARKED

Fields = dict[str, Any]


def upgraded_record(record: Fields) -> Fields:
    """The thawed fields of a task's record, changed in place."""
    name, questions = record["name"], record.get("questions")
    if type(name) is str and "#" in name and (call := re.fullmatch(r"(?s)(.*)#[0-9a-f]{12}", name)):
        record["name"], record["tool"] = call[1], True
    if type(questions) is list:
        record["questions"] = [_question(one) for one in questions]
    if len(record.get("error", ())) == 2:
        if record["error"] == ["GraphInterrupt", ""]:  # of an effect, which a pause stopped short
            record["harmless"] = True
        record["error"] = [*record["error"], _class_in(record["error"][0])]
    return record


def _question(fields: list[Any]) -> list[Any]:
    return [*fields, bool(re.search(r"#try\d+$", fields[1]))] if len(fields) == 7 else fields


def upgraded_failure(failure: Any) -> Any:
    """A thread's error."""
    match failure:
        case [str(summary), str(traceback)]:
            return [summary, traceback, _class_in(summary) if traceback else PARKED]
    return failure


def _class_in(summary: str) -> str:
    found = re.match(r"[A-Z]\w*(?=\(|$)", summary)
    return found[0] if found else ""


def upgraded_request(request: Fields) -> Fields:
    """Of a queued run or a cron, changed in place."""
    if "vouched" in request:
        request["preauthorized"] = request.pop("vouched")
    return request


def upgraded_event(event: list[Any]) -> list[Any]:
    """Format 1 kept the mode and the namespace as one name."""
    if len(event) == 3:
        mode, *ns = event[1].split("|")
        return [event[0], mode, event[2], ns]
    return event
