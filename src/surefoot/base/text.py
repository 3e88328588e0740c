"""Text as people save it, and numbers for them to read."""

import codecs
import re
from collections.abc import Sequence


def decode(data: bytes) -> str:
    """From UTF-8, UTF-16 or what older Windows editors save, with plain line ends and spaces."""
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError:
        text = data.decode("utf-16" if wide else "cp1252", errors="replace")
    return re.sub(r"\r+\n?", "\n", text).replace("\N{NO-BREAK SPACE}", " ")


def number(value: float) -> str:
    """Four significant digits, or every digit before the point."""
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def table(rows: Sequence[Sequence[str]]) -> str:
    """Columns lined up: the first to the left, the others to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows
    )
