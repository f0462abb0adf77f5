"""A renamed detector must give the same results as if it had always had its new id."""

import json
from functools import cache

import numpy as np
import polars as pl
import pytest
from hourly_runs import HOURLY_SETTINGS, replay_table, run_daemon_session, write_hourly_log
from support import MONDAY, read_events, read_summary, read_virtual, run_cli

from sensorpca.analysis.batch_pca.fitting import FitOptions
from sensorpca.batch.fit import fit_logs
from sensorpca.config.loading import load_config
from sensorpca.pca.block import concatenate_blocks
from sensorpca.store.acks import acknowledge_incident
from sensorpca.store.database import FILE_NAME, open_for_reading, open_for_writing
from sensorpca.store.records.history import History
from sensorpca.store.records.renaming import rename_history
from sensorpca.stream.aggregation.combiner import Combiner
from sensorpca.stream.readings import Readings
from sensorpca.stream.results import Forecast
from sensorpca.util.durations import DAY, HOUR, MINUTE
from sensorpca.util.register import Detector, Register
from sensorpca_simulator import Scenario, Simulation

# The rename moves the first column to the end.
OLD_ID = "J001_N1"
NEW_ID = "Z9"


@cache
def simulate_messages():
    return pl.concat(Simulation(Scenario(8, 11, interval=HOUR)).messages()).drop("sent")


def build_renamed_messages(new_from=0, old_until=0):
    """The arguments are in days. While both ids are sent, the old one's count is 1 higher."""
    day = (pl.col("time") - MONDAY) / DAY
    is_renamed = pl.col("detector") == OLD_ID
    new_messages = (
        simulate_messages()
        .filter(is_renamed & (day >= new_from))
        .with_columns(detector=pl.lit(NEW_ID))
    )
    old_messages = simulate_messages().filter(is_renamed & (day < old_until))
    old_messages = old_messages.with_columns(count=pl.col("count") + (day >= new_from))
    return pl.concat([old_messages, simulate_messages().filter(~is_renamed), new_messages]).sort(
        "time", maintain_order=True
    )


def write_register(directory, rows=f"{NEW_ID},{OLD_ID}"):
    (path := directory / "detectors.csv").write_text(f"detector,was\n{rows}\n")
    return f"detectors.register={path}"


@pytest.fixture(scope="module")
def reference_directory(tmp_path_factory):
    return replay_table(tmp_path_factory.mktemp("renames") / "reference", build_renamed_messages())


def assert_same_outputs(output_directory, expected_directory):
    actual = pl.read_csv(output_directory / "filled.csv")
    expected = pl.read_csv(expected_directory / "filled.csv").head(len(actual))
    assert len(actual) > 10 * 24 and actual.columns == expected.columns
    np.testing.assert_allclose(actual.drop("time"), expected.drop("time"), rtol=1e-4)
    statistics = (
        read_virtual(directory).head(len(actual)).select("explained", "t2")
        for directory in (output_directory, expected_directory)
    )
    np.testing.assert_allclose(*statistics, rtol=1e-4)
    assert read_summary(output_directory)["areas"]["default"]["channels"] == 24
    events = (
        [(event["cause"], event["time"]) for event in read_events(directory)]
        for directory in (output_directory, expected_directory)
    )
    assert next(events) == next(events)


@pytest.mark.parametrize("old_until", [6, 8], ids=["clean", "overlapping"])
def test_replay_merges_renamed_detector(tmp_path, reference_directory, old_until):
    exclude_old_id = f"detectors.exclude=^{OLD_ID}$"
    output_directory = replay_table(
        tmp_path / "a",
        build_renamed_messages(6, old_until),
        write_register(tmp_path),
        exclude_old_id,
    )
    assert (output_directory / "virtual.csv").read_text() == (
        reference_directory / "virtual.csv"
    ).read_text()
    assert_same_outputs(output_directory, reference_directory)


def test_rename_without_register_raises_incident_and_duplicates_channels(tmp_path):
    output_directory = replay_table(tmp_path / "a", build_renamed_messages(6, 6))
    assert read_summary(output_directory)["areas"]["default"]["channels"] == 27
    assert any(f"{OLD_ID}.count" in event["channels"] for event in read_events(output_directory))


def test_fit_merges_renamed_detector(tmp_path):
    config = load_config(None, [*HOURLY_SETTINGS, write_register(tmp_path)])
    for name, table in {"a": build_renamed_messages(6, 8), "b": build_renamed_messages()}.items():
        table = table.with_columns(count=pl.col("count").replace(table["count"][-1], -1))
        fit_logs(
            write_hourly_log(tmp_path / name, table), config, FitOptions(), tmp_path / name / "out"
        )
    actual, expected = (read_summary(tmp_path / name / "out")["areas"]["default"] for name in "ab")
    assert actual["channels"] == 24 and actual["eigenvalues"] == pytest.approx(
        expected["eigenvalues"], 0.01
    )


@pytest.mark.parametrize("restart", [0, 1, 5, 6])
def test_live_run_with_register_before_rename(tmp_path, reference_directory, restart):
    table = build_renamed_messages(6, 8)
    run_daemon_session(tmp_path, table, (0, restart))
    run_daemon_session(tmp_path, table, (restart, 9), write_register(tmp_path))
    output_directory = run_daemon_session(
        tmp_path, table, (9, 11)
    )  # `was` is optional once the old id is no longer sent
    assert_same_outputs(output_directory, reference_directory)
    assert OLD_ID not in (output_directory / "loadings.csv").read_text()


def test_mistyped_new_id_can_be_corrected(tmp_path, reference_directory):
    table = build_renamed_messages(6, 6)
    run_daemon_session(tmp_path, table, (0, 5), write_register(tmp_path, f"Z99,{OLD_ID}"))
    assert_same_outputs(
        run_daemon_session(tmp_path, table, (5, 11), write_register(tmp_path)), reference_directory
    )


def test_register_after_rename_closes_incident_and_merges_channels(tmp_path, reference_directory):
    table = build_renamed_messages(6, 6)
    before_directory = run_daemon_session(tmp_path, table, (0, 9))
    assert {f"{OLD_ID}.count", f"{NEW_ID}.count"} <= set(
        pl.read_csv(before_directory / "loadings.csv")["channel"]
    )
    (silent_incident,) = (
        event
        for event in read_summary(before_directory)["areas"]["default"]["incidents"]
        if OLD_ID in str(event)
    )
    with open_for_writing(tmp_path / "state" / FILE_NAME, None) as database:
        acknowledge_incident(database, silent_incident["incident"], 2**62, "", "")

    output_directory = run_daemon_session(tmp_path, table, (9, 11), write_register(tmp_path))
    area = read_summary(output_directory)["areas"]["default"]
    assert area["channels"] == len(pl.read_csv(output_directory / "loadings.csv")) == 24
    assert not area["incidents"] and not area["quarantined"]
    assert OLD_ID not in json.dumps([event["channels"] for event in read_events(output_directory)])
    true_counts = simulate_messages().filter(detector=OLD_ID)["count"].to_numpy()
    filled = pl.read_csv(output_directory / "filled.csv")
    assert filled.width == 25
    np.testing.assert_array_equal(filled[f"{NEW_ID}.count"], true_counts[: len(filled)])
    with open_for_reading(tmp_path / "state") as database:
        assert f"{NEW_ID}.count" in database.get("acks")[silent_incident["incident"]]["channels"]
        for day in (3, 7, 10):
            hour = History(database).load_day_hourly("default", MONDAY + day * DAY)[12]
            observed = dict(zip(hour.channels, hour.values[0], strict=True))
            assert len(observed) == 24 and observed[f"{NEW_ID}.count"] == true_counts[24 * day + 12]
    run_cli("detectors", tmp_path / "state", "--out", listing := tmp_path / "repairs.csv")
    repairs = pl.read_csv(listing)
    assert len(repairs) == 8 and repairs.filter(detector=NEW_ID)["availability"].item() == 1


def test_stored_forecasts_keep_column_of_new_id(tmp_path):
    values = np.arange(9.0).reshape(1, 1, 3, 3)
    times = np.array([MONDAY])
    horizons = np.array([HOUR])
    with open_for_writing(tmp_path / FILE_NAME, "run") as database:
        History(database).add_output(
            "a", Forecast(times, horizons, 1, values, ("A", "B", "C"), values)
        )
        rename_history(database, "a", {"A": "C"})
        (stored,) = History(database).iter_records(Forecast, "a")
    assert stored.channels == ("C", "B") and (stored.values == values[..., [2, 1]]).all()


def test_warm_start_from_before_rename(tmp_path, reference_directory):
    history_directory = replay_table(
        tmp_path / "a", build_renamed_messages(6, 6).filter(pl.col("time") < MONDAY + 6 * DAY)
    )
    output_directory = run_daemon_session(
        tmp_path,
        build_renamed_messages(),
        (6, 11),
        write_register(tmp_path),
        warm_start=history_directory,
    )
    actual = read_virtual(output_directory)["explained"]
    np.testing.assert_allclose(
        actual, read_virtual(reference_directory)["explained"][144:][: len(actual)], 1e-4
    )
    assert read_summary(output_directory)["areas"]["default"]["channels"] == 24


def test_overlapping_ids_at_different_phases_are_not_summed():
    combiner = Combiner(15 * MINUTE, 5 * MINUTE, register=Register((Detector("B", was="A"),)))
    times = MONDAY + MINUTE * np.array([0, 5, 10, 15, 17, 20, 22, 25, 27])
    columns = np.array([0, 0, 0, 0, 1, 0, 1, 0, 1])
    blocks = list(
        combiner.iter_blocks(Readings(times, columns, 10.0 + columns, ("A.count", "B.count")))
    )
    assert blocks[0].channels == ("B.count",)
    assert concatenate_blocks(blocks, ("B.count",)).values.tolist() == [[30], [33]]


@pytest.mark.slow
def test_status_and_repair_list_read_names_from_store(tmp_path):
    table = build_renamed_messages(99, 6)
    run_daemon_session(tmp_path, table, (0, 8))
    (path := tmp_path / "names.csv").write_text(f"detector,name\n{OLD_ID},Mill Lane\n")
    run_daemon_session(tmp_path, table, (8, 8), f"detectors.register={path}")
    path.unlink()
    assert f"Mill Lane ({OLD_ID})" in run_cli("status", tmp_path / "state").stdout
    assert "Mill Lane" in run_cli("detectors", tmp_path / "state").stdout
