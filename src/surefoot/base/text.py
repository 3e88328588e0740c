"""Text from users' files, and numbers and tables for them to read."""

import math
from collections.abc import Sequence

from charset_normalizer import from_bytes

ENCODINGS = ["utf_8", "utf_16", "cp1252"]
MAX_DECIMALS = 12


def decode(data: bytes) -> str | None:
    """The text in UTF-8, UTF-16 or Windows-1252; None if the bytes are in none of those."""
    match = from_bytes(data, cp_isolation=ENCODINGS, threshold=1.0).best()
    return None if match is None else str(match)


def format_number(value: float) -> str:
    """Four significant digits, or every digit before the point."""
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def format_with_margin(value: float, margin: float) -> str:
    """Such as "11.8 ± 4.8": two digits of the margin, and the value to the same place."""
    if not 0 < margin < math.inf:
        return format_number(value)
    decimals = _decimals(margin)
    return f"{value:z,.{decimals}f} ± {margin:,.{decimals}f}"


def format_interval(low: float, high: float) -> str:
    """Such as "7.0 to 16.6", to the place that `format_with_margin` would give."""
    if not 0 < high - low < math.inf:
        return f"{format_number(low)} to {format_number(high)}"
    decimals = _decimals((high - low) / 2)
    return f"{low:z,.{decimals}f} to {high:z,.{decimals}f}"


def _decimals(margin: float) -> int:
    return min(max(1 - math.floor(math.log10(margin)), 0), MAX_DECIMALS)


def format_count(count: int, noun: str) -> str:
    """Such as "1 task" or "2,000 tasks"."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def format_table(rows: Sequence[Sequence[str]]) -> str:
    """Columns lined up: the first to the left, the others to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows
    )


def format_value(value: object) -> str:
    """A number to ten digits, and anything else as it prints, up to 200 characters."""
    return f"{value:.10g}" if isinstance(value, float) else f"{value!s:.200}"
