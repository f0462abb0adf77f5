"""Linear algebra in compiled code, for matrices that are too small to be worth a call to BLAS."""

import numpy as np

from sensorpca.util.arrays import FloatArray
from sensorpca.util.compiled import compiled_fastmath
from sensorpca.util.simd import (
    SIMD_WIDTH,
    broadcast,
    load_vector,
    multiply_subtract,
    scale_vector,
    store_vector,
)

TILE_ROW_COUNT = 4


@compiled_fastmath
def pad_length(length: int) -> int:
    """Round `length` up to a multiple of the SIMD width."""
    return (length + SIMD_WIDTH - 1) & -SIMD_WIDTH


def pad_columns(matrix: FloatArray) -> FloatArray:
    result = np.zeros((len(matrix), pad_length(matrix.shape[1])))
    result[:, : matrix.shape[1]] = matrix
    return result


@compiled_fastmath
def _subtract_products(
    matrix: FloatArray,
    tile_start: int,
    column: int,
    left: FloatArray,
    right: FloatArray,
    depth: int,
) -> None:
    """Subtract one tile of left[:depth]′ right[:depth] from the same tile of `matrix`."""
    a, b = load_vector(matrix, tile_start, column), load_vector(matrix, tile_start + 1, column)
    c, d = load_vector(matrix, tile_start + 2, column), load_vector(matrix, tile_start + 3, column)
    for k in range(depth):
        vector = load_vector(right, k, column)
        a, b = (
            multiply_subtract(a, left[k, tile_start], vector),
            multiply_subtract(b, left[k, tile_start + 1], vector),
        )
        c, d = (
            multiply_subtract(c, left[k, tile_start + 2], vector),
            multiply_subtract(d, left[k, tile_start + 3], vector),
        )
    store_vector(matrix, tile_start, column, a)
    store_vector(matrix, tile_start + 1, column, b)
    store_vector(matrix, tile_start + 2, column, c)
    store_vector(matrix, tile_start + 3, column, d)


@compiled_fastmath
def multiply_matrices(left: FloatArray, right: FloatArray, result: FloatArray) -> None:
    """Write left @ right to `result`.

    The row count of `left` must be a multiple of `TILE_ROW_COUNT`, and `right` must come from
    `pad_columns`.
    """
    for column in range(0, right.shape[1], SIMD_WIDTH):
        for tile_start in range(0, len(left), TILE_ROW_COUNT):
            for row in range(tile_start, tile_start + TILE_ROW_COUNT):
                store_vector(result, row, column, broadcast(0.0))
            _subtract_products(result, tile_start, column, left.T, right, len(right))
            for row in range(tile_start, tile_start + TILE_ROW_COUNT):
                store_vector(
                    result, row, column, scale_vector(-1.0, load_vector(result, row, column))
                )


@compiled_fastmath
def factorise_cholesky(matrix: FloatArray, downdate: FloatArray, size: int) -> None:
    """Overwrite [A | B] with [R | R′⁻¹ B], where R′ R = A − downdate′ downdate (Cholesky).

    A has shape (size, size). A, B and the rows of `downdate` are zero-padded to the SIMD width. R's
    diagonal is stored as reciprocals, and its lower triangle is undefined.
    """
    for tile_start in range(0, size, TILE_ROW_COUNT):
        first_column = tile_start & -SIMD_WIDTH
        for column in range(first_column, matrix.shape[1], SIMD_WIDTH):
            if column < size:
                _subtract_products(matrix, tile_start, column, downdate, downdate, len(downdate))
            _subtract_products(matrix, tile_start, column, matrix, matrix, tile_start)
        for row in range(tile_start, min(tile_start + TILE_ROW_COUNT, size)):
            pivot = matrix[row, row]
            for k in range(tile_start, row):
                pivot -= matrix[k, row] * matrix[k, row]
            reciprocal = 1 / np.sqrt(max(pivot, 1e-30))
            for column in range(first_column, matrix.shape[1], SIMD_WIDTH):
                remainder = load_vector(matrix, row, column)
                for k in range(tile_start, row):
                    remainder = multiply_subtract(
                        remainder, matrix[k, row], load_vector(matrix, k, column)
                    )
                store_vector(matrix, row, column, scale_vector(reciprocal, remainder))
            matrix[row, row] = reciprocal


def compute_inverse_cholesky(matrix: FloatArray) -> FloatArray:
    """Return R⁻¹, where R′ R is the Cholesky factorisation of `matrix`."""
    size = len(matrix)
    width = pad_length(size)
    augmented = np.eye(width, 2 * width, width)
    augmented[:size, :size] = matrix
    factorise_cholesky(augmented, augmented[:0], size)
    return augmented[:size, width : width + size].T


@compiled_fastmath
def solve_cholesky(cholesky: FloatArray, size: int, vector: FloatArray) -> None:
    """Overwrite `vector` with (R′ R)⁻¹ vector, where R is the output of `factorise_cholesky`."""
    for i in range(size):
        remainder = vector[i]
        for k in range(i):
            remainder -= cholesky[k, i] * vector[k]
        vector[i] = remainder * cholesky[i, i]
    for i in range(size - 1, -1, -1):
        vector[i] = solution = vector[i] * cholesky[i, i]
        for k in range(i):
            vector[k] -= cholesky[k, i] * solution


@compiled_fastmath
def multiply_matrix_vector(matrix: FloatArray, vector: FloatArray, result: FloatArray) -> None:
    """Write matrix[:, :len(vector)] @ vector to `result`; unrolled by four rows to save loads."""
    row_count = len(matrix)
    for a in range(0, row_count, 4):
        b, c, d = min(a + 1, row_count - 1), min(a + 2, row_count - 1), min(a + 3, row_count - 1)
        sum_a = sum_b = sum_c = sum_d = 0.0
        for k in range(len(vector)):
            sum_a += matrix[a, k] * vector[k]
            sum_b += matrix[b, k] * vector[k]
            sum_c += matrix[c, k] * vector[k]
            sum_d += matrix[d, k] * vector[k]
        result[a], result[b], result[c], result[d] = sum_a, sum_b, sum_c, sum_d


@compiled_fastmath
def multiply_vector_matrix(matrix: FloatArray, vector: FloatArray, result: FloatArray) -> None:
    """Write vector @ matrix to `result`."""
    for k in range(matrix.shape[1]):
        result[k] = 0
    for i in range(len(matrix)):
        weight = vector[i]
        for k in range(matrix.shape[1]):
            result[k] += weight * matrix[i, k]


@compiled_fastmath
def sum_column_squares(matrix: FloatArray) -> FloatArray:
    result = np.zeros(matrix.shape[1])
    for i in range(len(matrix)):
        for k in range(matrix.shape[1]):
            result[k] += matrix[i, k] * matrix[i, k]
    return result
