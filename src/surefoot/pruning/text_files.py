"""Reading texts and their labels from .txt, .csv, .tsv and .jsonl files."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from surefoot.base.errors import InputError, did_you_mean
from surefoot.base.paths import wrap_read_error
from surefoot.base.text import decode

SUFFIXES = (".txt", ".csv", ".tsv", ".jsonl")
MAX_BYTES = 64 << 20
MAX_TITLE_LINES = 10
_TEXT_COLUMNS = (
    ("sentence1", "sentence2"), ("premise", "hypothesis"), ("question1", "question2"),
    ("question", "sentence"), ("query", "passage"), ("text", "text_pair"), ("text1", "text2"),
    ("text",), ("sentence",), ("tokens",), ("words",), ("messages",), ("review",), ("content",),
    ("document",), ("tweet",), ("comment",), ("message",),
)  # fmt: skip
_LABEL_COLUMNS = ("label", "labels", "ner_tags", "tags", "target", "class", "sentiment", "category")
_COLUMN_NAME = re.compile(r"(?!(nan|inf|null|none)$)[^\W\d]+([ -][^\W\d]+)?", re.IGNORECASE)
_KNOWN_COLUMNS = {*_LABEL_COLUMNS, *(name for names in _TEXT_COLUMNS for name in names)}


class Table(NamedTuple):
    """Without a header, the columns are named by their numbers from 1."""

    path: Path
    columns: dict[str, list[object]]
    lines: list[int]


class Columns(NamedTuple):
    texts: tuple[str, ...]
    """One, or two for a pair."""
    label: str | None


def read_text(path: Path) -> str:
    with wrap_read_error(path):
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path} is over {MAX_BYTES >> 20} MiB. A part of it will do as well.")
        text = decode(path.read_bytes())
    if text is None or "\0" in text:
        raise InputError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252.")
    return re.sub(r"\r+\n?", "\n", text)


def read_table(path: Path, named: Sequence[str], is_label: Callable[[object], bool]) -> Table:
    """`named` are the columns that the user asked for. They, and the labels, reveal a header."""
    text, suffix = read_text(path), path.suffix.lower()
    numbered = [(n, line) for n, line in enumerate(text.split("\n"), 1) if line.strip()]
    if not numbered:
        raise InputError(f"{path} is empty.")
    if suffix == ".txt":
        return Table(
            path, {"text": [line.strip() for _, line in numbered]}, [n for n, _ in numbered]
        )
    if suffix == ".jsonl":
        records = [_parse_record(path, number, line) for number, line in numbered]
        keys = list(dict.fromkeys(key for record in records for key in record))[:1000]
        columns = {key: [record.get(key) for record in records] for key in keys}
        return Table(path, columns, [number for number, _ in numbered])
    known = _KNOWN_COLUMNS | {_normalize(name) for name in named if not name.isdecimal()}
    rows = _parse_delimited(path, text, known)
    (_, first), *others = rows
    labels_begin_later = len(others) > 1 and any(
        _COLUMN_NAME.fullmatch(cell)
        and not is_label(cell)
        and all(is_label(row[index]) for _, row in others[:100])
        for index, cell in enumerate(first)
    )
    header = [str(number) for number in range(1, len(first) + 1)]
    if known.intersection(map(_normalize, first)) or labels_begin_later:
        header, rows = [cell or number for cell, number in zip(first, header, strict=True)], others
    if repeated := [name for name, count in Counter(map(_normalize, header)).items() if count > 1]:
        raise InputError(f"{path} has two columns called {repeated[0]!r}. Rename one.")
    if not rows:
        raise InputError(f"{path} has a header and no rows.")
    columns = {name: [row[index] for _, row in rows] for index, name in enumerate(header)}
    return Table(path, columns, [number for number, _ in rows])


def choose_columns(
    table: Table, texts: Sequence[str], label: str | None, is_label: Callable[[object], bool]
) -> Columns:
    """Those that the user named; or else by their usual names; or else the only ones possible."""
    names = {_normalize(name): name for name in table.columns}
    if len(texts) > 2:
        raise InputError("--text-column takes one column, or two for a pair of texts.")
    chosen = tuple(_find(table, name) for name in texts)
    label = None if label is None else _find(table, label)
    free = {key: name for key, name in names.items() if name != label and name not in chosen}
    usual = (tuple(free[key] for key in keys) for keys in _TEXT_COLUMNS if free.keys() >= set(keys))
    chosen = chosen or next(usual, ())
    label = label or next((free[key] for key in _LABEL_COLUMNS if key in free), None)
    others = {name: x for name, x in table.columns.items() if name != label and name not in chosen}
    if label is None:
        # A few bad labels do not hide the column, so that they are named later.
        possible = [n for n, x in others.items() if sum(map(is_label, x)) >= 0.75 * len(x)]
        if len(possible) > 1:
            raise _ambiguous(table, "labels", possible, "--label-column")
        label = possible[0] if possible else None
    if not chosen:
        possible = [n for n, cells in others.items() if n != label and any(map(_is_words, cells))]
        if len(possible) != 1:
            raise _ambiguous(table, "text", possible or list(table.columns), "--text-column")
        chosen = (possible[0],)
    return Columns(chosen, label)


def _ambiguous(table: Table, what: str, names: Sequence[str], flag: str) -> InputError:
    return InputError(
        f"In {table.path}, the {what} could be in the column {' or '.join(map(repr, names[:6]))}. "
        f"Say which with {flag}."
    )


def _find(table: Table, name: str) -> str:
    columns = list(table.columns)
    found = [column for column in columns if _normalize(column) == _normalize(name)]
    if not found and name.isdecimal() and 1 <= int(name) <= len(columns):
        return columns[int(name) - 1]
    if not found:
        raise InputError(
            f"{table.path} has no column {name!r}, but {', '.join(columns[:10])}."
            f"{did_you_mean(name, columns)}"
        )
    return found[0]


def _normalize(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def _is_words(cell: object) -> bool:
    return isinstance(cell, str) and any(map(str.isalpha, cell))


def _parse_record(path: Path, number: int, line: str) -> dict[str, object]:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        reason = getattr(error, "msg", "too deep")
        raise InputError(
            f"{path}, line {number}: it is not valid JSON ({reason}). Give one object on each line."
        ) from None
    if not isinstance(record, dict | str):
        raise InputError(f'{path}, line {number}: it must be an object, such as {{"text": "..."}}.')
    return {"text": record} if isinstance(record, str) else record


Rows = list[tuple[int, list[str]]]
"""The cells of each row, with the line on which it ends."""


def _parse_delimited(path: Path, text: str, known: set[str]) -> Rows:
    """The separator is the one that gives most rows one width. Quotes may be plain characters."""
    quotings = [(csv.QUOTE_MINIMAL, True), (csv.QUOTE_NONE, False), (csv.QUOTE_MINIMAL, False)]
    dialects = [(mark, *quoting) for quoting in quotings for mark in "\t;|,"]
    parses = [_from_header(_split(path, text, *dialect), known) for dialect in dialects]

    def rating(rows: Rows) -> tuple[bool, bool, float]:
        ((width, count),) = Counter(len(cells) for _, cells in rows).most_common(1) or [(0, 0)]
        regular = count / (len(rows) or 1)
        has_header = width > 1 and bool(known.intersection(map(_normalize, rows[0][1])))
        return has_header, width > 1 and regular > 0.5, regular

    rows = max(parses, key=rating)
    if not rows:
        raise InputError(f"{path} has no rows.")
    width = len(rows[0][1])
    for number, cells in rows:
        if len(cells) < width or any(cells[width:]):
            raise InputError(
                f"{path}, line {number}: it has {len(cells)} cells, and line {rows[0][0]} has "
                f"{width}. Put quotes around a text that holds the separator."
            )
    filled = [index for index in range(width) if any(cells[index] for _, cells in rows)]
    return [(number, [cells[index] for index in filled]) for number, cells in rows]


def _split(path: Path, text: str, mark: str, quoting: int, strict: bool) -> Rows:
    options = {"delimiter": mark, "quoting": quoting, "skipinitialspace": True, "strict": strict}
    reader = csv.reader(io.StringIO(text), **options)  # type: ignore[arg-type]
    try:
        rows = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    except csv.Error:
        if quoting == csv.QUOTE_NONE:  # Nothing else can fail without quotes.
            raise InputError(
                f"{path}, line {reader.line_num}: it has over {csv.field_size_limit():,} "
                "characters. Save such texts as .jsonl."
            ) from None
        return []
    return [(number, cells) for number, cells in rows if any(cells)]


def _from_header(rows: Rows, known: set[str]) -> Rows:
    """Without any title: comments, and lines of one cell each that come before a header."""
    for index, (_, cells) in enumerate(rows[:MAX_TITLE_LINES]):
        if known.intersection(map(_normalize, cells)):
            return rows[index:]
        if sum(map(bool, cells)) > 1 and not cells[0].startswith("#"):
            return (
                rows[index:] if all(each[0].startswith("# ") for _, each in rows[:index]) else rows
            )
    return rows
