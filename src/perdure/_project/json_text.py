"""JSON that a person wrote: read strictly, with errors that say what to mend."""

from __future__ import annotations

import json
import math
import re
from collections import Counter
from typing import Any

from perdure._project.errors import UsageError


def parse(content: bytes | str, where: str) -> Any:
    """`where` names the file or the option, for the `UsageError`."""
    try:
        return json.loads(
            content, parse_float=_finite, parse_constant=_finite, object_pairs_hook=_unique
        )
    except json.JSONDecodeError as error:
        if not error.doc.strip():
            raise UsageError(f"{where} is empty. Give JSON, such as {{}}.") from None
        near = error.doc[max(error.pos - 20, 0) : error.pos + 20]
        cause = (
            f"{error.msg} at line {error.lineno}, column {error.colno}, near {near!r}{_slip(error)}"
        )
    except UnicodeDecodeError as error:
        cause = f"byte {error.start} is not {error.encoding.upper()}. Save it as UTF-8"
    except RecursionError:
        cause = "it is nested too deeply"
    except ValueError as error:
        cause = str(error)
    raise UsageError(f"{where} is not valid JSON: {cause}.")


def _slip(error: json.JSONDecodeError) -> str:
    """What editors' JSON allows, and the parser's message does not name."""
    before, rest = error.doc[: error.pos].rstrip(), error.doc[error.pos :]
    if rest.startswith(("//", "/*", "#")):
        return ". JSON has no comments"
    if re.match(r",\s*[\]}]", before[-1:] * (rest[:1] != ",") + rest):
        return ". Remove the comma after the last item"
    return ""


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text:.30} is not a finite number")
    return number


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {key!r:.60} appears twice in one object")
    return found
