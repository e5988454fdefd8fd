"""Reads cases from JSON Lines, JSON and CSV files."""

from __future__ import annotations

import csv
import io
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from perdure._project import json_text
from perdure._project.errors import UsageError
from perdure.evals._cases import FIELDS, Case, CaseError, checked_case, misspelt

_COLUMN = re.compile(r"(?is)(input|output)s?(?:[._](.+))?")
_ALWAYS_JSON = ("answers", "context")
_TOTAL = re.compile(
    r"(?i)\W*(grand |sub[ -]?)?"
    r"(totals?|totale|totaal|sum|summe|gesamt\w*|average|avg|mean|合計|合计|总计|итого)"
    r"(\W+\d[\d.,]*( \w+)?|\s*\(.*\))?\W*"
)
_HEADER = "Name the columns inputs and outputs, or inputs.KEY and outputs.KEY."

_Found = Iterator[tuple[str, Any]]  # each case, after the place where it stands


def read_cases(path: str | os.PathLike[str]) -> list[Case]:
    """The cases of a .jsonl, .json, .csv or .tsv file. `CaseError` names a fault and its line."""
    file = Path(path)
    if (read := _READERS.get(file.suffix.lower())) is None:
        raise CaseError(f"{file}: the name of a file of cases ends in {', '.join(_READERS)}.")
    try:
        text = file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = len((error.object[: error.start] + b".").splitlines())
        raise CaseError(f"{file}, line {line}: this is not UTF-8. Save it as UTF-8.") from None
    if not (cases := [checked_case(case, where) for where, case in read(text, str(file))]):
        raise CaseError(f"{file} has no cases.")
    return cases


def _parsed(text: str, where: str, advice: str = "") -> Any:
    try:
        return json_text.parse(text, where)
    except UsageError as error:
        # The parser counts lines from the start of `text`, which may be a part of the file.
        said = str(error) if "\n" in text else str(error).replace(" line 1, column ", " column ", 1)
        raise CaseError(said + advice) from None


def _json_lines(text: str, file: str) -> _Found:
    for number, line in enumerate(text.split("\n"), 1):  # `splitlines` would split inside strings
        if line.strip():
            where = f"{file}, line {number}"
            yield where, _parsed(line, where, " JSON Lines has one whole case on each line.")


def _json(text: str, file: str) -> _Found:
    if not isinstance(cases := _parsed(text if text.strip() else "[]", file), list):
        raise CaseError(f"{file} must hold a list of cases. For one on each line, name it .jsonl.")
    return ((f"{file}, case {number}", case) for number, case in enumerate(cases, 1))


class _Column(NamedTuple):
    title: str
    field: str
    key: str | None  # within the field
    is_json: bool

    @classmethod
    def titled(cls, title: str) -> _Column:
        title = title.strip()
        name = re.sub(r"(?i):json$", "", title)
        if found := _COLUMN.fullmatch(name):
            return cls(title, f"{found[1].lower()}s", found[2], name != title)
        field = name.lower() if name.lower() in FIELDS else name
        return cls(title, field, None, name != title or field in _ALWAYS_JSON)

    def value(self, cell: str, where: str) -> Any:
        is_object = (
            self.field in ("inputs", "outputs") and not self.key and cell.lstrip()[:1] == "{"
        )
        if self.is_json or is_object:
            return _parsed(cell, f"{where}: the cell under {self.title!r}")
        return cell


def _table(text: str, file: str) -> _Found:
    (where, header), *rows = [*_rows(text, file)] or [(file, [])]
    columns, firsts = _columns(header, where) if header else [], set()
    for number, (where, cells) in enumerate(rows, 1):
        if cells == header:
            raise CaseError(f"{where}: this repeats the header. Remove the line.")
        first, *others = filter(None, map(str.strip, cells))
        # Further up, only one with gaps and figures alone. A word that begins cases is no label.
        sums_up = len(others) + 1 < len(header) and not any(map(str.isalpha, "".join(others)))
        if _TOTAL.fullmatch(first) and first not in firsts and (sums_up or number == len(rows)):
            raise CaseError(
                f"{where}: the row that begins with {first!r:.60} looks like a spreadsheet's "
                "total, and not like a case. Remove it or, if it is a case, use JSON Lines."
            )
        firsts.add(first)
        yield where, _case(columns, cells, where)


def _rows(text: str, file: str) -> Iterator[tuple[str, list[str]]]:
    """Those that are not empty. The header shows what stands between two cells."""
    header, line = text.lstrip().partition("\n")[0], 1
    mark = max(",;\t", key=header.count)
    spaced = f"{mark} " in header
    reader = csv.reader(io.StringIO(text), delimiter=mark, skipinitialspace=spaced, strict=True)
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield f"{file}, line {line}", cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise CaseError(
            f"{file}, line {line}: {error}. Check the row's quotes, or use JSON Lines."
        ) from None


def _columns(header: list[str], where: str) -> list[_Column]:
    columns = [_Column.titled(title) for title in header]
    fields = {column.field for column in columns}
    if "inputs" not in fields:
        raise CaseError(
            f"{where}: the first row must be the header, and {header!r:.200} has no column of "
            f"inputs. {_HEADER}"
        )
    for place, column in enumerate(columns):
        unused = [field for field in FIELDS if field not in fields]
        if column.field not in FIELDS and (meant := misspelt(column.field, unused)):
            raise CaseError(f"{where}: unknown column {column.title!r}. Did you mean {meant!r}?")
        for other in columns[:place] if column.title else ():
            overlaps = other.key == column.key or None in (other.key, column.key)
            if other.field == column.field and overlaps:
                raise CaseError(
                    f"{where}: the columns {other.title!r} and {column.title!r} give the same "
                    "thing. Remove or rename one."
                )
    return columns


def _case(columns: list[_Column], cells: list[str], where: str) -> dict[str, Any]:
    width = max(place for place, column in enumerate(columns, 1) if column.title)
    if len(cells) < width or any(map(str.strip, cells[width:])):
        raise CaseError(
            f"{where}: the header has {width} columns, and this row has {len(cells)}. Give each "
            "column a cell, and put quotes around a cell that holds the separator."
        )
    for place, (column, cell) in enumerate(zip(columns, cells, strict=False), 1):
        if cell.strip() and not column.title:
            raise CaseError(f"{where}: column {place} has a value, and no name in the header.")
    filled = {column.field for column, cell in zip(columns, cells, strict=False) if cell.strip()}
    case: dict[str, Any] = {}
    for column, cell in zip(columns, cells, strict=False):
        if column.field in filled and (cell.strip() or not column.is_json):
            into = case.setdefault(column.field, {}) if column.key else case
            into[column.key or column.field] = column.value(cell, where)
    if "inputs" not in case:
        raise CaseError(f"{where}: the row's inputs are empty. Fill them in, or remove the row.")
    return case


_READERS = {
    ".jsonl": _json_lines,
    ".ndjson": _json_lines,
    ".json": _json,
    ".csv": _table,
    ".tsv": _table,
}
