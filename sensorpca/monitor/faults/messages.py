"""The message of a fault incident. It states of each detector only what holds for that one."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from sensorpca.monitor.channel_metadata import ChannelMetadata
from sensorpca.pca.block import Channels
from sensorpca.util.arrays import BoolArray
from sensorpca.util.text import format_list, format_number


class _Templates(NamedTuple):
    """`singular` and `plural` may use {channel}, {observed} and {expected_clause}."""

    singular: str
    plural: str
    advice: str


_TEMPLATES = {
    "silent": _Templates(
        "no readings are coming", "no readings are coming", "check the power and the line"
    ),
    "impossible": _Templates(
        "readings such as {observed} are impossible",
        "readings are impossible ({channel} sent {observed})",
        "check the detector card",
    ),
    "stuck": _Templates(
        "occupied without a break",
        "occupied without a break",
        "check the loop or reset its card",
    ),
    "zero": _Templates(
        "reading zero{expected_clause}",
        "reading zero",
        "check the loops, or whether the road is closed",
    ),
    "frozen": _Templates(
        "repeating {observed}{expected_clause}",
        "repeating one value ({channel} {observed})",
        "restart the controller",
    ),
    "constant": _Templates(
        "reading about {observed} day and night",
        "reading the same day and night ({channel} {observed})",
        "check the detector",
    ),
    "low": _Templates(
        "reading {observed}{expected_clause}",
        "reading low ({channel} {observed}{expected_clause})",
        "check its sensitivity, or for roadworks",
    ),
    "high": _Templates(
        "reading {observed}{expected_clause}",
        "reading high ({channel} {observed}{expected_clause})",
        "check for double counting, or a diversion",
    ),
    "erratic": _Templates(
        "jumping about, now {observed}{expected_clause}",
        "jumping about ({channel} {observed}{expected_clause})",
        "check for a loose contact",
    ),
}


def format_fault(
    cause: str,
    subject: str,
    channels: Channels,
    observed: float,
    expected: float,
    metadata: ChannelMetadata,
) -> str:
    """One sentence on `channels`, which share `cause`. The values are those of the first."""
    templates = _TEMPLATES[cause]
    expected_clause = (
        "" if np.isnan(expected) else f" where about {format_number(expected)} is expected"
    )
    description = (templates.singular if len(channels) == 1 else templates.plural).format(
        channel=metadata.get_channel_label(channels[0]),
        observed=format_number(observed),
        expected_clause=expected_clause,
    )
    return f"{subject}: {description}; {templates.advice}."


def format_subject(
    channels: Channels, metadata: ChannelMetadata, has_reported: BoolArray | None = None
) -> str:
    """Name one channel, or the detectors of several.

    Given the mask `has_reported`, a group whose reporting detectors are all affected is named
    instead of them.
    """
    if len(channels) == 1:
        return metadata.get_channel_label(channels[0])
    labels = metadata.get_detector_labels(channels)
    columns = {label: metadata.columns[name] for label, name in zip(labels, channels, strict=True)}
    if has_reported is None:
        return format_list(columns)
    is_known = has_reported | metadata.to_mask(channels)
    if len(columns) == metadata.count_detectors(is_known):
        return "All detectors"
    group_sizes = metadata.count_detectors_by_group(is_known)
    groups = {label: metadata.group_names[column] for label, column in columns.items()}
    affected_counts = Counter(groups.values())
    complete_groups = {
        group
        for label, group in groups.items()
        if group and affected_counts[group] == group_sizes[columns[label]]
    }
    other_labels = [label for label, group in groups.items() if group not in complete_groups]
    group_names = [name for name in metadata.get_groups(channels) if name in complete_groups]
    group_clause = f"All of {format_list(group_names)}" if group_names else ""
    return "; also ".join(filter(None, [group_clause, format_list(other_labels)]))
