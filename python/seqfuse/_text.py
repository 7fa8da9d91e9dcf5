"""Figures and tables as text."""

from collections.abc import Sequence


def printable(text: str) -> str:
    """With escapes for whatever a terminal would act on: names in a profile may hold anything."""
    return "".join(each if each.isprintable() else each.encode("unicode_escape").decode() for each in text)


def shortened(text: str, width: int) -> str:
    return text if len(text) <= width else text[: width - 3] + "..."


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    """A line for each row, with the columns aligned."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in cells]


def format_seconds(seconds: float) -> str:
    value, unit = (seconds * 1e6, "us") if seconds < 1e-3 else (seconds * 1e3, "ms") if seconds < 1 else (seconds, "s")
    return f"{value:.{2 if value < 10 else 1}f} {unit}"


def format_rate(rate: float, bound: str | None) -> str:
    if bound == "bytes":
        return f"{rate / 1e9:.1f} GB/s"
    return f"{rate / 1e12:.1f} TFLOP/s" if rate >= 1e13 else f"{rate / 1e12:.3f} TFLOP/s"


def format_bytes(size: float) -> str:
    power = min(max(int(size).bit_length() - 1, 0) // 10, 4)
    value = size / 1024**power
    return f"{value:.{1 if power and value < 10 else 0}f} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
