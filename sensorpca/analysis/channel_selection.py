"""Selection of a small subset of channels that explains the others.

Each channel is represented by its covariances with the standardised principal components, so a
subset explains the variance in the span of its vectors. Forward selection adds the channel with the
largest gain, weighted by its coverage. Backward elimination then drops redundant channels.
"""

import msgspec
import numpy as np

from sensorpca.analysis.batch_pca.fitting import FitOptions, fit_table
from sensorpca.analysis.data.screening import format_impossible_warnings
from sensorpca.analysis.data.table import Table
from sensorpca.pca.block import Channels
from sensorpca.pca.settings import ModelSettings
from sensorpca.util.arrays import FloatArray
from sensorpca.util.errors import UserError

_TOLERANCE = 1e-9


class Selection(msgspec.Struct, frozen=True):
    """A subset of channels that explains the others, as returned by `select`.

    Attributes
    ----------
    chosen
        The selected channels, in the order of selection.
    cumulative
        The share of the total variance that the first 1, 2, … of `chosen` explain.
    channels
        All analysed channels. `explained`, `closest` and `coverage` have one entry for each.
    explained
        The R² of each channel's regression on `chosen`.
    closest
        The channel of `chosen` with which each channel has the largest absolute correlation.
    coverage
        The share of the rows in which each channel has a value.
    warnings
        Messages about readings that were dropped as impossible.

    Examples
    --------
    >>> from sensorpca import select
    >>> rng = np.random.default_rng(0)
    >>> a, b, noise = rng.normal(size=(3, 500))
    >>> selection = select(np.column_stack([3 * a, a + 0.3 * noise, 2 * b]), matrix="covariance")
    >>> selection.closest
    ('0', '0', '2')
    >>> selection.explained.round(1)
    array([1. , 0.9, 1. ])
    """

    chosen: Channels
    cumulative: FloatArray
    channels: Channels
    explained: FloatArray
    closest: Channels
    coverage: FloatArray
    warnings: list[str]


def select_channels(
    table: Table, settings: ModelSettings, target_share: float, count: int | None
) -> Selection:
    """Select `count` channels, or by default enough to explain `target_share` of the variance."""
    if not 0 < target_share <= 1 or (count is not None and count < 1):
        raise UserError("give a share above 0 and at most 1, or a count of 1 or more")
    fit = fit_table(table, settings, FitOptions())
    model = fit.main_model
    spectrum = model.spectrum
    shares = model.shares
    vectors = spectrum.eigenvectors * np.sqrt(spectrum.eigenvalues)
    coverage = fit.channel_stats.counts / fit.channel_stats.observed_row_count
    selected_indices, gains, span = _select_forward(
        vectors, coverage, shares, target_share=np.inf if count else target_share, max_count=count
    )
    if not count:
        surplus = sum(gains) - target_share
        retained = np.array(selected_indices)[
            _prune_backward(vectors[selected_indices], shares, max_loss=surplus)
        ]
        order, gains, span = _select_forward(vectors[retained], coverage[retained], shares)
        selected_indices = retained[order].tolist()
    variances = np.where(spectrum.diagonal > 0, spectrum.diagonal, np.inf)
    covariances = vectors @ vectors[selected_indices].T
    closest_indices = (np.abs(covariances) / np.sqrt(variances[selected_indices])).argmax(axis=1)
    selected_channels = tuple(model.channels[index] for index in selected_indices)
    return Selection(
        chosen=selected_channels,
        cumulative=np.cumsum(gains),
        channels=model.channels,
        explained=np.minimum(((vectors @ span.T) ** 2).sum(axis=1) / variances, 1),
        closest=tuple(selected_channels[index] for index in closest_indices),
        coverage=coverage,
        warnings=format_impossible_warnings(table.impossible_counts),
    )


def _select_forward(
    vectors: FloatArray,
    coverage: FloatArray,
    shares: FloatArray,
    target_share: float = np.inf,
    max_count: int | None = None,
) -> tuple[list[int], list[float], FloatArray]:
    """Select greedily from `vectors`, shape (channels, components).

    `shares` has each component's share of the variance. Returns the selected row indices in order,
    the share that each adds, and orthonormal rows that span the selected vectors.
    """
    # The squared norms of the vectors' residuals against the span: plain, and weighted by `shares`.
    squared_norms = (vectors**2).sum(axis=1)
    weighted_norms = vectors**2 @ shares
    min_squared_norms = _TOLERANCE * squared_norms
    span = np.zeros((min(vectors.shape), len(shares)))
    max_count = min(max_count or len(span), len(span))
    selected_indices: list[int] = []
    gains: list[float] = []
    while len(selected_indices) < max_count and sum(gains) < target_share - _TOLERANCE:
        if not (candidate_mask := squared_norms > min_squared_norms).any():
            break
        weighted_gains = coverage * weighted_norms / np.where(candidate_mask, squared_norms, 1)
        best_index = int(np.where(candidate_mask, weighted_gains, -1).argmax())
        current_span = span[: len(selected_indices)]
        # A second Gram-Schmidt step removes the rounding error of the first.
        axis = _subtract_projection(current_span, vectors[best_index])
        axis = _subtract_projection(current_span, axis)
        axis /= np.linalg.norm(axis)
        weighted_axis = _subtract_projection(current_span, shares * axis)
        projections, weighted_projections = np.array([axis, weighted_axis]) @ vectors.T
        gain = float(axis**2 @ shares)
        squared_norms -= projections**2
        weighted_norms -= projections * (2 * weighted_projections - projections * gain)
        span[len(selected_indices)] = axis
        selected_indices.append(best_index)
        gains.append(gain)
    return selected_indices, gains, span[: len(selected_indices)]


def _subtract_projection(orthonormal_rows: FloatArray, vector: FloatArray) -> FloatArray:
    return vector - (orthonormal_rows @ vector) @ orthonormal_rows


def _prune_backward(vectors: FloatArray, shares: FloatArray, max_loss: float) -> list[int]:
    """Drop the most redundant vectors while the total share lost is at most `max_loss`.

    `shares` is the share of variance along each coordinate. Returns the retained vectors' indices.
    """
    # Each dual vector is orthogonal to all vectors but one: the direction lost with that one.
    duals = np.linalg.pinv(vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).T
    retained_indices = list(range(len(vectors)))
    while len(retained_indices) > 1:
        duals /= np.linalg.norm(duals, axis=1, keepdims=True)
        losses = duals**2 @ shares
        drop_index = int(losses.argmin())
        if losses[drop_index] > max_loss:
            break
        max_loss -= losses[drop_index]
        dropped_dual = duals[drop_index]
        duals = np.delete(duals - np.outer(duals @ dropped_dual, dropped_dual), drop_index, axis=0)
        del retained_indices[drop_index]
    return retained_indices
