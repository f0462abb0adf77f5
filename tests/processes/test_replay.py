import json

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.decomposition import PCA
from support import (
    CONFIGS,
    MONDAY,
    assert_same_results,
    generate_low_rank,
    read_events,
    read_summary,
    read_virtual,
    run_cli,
)

SHORT_WARM_UP_OPTIONS = ("--set", "model.warm_up=4d", "--set", "monitor.quarantine=false")


def write_wide_log(path, rows, names=None, hours=None):
    hours = np.arange(len(rows)) if hours is None else hours
    names = names or [f"D{column:02}.count" for column in range(rows.shape[1])]
    times = pd.to_datetime(MONDAY + hours * 3_600_000, unit="ms").rename("time")
    pd.DataFrame(rows, times, names).to_csv(path)
    return path


def test_textbook_settings_match_scikit_learn_out_of_sample(tmp_path):
    rows = generate_low_rank(24 * 10 + 5, 12)
    output_directory = tmp_path / "out"
    log_path = write_wide_log(tmp_path / "log.csv", rows)
    run_cli(
        "replay",
        log_path,
        "--out",
        output_directory,
        "-c",
        CONFIGS / "textbook.yaml",
        *SHORT_WARM_UP_OPTIONS,
    )
    reference_pca = PCA(0.99).fit(rows[:240])
    last_rows = read_virtual(output_directory).tail(5)
    scores = reference_pca.transform(rows[240:])
    spe = ((reference_pca.inverse_transform(scores) - rows[240:]) ** 2).sum(axis=1)
    np.testing.assert_allclose(np.abs(last_rows.select("^vd.*$")), np.abs(scores))
    np.testing.assert_allclose(
        last_rows["t2"], (scores**2 / reference_pca.explained_variance_).sum(axis=1)
    )
    np.testing.assert_allclose(last_rows["spe"], spe)
    np.testing.assert_allclose(
        last_rows["explained"], 1 - spe / ((rows[240:] - reference_pca.mean_) ** 2).sum(1)
    )
    summary = read_summary(output_directory)["areas"]["default"]
    np.testing.assert_allclose(summary["eigenvalues"], reference_pca.explained_variance_)

    basis = pl.read_csv(output_directory / "loadings.csv")
    scaled = (rows[240:] - basis["mean"].to_numpy()) / basis["scale"].to_numpy()
    np.testing.assert_allclose(
        scaled @ basis.select("^vd.*$").to_numpy(), last_rows.select("^vd.*$")
    )


def test_every_interval_has_a_status_and_gaps_are_estimated(tmp_path):
    truth = generate_low_rank(200, 20)
    output_directory = tmp_path / "out"
    rows = truth.copy()
    rows[150, :2] = rows[151, :10] = rows[152, :18] = np.nan
    hours = np.r_[0:160, 162:192, 250:260]
    log_path = write_wide_log(tmp_path / "log.csv", rows, hours=hours)
    run_cli("replay", log_path, "--out", output_directory, "--filled", *SHORT_WARM_UP_OPTIONS)
    virtual = read_virtual(output_directory)
    assert len(virtual) == 202
    assert virtual["status"][95:97].to_list() == ["warming", "ok"]
    assert virtual["status"][150:153].to_list() == ["ok", "degraded", "blind"]
    assert virtual["coverage"][150:153].to_list() == [0.9, 0.5, 0.1]
    assert virtual.filter(status="blind")["vd1"].to_list() == [None] * 3
    feed_events = [event for event in read_events(output_directory) if event["kind"] == "feed"]
    assert ("closed", "2024-01-16T00:00:00+00:00") in [
        (event["state"], event["since"]) for event in feed_events
    ]

    filled = pl.read_csv(output_directory / "filled.csv")[:, 1:]
    estimated_flags = pl.read_csv(output_directory / "estimated.csv")[:, 1:]
    np.testing.assert_array_equal(filled[:150], truth[:150])
    np.testing.assert_allclose(filled[150:152], truth[150:152], atol=0.6)
    assert estimated_flags[149:153].sum_horizontal().to_list() == [0, 2, 10, 0]


def test_an_added_component_opens_a_model_incident(tmp_path):
    rows = generate_low_rank(24 * 40, 20, rank=2)
    output_directory = tmp_path / "out"
    rows[300:] += generate_low_rank(660, 20, rank=1, seed=3) - 50
    run_cli(
        "replay",
        write_wide_log(tmp_path / "log.csv", rows),
        "--out",
        output_directory,
        *SHORT_WARM_UP_OPTIONS,
    )
    (event,) = (
        event
        for event in read_events(output_directory)
        if (event["kind"], event["state"]) == ("model", "open")
    )
    assert read_virtual(output_directory).drop_nulls("vd3")["time"][0] == event["time"]


def test_all_file_types_and_row_orders_agree(tmp_path):
    names = ["log.csv", "log.csv.gz", "log.parquet", "log.jsonl"]
    for name in names:
        run_cli("simulate", "--detectors", 6, "--days", 3, "--lost", 0.05, "--out", tmp_path / name)
    pl.read_csv(tmp_path / "log.csv").sample(fraction=1, shuffle=True, seed=0).write_csv(
        tmp_path / "log.csv"
    )
    for name in names:
        run_cli("replay", tmp_path / name, "--out", tmp_path / f"{name}-out")
        expected = read_virtual(tmp_path / "log.csv-out")
        assert_same_results(read_virtual(tmp_path / f"{name}-out"), expected)
    assert read_virtual(tmp_path / "log.csv-out")["vd1"].count() == 2 * 288


def test_areas_are_reduced_independently(tmp_path):
    log_path = write_wide_log(tmp_path / "log.csv", generate_low_rank(150, 24))
    areas = "areas={a: {detectors: {include: D0}}, b: {detectors: {include: D1}}}"
    run_cli("replay", log_path, "--out", tmp_path / "both", "--set", areas, *SHORT_WARM_UP_OPTIONS)
    run_cli(
        "replay",
        log_path,
        "--out",
        tmp_path / "b",
        "--set",
        "detectors.include=D1",
        *SHORT_WARM_UP_OPTIONS,
    )
    both_areas = read_virtual(tmp_path / "both")
    single_area = read_virtual(tmp_path / "b")
    np.testing.assert_allclose(both_areas.filter(area="b")["vd1"], single_area["vd1"])
    assert read_summary(tmp_path / "both")["readings"]["excluded"] == 4 * 150


def test_channel_names_are_escaped_against_formula_injection(tmp_path):
    log_path = write_wide_log(
        tmp_path / "log.csv", generate_low_rank(120, 3), ["=1+1", "@x", 'a,"b"']
    )
    run_cli("replay", log_path, "--out", tmp_path / "out", "--filled", *SHORT_WARM_UP_OPTIONS)
    escaped_names = ["'=1+1", "'@x", 'a,"b"']
    assert pl.read_csv(tmp_path / "out/loadings.csv")["channel"].to_list() == escaped_names
    assert list(pd.read_csv(tmp_path / "out/filled.csv").columns[1:]) == escaped_names


def test_a_second_replay_replaces_the_first(tmp_path):
    output_directory = tmp_path / "out"
    run_cli(
        "replay",
        write_wide_log(tmp_path / "a.csv", generate_low_rank(200, 4)),
        "--out",
        output_directory,
        "--filled",
    )
    (output_directory / "filled-by-hand.csv").write_text("mine")
    result = run_cli(
        "replay",
        write_wide_log(tmp_path / "b.csv", generate_low_rank(20, 4)),
        "--out",
        output_directory,
    )
    assert "do not complete the warm-up of 7d" in result.stderr
    assert [path.name for path in output_directory.glob("filled*")] == ["filled-by-hand.csv"]
    assert (
        json.loads(run_cli("status", output_directory, "--json").stdout)["readings"]["used"] == 80
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["replay", "absent.csv", "--out", "out"], "absent.csv"),
        (["replay", "x.csv", "--out", "out", "--format", "bonn"], "muenster"),
        (["run", "-c", "absent.yaml"], "absent.yaml: No such file"),
        (["run"], "needs `interval`"),
        (["status", "."], "not a daemon's state"),
        (["simulate", "--out", "log.txt"], ".csv"),
    ],
)
def test_usage_errors_exit_with_code_2(tmp_path, arguments, message):
    assert message in run_cli(*arguments, exit_code=2, cwd=tmp_path).stderr
    assert not list(tmp_path.iterdir())


def test_reading_counts_match_the_berlin_source_file(shared_data, tmp_path):
    raw = pd.read_csv(shared_data / "berlin/det_val_hr_2024_01.csv.gz", sep=";")
    run_cli("replay", shared_data / "berlin", "--format", "berlin", "--out", tmp_path)
    summary = read_summary(tmp_path)
    assert summary["readings"]["read"] == 2 * len(raw)
    assert summary["readings"]["invalid"] == (raw["v_kfz_det_hr"] == -1).sum()
    assert summary["areas"]["default"]["intervals"] == 31 * 24
