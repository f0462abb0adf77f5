"""A channel is named `DETECTOR.measure`, or just `DETECTOR` if its measure is not known."""

import re
import unicodedata
from functools import lru_cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

MAX_NAME_LENGTH = 200
ADDITIVE_MEASURES = ("count", "volume")

_CHANNEL_PATTERN = re.compile(r"(.+)\.([^\W\d]\w*)", re.DOTALL)
_UNICODE_SPACE = re.compile("[\u00a0\u2000-\u200a\u202f\u205f\u3000]")
# Soft hyphen, zero-width space, direction marks, word joiner and byte-order mark.
_INVISIBLE = re.compile("[\u00ad\u200b\u200e\u200f\u2060\ufeff]")


def normalize_name(name: str) -> str:
    """Normalize Unicode and whitespace, so that names that look identical compare equal.

    >>> normalize_name("Main\\N{NO-BREAK SPACE}North\\N{ZERO WIDTH SPACE} ")
    'Main North'
    """
    if not name.isascii():
        name = unicodedata.normalize("NFC", _UNICODE_SPACE.sub(" ", _INVISIBLE.sub("", name)))
    return name.rstrip("\0").strip()  # fixed-width fields are padded with NUL


def build_channel_name(detector: str, measure: str) -> str:
    """Build the canonical channel name, with `measure` in snake case.

    >>> build_channel_name(" D11", "Avg Speed (km/h)")
    'D11.avg_speed_km_h'
    """
    detector = normalize_name(detector)
    measure = re.sub(r"\W+", "_", normalize_name(measure).lower()).strip("_")
    if measure[:1].isdigit():
        measure = f"_{measure}"
    return f"{detector}.{measure}" if measure else detector


@lru_cache(maxsize=1 << 16)
def split_channel(name: str) -> tuple[str, str]:
    """Return (detector, measure). The measure is empty if the name has none.

    >>> split_channel("A.1.count"), split_channel("A.1")
    (('A.1', 'count'), ('A.1', ''))
    """
    match = _CHANNEL_PATTERN.fullmatch(name)
    return (match[1], match[2]) if match else (name, "")


@lru_cache(maxsize=32)
def get_measures(channels: tuple[str, ...]) -> NDArray[np.str_]:
    """Return each channel's measure, shape (channel_count,). The array is cached and shared."""
    import numpy as np  # a top-level import would double the run time of `status`

    return np.array([split_channel(channel)[1] for channel in channels])


@lru_cache(maxsize=32)
def group_columns_by_measure(channels: tuple[str, ...]) -> list[NDArray[np.intp]]:
    """Return one array of column indices per distinct measure, in arbitrary order."""
    measures = get_measures(channels)
    return [(measures == measure).nonzero()[0] for measure in set(measures.tolist())]


def extract_group(detector: str, pattern: str | None) -> str | None:
    """Return the first capture group of `pattern` in `detector`, or else the whole match."""
    match = re.search(pattern, detector) if pattern else None
    return (match[1 if match.lastindex else 0] or None) if match else None


def is_valid_name(name: str) -> bool:
    """Whether a name is short and free of control characters, so safe in topics and logs."""
    return 0 < len(name) <= MAX_NAME_LENGTH and all(
        unicodedata.category(character) not in ("Cc", "Cs") for character in name
    )
