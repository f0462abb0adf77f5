"""Infers the `PayloadMapping` of JSON documents from their content, to suggest it in an error."""

import re
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

from sensorpca.formats import headings
from sensorpca.formats.errors import LayoutKeys
from sensorpca.formats.times.date_formats import EPOCH_DIGITS, is_date

_MAX_RECORDS = 5000
_MAX_FIELDS = 200
_MAX_DEPTH = 6

Record = dict[str, Any]  # scalar values by path


def infer_mapping(documents: Sequence[Any]) -> LayoutKeys:
    """Return the keys of a `PayloadMapping`, or {} if the records have no time or no measure.

    >>> infer_mapping([{"data": [{"site": 7, "at": "2027-01-04T07:00Z", "n": {"car": 3}}]}])
    {'records': 'data', 'time': 'at', 'detector': 'site', 'measures': {'n.car': 'car'}}
    """
    lists = {
        path: value
        for path, value in _iterate_fields(documents[0] if documents else None)
        if type(value) is list and any(map(_has_time, value[:5]))
    }
    records_path = max(lists, key=lambda path: len(lists[path]), default="")
    messages = (
        dict(_iterate_fields(document)).get(records_path, document) for document in documents
    )
    nodes = (
        node for message in messages for node in (message if type(message) is list else [message])
    )
    records = [_flatten_record(node) for node in islice(nodes, _MAX_RECORDS) if type(node) is dict]
    samples = {
        path: value for record in records for path, value in record.items() if value is not None
    }
    time_paths = [path for path, value in samples.items() if _is_time(path, value)]
    if not time_paths or len(samples) > _MAX_FIELDS:
        return {}
    # The measurement time varies most; of a period's two ends, the start is preferred.
    time_path = max(
        time_paths,
        key=lambda path: (
            not re.search(r"updat|creat|receiv|modif|insert", path.lower()),
            _count_distinct(records, [path]),
            not headings.is_end_time_heading(path),
        ),
    )
    paths = [path for path in samples if path not in time_paths]
    detector_paths = _find_detector_paths(
        records, time_path, {path: samples[path] for path in paths}
    )
    numeric_paths = [
        path
        for path in paths
        if path not in detector_paths
        and re.fullmatch(r"-?\d+(\.\d+)?(e[-+]?\d+)?", str(samples[path]))
        and not _is_identifier_path(path)
    ]
    # A path such as counts.car or speed.mean names its measure in any of its parts.
    measure_paths = [path for path in numeric_paths if headings.find_measure(path)] or numeric_paths
    if not measure_paths:
        return {}
    names = [_get_field_name(path) for path in measure_paths]
    measures = {
        path: name if names.count(name) == 1 else path.replace(".", "_")
        for path, name in zip(measure_paths, names, strict=True)
    }
    keys = {
        "records": records_path,
        "time": time_path,
        "stamp": "end" if headings.is_end_time_heading(time_path) else None,
        "detector": detector_paths[0] if len(detector_paths) == 1 else detector_paths,
        "measures": measures,
    }
    return {key: value for key, value in keys.items() if value}


def _find_detector_paths(records: list[Record], time_path: str, samples: Record) -> list[str]:
    """Return the paths of location ids, and of fields that distinguish simultaneous records."""
    identifiers = [path for path in samples if _is_identifier_path(path)]
    identifiers.sort(key=lambda path: not headings.is_location_heading(_get_field_name(path)))
    texts = [path for path, value in samples.items() if type(value) is str and not value.isdigit()]
    selected: list[str] = []
    for path in dict.fromkeys(identifiers + texts):
        is_record_id = _count_distinct(records, [path]) == len(records) > 1
        if type(samples[path]) not in (str, int) or (
            is_record_id and _count_distinct(records, [time_path]) > 1
        ):
            continue
        key = [time_path, *selected]
        # An id that is constant here may separate this file's records from another's.
        is_location_id = headings.is_location_heading(
            _get_field_name(path)
        ) and path.lower().endswith("id")
        if is_location_id or _count_distinct(records, [*key, path]) > _count_distinct(records, key):
            selected.append(path)
    constants = [path for path in identifiers + texts if _count_distinct(records, [path]) == 1]
    entity_ids = [path for path in constants if path.lower() == "id"]
    return list(dict.fromkeys(entity_ids + selected)) or constants[:1]


def _iterate_fields(node: Any, prefix: str = "", depth: int = 0) -> Iterator[tuple[str, Any]]:
    """Yield (path, scalar or list) for each leaf of the nested objects in `node`."""
    for key, value in node.items() if type(node) is dict and depth < _MAX_DEPTH else ():
        if type(value) is dict:
            yield from _iterate_fields(value, f"{prefix}{key}.", depth + 1)
        else:
            yield f"{prefix}{key}", value


def _flatten_record(node: Any) -> Record:
    return {path: value for path, value in _iterate_fields(node) if type(value) is not list}


def _count_distinct(records: list[Record], paths: list[str]) -> int:
    return len({tuple(map(record.get, paths)) for record in records})


def _get_field_name(path: str) -> str:
    return path.removesuffix(".value").rpartition(".")[2]


def _is_identifier_path(path: str) -> bool:
    name = _get_field_name(path)
    is_location = headings.is_location_heading(name) and not headings.find_measure(name)
    return is_location or headings.is_label_heading(name)


def _is_time(path: str, value: Any) -> bool:
    is_epoch = bool(EPOCH_DIGITS.fullmatch(str(value))) and not _is_identifier_path(path)
    return is_epoch or (type(value) is str and is_date(value))


def _has_time(node: Any) -> bool:
    return any(_is_time(path, value) for path, value in _flatten_record(node).items())
