"""Numbers for people to read."""


def number(value: float) -> str:
    """Four significant digits, or every digit before the point."""
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
