"""Selection of the component count: a fixed count, a share of the variance, or a rule.

- `auto`: components that exceed the noise level and each explain a minimum share.
- `kaiser`: eigenvalues above their mean (Kaiser 1960).
- `broken-stick`: eigenvalues above those of the broken-stick distribution (Frontier 1976).
- `scree`: eigenvalues before the elbow of the scree plot (Cattell 1966).
- `per-channel`: enough components to explain `channel_share` of every channel.
"""

from collections.abc import Callable
from typing import get_args

import msgspec
import numpy as np

from sensorpca.pca.covariance.spectrum import LARGE_CHANNEL_COUNT, Spectrum
from sensorpca.pca.imputation.filler import MAX_FILLER_RANK
from sensorpca.pca.settings import ComponentSpec, ModelSettings, SelectionRule
from sensorpca.util.arrays import BoolArray, FloatArray

# An incremental model's count grows only if its rule asks for more by this margin at several
# consecutive refreshes, because growth changes the schema for all subscribers.
_GROWTH_MARGIN = 1.2
_SHORTFALLS_BEFORE_FIRST_GROWTH = 3
_SHORTFALLS_BEFORE_LATER_GROWTH = 14

# The rule `auto`.
_MIN_AUTO_COUNT = 2
_MAX_AUTO_COUNT = 20
_MIN_VARIANCE_SHARE = 0.01  # of the total variance, per component
# Above 1 because noise is not fully independent (a detector's count and occupancy share theirs),
# and because a count that is too high never shrinks, while one that is too low can grow.
_MIN_NOISE_EDGE_RATIO = 1.4
_EDGE_GRID = 1 + np.geomspace(1e-3, 1e2, 50)  # times the largest variance

_REPORTED_SHARES = (0.8, 0.9, 0.95, 0.99)
_TOLERANCE = 1e-12


def select_component_count(settings: ModelSettings, spectrum: Spectrum) -> int:
    """Return the count that `settings` request. A share or a rule needs the full spectrum."""
    return _apply_rule(settings.requested_components, settings.channel_share, spectrum)


def get_max_component_count(settings: ModelSettings, channel_count: int) -> int:
    """Return the limit for a scheduled refresh. More would need a full decomposition."""
    if isinstance(requested := settings.requested_components, int):
        return min(requested, channel_count)
    if requested == "auto":
        return min(_MAX_AUTO_COUNT, channel_count)
    return (
        MAX_FILLER_RANK if channel_count > LARGE_CHANNEL_COUNT and requested != 1 else channel_count
    )


class ComponentCountSelector(msgspec.Struct):
    """An incremental model's count: it grows with hysteresis, and shrinks only on new settings."""

    shortfall_count: int = 0  # consecutive refreshes at which the rule asked for more
    max_shortfall_count: int = _SHORTFALLS_BEFORE_FIRST_GROWTH
    needs_reselection: bool = True  # select from scratch at the next refresh

    def update_count(
        self,
        settings: ModelSettings,
        previous_count: int,
        decompose: Callable[[bool], Spectrum],
        exact: bool,
    ) -> tuple[int, Spectrum]:
        """Return the component count for this refresh, and the spectrum that it was selected from.

        `decompose(True)` must return enough eigenpairs to select a count, which is slower.
        """
        requested = settings.requested_components
        spectrum = decompose(self.needs_reselection)
        channel_count = len(spectrum.diagonal)
        count = 1 if self.needs_reselection else min(previous_count, channel_count)
        max_count = get_max_component_count(settings, channel_count)
        # A fixed count or a share of 1 applies immediately; others need repeated shortfalls.
        should_select = (
            exact or self.needs_reselection or isinstance(requested, int) or requested == 1
        )
        # A few eigenpairs beyond the count suffice to detect a shortfall.
        has_shortfall = (
            _apply_rule(requested, settings.channel_share, spectrum, _GROWTH_MARGIN) > count
        )
        self.shortfall_count = self.shortfall_count + 1 if has_shortfall else 0
        if (
            not should_select
            and self.shortfall_count >= self.max_shortfall_count
            and count < max_count
        ):
            should_select = True
            spectrum = decompose(True)
            self.max_shortfall_count = _SHORTFALLS_BEFORE_LATER_GROWTH
        if should_select:
            selected_count = select_component_count(settings, spectrum)
            count = max(count, selected_count if exact else min(selected_count, max_count))
            self.shortfall_count = 0
            self.needs_reselection = False
        return count, spectrum


def compute_rule_counts(spectrum: Spectrum, channel_share: float) -> dict[str, int]:
    """Return the count for each reported share and each rule but `auto`, from a full spectrum."""
    choices = (*_REPORTED_SHARES, *(rule for rule in get_args(SelectionRule) if rule != "auto"))
    return {str(choice): _apply_rule(choice, channel_share, spectrum) for choice in choices}


def _apply_rule(
    requested: ComponentSpec, channel_share: float, spectrum: Spectrum, margin: float = 1
) -> int:
    eigenvalues = spectrum.eigenvalues
    total = spectrum.total_variance
    channel_count = len(spectrum.diagonal)
    match requested:
        case int():
            count = requested
        case "auto":
            count = max(_count_significant_components(spectrum, margin), _MIN_AUTO_COUNT)
        case "kaiser":
            count = _count_leading_true(eigenvalues > (margin + _TOLERANCE) * total / channel_count)
        case "broken-stick":
            expected_shares = np.cumsum(1 / np.arange(channel_count, 0, -1))[::-1] / channel_count
            count = _count_leading_true(
                eigenvalues > margin * total * expected_shares[: len(eigenvalues)]
            )
        case "scree":
            # The elbow lies furthest below the chord from the first to the last eigenvalue.
            last = eigenvalues[-1] if len(eigenvalues) == channel_count else 0
            slope = margin * (eigenvalues[0] - last) / max(channel_count - 1, 1)
            count = int(np.argmin(eigenvalues + slope * np.arange(len(eigenvalues))))
        case "per-channel":
            varying_mask = spectrum.diagonal > _TOLERANCE**2 * total
            explained_variance = np.cumsum(
                spectrum.eigenvectors[varying_mask] ** 2 * eigenvalues, axis=1
            )
            min_explained_share = (explained_variance / spectrum.diagonal[varying_mask, None]).min(
                axis=0, initial=1
            )
            count = (
                _count_leading_true(
                    1 - min_explained_share > margin * (1 - channel_share) + _TOLERANCE
                )
                + 1
            )
        case _ if requested == 1:
            count = channel_count
        case _:
            residual_variance = total - np.cumsum(eigenvalues)
            count = (
                _count_leading_true(
                    residual_variance > (margin * (1 - requested) + _TOLERANCE) * total
                )
                + 1
            )
    return min(max(count, 1), channel_count)


def _count_significant_components(spectrum: Spectrum, margin: float) -> int:
    """Count the leading components that exceed both `_MIN_VARIANCE_SHARE` and the noise edge.

    This is deflated deterministic parallel analysis (Dobriban and Owen 2019): each component is
    compared with independent channels that have the residual variances of the earlier components.
    """
    # A channel's leverage is the share of its noise that the earlier components absorbed.
    residual_variance = spectrum.diagonal
    leverage = np.zeros(len(spectrum.diagonal))
    eigenvalues = spectrum.eigenvalues[:_MAX_AUTO_COUNT]
    for count, (eigenvalue, vector) in enumerate(
        zip(eigenvalues, spectrum.eigenvectors.T, strict=False)
    ):
        if eigenvalue <= margin * _MIN_VARIANCE_SHARE * spectrum.total_variance:
            return count
        noise = residual_variance / np.maximum(1 - leverage, _TOLERANCE**0.5)
        if eigenvalue <= margin * _MIN_NOISE_EDGE_RATIO * _estimate_noise_edge(
            noise, spectrum.effective_row_count
        ):
            return count
        residual_variance = np.maximum(residual_variance - eigenvalue * vector**2, 0)
        leverage = leverage + vector**2
    return len(eigenvalues)


def _estimate_noise_edge(variances: FloatArray, row_count: float) -> float:
    """Return the Marchenko-Pastur edge: the largest expected eigenvalue of independent channels.

    It is the minimum of x (1 + Σ v / (x − v) / row_count) over x above every variance v. For n
    equal variances, that is v (1 + √(n / row_count))².
    """
    x = (variances.max() + 1e-300) * _EDGE_GRID
    return float((x * (1 + (variances / (x[:, None] - variances)).sum(axis=1) / row_count)).min())


def _count_leading_true(mask: BoolArray) -> int:
    """Count the true entries before the first false one."""
    return len(mask) if mask.all() else int(mask.argmin())
