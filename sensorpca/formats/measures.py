"""Measures, their units, and the channel naming rule that file and MQTT input share."""

from functools import lru_cache
from typing import Literal

from sensorpca.util.channels import build_channel_name, is_valid_name, normalize_name, split_channel

# Non-numeric text is an invalid reading in these fields, and a label in any other.
KNOWN_MEASURES = frozenset({"count", "flow", "occupancy", "speed", "volume", "value"})

# Lower-case null markers. A cell or field that holds one is not a reading.
NULL_MARKERS = frozenset({"", "-", "na", "n/a", "#n/a", "<na>", "nan", "none", "null", "\\n"})

Unit = Literal["%", "fraction", "km/h", "mph", "m/s"]

# Conversion factors to the internal units: % for occupancy, km/h for speed.
UNIT_FACTORS: dict[Unit | None, float] = {
    None: 1.0,
    "%": 1.0,
    "fraction": 100.0,
    "km/h": 1.0,
    "mph": 1.609344,
    "m/s": 3.6,
}

_MAX_INPUT_LENGTH = 1000  # characters; bounds the size of cache keys


def parse_channel_name(detector: str, measure: str = "") -> str | None:
    """Return the normalised channel name, or None if it would be invalid.

    If `measure` is empty or "value", `detector` may be a full channel name.

    >>> parse_channel_name("D11", "Count"), parse_channel_name(" D11.Count")
    ('D11.count', 'D11.count')
    >>> print(parse_channel_name("", "count"))
    None
    """
    return (
        _build_cached_name(detector, measure)
        if len(detector) + len(measure) < _MAX_INPUT_LENGTH
        else None
    )


@lru_cache(maxsize=1 << 16)
def _build_cached_name(detector: str, measure: str) -> str | None:
    detector = normalize_name(detector)
    if normalize_name(measure).lower() in ("", "value"):
        detector, measure = split_channel(detector)
    name = build_channel_name(detector, measure)
    return name if detector and is_valid_name(name) else None
