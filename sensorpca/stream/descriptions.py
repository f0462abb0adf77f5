"""A one-line description of each virtual detector, and the sign that makes it read positively."""

from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from sensorpca.expectation.calendar import Weekend
from sensorpca.expectation.profile import Profile
from sensorpca.pca.basis import Basis
from sensorpca.pca.block import Channels
from sensorpca.pca.online.model import Model
from sensorpca.stream.daily_peaks import Peak, compute_daily_shapes, find_peaks, format_peaks
from sensorpca.util.arrays import BoolArray, FloatArray, IntArray
from sensorpca.util.channels import ADDITIVE_MEASURES, split_channel
from sensorpca.util.register import Register

# Agreement is mean(loadings)² / mean(loadings²) over a set of channels: 1 if the loadings are
# equal, and near 0 if they cancel or a single one dominates.
_MIN_AREA_AGREEMENT = 0.75
_MIN_PARTIAL_AGREEMENT = 0.35
_MIN_GROUP_AGREEMENT = 0.6
_MAX_LOCATIONS_PER_SIGN = 2
# another measure is described only if its squared loadings exceed traffic's by this factor
_TRAFFIC_PREFERENCE = 1.5


class _Phrases(NamedTuple):
    whole_area: str
    positive: str
    negative: str
    subject: str = ""  # follows `positive` or `negative`; starts with a space


_TRAFFIC_PHRASES = _Phrases("all traffic in the area", "more", "less", " traffic")
_PHRASES_BY_MEASURE = dict.fromkeys((*ADDITIVE_MEASURES, "flow"), _TRAFFIC_PHRASES) | {
    "speed": _Phrases("all speeds in the area", "faster", "slower"),
    "": _Phrases("all channels together", "higher", "lower"),
}


class _MeasureChannels(NamedTuple):
    """The channels of one measure."""

    phrases: _Phrases
    columns: IntArray
    detectors: list[str]
    group_indices: IntArray  # for each channel, an index into `groups`
    groups: list[str]  # "" stands for the channels without a group
    group_order: IntArray  # the permutation that sorts the channels by group
    group_sizes: IntArray
    location_mask: BoolArray  # per group: it has a name and several channels


class _Location(NamedTuple):
    name: str
    # the projection of the loadings on the location's uniform unit vector
    weight: float


class _Pattern(NamedTuple):
    """The spatial and daily pattern of one virtual detector."""

    phrases: _Phrases
    agreement: float  # over the whole area, with the sign of the mean loading
    locations: list[_Location]  # by descending absolute weight
    peaks: list[Peak] | None

    @property
    def sign(self) -> float:
        """The sign of its dominant feature."""
        if abs(self.agreement) >= (_MIN_AREA_AGREEMENT if self.peaks else _MIN_PARTIAL_AGREEMENT):
            return float(np.sign(self.agreement))
        if self.peaks:
            return float(np.sign(self.peaks[0].height))
        return float(np.sign(self.locations[0].weight)) if self.locations else 1.0

    @property
    def negated(self) -> _Pattern:
        locations = [_Location(name, -weight) for name, weight in self.locations]
        negated_peaks = self.peaks and [peak._replace(height=-peak.height) for peak in self.peaks]
        return _Pattern(self.phrases, -self.agreement, locations, negated_peaks)

    @property
    def is_inverted(self) -> bool:
        """Whether every feature in its description is negative."""
        if abs(self.agreement) >= _MIN_AREA_AGREEMENT:
            return self.agreement < 0
        return bool(self.peaks) and all(peak.height < 0 for peak in self.peaks or ())

    @property
    def description(self) -> str:
        if self.is_inverted:
            return f"{self.negated.description}; upside down"
        phrases = self.phrases
        if self.agreement >= _MIN_AREA_AGREEMENT:
            return phrases.whole_area
        clauses: list[str] = []
        for sign, direction in ((1, phrases.positive), (-1, phrases.negative)):
            if names := [
                location.name for location in self.locations if location.weight * sign > 0
            ]:
                clause = direction if clauses else direction + phrases.subject
                if self.agreement * sign >= _MIN_PARTIAL_AGREEMENT:
                    clause += " in much of the area, most"
                clauses.append(f"{clause} at {' and '.join(names)}")
        location_text = ", ".join(clauses) or "no channel"
        return (
            location_text if self.peaks is None else f"{format_peaks(self.peaks)}: {location_text}"
        )


def describe_components(basis: Basis, register: Register) -> tuple[str, ...]:
    """Describe each virtual detector from its loadings alone: locations, but no time of day."""
    return tuple(
        pattern.description
        for pattern in _find_patterns(basis, register, [None] * basis.components)
    )


def orient_and_describe_basis(
    model: Model, profile: Profile, register: Register, weekend: Weekend
) -> Basis:
    """Orient the new components and describe all, before any row is scored with the basis."""
    basis = model.basis
    assert basis is not None
    patterns = _find_patterns(
        basis, register, find_peaks(compute_daily_shapes(model, profile), basis.variances, weekend)
    )
    signs = np.ones(basis.components)
    for axis in range(basis.components - model.added_component_count, basis.components):
        if patterns[axis].sign < 0:
            signs[axis] = -1
            patterns[axis] = patterns[axis].negated
    return model.finalize_basis(signs, tuple(pattern.description for pattern in patterns))


def _find_patterns(
    basis: Basis, register: Register, component_peaks: list[list[Peak] | None]
) -> list[_Pattern]:
    measures = _group_by_measure(basis.channels, register)
    patterns = {}
    measure_loadings = [basis.loadings[measure.columns].T for measure in measures]
    squares = np.array([np.einsum("an,an->a", block, block) for block in measure_loadings])
    preferences = [
        _TRAFFIC_PREFERENCE if measure.phrases is _TRAFFIC_PHRASES else 1 for measure in measures
    ]
    dominant_measures = (squares.T * preferences).argmax(axis=1)
    for measure_index in set(dominant_measures.tolist()):
        measure = measures[measure_index]
        axes = (dominant_measures == measure_index).nonzero()[0]
        loadings = measure_loadings[measure_index][axes]
        channel_count = len(measure.columns)
        sums = loadings.sum(axis=1)
        agreements = (
            sums * abs(sums) / (channel_count * squares[measure_index, axes] + 1e-300)
        ).tolist()
        locations = _iter_locations(measure, loadings, register)
        for axis, agreement, axis_locations in zip(
            axes.tolist(), agreements, locations, strict=True
        ):
            # A single channel has agreement 1 on every axis, but only the first axis is its level.
            agreement *= channel_count > 1 or axis == 0
            patterns[axis] = _Pattern(
                measure.phrases, agreement, axis_locations, component_peaks[axis]
            )
    return [patterns[axis] for axis in range(basis.components)]


def _iter_locations(
    measure: _MeasureChannels, loadings: FloatArray, register: Register
) -> Iterator[list[_Location]]:
    """Yield the strongest positive and negative locations for each row of `loadings`.

    A group replaces its detectors if their agreement reaches `_MIN_GROUP_AGREEMENT`.
    """
    group_sizes = measure.group_sizes
    sorted_loadings = loadings[:, measure.group_order]
    sums, squares = np.add.reduceat(
        [sorted_loadings, sorted_loadings**2], group_sizes.cumsum() - group_sizes, axis=2
    )
    coherent_mask = (
        sums**2 >= _MIN_GROUP_AGREEMENT * group_sizes * squares
    ) & measure.location_mask
    single_loadings = np.where(coherent_mask[:, measure.group_indices], 0, loadings)
    candidate_weights = np.concatenate(
        [sums / np.sqrt(group_sizes) * coherent_mask, single_loadings], axis=1
    )
    # Rounding keeps the order of ties independent of floating-point error.
    orders = (-abs(candidate_weights).round(9)).argsort(kind="stable")

    def get_name(index: int) -> str:
        if index < len(group_sizes):
            return measure.groups[index]
        return register.format_label(measure.detectors[index - len(group_sizes)])

    for order, weights in zip(orders.tolist(), candidate_weights.tolist(), strict=True):
        min_weight = abs(weights[order[0]]) / 3
        locations = []
        free_slots = [_MAX_LOCATIONS_PER_SIGN, _MAX_LOCATIONS_PER_SIGN]
        for index in order:
            if abs(weight := weights[index]) <= min_weight or not any(free_slots):
                break
            if free_slots[weight > 0]:
                free_slots[weight > 0] -= 1
                locations.append(_Location(get_name(index), weight))
        yield locations


@lru_cache(maxsize=8)
def _group_by_measure(channels: Channels, register: Register) -> list[_MeasureChannels]:
    columns_by_measure = defaultdict(list)
    for column in sorted(range(len(channels)), key=channels.__getitem__):
        columns_by_measure[split_channel(channels[column])[1]].append(column)
    measures = []
    for measure, columns in columns_by_measure.items():
        detectors = [split_channel(channels[column])[0] for column in columns]
        group_names = [register.get_group(detector) or "" for detector in detectors]
        groups, group_indices, group_sizes = np.unique(
            group_names, return_inverse=True, return_counts=True
        )
        default_phrases = _Phrases(f"{measure} in the whole area", "higher", "lower", f" {measure}")
        phrases = _PHRASES_BY_MEASURE.get(measure, default_phrases)
        measures.append(
            _MeasureChannels(
                phrases=phrases,
                columns=np.array(columns),
                detectors=detectors,
                group_indices=group_indices,
                groups=groups.tolist(),
                group_order=group_indices.argsort(kind="stable"),
                group_sizes=group_sizes,
                location_mask=(group_sizes > 1) & (groups != ""),
            )
        )
    return measures
