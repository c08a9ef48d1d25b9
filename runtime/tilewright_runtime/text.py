"""Amounts and tables, as people read them."""

from collections.abc import Sequence


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    scale, unit = (1e6, "us") if seconds < 1e-3 else (1e3, "ms") if seconds < 1 else (1, "s")
    return f"{figure(seconds * scale)} {unit}"


def figure(number: float | None) -> str:
    """Formats a number with at least three digits and no exponent."""
    if number is None:
        return "-"
    return f"{number:,.{0 if number >= 100 else 1 if number >= 10 else 2}f}"


def file_and_line(source: str | None) -> str:
    """Drops the folders from a source location."""
    return (source or "").rpartition("/")[2]


def table(titles: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    """Returns the lines of a table. A column whose title starts with `>` is aligned right."""
    cells = [[each.removeprefix(">") for each in titles], *rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    aligned = [str.rjust if each.startswith(">") else str.ljust for each in titles]
    return [
        "  ".join(align(x, n) for align, x, n in zip(aligned, row, widths, strict=True)).rstrip()
        for row in cells
    ]
