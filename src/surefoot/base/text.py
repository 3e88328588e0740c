"""Text from users' files, and numbers and tables for them to read."""

from collections.abc import Sequence

from charset_normalizer import from_bytes

ENCODINGS = ["utf_8", "utf_16", "cp1252"]


def decode(data: bytes) -> str | None:
    """The text in UTF-8, UTF-16 or Windows-1252; None if the bytes are in none of those."""
    match = from_bytes(data, cp_isolation=ENCODINGS, threshold=1.0).best()
    return None if match is None else str(match)


def format_number(value: float) -> str:
    """Four significant digits, or every digit before the point."""
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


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
