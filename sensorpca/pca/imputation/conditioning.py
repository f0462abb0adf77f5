"""Compiled kernels that condition a Gaussian with precision I − U U′ on a row's observed values.

U is `factors`, shape (channels, rank), and `panels` is its transpose, split into SIMD-width column
blocks; both are zero-padded. `standardised` is the row as y = (x − mean) / noise, with zero in its
gaps. With L the rows of U at the gaps, the gaps' conditional covariance is (I − L L′)⁻¹ and their
conditional mean is (I − L L′)⁻¹ L U′ y.

By the Woodbury identity, (I − L L′)⁻¹ = I + L (I − L′ L)⁻¹ L′, so only the smaller of the two
matrices needs a Cholesky factor. If `has_few_gaps` (gap count ≤ rank), that is the first, and
`gap_factors` is L′. Otherwise it is the second, and `gap_factors` is L. In both cases the
factorised matrix is I − gap_factors′ gap_factors.
"""

import numpy as np

from sensorpca.pca.imputation import small_matrices as small
from sensorpca.util.arrays import FloatArray, IntArray
from sensorpca.util.compiled import compiled_fastmath
from sensorpca.util.simd import SIMD_WIDTH, add_square, broadcast, load_vector, store_vector

_MIN_PRECISION = 1e-12
# `parameters` (5, channels), `factors` and `panels`. Passing a named tuple to compiled code
# would take longer than filling a small row.
Gaussian = tuple[FloatArray, FloatArray, FloatArray]
# Row indices of `parameters`. A channel's leverage is the squared norm of its row of U.
_MEAN, _NOISE_STD, _INVERSE_NOISE_STD, _UNIQUE_VARIANCE, _LEVERAGE = range(5)
_PROJECTION, _SQUARED_NORM = range(2)  # row indices of `sums` in `predict_leave_one_out`
# the right-hand side that is solved during factorisation
_WHITEN_NONE, _WHITEN_IDENTITY, _WHITEN_GAP_FACTORS = range(3)


def pack_gaussian(
    mean: FloatArray, noise_std: FloatArray, factors: FloatArray, unique_variance: FloatArray
) -> Gaussian:
    leverage = np.einsum("nr,nr->n", factors, factors)
    parameters = np.array([mean, noise_std, 1 / noise_std, unique_variance, leverage])
    transposed = small.pad_columns(factors.T)
    rank, padded_width = transposed.shape
    panels = transposed.reshape(rank, padded_width // SIMD_WIDTH, SIMD_WIDTH).swapaxes(0, 1).copy()
    return parameters, small.pad_columns(factors), panels


@compiled_fastmath
def fill_gaps(
    gaussian: Gaussian, rows: FloatArray, variance: FloatArray, min_value_count: float
) -> None:
    """Replace NaN in `rows` by conditional means, in place.

    Unless `variance` is empty, it receives the conditional variances. Both have shape
    (rows, channels). A row with fewer than `min_value_count` values becomes all NaN.
    """
    parameters, factors, panels = gaussian
    previous_gap_count = 0
    channel_count = len(factors)
    rank = panels.shape[1]
    tile_start = -small.TILE_ROW_COUNT
    scanned_gaps = np.empty(channel_count, np.int64)
    gaps = np.empty(channel_count, np.int64)
    estimate = squared_norms = np.empty(channel_count + SIMD_WIDTH)
    gap_factors = cholesky = projections = np.empty((small.TILE_ROW_COUNT, factors.shape[1]))
    standardised = np.empty((small.TILE_ROW_COUNT, channel_count))
    for row in range(len(rows)):
        gap_count = _find_gaps(rows[row], scanned_gaps)
        if channel_count - gap_count < min_value_count:
            for column in range(channel_count):
                rows[row, column] = np.nan
            continue
        if not gap_count:
            continue
        has_few_gaps = gap_count <= rank
        size = min(gap_count, rank)
        # Outages span many rows, so the previous row's Cholesky factor is usually reusable.
        has_changed = gap_count != previous_gap_count
        for gap in range(min(gap_count, previous_gap_count)):
            has_changed |= scanned_gaps[gap] != gaps[gap]
        if has_changed:
            scanned_gaps, gaps = gaps, scanned_gaps
            previous_gap_count = gap_count
            whiten_mode = (
                (_WHITEN_IDENTITY if has_few_gaps else _WHITEN_GAP_FACTORS)
                if len(variance)
                else _WHITEN_NONE
            )
            gap_factors, cholesky = _factorise_gap_matrix(
                factors, rank, gaps[:gap_count], whiten_mode
            )
            if len(variance):
                squared_norms = small.sum_column_squares(cholesky)[gap_factors.shape[1] :]
        if row >= tile_start + small.TILE_ROW_COUNT:
            # Projecting a tile of rows costs little more than projecting one.
            for tile_row in range(small.TILE_ROW_COUNT):
                source_row = rows[min(row + tile_row, len(rows) - 1)]
                _standardise_row(parameters, source_row, standardised[tile_row])
            small.multiply_matrices(standardised, factors, projections)
            tile_start = row
        projected = projections[row - tile_start, :rank]
        if has_few_gaps:
            small.multiply_vector_matrix(gap_factors, projected, estimate)
            small.solve_cholesky(cholesky, size, estimate)
        else:
            small.solve_cholesky(cholesky, size, projected)
            small.multiply_matrix_vector(gap_factors, projected, estimate)
        for gap in range(gap_count):
            column = gaps[gap]
            noise_std = parameters[_NOISE_STD, column]
            rows[row, column] = parameters[_MEAN, column] + estimate[gap] * noise_std
            if len(variance):
                shared_variance = (
                    max(squared_norms[gap] - has_few_gaps, 0.0) * noise_std * noise_std
                )
                variance[row, column] = shared_variance + parameters[_UNIQUE_VARIANCE, column]


@compiled_fastmath
def predict_leave_one_out(gaussian: Gaussian, row: FloatArray) -> FloatArray:
    """Predict each value from all others. Returns (2, channels): predictions, standard errors."""
    parameters, factors, panels = gaussian
    standardised = np.empty(len(row))
    gaps = np.empty(len(row), np.int64)
    rank = panels.shape[1]
    gap_count = _find_gaps(row, gaps)
    projected = np.empty(factors.shape[1])
    has_few_gaps = gap_count <= rank
    size = min(gap_count, rank)
    gap_factors, cholesky = _factorise_gap_matrix(
        factors, rank, gaps[:gap_count], _WHITEN_GAP_FACTORS if has_few_gaps else _WHITEN_IDENTITY
    )
    _standardise_row(parameters, row, standardised)
    small.multiply_vector_matrix(factors, standardised, projected)
    # Row 0 of `stacked` is U′ y with the gaps filled, and the other rows are a matrix W.
    # (I − L′ L)⁻¹ is I + W′ W if `has_few_gaps`, and otherwise W′ W.
    stacked = np.zeros(((size + small.TILE_ROW_COUNT) & -small.TILE_ROW_COUNT, rank))
    for axis in range(rank):
        stacked[0, axis] = has_few_gaps * projected[axis]
    for index in range(size):
        dot_product = 0.0
        for axis in range(rank):
            stacked[index + 1, axis] = entry = cholesky[index, gap_factors.shape[1] + axis]
            dot_product += entry * projected[axis]
        for axis in range(rank):
            stacked[0, axis] += dot_product * stacked[index + 1, axis]
    result = np.empty((2, len(row)))
    panel_product = np.empty((len(stacked), SIMD_WIDTH))
    # per channel: U U′ y, and the squared norm of U W′
    sums = np.zeros((2, len(panels) * SIMD_WIDTH))
    for panel in range(len(panels)):
        small.multiply_matrices(stacked, panels[panel], panel_product)
        squares = broadcast(0.0)
        for index in range(1, size + 1):
            squares = add_square(squares, load_vector(panel_product, index, 0))
        store_vector(sums, _PROJECTION, panel * SIMD_WIDTH, load_vector(panel_product, 0, 0))
        store_vector(sums, _SQUARED_NORM, panel * SIMD_WIDTH, squares)
    for column in range(len(row)):
        leverage = has_few_gaps * parameters[_LEVERAGE, column]
        precision = max(1 - leverage - sums[_SQUARED_NORM, column], _MIN_PRECISION)
        precision = 1.0 if np.isnan(row[column]) else precision
        predicted = (
            standardised[column] - (standardised[column] - sums[_PROJECTION, column]) / precision
        )
        result[0, column] = parameters[_MEAN, column] + predicted * parameters[_NOISE_STD, column]
        result[1, column] = parameters[_NOISE_STD, column] / np.sqrt(precision)
    return result


@compiled_fastmath
def _find_gaps(row: FloatArray, gaps: IntArray) -> int:
    """Write the indices of NaN to the start of `gaps`, and return their count."""
    gap_count = 0
    for column in range(len(row)):
        gaps[gap_count] = column
        gap_count += np.isnan(row[column])
    return gap_count


@compiled_fastmath
def _standardise_row(parameters: FloatArray, row: FloatArray, standardised: FloatArray) -> None:
    for column in range(len(row)):
        value = (row[column] - parameters[_MEAN, column]) * parameters[_INVERSE_NOISE_STD, column]
        standardised[column] = 0.0 if np.isnan(value) else value


@compiled_fastmath
def _factorise_gap_matrix(
    factors: FloatArray, rank: int, gaps: IntArray, whiten_mode: int
) -> tuple[FloatArray, FloatArray]:
    """Return `gap_factors` and the augmented Cholesky factor [R | R′⁻¹ B], both padded.

    `whiten_mode` selects B: empty, the identity, or gap_factors′.
    """
    gap_count = len(gaps)
    size = min(gap_count, rank)
    depth = max(gap_count, rank)
    width = small.pad_length(size)
    rhs_width = (
        depth
        if whiten_mode == _WHITEN_GAP_FACTORS
        else size
        if whiten_mode == _WHITEN_IDENTITY
        else 0
    )
    gap_factors = np.zeros((depth, width))
    cholesky = np.zeros((width, width + small.pad_length(rhs_width)))
    for gap in range(gap_count):
        column = gaps[gap]
        if gap_count <= rank:
            for axis in range(rank):
                gap_factors[axis, gap] = factors[column, axis]
        else:
            for axis in range(rank):
                gap_factors[gap, axis] = factors[column, axis]
    for i in range(size):
        cholesky[i, i] = 1
        if whiten_mode == _WHITEN_IDENTITY:
            cholesky[i, width + i] = 1
        for k in range(depth if whiten_mode == _WHITEN_GAP_FACTORS else 0):
            cholesky[i, width + k] = gap_factors[k, i]
    small.factorise_cholesky(cholesky, gap_factors, size)
    return gap_factors, cholesky
