"""Analysis results as data frames, and their export to CSV."""

from collections.abc import Iterable, Iterator
from typing import BinaryIO

import numpy as np
import polars as pl

from sensorpca.analysis.batch_pca.fitting import Fit
from sensorpca.analysis.batch_pca.scoring import ScoreStats
from sensorpca.analysis.channel_selection import Selection
from sensorpca.analysis.regression import Regression
from sensorpca.pca.basis import get_virtual_names
from sensorpca.store.files.export import escape_cell
from sensorpca.stream.records import format_iso_time

# These hold user-supplied text, which a spreadsheet must not evaluate as a formula.
_TEXT_COLUMNS = {"area", "class", "channel", "closest", "detector", "name", "group", "incident"}


def write_result_csv(frames: Iterable[pl.DataFrame], file: BinaryIO) -> None:
    """Concatenate `frames` on the union of their columns, and write them as one CSV file."""
    table = pl.concat(frames, how="diagonal_relaxed")
    escaped_columns = (
        pl.Series(name, [text and escape_cell(text) for text in table[name]], pl.String)
        for name in _TEXT_COLUMNS.intersection(table.columns)
    )
    table.with_columns(escaped_columns).write_csv(file)


def iter_eigenvalue_tables(fits: dict[str, Fit]) -> Iterator[pl.DataFrame]:
    """Yield the rows of eigenvalues.csv, one frame for each area and class."""
    for area, fit in fits.items():
        for label, model in fit.models.items():
            columns = {
                "component": np.arange(len(model.eigenvalues)) + 1,
                "eigenvalue": model.eigenvalues,
                "share": model.shares,
                "cumulative": model.shares.cumsum(),
                "residual": model.residuals[1:],
            }
            yield pl.DataFrame(_build_key_columns(area, label) | columns)


def iter_channel_tables(fits: dict[str, Fit]) -> Iterator[pl.DataFrame]:
    """Yield the rows of channels.csv, one frame for each area and class."""
    for area, fit in fits.items():
        for label, model in fit.models.items():
            correlation_names = [f"r_{name}" for name in get_virtual_names(model.components)]
            columns = {
                "channel": model.channels,
                "readings": fit.channel_stats.counts,
                "explained": model.channel_explained,
                "residual": model.basis.residual_variance,
                **dict(zip(correlation_names, model.correlations.T, strict=True)),
            }
            yield pl.DataFrame(_build_key_columns(area, label) | columns)


def iter_extreme_tables(
    fits: dict[str, Fit], score_stats: dict[str, dict[str, ScoreStats]]
) -> Iterator[pl.DataFrame]:
    """Yield the rows of extremes.csv. `score_stats` is keyed by area, then by class label."""
    for area, fit in fits.items():
        timezone = fit.table.timezone
        for label, stats in score_stats[area].items():
            for statistic, rows in zip(("t2", "spe"), stats.extremes, strict=True):
                times = [
                    format_iso_time(row.time, timezone) if timezone else row.time for row in rows
                ]
                columns = {
                    "statistic": statistic,
                    "time": times,
                    "value": [row.value for row in rows],
                    "channel": [row.channel for row in rows],
                    "share": [row.share for row in rows],
                }
                yield pl.DataFrame(_build_key_columns(area, label) | columns)


def build_coefficient_table(regression: Regression) -> pl.DataFrame:
    """Sort by descending |effect|: the target's change for one standard deviation of an input."""
    columns = {
        "channel": ["(intercept)", *regression.inputs],
        "coefficient": np.append(regression.intercept, regression.coefficients),
        "effect": [None, *(regression.coefficients * regression.input_stds).tolist()],
    }
    # The transform's columns are those of loadings.csv. The intercept's row has the target's.
    target_columns = regression.target_transform.transform.to_record()
    for name, value in regression.filler.transform.to_record().items():
        columns[name] = target_columns[name] + value if isinstance(value, list) else value
    return pl.DataFrame(columns).sort(pl.col("effect").abs(), descending=True, maintain_order=True)


def build_selection_table(selection: Selection) -> pl.DataFrame:
    """List the selected channels by rank, then the others by ascending explained variance."""
    ranks = {channel: rank for rank, channel in enumerate(selection.chosen, 1)}
    cumulative_shares = dict(zip(selection.chosen, selection.cumulative.tolist(), strict=True))
    columns = {
        "channel": selection.channels,
        "rank": [*map(ranks.get, selection.channels)],
        "cumulative": [*map(cumulative_shares.get, selection.channels)],
        "explained": selection.explained,
        "closest": selection.closest,
        "coverage": selection.coverage,
    }
    return pl.DataFrame(columns).sort("rank", "explained", nulls_last=True)


def _build_key_columns(area: str, label: str) -> dict[str, object]:
    return {"area": area, "class": label} if label else {"area": area}
