"""`fit` on a real Dask scheduler with two worker processes."""

import numpy as np
import polars as pl
import pytest
from support import (
    MONDAY,
    assert_same_results,
    find_free_port,
    generate_low_rank,
    read_summary,
    read_virtual,
)

from sensorpca.analysis.batch_pca.fitting import FitOptions
from sensorpca.analysis.data import table as tables
from sensorpca.batch import cluster as workers
from sensorpca.batch.fit import fit_logs
from sensorpca.config.loading import load_config
from sensorpca.logs import shards
from sensorpca.util.errors import UserError


def test_cluster_fit_equals_local_fit_after_a_worker_is_killed(cluster, tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "SHARD_BYTES", 1)
    monkeypatch.setattr(tables, "PARTITION_CELL_COUNT", 1024)
    rows = generate_low_rank(1200, 8)
    rows[np.random.default_rng(0).random(rows.shape) < 0.1] = np.nan
    times = pl.Series("time", MONDAY + 3_600_000 * np.arange(len(rows))).cast(pl.Datetime("ms"))
    names = [f"d{index}.count" for index in range(8)]
    table = pl.DataFrame(rows, names, orient="row", nan_to_null=True).insert_column(0, times)
    (log_directory := tmp_path / "logs").mkdir()
    for start in range(0, 1200, 200):
        table[start : start + 230].write_csv(log_directory / f"{start}.csv")
    sources = [str(log_directory)]
    config = load_config()
    design = FitOptions(lags=1, classes="weekday")
    local_output = tmp_path / "local"
    cluster_output = tmp_path / "cluster"
    fit_logs(sources, config, design, local_output)

    address, (killed_worker, surviving_worker) = cluster
    completed_jobs = []
    with workers.open_executor(address) as executor:

        def execute_and_kill_worker(job, tasks):
            for result in executor(job, tasks):
                completed_jobs.append(job)
                if len(completed_jobs) == 35:  # within the first pass over the moments
                    killed_worker.kill()
                yield result

        fit_logs(sources, config, design, cluster_output, execute_and_kill_worker)

    assert killed_worker.wait(10) == -9
    assert surviving_worker.poll() is None
    assert len(completed_jobs) > 70
    assert_same_results(read_virtual(cluster_output), read_virtual(local_output))
    cluster_loadings = pl.read_csv(cluster_output / "loadings.csv")[:, 3:].to_numpy()
    local_loadings = pl.read_csv(local_output / "loadings.csv")[:, 3:].to_numpy()
    np.testing.assert_allclose(cluster_loadings, local_loadings, rtol=1e-9, atol=1e-9)
    assert read_summary(cluster_output)["readings"] == read_summary(local_output)["readings"]


def test_an_unreachable_scheduler_raises_with_its_address(monkeypatch):
    monkeypatch.setattr(workers, "_TIMEOUT_SECONDS", 0.2)
    address = f"tcp://127.0.0.1:{find_free_port()}"
    with pytest.raises(UserError, match=address), workers.open_executor(address):
        pass
