"""The process that `schemas` starts. It reads a line of JSON, and answers with one.

It is run by its path, which loads nothing else of the server's.
"""

from __future__ import annotations

import json
import signal
import sys
from functools import partial
from typing import Any

from perdure._model import json_schemas
from perdure._model.json_answers import final_answer
from perdure._model.unknown_keys import unknown_keys

_MOST_SAID = 20_000  # characters; each misfit quotes a part of the reply


def _answer(schema: dict[str, Any], given: str | dict[str, Any] | None) -> str:
    """Checks the schema itself, a reply's text against it, or a call's arguments."""
    try:
        if isinstance(given, dict):
            return json.dumps(["fits", unknown_keys(schema, given)[:100]])
        if given is None:
            json_schemas.checked(schema)
            return json.dumps(["fits", None])
        found = final_answer(given, partial(json_schemas.misfits, schema))
        return json.dumps(["fits", found])
    except ValueError as misfit:
        return json.dumps(["misfit", str(misfit)[:_MOST_SAID]])
    except RecursionError:
        return json.dumps(["unusable", "a $ref leads in a circle, or the nesting is too deep"])
    except Exception as error:  # a $ref that leads nowhere, above all
        return json.dumps(["unusable", str(error)[:_MOST_SAID]])


def _allow(seconds: float) -> None:
    """Of processor time. The kernel then ends this process, even if the server is gone."""
    if hasattr(signal, "setitimer"):
        signal.signal(signal.SIGPROF, signal.SIG_DFL)
        signal.setitimer(signal.ITIMER_PROF, seconds)


def main(seconds: float) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the server's, whose runs may drain
    _answer({}, None)  # so that imports count against nobody
    for line in sys.stdin.buffer:
        _allow(seconds)
        answer = _answer(*json.loads(line))
        _allow(0)
        print(answer, flush=True)


if __name__ == "__main__":
    main(float(sys.argv[1]))
