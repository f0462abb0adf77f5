"""`replay` on a real Dask scheduler with two worker processes."""

import polars as pl
from support import assert_same_results, read_events, read_summary, read_virtual, run_cli

from sensorpca.batch.cluster import open_executor
from sensorpca.batch.replay import replay_logs
from sensorpca.config.loading import load_config
from sensorpca.logs import shards

SETTINGS = ["interval=15m", "areas={a: {detectors: {include: J001}}, b: {}}", "model.warm_up=1d"]


def test_cluster_replay_equals_local_replay_after_a_worker_is_killed(
    cluster, tmp_path, monkeypatch
):
    monkeypatch.setattr(shards, "SHARD_BYTES", 1)
    address, (killed_worker, _) = cluster
    log_path = tmp_path / "log.csv"
    options = [f"--set={setting}" for setting in SETTINGS]
    run_cli(
        "simulate", "--detectors", 24, "--days", 6, "--faults", 4, "--lost", 0.05, "--out", log_path
    )
    run_cli("replay", log_path, "--out", tmp_path / "local", *options)
    run_cli("replay", log_path, "--out", tmp_path / "cluster", "--scheduler", address, *options)
    (log_directory := tmp_path / "logs").mkdir()
    for index, chunk in enumerate(pl.read_csv(log_path).iter_slices(5000)):
        chunk.write_csv(log_directory / f"{index}.csv")
    completed_jobs = []
    with open_executor(address) as executor:

        def execute_and_kill_worker(job, tasks):
            for result in executor(job, tasks):
                completed_jobs.append(repr(job))
                if "_read_shard" in completed_jobs[-1]:
                    killed_worker.kill()
                yield result

        replay_logs(
            [str(log_directory)],
            load_config(None, SETTINGS),
            tmp_path / "killed",
            False,
            execute_and_kill_worker,
        )
    assert killed_worker.wait(10) == -9
    assert sum("_read_shard" in job for job in completed_jobs) == len([*log_directory.iterdir()])
    assert sum("_reduce_area" in job for job in completed_jobs) == 2
    local_output = tmp_path / "local"
    for directory in (tmp_path / "cluster", tmp_path / "killed"):
        assert_same_results(read_virtual(directory), read_virtual(local_output))
        assert (
            sorted(read_events(directory), key=str)
            == sorted(read_events(local_output), key=str)
            != []
        )
        assert read_summary(directory)["readings"] == read_summary(local_output)["readings"]
