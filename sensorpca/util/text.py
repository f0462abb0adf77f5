"""Formatting of lists and numbers for messages."""

from collections.abc import Iterable


def format_list(names: Iterable[str], max_count: int = 4) -> str:
    """
    >>> format_list("ABC"), format_list("AABCDEFG")
    ('A, B and C', 'A, B, C, D and 3 more')
    """
    unique_names = list(dict.fromkeys(names))
    if len(unique_names) > max_count + 1:
        unique_names[max_count:] = [f"{len(unique_names) - max_count} more"]
    return " and ".join(filter(None, [", ".join(unique_names[:-1]), *unique_names[-1:]]))


def format_number(number: float) -> str:
    """
    >>> format_number(3601.2), format_number(99.7), format_number(0.256)
    ('3601', '100', '0.26')
    """
    return f"{number:.0f}" if abs(number) >= 10 else f"{number:.2g}"
