"""Compares `OnlinePCA` with river, process-improve and scikit-learn.

Each `compare_*` function takes values of shape (rows, channels), and returns the rows per second
of sensorpca and of the peer.
"""

import time

import numpy as np
from river import covariance
from sklearn.decomposition import IncrementalPCA
from threadpoolctl import threadpool_info, threadpool_limits

from sensorpca import OnlinePCA

COMPONENT_COUNT = 10
ROWS_PER_REFRESH = 288
MAX_THREAD_COUNT = max(pool["num_threads"] for pool in threadpool_info())


def measure_rate(steps, rows_per_step, time_limit=1.0):
    """Call each of `steps` until `time_limit` seconds have passed. Returns rows per second."""
    start = time.perf_counter()
    row_count = 0
    for step in steps:
        step()
        row_count += rows_per_step
        if time.perf_counter() - start > time_limit:
            break
    return row_count / (time.perf_counter() - start)


def measure_best_rate(benchmark):
    """Return the higher rate of `benchmark()` with one BLAS thread and with all of them."""
    rates = []
    for thread_count in {1, MAX_THREAD_COUNT}:
        with threadpool_limits(thread_count):
            rates.append(benchmark())
    return max(rates)


def split_refresh_periods(rows, repeat_count=50):
    """Return the complete refresh periods after the first, repeated. Each triggers a refresh."""
    period_count = len(rows) // ROWS_PER_REFRESH
    periods = np.split(rows[ROWS_PER_REFRESH : period_count * ROWS_PER_REFRESH], period_count - 1)
    return periods * repeat_count


def to_dicts(rows):
    """Convert rows to river's format, omitting NaN."""
    names = [f"c{column}" for column in range(rows.shape[1])]
    return [
        {name: value for name, value in zip(names, row, strict=True) if value == value}
        for row in rows.tolist()
    ]


def impute_mean(rows):
    return np.where(np.isnan(rows), np.nanmean(rows, axis=0), rows)


def measure_our_row_rate(rows, scoring_methods):
    pca = OnlinePCA(COMPONENT_COUNT, refresh_every=ROWS_PER_REFRESH)
    periods = [to_dicts(period) for period in split_refresh_periods(rows, repeat_count=1)]
    for x in to_dicts(rows[:ROWS_PER_REFRESH]):
        pca.learn_one(x)

    def process_period(period):
        for x in period:
            for method in scoring_methods:
                method(pca, x)
            pca.learn_one(x)

    steps = (lambda period=period: process_period(period) for period in periods * 50)
    return measure_rate(steps, ROWS_PER_REFRESH)


def measure_our_block_rate(rows):
    pca = OnlinePCA(COMPONENT_COUNT, refresh_every=ROWS_PER_REFRESH)
    pca.learn_many(rows[:ROWS_PER_REFRESH])
    steps = (
        lambda X=X: (pca.learn_many(X), pca.transform_many(X)) for X in split_refresh_periods(rows)
    )
    return measure_rate(steps, ROWS_PER_REFRESH)


def compare_rows(rows):
    samples = to_dicts(impute_mean(rows)[:600])  # EwaCovariance accepts no missing values

    def measure_peer_rate():
        model = covariance.EwaCovariance()
        return measure_rate((lambda x=x: model.update(x) for x in samples * 50), 1)

    our_rate = measure_our_row_rate(rows, [OnlinePCA.transform_one])
    return our_rate, measure_best_rate(measure_peer_rate)


def compare_rows_with_statistics(rows):
    from process_improve.multivariate import AdaptivePCA

    def measure_peer_rate():
        model = AdaptivePCA(COMPONENT_COUNT, update_when_out_of_control=True)
        model.fit(impute_mean(rows)[:ROWS_PER_REFRESH])
        return measure_rate((lambda x=x: model.update(x) for x in rows[ROWS_PER_REFRESH:]), 1)

    our_rate = measure_our_row_rate(rows, [OnlinePCA.transform_one, OnlinePCA.diagnose_one])
    return our_rate, measure_best_rate(measure_peer_rate)


def compare_blocks(rows, include_imputation=False):
    """IncrementalPCA needs imputed rows. That is timed only if `include_imputation` is set."""
    peer_rows = rows if include_imputation else impute_mean(rows)
    batch_sizes = (12, 24, 48, 96, 288) if COMPONENT_COUNT <= 12 else (24, 48, 96, 288)

    def measure_peer_rate(batch_size):
        pca = IncrementalPCA(COMPONENT_COUNT)

        def process_batch(X):
            if include_imputation:
                X = np.where(np.isnan(X), getattr(pca, "mean_", 0), X)
            pca.partial_fit(X).transform(X)

        batch_count = len(peer_rows) // batch_size
        batches = np.split(peer_rows[: batch_count * batch_size], batch_count) * 50
        steps = (lambda X=X: process_batch(X) for X in batches)
        return measure_rate(steps, batch_size, time_limit=0.3)

    our_rate = measure_our_block_rate(rows)
    peer_rate = max(
        measure_best_rate(lambda size=size: measure_peer_rate(size)) for size in batch_sizes
    )
    return our_rate, peer_rate


def compare_blocks_with_imputation(rows):
    return compare_blocks(rows, include_imputation=True)


def compare_blocks_with_scatter_update(rows):
    def measure_peer_rate():
        scatter = np.zeros((rows.shape[1],) * 2)
        steps = (
            lambda X=X: np.add(scatter, X.T @ X, out=scatter) for X in split_refresh_periods(rows)
        )
        return measure_rate(steps, ROWS_PER_REFRESH)

    return measure_our_block_rate(rows), measure_best_rate(measure_peer_rate)
