"""Classifies table columns by their headings."""

import re
from collections.abc import Sequence

from sensorpca.formats.measures import KNOWN_MEASURES
from sensorpca.util.channels import normalize_name

Row = Sequence[str]

MAX_KEY_COLUMNS = 500  # only this many leading columns are searched for times and locations

# Patterns of the headings that are recognised without a layout, in order of preference.
TIME_HEADINGS = ("_?time", "time_?stamp", "date_?time", "start_?time", "date", "ts", "epoch")
DAY_HEADINGS = ("day|d|dd|tag",)
HOUR_HEADINGS = ("hour", "hr", "stunde", "hh")
MINUTE_HEADINGS = ("minutes?|min|mm",)
DATE_PART_HEADINGS = ("year|yr|yyyy|jahr",), ("month|mo|m|monat",), DAY_HEADINGS
DETECTOR_HEADINGS = [
    f"{word}(_?(id|name|no))?" for word in ("detector", "sensor", "channel", "station")
]
ROW_NUMBER_HEADING = re.compile(r"|unnamed: \d+|__index_level_\d+__")

# Numeric columns that identify a row, a location or a date, and hold no measurements.
_LABEL = re.compile(
    r"(?i:#|no|nr|number|row|row_?(no|num|number)|index|(.*_|object|f|det)?id"
    r"|lat|latitude|lon|lng|longitude|year|yr|jahr|month|monat|day|weekday|day_of_week"
    r"|wochentag|wotag)\.?|.*[a-z]I[Dd]"
)
_LOCATION_ID = re.compile(
    r"id|(site|loop|lane|det|device|counter|location|link|segment)[ _]?(id|name|no)?"
)
# These patterns match single words from `_split_words`.
_MEASURE_WORDS = {
    "speed": re.compile(r"speeds?|velocity|geschwindigkeit|vitesse|velocidad|vmed|kmh|kph|mph"),
    "occupancy": re.compile(r"occupancy|occ|belegung|occupation|ocupaci[oó]n"),
    "flow": re.compile(r"flows?|intensity|intensidad|d[eé]bit"),
    "volume": re.compile(r"volumes?|vol"),
    "count": re.compile(r"counts?|anzahl"),
}
_QUALITY_WORD = re.compile(
    r"samples?|quality|flags?|status|errors?|(in)?valid|observed|obs|points|confidence|imputed"
    r"|missing|limit|std|stddev|lanes|records?|rows?"
)
_LOCATION_WORD = re.compile(
    r"detector|sensor|station|channel|site|loop|lane|det|device|counter|location|link|segment|gate"
    r"|camera|junction|intersection|road|street|direction|dir|approach|richtung|zählstelle|varco"
)
_VEHICLE_CLASS_WORD = re.compile(
    r"class\w*|categor\w*|kategorie|\w*klasse|fahrzeug\w*|vehicle|veh|veicol[oi]|fuel|euro|axles?"
)
_END_WORD = re.compile(r"(?<![a-z])(end|ende|ending|endtime)(?![a-z])")


def normalize_heading(heading: str) -> str:
    return normalize_name(heading).lower()


def find_column(headings: Row, patterns: Sequence[str]) -> tuple[int, ...]:
    """Return `(index,)` of the first match of the earliest matching pattern, or `()`."""
    normalized = [normalize_heading(heading) for heading in headings]
    for pattern in map(re.compile, patterns):
        for index, heading in enumerate(normalized):
            if pattern.fullmatch(heading) or pattern.fullmatch(heading.replace(" ", "_")):
                return (index,)
    return ()


def is_label_heading(heading: str) -> bool:
    """Whether `heading` denotes a row number, an id, a coordinate or a part of a date.

    >>> [is_label_heading(heading) for heading in ("SegmentID", "site id", "Nr.", "Madrid", "D1")]
    [True, True, True, False, False]
    """
    return bool(
        ROW_NUMBER_HEADING.fullmatch(normalize_heading(heading))
        or _LABEL.fullmatch(heading.replace(" ", "_"))
    )


def is_measure_heading(heading: str) -> bool:
    return not KNOWN_MEASURES.isdisjoint(re.split(r"[\W_]+", normalize_heading(heading)))


def find_measure(heading: str) -> str | None:
    """Return the traffic measure in `heading`, or None if it has none or is a quality field.

    >>> [find_measure(heading) for heading in ("AvgSpeed", "occ", "sample_count", "D1")]
    ['speed', 'occupancy', None, None]
    """
    words = _split_words(heading)
    if any(map(_QUALITY_WORD.fullmatch, words)):
        return None
    matches = (
        name for name, pattern in _MEASURE_WORDS.items() if any(map(pattern.fullmatch, words))
    )
    return next(matches, None)


def is_location_heading(heading: str) -> bool:
    return any(map(_LOCATION_WORD.fullmatch, _split_words(heading)))


def is_vehicle_class_heading(heading: str) -> bool:
    return any(map(_VEHICLE_CLASS_WORD.fullmatch, _split_words(heading)))


def _split_words(heading: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", normalize_heading(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", heading)))


def is_location_id_heading(heading: str) -> bool:
    return bool(_LOCATION_ID.fullmatch(normalize_heading(heading)))


def is_time_of_day_heading(heading: str) -> bool:
    return normalize_heading(heading) in ("hour", "stunde", "minute")


def is_end_time_heading(heading: str) -> bool:
    return bool(_END_WORD.search(normalize_heading(heading)))
