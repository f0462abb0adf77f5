"""Batch PCA of a table: classes, lags, transform, EM and decomposition."""

from collections.abc import Iterator
from functools import partial
from itertools import chain
from typing import get_args

import msgspec

from sensorpca.analysis.batch_pca.boxcox import fit_transform
from sensorpca.analysis.batch_pca.classes import (
    Classifier,
    Pooling,
    Priors,
    combine_moments,
    create_classifier,
)
from sensorpca.analysis.batch_pca.decomposition import Decomposition
from sensorpca.analysis.batch_pca.em import Estimate, drop_empty_channels, estimate_moments
from sensorpca.analysis.batch_pca.scoring import Scorer, ScoreStats
from sensorpca.analysis.batch_pca.warnings import iter_channel_warnings, iter_model_warnings
from sensorpca.analysis.data.channel_stats import ChannelStats
from sensorpca.analysis.data.screening import format_impossible_warnings
from sensorpca.analysis.data.table import Table
from sensorpca.expectation.calendar import Weekend
from sensorpca.pca.basis import Basis
from sensorpca.pca.covariance.gram import compute_spectrum
from sensorpca.pca.covariance.spectrum import Spectrum, compute_channel_stds
from sensorpca.pca.settings import ModelSettings
from sensorpca.stream.results import Results
from sensorpca.util.errors import UserError
from sensorpca.util.text import format_list


class FitOptions(msgspec.Struct, frozen=True):
    """The options of a batch fit that the streaming model does not have."""

    lags: int = 0
    classes: str | None = None  # a column name, or one of `CALENDAR_SCHEMES`
    holidays: str | None = None  # an ISO 3166 code
    pooling: Pooling = "within"
    priors: Priors = None
    weekend: Weekend | None = None  # by default that of `holidays`, or else Saturday and Sunday

    def __post_init__(self) -> None:
        if self.pooling not in get_args(Pooling):
            raise UserError(f"pooling is one of {', '.join(get_args(Pooling))}")
        if self.priors and (self.classes is None or self.pooling == "separate"):
            raise UserError("priors need classes that are pooled, `within` or `total`")
        if isinstance(self.priors, str) and self.priors != "equal":
            raise UserError("priors are `equal`, or a number for each class")


class Fit(msgspec.Struct, frozen=True):
    """A fitted table. Dictionaries are keyed by class label, which is "" without classes."""

    table: Table  # restricted to the fitted channels
    options: FitOptions
    classify: Classifier
    channel_stats: ChannelStats
    dropped_channels: list[str]  # those with under two values
    estimates: dict[str, Estimate]
    models: dict[str, Decomposition]

    @property
    def main_model(self) -> Decomposition:
        """The model of the class with the most rows."""
        return max(self.models.values(), key=lambda model: model.row_count)

    @property
    def bases(self) -> dict[int, Basis]:
        """The bases by number. With `total` pooling, all classes share one."""
        return {model.basis.number: model.basis for model in self.models.values()}

    @property
    def scorer(self) -> Scorer:
        return Scorer(
            classify=self.classify,
            min_coverage=self.main_model.settings.min_coverage,
            bases={label: model.basis for label, model in self.models.items()},
            fillers={label: model.filler for label, model in self.models.items()},
        )

    def with_settings(self, settings: ModelSettings) -> Fit:
        """Truncate the same spectra to the number of components that `settings` selects."""
        models = {
            label: Decomposition.from_spectrum(
                settings,
                model.row_count,
                model.spectrum,
                model.filler,
                model.channels,
                basis_number=model.basis.number,
                start_time=model.basis.since,
            )
            for label, model in self.models.items()
        }
        return msgspec.structs.replace(self, models=models)

    def prepare_scoring(self, table: Table) -> tuple[Fit, Table]:
        """Return this fit with a classifier for `table`, and `table` with this fit's lags."""
        options = self.options
        table, classify = create_classifier(
            table, options.classes, options.holidays, options.weekend
        )
        if set(table.channels).isdisjoint(self.table.channels):
            raise UserError(
                f"the table has none of the channels {format_list(self.table.channels)}"
            )
        return msgspec.structs.replace(self, classify=classify), table.with_lags(options.lags)

    def compute_score_stats(self) -> dict[str, ScoreStats]:
        """Score the training rows, in one pass."""
        row_counts = {label: model.row_count for label, model in self.models.items()}
        return self.table.aggregate_by_key(partial(self.scorer.compute_stats, row_counts))

    def iter_results(
        self, score_stats: dict[str, ScoreStats], table: Table | None = None
    ) -> Iterator[Results]:
        """Score `table`, by default the training table, against the limits of `score_stats`."""
        limits = {label: stats.limits for label, stats in score_stats.items()}
        compute_results = partial(self.scorer.compute_results, limits)
        return chain.from_iterable((table or self.table).map(compute_results))

    def collect_warnings(self, score_stats: dict[str, ScoreStats]) -> list[str]:
        warnings = format_impossible_warnings(self.table.impossible_counts)
        if self.dropped_channels:
            warnings.append(
                f"Left out, with under two values: {format_list(self.dropped_channels)}."
            )
        class_moments = {label: estimate.moments for label, estimate in self.estimates.items()}
        total_moments = combine_moments(class_moments, None, keep_means=True)
        warnings += iter_channel_warnings(
            self.table.channels, self.channel_stats, total_moments, [*score_stats.values()]
        )
        for label, model in self.models.items():
            for warning in iter_model_warnings(model, score_stats[label], self.table.timezone):
                warnings.append(f"{label}: {warning}" if label else warning)
        return warnings


def fit_table(table: Table, settings: ModelSettings, options: FitOptions) -> Fit:
    table, classify = create_classifier(table, options.classes, options.holidays, options.weekend)
    if options.classes and options.pooling == "within" and settings.matrix == "autocorrelation":
        raise UserError("pooling within classes removes the means, which autocorrelation keeps")
    lagged_table = table.with_lags(options.lags)
    table, stats = drop_empty_channels(lagged_table)
    transform = fit_transform(table, stats, settings.transform)
    estimates = estimate_moments(table, stats, settings, transform, classify)
    spectra = _compute_spectra(estimates, table, settings, options)
    models = {
        label: Decomposition.from_spectrum(
            settings,
            round(estimate.moments.weight),
            spectra[label],
            estimate.filler,
            table.channels,
            basis_number=1 if options.pooling == "total" else class_number,
            start_time=table.partitions[0].first_time,
        )
        for class_number, (label, estimate) in enumerate(estimates.items(), 1)
    }
    dropped_channels = sorted(set(lagged_table.channels).difference(table.channels))
    return Fit(table, options, classify, stats, dropped_channels, estimates, models)


def _compute_spectra(
    estimates: dict[str, Estimate], table: Table, settings: ModelSettings, options: FitOptions
) -> dict[str, Spectrum]:
    """Return each class's full spectrum, pooled as `options` specifies."""

    def compute_full_spectrum(estimate: Estimate) -> Spectrum:
        spectrum = estimate.correlation
        if settings.matrix == "correlation" and len(spectrum.eigenvalues) == len(table.channels):
            return spectrum
        return compute_spectrum(estimate.moments, settings.matrix, spectrum.scale)

    if options.classes is None or options.pooling == "separate":
        return {label: compute_full_spectrum(estimate) for label, estimate in estimates.items()}
    class_moments = {label: estimate.moments for label, estimate in estimates.items()}
    pooled_moments = combine_moments(
        class_moments, options.priors, keep_means=options.pooling == "total"
    )
    std = compute_channel_stds(pooled_moments, table.channels, settings.effective_scale_floor)
    pooled_spectrum = compute_spectrum(pooled_moments, settings.matrix, std)
    if options.pooling == "total":
        return dict.fromkeys(class_moments, pooled_spectrum)
    return {
        label: msgspec.structs.replace(pooled_spectrum, centre=moments.mean)
        for label, moments in class_moments.items()
    }
