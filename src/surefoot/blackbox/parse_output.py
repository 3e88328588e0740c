"""Finding the value in what a program printed."""

import re

from surefoot.base.errors import InputError

_NUMBER = re.compile(
    r"(?<![\w.])[-+]?(?:(?:\d+\.?\d*|\.\d+)(?:[ed][-+]?\d+)?(?!\.?\d)|(?:nan|inf(?:inity)?)\b)",
    re.I,
)
_DECIMAL_COMMA = re.compile(r"(?<![\d.,])(0|\d+(?!,\d{3}(?!\d))),(\d+)(?![\d.,])")
_ANSI_ESCAPE = re.compile(r"\x1b\[[\d;]*[a-zA-Z]")


def compile_pattern(pattern: str | None) -> re.Pattern[str] | None:
    try:
        return None if pattern is None else re.compile(pattern, re.MULTILINE)
    except re.error as error:
        raise InputError(
            f"pattern={pattern!r} is not a regular expression: {error}. Try 'loss: (\\S+)'."
        ) from None


def parse_output(text: str, pattern: re.Pattern[str] | None, *, many: bool) -> list[float]:
    """The numbers in the last line or the pattern's last match. A `ValueError` says why not."""
    text = re.sub(r"\r\n?", "\n", _ANSI_ESCAPE.sub("", text))
    text = text.replace("\N{MINUS SIGN}", "-").strip()
    if pattern is None:
        part = text.rpartition("\n")[2]
    elif matches := list(pattern.finditer(text)):
        part = matches[-1][1 if pattern.groups else 0] or ""
    else:
        raise ValueError(f"nothing that it printed matches {pattern.pattern!r}.")
    numbers = _NUMBER.findall(part)
    if len(numbers) == 2 and not many:
        numbers = _NUMBER.findall(_DECIMAL_COMMA.sub(r"\1.\2", part))
    if not numbers:
        where = f" in {part[-100:]!r}" if part else ""
        raise ValueError(f"it printed no number{where}.")
    if len(numbers) > 1 and not many:
        raise ValueError(
            f"it printed {len(numbers)} numbers in {part[-100:]!r}. Pick one with --pattern, or "
            "take them all with --residuals."
        )
    return [float(number.lower().replace("d", "e")) for number in numbers]
