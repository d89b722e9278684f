"""Numbers as people read them, in a terminal or on a page."""

from fedscaffold._contract.checks import printable


def number(value: float, digits: int = 3) -> str:
    """To that many digits, or as many as keep a score that is not perfect from looking so."""
    while True:
        is_large = 10 ** (digits - 1) <= abs(value) < 1e9
        text = f"{value:,.0f}" if is_large else f"{value:.{digits}g}"
        if text not in ("1", "100") or value >= float(text) or digits > 8:
            return text
        digits += 1


def cell(value: object) -> str:
    match value:
        case None:
            return "-"
        case bool():
            return "yes" if value else "no"
        case float():
            return number(value, 4)
    return printable(str(value))


def byte_unit(count: float) -> tuple[str, int]:
    """The unit that suits that many bytes, and its size."""
    for power, unit in enumerate(("B", "KiB", "MiB", "GiB")):
        if count < 1024 ** (power + 1):
            return unit, 1024**power
    return "TiB", 1024**4


def byte_size(count: float) -> str:
    unit, size = byte_unit(count)
    return f"{count:.0f} B" if unit == "B" else f"{count / size:.1f} {unit}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def duration(seconds: float) -> str:
    for unit, length in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.1f} {unit}"
    return f"{seconds:.3g} s" if seconds >= 1 else f"{seconds:.2f} s"
