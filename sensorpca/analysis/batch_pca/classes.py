"""Class labels of rows, from a column or the calendar, and the pooling of class moments."""

import copy
from collections.abc import Callable, Iterator, Mapping
from datetime import date
from functools import cache, partial
from typing import TYPE_CHECKING, Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from sensorpca.analysis.data.frames import UNLABELLED
from sensorpca.analysis.data.table import Table
from sensorpca.expectation.calendar import DEFAULT_WEEKEND, Weekend
from sensorpca.pca.block import Block
from sensorpca.pca.covariance.moments import Moments
from sensorpca.util.arrays import IntArray
from sensorpca.util.durations import DAY, HOUR
from sensorpca.util.errors import UserError
from sensorpca.util.timezones import convert_to_local

if TYPE_CHECKING:
    from holidays import HolidayBase

Labels = NDArray[np.str_]
Classifier = Callable[[Block], Labels]
Pooling = Literal["within", "total", "separate"]
Priors = Mapping[str, float] | Literal["equal"] | None

CALENDAR_SCHEMES = ("weekday", "peak")
PEAK_HOURS = (6, 7, 8, 15, 16, 17, 18)
_MAX_CLASSES = 50


def assign_single_class(block: Block) -> Labels:
    """The classifier of a fit without classes: every label is ""."""
    return np.full(len(block), "")


def create_classifier(
    table: Table, label_source: str | None, region: str | None, weekend: Weekend | None
) -> tuple[Table, Classifier]:
    """Return the table without its label column, and the function that labels a block's rows.

    `label_source` names a column, or else one of `CALENDAR_SCHEMES`. `region` is the ISO 3166 code
    whose public holidays count as weekend.
    """
    if label_source in CALENDAR_SCHEMES and label_source not in (
        *table.channels,
        *table.categories,
    ):
        if table.timezone is None:
            raise UserError(
                f"the classes {label_source!r} come from the calendar, and the table has no times"
            )
        if region:
            _load_holidays(region)  # reject an unknown region before the first pass
        split_peak = label_source == "peak"
        return table, partial(_classify_by_calendar, split_peak, table.timezone, region, weekend)
    if region:
        raise UserError(f"holidays apply only to the classes {' and '.join(CALENDAR_SCHEMES)}")
    if label_source is None:
        return table, assign_single_class
    column = table.resolve_column(label_source)
    features = table.select_channels(channel for channel in table.channels if channel != column)
    return features, partial(_classify_by_column, column, table.categories.get(column))


def group_by_class(classify: Classifier, block: Block) -> Iterator[tuple[str, IntArray]]:
    """Yield each label that occurs in `block`, with its row indices."""
    labels = classify(block)
    unique_labels = np.unique(labels).tolist()
    if len(unique_labels) > _MAX_CLASSES:
        raise UserError(f"the column of classes has over {_MAX_CLASSES} different values")
    return ((label, np.flatnonzero(labels == label)) for label in unique_labels)


def combine_moments(
    class_moments: Mapping[str, Moments], priors: Priors, *, keep_means: bool
) -> Moments:
    """Pool the classes: the total moments if `keep_means`, else the within-class moments.

    Without `priors`, each class is weighted by its row count.
    """
    weights = {label: 1 if priors else moments.weight for label, moments in class_moments.items()}
    if isinstance(priors, Mapping):
        if priors.keys() != class_moments.keys() or not all(
            0 < prior < np.inf for prior in priors.values()
        ):
            raise UserError(f"give a prior above zero for each class: {', '.join(class_moments)}")
        weights = dict(priors)
    reweighted = [copy.deepcopy(moments) for moments in class_moments.values()]
    for label, moments in zip(class_moments, reweighted, strict=True):
        moments.decay(weights[label] / moments.weight)
    # The degrees of freedom, as a weight, that estimating the class means takes from the divisor.
    mean_correction = sum(moments.squared_weight / moments.weight for moments in reweighted)
    total, *others = reweighted
    for moments in others:
        recentred = msgspec.structs.replace(
            moments, origin=total.origin, mean_offset=total.mean_offset
        )
        total.merge(moments if keep_means else recentred)
    if not keep_means:
        total.squared_weight = total.weight * mean_correction  # the divisor becomes N − classes
    return total


def _classify_by_column(column: str, categories: tuple[str, ...] | None, block: Block) -> Labels:
    """`categories` decodes a text column, and is None for a numeric one."""
    values, value_indices = np.unique(block.select_channels((column,))[:, 0], return_inverse=True)

    def format_label(value: float) -> str:
        if np.isnan(value):
            return UNLABELLED
        return categories[int(value)] if categories else f"{value:.12g}"

    return np.array([*map(format_label, values)], dtype=str)[value_indices]


def _classify_by_calendar(
    split_peak: bool, timezone: str, region: str | None, weekend: Weekend | None, block: Block
) -> Labels:
    days, time_of_day = np.divmod(convert_to_local(block.times, timezone), DAY)
    dates, date_indices = np.unique(days.astype("M8[D]"), return_inverse=True)
    working_mask = np.array([_is_working_day(day, region, weekend) for day in dates.tolist()], bool)
    working_labels = (
        np.where(np.isin(time_of_day // HOUR, PEAK_HOURS), "peak", "off-peak")
        if split_peak
        else "weekday"
    )
    return np.where(working_mask[date_indices], working_labels, "weekend")


def _is_working_day(day: date, region: str | None, weekend: Weekend | None) -> bool:
    """A configured `weekend` takes precedence over that of the `region`."""
    if region and not weekend:
        return _load_holidays(region).is_working_day(day)
    is_holiday = region and day in _load_holidays(region)
    return not is_holiday and day.weekday() not in (weekend or DEFAULT_WEEKEND)


@cache
def _load_holidays(region: str) -> HolidayBase:
    """`region` is COUNTRY or COUNTRY-SUBDIVISION, in any letter case."""
    import holidays

    country, _, subdivision = region.partition("-")
    try:
        national = holidays.country_holidays(country.upper())
        spellings = (*national.subdivisions, *national.subdivisions_aliases)
        subdivision = {name.lower(): name for name in spellings}.get(
            subdivision.lower(), subdivision
        )
        return holidays.country_holidays(country.upper(), subdivision or None)
    except NotImplementedError as error:
        raise UserError(f"holidays: {error}; give an ISO code such as CZ or DE-NW") from None
