"""Numbers in what a program prints: one value, residuals, or outputs as NAME = VALUE."""

import contextlib
import json
import re
from typing import Any

from surefoot.blackbox.outputs import flatten_outputs

MAX_LINE = 10_000
"""A longer line is not searched for NAME = VALUE."""
_NUMBER = re.compile(
    r"(?<![\w.])[-+]?(?:(?:\d+\.?\d*|\.\d+)(?:[ed][-+]?\d+)?(?!\.?\d)|(?:nan|inf(?:inity)?)\b)",
    re.I,
)
_DECIMAL_COMMA = re.compile(r"(?<![\d.,])(0|\d+(?!,\d{3}(?!\d))),(\d+)(?![\d.,])")
_ANSI_ESCAPE = re.compile(r"\x1b\[[\d;]*[a-zA-Z]")
# A dash that may be the number's sign or not, as in ENERGY-76.4, -$5.20 and "= - 5".
_DOUBTFUL_BEFORE = re.compile(r"(?:[-‐‑‒–—]|-(?:[$£€¥(]|[A-Z]{3}) ?|(?:^|[=:])\s*[-–] +)$")
# The rest of a number in another notation, as in 1m2.3s, 0x1F, 1_000, 1.#INF, 2.5k and 5.2-.
_DOUBTFUL_AFTER = re.compile(r"[^\W\d]+\d|#|[kM]\b|-(?:\s|$)|[²³½¼¾]")
_LABEL = re.compile(
    r"""(?<![\w.+-])(?P<name>[^\W\d][\w./-]*(?:[ ][\w./-]+){0,7})["']?"""
    r"""(?P<brackets>[ ]?[(\[][^()\[\]=:]{0,30}[)\]])?[ \t.]*[=:]"""
)


def parse_output(text: str, pattern: re.Pattern[str] | None, *, many: bool) -> list[float]:
    """The numbers in the last line or the pattern's last match. A `ValueError` says why not."""
    text = _plain(text)
    if pattern is None:
        part = text.rpartition("\n")[2]
    elif matches := list(pattern.finditer(text)):
        part = matches[-1][1 if pattern.groups else 0] or ""
    else:
        raise ValueError(f"nothing that it printed matches {pattern.pattern!r}.")
    numbers = _numbers(part, many=many)
    if not numbers:
        where = f" in {part[-100:]!r}" if part else ""
        raise ValueError(f"it printed no number{where}.")
    if len(numbers) > 1 and not many:
        raise ValueError(
            f"it printed {len(numbers)} numbers in {part[-100:]!r}. Pick one with --objective or "
            "--pattern, or take them all with --residuals."
        )
    return numbers


def parse_named(text: str) -> dict[str, Any]:
    """A JSON object; or else each NAME = VALUE, NAME: VALUE and JSON line. The last one counts.

    A value that is not clearly one number stays text, so that no earlier one stands in for it.
    """
    text = _plain(text)
    if (outputs := _json_object(text)) is not None:
        return outputs
    outputs = {}
    for line in text.split("\n"):
        if (found := _json_object(line)) is not None:
            outputs |= found
        elif len(line) <= MAX_LINE:
            outputs |= flatten_outputs(_labelled_values(line))
    return outputs


def _plain(text: str) -> str:
    text = re.sub(r"\r\n?", "\n", _ANSI_ESCAPE.sub("", text))
    return text.replace("\N{MINUS SIGN}", "-").replace("\N{NO-BREAK SPACE}", " ").strip()


def _numbers(text: str, *, many: bool) -> list[float]:
    if not many and len(_NUMBER.findall(text)) == 2:
        text = _DECIMAL_COMMA.sub(r"\1.\2", text)
    matches = list(_NUMBER.finditer(text))
    for match in matches if many or len(matches) == 1 else ():
        before = text[max(match.start() - 20, 0) : match.start()]
        sign_matters = not many  # Residuals are squared.
        if (sign_matters and _DOUBTFUL_BEFORE.search(before)) or _DOUBTFUL_AFTER.match(
            text, match.end()
        ):
            raise ValueError(
                f"it printed {text[-100:]!r}, which can be read in more than one way. Print a "
                "plain number, or pick it out with --pattern."
            )
    return [_to_float(match[0]) for match in matches]


def _to_float(text: str) -> float:
    return float(text.lower().replace("d", "e"))


def _json_object(text: str) -> dict[str, Any] | None:
    if text.lstrip().startswith("{"):
        with contextlib.suppress(ValueError, RecursionError):
            return flatten_outputs(json.loads(text))
    return None


def _labelled_values(line: str) -> dict[str, object]:
    labels = list(_LABEL.finditer(line))
    names, starts = [label["name"] for label in labels], [label.start() for label in labels]
    for index in range(1, len(labels)):
        # The first word may be the value before. A unit stays, as it could be part of the name.
        if " " in names[index] and not line[labels[index - 1].end() : starts[index]].strip():
            first, _, names[index] = names[index].partition(" ")
            starts[index] += len(first)
    values = {}
    for name, label, end in zip(names, labels, [*starts[1:], None], strict=False):
        if text := line[label.end() : end].strip(" \t,;|'\"}"):
            values[name.rstrip(". ") + (label["brackets"] or "")] = _value(text)
    return values


def _value(text: str) -> object:
    """A number with any unit, or a list in brackets; otherwise the text."""
    if text.startswith("[") and text.endswith("]"):
        items = re.findall(r"[^][,;\s]+", text)
        return list(map(_to_float, items)) if items and all(map(_NUMBER.fullmatch, items)) else text
    # A unit such as kg/m^3 or 1/s has digits of its own.
    bare = re.sub(r"(?<=[^\W\d])(?:\^|\*\*)[-+]?\d|\b1/(?=[^\W\d])", "", text)
    with contextlib.suppress(ValueError):
        numbers = _numbers(bare, many=False)
        if len(numbers) == 1 and _NUMBER.match(bare.lstrip("$£€¥")):
            return numbers
    return text
