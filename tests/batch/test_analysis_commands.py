"""The analysis commands, from logs to files."""

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from support import MONDAY, generate_low_rank, read_summary, read_virtual, run_cli
from typer.testing import CliRunner

from sensorpca import fit, restore, similar
from sensorpca.analysis.data import table as table_module
from sensorpca.batch import staging
from sensorpca.cli import app
from sensorpca.config.loading import load_config
from sensorpca.logs import open_log, shards
from sensorpca.pca.block import Block, concatenate_blocks
from sensorpca.store.checkpoint import load_reducers
from sensorpca.store.database import open_for_reading
from sensorpca.stream.aggregation.combiner import Combiner
from sensorpca.stream.results import Results
from sensorpca.util.durations import HOUR
from sensorpca.util.errors import UserError
from sensorpca.util.executors import Cluster, execute_locally

CHANNELS = ["=A.count", *(f"D{index}.count" for index in range(1, 8))]
ROWS = generate_low_rank(480, 8)


def run_command(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def create_frame(rows=ROWS, step=HOUR):
    times = pl.Series("time", MONDAY + step * np.arange(len(rows))).cast(pl.Datetime("ms"))
    return pl.DataFrame(rows, CHANNELS, orient="row", nan_to_null=True).insert_column(0, times)


@pytest.fixture
def log(tmp_path):
    create_frame().write_csv(tmp_path / "log.csv")
    return tmp_path / "log.csv"


@pytest.fixture
def small_task_cluster(monkeypatch, tmp_path_factory):
    monkeypatch.setattr(shards, "SHARD_BYTES", 1)
    monkeypatch.setattr(table_module, "PARTITION_CELL_COUNT", 128)
    return Cluster(execute_locally, tmp_path_factory.mktemp("shared"))


@pytest.mark.slow
def test_fit_outputs_support_projection_restore_and_similar(log, tmp_path):
    output_directory = tmp_path / "out"
    stdout = run_cli("fit", log, "--out", output_directory, "--set", "model.components=3").stdout
    eigenvalues = np.linalg.eigvalsh(np.corrcoef(ROWS.T))[::-1]
    assert f"{eigenvalues[0]:.5g}" in stdout
    assert "broken-stick" in stdout
    summary = read_summary(output_directory)
    assert summary["readings"]["used"] == summary["readings"]["read"] == ROWS.size
    assert_allclose(summary["areas"]["default"]["eigenvalues"], eigenvalues[:3])
    assert summary["areas"]["default"]["rules"]["kaiser"] == (eigenvalues > 1).sum()
    assert_allclose(pl.read_csv(output_directory / "eigenvalues.csv")["eigenvalue"], eigenvalues)
    basis = pl.read_csv(output_directory / "loadings.csv")
    virtual = read_virtual(output_directory)
    assert (
        basis["channel"][0]
        == pl.read_csv(output_directory / "channels.csv")["channel"][0]
        == "'=A.count"
    )
    scaled = (ROWS - basis["mean"].to_numpy()) / basis["scale"].to_numpy()
    assert_allclose(virtual[:, -3:].to_numpy(), scaled @ basis[:, -3:].to_numpy(), atol=1e-9)
    assert (virtual["spe"] >= virtual["spe_limit"]).sum() == 5
    assert (
        pl.read_csv(output_directory / "extremes.csv")["time"][0]
        == virtual["time"][virtual["t2"].arg_max()]
    )

    assert "3 virtual detectors" in run_command("status", output_directory)
    assert "compression of 2.6" in run_command(
        "restore", output_directory, "--out", output_directory / "back.csv", "--original", log
    )
    assert_allclose(
        pl.read_csv(output_directory / "back.csv").drop("time").to_numpy(), ROWS, atol=0.5
    )
    nearest_index = similar(fit(ROWS, 3), 30)[0][0]
    assert (
        run_command("similar", output_directory, "--at", "2024-01-09T06:00").split()[5]
        == virtual["time"][nearest_index]
    )

    run_command("replay", log, "--out", output_directory)
    assert not (output_directory / "eigenvalues.csv").exists()


def test_scale_floor_applies_only_when_configured(tmp_path):
    create_frame(ROWS * [1e-3, *[1] * 7]).write_csv(log := tmp_path / "log.csv")

    def fit_scales(*options):
        run_command("fit", log, "--out", tmp_path, *options)
        return pl.read_csv(tmp_path / "loadings.csv")["scale"]

    default_scales = fit_scales()
    floored_scales = fit_scales("--set", "model.scale_floor=0.1")
    assert default_scales[0] == pytest.approx(1e-3 * ROWS[:, 0].std(ddof=1))
    assert floored_scales[0] == pytest.approx(0.1 * default_scales.median())


@pytest.mark.parametrize("has_times", [False, True])
def test_fit_takes_classes_from_text_column(tmp_path, has_times):
    labels = ["rain", "dry", "dry"] * 160
    table = (
        create_frame().with_columns(weather=pl.Series(labels)).drop([] if has_times else ["time"])
    )
    table.write_csv(tmp_path / "table.csv")
    output_directory = tmp_path / "out"
    run_command("fit", tmp_path / "table.csv", "--out", output_directory, "--classes", "weather")
    expected = fit(ROWS, classes=labels)
    virtual = read_virtual(output_directory)
    assert_allclose(virtual["vd1"], expected.scores[:, 0])
    assert virtual["time"][0] == ("2024-01-08T00:00:00+00:00" if has_times else 1)
    rain_basis_number = read_summary(output_directory)["areas"]["default"]["classes"]["rain"][
        "basis"
    ]
    assert virtual["basis"][0] == rain_basis_number
    means = pl.read_csv(output_directory / "loadings.csv").filter(basis=rain_basis_number)["mean"]
    assert_allclose(means, ROWS[::3].mean(axis=0))
    assert_allclose(restore(output_directory)[0].values, restore(expected)[0].values)


@pytest.mark.parametrize("interval", ["20m", "1h"])
def test_staged_rows_match_combiner_output_for_overlapping_files(
    tmp_path, small_task_cluster, interval
):
    rows = np.where(np.random.default_rng(0).random(ROWS.shape) < 0.05, np.nan, ROWS)
    rows[60:100] = rows[200:330] = np.nan
    full_frame = create_frame(rows, HOUR // 3)
    full_frame[:0].write_csv(tmp_path / "a.csv")
    full_frame[150:].write_csv(tmp_path / "b.csv")
    full_frame[:400, :5].with_columns(pl.col("D1.count") + 1).write_csv(tmp_path / "c.csv")
    full_frame[:170].write_csv(tmp_path / "d.csv")
    config = load_config(None, [f"interval={interval}", "layout.duplicates=first"])
    with open_log([str(tmp_path)], config.layout, "UTC", config.detectors) as log:
        combiner = Combiner(config.interval, None)
        blocks = [
            block
            for partition in log.iter_partitions(HOUR)
            for block in combiner.iter_blocks(partition)
        ]
        expected = concatenate_blocks(blocks, log.channels)
    with staging.open_tables([str(tmp_path)], config, small_task_cluster) as staged:
        staged_blocks = [partition.load() for partition in staged.tables["default"].partitions]
        assert len(staged_blocks) > 5
        assert staged.reading_counts == log.counts
        assert_allclose(concatenate_blocks(staged_blocks, log.channels).values, expected.values)
        assert (concatenate_blocks(staged_blocks, log.channels).times == expected.times).all()


def test_unambiguous_shard_determines_date_order_for_all(tmp_path, small_task_cluster):
    for day in (11, 12, 13):
        (tmp_path / f"{day}.csv").write_text(f"time,a\n1/{day}/2024 0:00,1\n1/{day}/2024 1:00,2\n")
    with staging.open_tables([str(tmp_path)], load_config(), small_task_cluster) as staged:
        assert staged.tables["default"].partitions[0].first_time == MONDAY + 72 * HOUR


def test_areas_are_fitted_separately(log, tmp_path):
    areas = ["areas.a.detectors.include=D[123]", "areas.b.detectors.include=D[45]"]
    run_command("fit", log, "--out", tmp_path / "out", *(f"--set={area}" for area in areas))
    summary = read_summary(tmp_path / "out")
    assert summary["readings"]["excluded"] == 3 * len(ROWS)
    assert_allclose(summary["areas"]["a"]["eigenvalues"][0], fit(ROWS[:, 1:4]).eigenvalues[0])
    with pytest.raises(UserError, match=r"one of the areas.*a, b"):
        run_command("similar", tmp_path / "out")


def test_reducer_warm_starts_from_fit(log, tmp_path):
    run_command("fit", log, "--out", tmp_path / "out", "--set", "model.transform=sqrt")
    with open_for_reading(tmp_path / "out") as database:
        reducer = load_reducers(database)["default"].create_warm_start()
    block = Block(MONDAY + HOUR * np.arange(5000, 5100), tuple(CHANNELS), ROWS[:100])
    results = [output for output in reducer.process_block(block) if isinstance(output, Results)]
    virtual = np.concatenate([record.virtual[:, 0] for record in results])
    expected = read_virtual(tmp_path / "out")["vd1"][:100]
    assert virtual[0] == pytest.approx(expected[0])
    assert_allclose(virtual, expected, atol=0.3)
    assert results[-1].basis > 3

    run_command("fit", log, "--out", tmp_path / "out", "--lags", "1")
    with open_for_reading(tmp_path / "out") as database:
        assert load_reducers(database) == {}


def test_restore_and_similar_use_each_intervals_basis_after_replay(tmp_path):
    rows = ROWS.copy()
    rows[200] = rows[450]
    create_frame(rows).write_csv(log := tmp_path / "log.csv")
    options = ["model.components=1.0", "model.axes=principal", "model.transform=log"]
    run_command(
        "replay",
        log,
        "--out",
        tmp_path / "out",
        "--set=monitor.quarantine=false",
        *(f"--set={option}" for option in options),
    )
    restored, report = restore(tmp_path / "out", create_frame(rows))
    assert_allclose(restored.values, rows[168:])
    assert report.loss.rmse < 1e-9
    (time, distance), *_ = similar(tmp_path / "out", create_frame()["time"][450])
    assert time.timestamp() * 1000 == MONDAY + 200 * HOUR
    assert distance < 1e-9


def test_regress_and_select_write_their_tables(log, tmp_path):
    output_path = tmp_path / "table.csv"
    assert "persistence" in run_command(
        "regress", log, "--target", "D7", "--components", 7, "--out", output_path
    )
    coefficients = dict(pl.read_csv(output_path)[:, :2].rows())
    expected = np.linalg.lstsq(np.column_stack([np.ones(480), ROWS[:, :7]]), ROWS[:, 7])[0]
    assert_allclose(
        [coefficients[name] for name in ["(intercept)", "'=A.count", *CHANNELS[1:7]]], expected
    )
    assert "3 of 8 channels" in run_command("select", log, "--share", 0.97, "--out", output_path)
    assert pl.read_csv(output_path)["rank"].to_list() == [1, 2, 3, *[None] * 5]


@pytest.mark.slow
def test_failed_fit_exits_with_2_and_keeps_previous_outputs(log, tmp_path):
    output_directory = tmp_path / "out"
    run_command("fit", log, "--out", output_directory)
    original_files = {path.name: path.read_bytes() for path in output_directory.iterdir()}
    assert (
        "no column 'wether'"
        in run_cli("fit", log, "--out", output_directory, "--classes", "wether", exit_code=2).stderr
    )
    assert {path.name: path.read_bytes() for path in output_directory.iterdir()} == original_files
