import base64
import gzip
import html
import json
import os
import re
from datetime import datetime

import numpy as np
import polars as pl
import pytest
from msgspec import to_builtins
from msgspec.structs import replace
from support import MONDAY, generate_low_rank, read_events, read_virtual, run_cli

import sensorpca
from sensorpca.monitor.drift.daily import Daily
from sensorpca.monitor.incidents import Event
from sensorpca.pca.basis import Basis
from sensorpca.store.database import FILE_NAME, open_for_reading, open_for_writing
from sensorpca.store.health import FeedStatus, get_wall_time
from sensorpca.store.records.history import History
from sensorpca.stream.results import FIGURES, Forecast, Hourly, Results
from sensorpca.util.durations import DAY, HOUR, MINUTE
from sensorpca.util.errors import UserError
from sensorpca.util.planned_work import PlannedWork
from sensorpca.util.register import Detector, Register
from sensorpca.views.data.area import StoreSnapshot, VersionedCache
from sensorpca.views.pages import VIEW_TITLES, AreaPages
from sensorpca.views.plots.charts import MAX_POINTS, shorten_names, to_rounded_list
from sensorpca.views.plots.overview import compute_expected_range

DAYS = 24
STEP = 15 * MINUTE
CHANNELS = [f"J{junction}_{lane}.count" for junction in range(3) for lane in range(4)]
ROWS_PER_DAY = DAY // STEP
OUTAGE_ROWS = slice(15 * ROWS_PER_DAY, 16 * ROWS_PER_DAY)
CLOSED = {"state": "closed"}
LIVE_OPTIONS = {"days": 7, "is_dashboard": True}

pytestmark = pytest.mark.slow  # the fixtures run the command line


@pytest.fixture(scope="module")
def traffic():
    """A daily cycle. Junction J2 is missing for one day, and J0_1 reads 0 for the last two."""
    row_count = DAYS * ROWS_PER_DAY
    cycle = 30 * np.sin(2 * np.pi * np.arange(row_count) / ROWS_PER_DAY)[:, None]
    values = generate_low_rank(row_count, len(CHANNELS), noise=1) + 30 + cycle
    values[OUTAGE_ROWS, 8:] = np.nan
    values[-2 * ROWS_PER_DAY :, 1] = 0
    return values


@pytest.fixture(scope="module")
def replay_directory(tmp_path_factory, traffic):
    directory = tmp_path_factory.mktemp("views")
    times = pl.Series("time", (MONDAY + STEP * np.arange(len(traffic))) // 1000)
    table = pl.DataFrame(traffic, CHANNELS, nan_to_null=True).insert_column(0, times)
    table.write_csv(directory / "log.csv")
    settings = ["timezone=Asia/Tokyo", r"detectors.group=^(J\d)", "model.components=3"]
    run_cli(
        "replay",
        directory / "log.csv",
        "--out",
        directory / "out",
        *(f"--set={s}" for s in settings),
    )
    return directory / "out"


@pytest.fixture(scope="module")
def replay_figures(replay_directory):
    return sensorpca.figures(replay_directory)


def get_y_values(trace):
    return np.array(trace.y, dtype=float)


def create_store(directory, explained, step, *extra_outputs, owner="fit", **meta):
    """Write a minimal store: results, a basis and `extra_outputs`, but no checkpoint."""
    row_count = len(explained)
    statistics = np.ones((row_count, len(FIGURES)))
    statistics[:, FIGURES.index("explained")] = explained
    virtual = np.random.default_rng(0).normal(size=(row_count, 2))
    results = Results(
        MONDAY + step * np.arange(row_count), np.ones(row_count, int), 1, statistics, virtual
    )
    ones = np.ones(3)
    basis = Basis(1, MONDAY, ("a", "b", "c"), ones, ones, np.eye(3, 2), ones[:2], np.eye(2), ones)
    area = {"intervals": row_count, "channels": 3, "explained": 0.5, "reporting": 3}
    area |= {"quarantined": [], "incidents": []}
    with open_for_writing(directory / FILE_NAME, owner) as database:
        for output in (results, basis, *extra_outputs):
            History(database).add_output("default", output)
        for key, value in {"summary": {"areas": {"default": area}}, **meta}.items():
            database.put(key, value)
        database.commit()
    return directory


def create_events(name, since_hour, *updates, **fields):
    """Create an incident's events from (hour, changed fields) pairs. Hours count from MONDAY."""
    defaults = {"kind": "detector", "cause": "low", "channels": ("a",), "message": f"<{name}>"}
    event = Event(incident=name, since=MONDAY + since_hour * HOUR, time=0, **defaults | fields)
    return [
        event := replace(event, time=MONDAY + hour * HOUR, **changes) for hour, changes in updates
    ]


def render_text(directory, view="overview", item="", *, days=None, until=None, is_dashboard=False):
    """Render a page, and return its text without markup."""
    with open_for_reading(directory) as database:
        pages = AreaPages(
            StoreSnapshot(database), days=days, until=until, is_dashboard=is_dashboard
        )
        page = pages.render_page(view, item)["html"]
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", page)).split())


def test_figures_includes_every_pca_plot(replay_figures):
    method = "scree residual_scree loadings circle scores biplot spe residuals correlation"
    assert set(replay_figures) >= {
        *method.split(),
        "explained",
        "deviation",
        "t2",
        "vd3",
        "vd3_loadings",
    }
    assert all(figure.layout.title.text and figure.data for figure in replay_figures.values())


def test_short_period_is_not_downsampled_and_uses_configured_timezone(replay_directory):
    figure = sensorpca.figures(replay_directory, days=2, until="2024-01-20T09:00")["vd2"]
    rows = read_virtual(replay_directory)[10 * ROWS_PER_DAY : 12 * ROWS_PER_DAY]
    assert list(figure.data[0].x) == [time[:16].replace("T", " ") for time in rows["time"]]
    np.testing.assert_allclose(get_y_values(figure.data[0]), rows["vd2"], rtol=1e-3)
    assert "Asia/Tokyo" in figure.layout.xaxis.title.text


def test_downsampling_preserves_extrema_and_gaps(tmp_path):
    explained = np.full(100_000, 0.8)
    explained[[12_345, 67_891]] = 0.99, 0.01
    explained[40_000:50_000] = np.nan
    figure = sensorpca.figures(create_store(tmp_path, explained, MINUTE))["explained"]
    trace = figure.data[1]
    values = get_y_values(trace)
    assert len(values) < 2.1 * MAX_POINTS
    assert (np.nanmin(values), np.nanmax(values)) == (0.01, 0.99)
    assert np.isnan(values).sum() == 2  # one separator after each of two polygons
    minimum_time = datetime.fromisoformat(f"{trace.x[np.nanargmin(values)]}Z").timestamp() * 1000
    assert 0 <= MONDAY + 67_891 * MINUTE - minimum_time < HOUR


def test_expected_range_uses_earlier_hours_of_same_slot(tmp_path):
    hours = np.arange(35 * 24)
    baseline = np.where(hours // 24 % 7 < 5, 0.9, 0.6) - hours % 24 / 100
    explained = baseline.copy()
    explained[-5 * 24 : -4 * 24] = 0.1  # one anomalous Wednesday
    with open_for_reading(create_store(tmp_path, explained, HOUR)) as database:
        band = compute_expected_range(StoreSnapshot(database).create_area_view(None, 7))
        full_history_band = compute_expected_range(
            StoreSnapshot(database).create_area_view(None, None)
        )
    np.testing.assert_allclose(band, [baseline[-7 * 24 :]] * 2, atol=1e-6)
    assert np.isnan(full_history_band[:, :48]).all()


def test_drift_is_highlighted_and_excluded_from_expected_range(tmp_path):
    create_store(tmp_path, np.repeat([0.9, 0.5], [21 * 24, 5 * 24]), HOUR)
    since = MONDAY + 21 * DAY
    drift = Event(incident="d", kind="drift", cause="misfit", since=since, time=since + DAY)
    with open_for_writing(tmp_path / FILE_NAME, None) as database:
        History(database).add_output("default", drift)
        database.commit()
    figure = sensorpca.figures(tmp_path, days=7)["explained"]
    assert np.nanmin(get_y_values(figure.data[0])) == 0.9
    (highlight,) = (shape for shape in figure.layout.shapes if shape.name == "drift")
    assert (highlight.x0, highlight.x1) == ("2024-01-29 00:00", "2024-02-03 00:00")


def test_heatmap_shows_outage_as_gap_and_zero_counts_as_negative_deviation(replay_figures):
    no_baseline, deviations = (
        np.array(trace.z, dtype=float) for trace in replay_figures["deviation"].data
    )
    assert list(replay_figures["deviation"].data[1].y) == ["J0", "J1", "J2"]
    assert replay_figures["deviation"].layout.plot_bgcolor == "black"
    is_gap = np.isnan(no_baseline) & np.isnan(deviations)
    assert np.argwhere(is_gap).tolist() == [[2, hour] for hour in range(15 * 24, 16 * 24)]
    assert deviations[0, -48:].mean() < deviations[1, -48:].mean() - 0.5


def test_heatmap_does_not_draw_partial_hours_as_gaps(replay_directory):
    figure = sensorpca.figures(replay_directory, days=1, until="2024-01-19T10:30")["deviation"]
    assert np.isfinite(np.array(figure.data[1].z, dtype=float)).all()
    assert figure.data[1].x[-1] == "2024-01-19 10:00"


def test_model_plots_match_numpy_reference(replay_figures, traffic):
    clean = traffic[: OUTAGE_ROWS.start]
    correlation = np.corrcoef(clean.T)
    np.testing.assert_allclose(replay_figures["correlation"].data[0].z, correlation, atol=0.03)
    shares = 100 * np.linalg.eigvalsh(correlation)[::-1] / len(CHANNELS)
    np.testing.assert_allclose(
        get_y_values(replay_figures["scree"].data[0])[:3], shares[:3], atol=1
    )
    residuals = get_y_values(replay_figures["residual_scree"].data[0])
    np.testing.assert_allclose(residuals[:4], 100 - np.cumsum([0, *shares[:3]]), atol=1)
    assert {"kept: 3", "kaiser: 1"} <= {
        shape.name for shape in replay_figures["scree"].layout.shapes
    }
    circle = replay_figures["circle"].data[0]
    assert 0.9 < np.hypot(circle.x, circle.y).min() <= np.hypot(circle.x, circle.y).max() <= 1


def test_incident_figures_show_estimate_and_rank_affected_channel_first(replay_directory):
    event = next(
        event for event in read_events(replay_directory) if event["channels"] == ["J0_1.count"]
    )
    figures = sensorpca.figures(replay_directory, incident=event["incident"])
    estimate, observed = map(get_y_values, figures["J0_1.count"].data)
    assert (observed[-24:] == 0).all() and estimate[-24:].min() > 20
    np.testing.assert_allclose(observed[:24], estimate[:24], rtol=0.1)
    assert figures["J0_1.count"].layout.yaxis.title.text == "count (vehicles per 15m)"
    assert figures["contributions"].data[0].hovertext[0] == "J0_1.count"
    affected, *neighbours = figures["contributions"].data[0].x
    assert affected == -100 and np.abs(neighbours).max() < 10
    assert {"J0_0.count", "J0_2.count", "J0_3.count"} < {
        *figures["contributions"].data[0].hovertext
    }


def test_historical_report_excludes_data_after_cutoff(tmp_path):
    events = [
        *create_events("before", 10, (12, {}), (40, CLOSED)),
        *create_events("brief", 200, (201, {}), (220, CLOSED)),
        *create_events("lasting", 300, (301, {}), (400, {"message": "<worse>"}), (500, CLOSED)),
        *create_events("unconfirmed", 330, (340, {})),
    ]
    ones = np.ones(2)
    later_basis = Basis(
        2, MONDAY + 20 * DAY, ("a", "b"), ones, ones, np.eye(2, 1), ones[:1], np.eye(1), ones
    )
    create_store(tmp_path, np.full(1000, 0.9), HOUR, *events, later_basis, owner="replay")
    week = {"days": 7, "until": "2024-01-22"}
    overview_text = render_text(tmp_path, **week)
    assert "Mon 15 Jan 2024, 00:00 to Mon 22 Jan 2024, 00:00" in overview_text
    assert f"From the replay in {tmp_path.name}." in overview_text
    assert "2 incidents in this period 2 began in it, 1 closed, 1 open at its end." in overview_text
    assert "3 channels → 2" in overview_text and "2 channels → 1" in render_text(tmp_path)
    assert re.findall(r"<(\w+)>", overview_text) == ["lasting", "brief"]
    incidents_text = render_text(tmp_path, "incidents", **week)
    assert re.search(
        "end of this period: 1 .*<lasting>.* 36 h Closed .*: 1 .*<brief>", incidents_text
    )
    assert "All was well" in render_text(tmp_path, days=3, until="2024-01-15")


def test_incident_outside_period_has_page_with_duration_from_evidence(tmp_path):
    events = create_events("old", 10, (12, {}), (27, CLOSED | {"evidence": {"lasted": 5}}))
    create_store(tmp_path, np.full(1000, 0.9), HOUR, *events, owner="replay")
    assert "<old>" not in render_text(tmp_path, "incidents", **LIVE_OPTIONS)
    assert "lasted 5 h" in render_text(tmp_path, "incidents", "default-old", **LIVE_OPTIONS)


def test_info_incidents_do_not_affect_status_or_outrank_warnings(tmp_path):
    info_events = [
        event for n in range(6) for event in create_events(f"jam{n}", 1, (2, {}), severity="info")
    ]
    events = [
        *create_events("slight", 1, (2, {}), evidence={"vehicles_affected": 90}),
        *create_events("risen", 9, (10, {"severity": "info"}), (30, {"severity": "warning"})),
        *create_events("dark", 5, (6, {}), evidence={"vehicles_affected": 90_000}),
    ]
    info_store = create_store(tmp_path / "calm", np.ones(50), HOUR, *info_events, owner="replay")
    assert "All is well" in render_text(
        info_store, **LIVE_OPTIONS
    ) and "All was well" in render_text(info_store)
    overview_text = render_text(
        create_store(tmp_path, np.ones(50), HOUR, *info_events, *events, owner="replay"),
        **LIVE_OPTIONS,
    )
    assert "3 incidents need a look" in overview_text and "For information: 6" in overview_text
    assert re.findall(r"<(\w+)>", overview_text) == ["dark", "slight", "risen"]


def test_outage_duration_follows_wall_clock_while_no_interval_closes(tmp_path):
    now = get_wall_time()
    days = (now - MONDAY) // DAY - 3
    outage_events = create_events(
        "quiet", 24 * days, (24 * days + 1, {}), kind="feed", severity="critical"
    )
    feeds = {"default": FeedStatus(MONDAY + days * DAY, DAY + MINUTE, True)}
    health = {"time": now, "problems": [], "last_message": now, "feeds": feeds}
    create_store(tmp_path, np.ones(days), DAY, *outage_events, owner="run", health=health)
    overview_text = render_text(tmp_path, **LIVE_OPTIONS)
    assert "attention now No readings for 3 days. Last reading 3 days ago" in overview_text
    assert "0 of 3 0 quarantined, 3 missing" in overview_text
    assert re.search(r"<quiet> since [^<]*?00:00 3 days", overview_text)


def test_expected_feed_gap_is_not_a_warning(tmp_path):
    now = get_wall_time()
    days = (now - MONDAY) // DAY - 3
    feeds = {"default": FeedStatus(MONDAY + days * DAY, DAY + MINUTE, True, is_gap_expected=True)}
    health = {"time": now, "problems": [], "last_message": now, "feeds": feeds}
    create_store(tmp_path, np.ones(days), DAY, owner="run", health=health)
    assert "No readings for 3 days The feed is expected to be off" in render_text(
        tmp_path, **LIVE_OPTIONS
    )


def test_planned_work_is_highlighted_only_for_matching_channels(tmp_path):
    work = PlannedWork("^a", MONDAY + DAY, MONDAY + 2 * DAY, "closed", "<new> asphalt")
    hours = (Hourly(MONDAY + HOUR * n, ("a", "b"), np.ones((4, 2), np.float32)) for n in range(96))
    plan = {"planned in default": to_builtins([work])}
    create_store(tmp_path, np.ones(96), HOUR, *hours, owner="replay", **plan)

    def list_highlights(name, **options):
        shapes = sensorpca.figures(tmp_path, **options)[name].layout.shapes[1:]
        return [(shape.name, shape.x0[:10], shape.x1[:10]) for shape in shapes]

    expected = "closed: &lt;new&gt; asphalt", "2024-01-09", "2024-01-10"
    assert list_highlights("vd1") == list_highlights("a", channel="a") == [
        expected
    ] and not list_highlights("b", channel="b")


def test_long_incident_is_plotted_to_its_end_with_impossible_readings(tmp_path):
    def create_hourly_record(hour):
        rows = np.array([[50, 50], [50, 50], [0, 0], [np.nan, np.nan]], np.float32)
        if hour >= 100:
            rows[[0, 3], 0] = np.nan, 3601
        # The first 50 records have three rows, as in store formats 1 and 2.
        return Hourly(MONDAY + hour * HOUR, ("a", "b"), rows[: 3 if hour < 50 else 4])

    outputs = (
        *map(create_hourly_record, range(960)),
        *create_events("x", 100, (102, {}), cause="impossible"),
    )
    create_store(tmp_path, np.ones(960), HOUR, *outputs, owner="replay")
    figures = sensorpca.figures(tmp_path, incident="default-x")
    full_trace, onset_trace = (figures[name].data[2] for name in ("a", "onset"))
    assert set(full_trace.y) == {3601} and full_trace.x[-1].startswith("2024-02-16")
    assert onset_trace.x[:2] == ("2024-01-12 04:00", "2024-01-12 05:00")
    assert figures["contributions"].data[0].x == (7102, 0)


def test_daily_plot_extends_before_period_with_band_and_gaps(tmp_path):
    days = [Daily(MONDAY + n * DAY, 0.9 - n / 1000, 0.9, 2, 1 - (n == 5) / 2) for n in range(100)]
    del days[3]
    create_store(tmp_path, np.ones(2400), HOUR, *days, owner="replay")
    band, expected, explained = sensorpca.figures(tmp_path, days=7, until="2024-04-01T12:00")[
        "daily"
    ].data
    expected_values = np.where(np.arange(84) == 3, np.nan, 0.9 - np.arange(84) / 1000)
    np.testing.assert_allclose(get_y_values(explained), expected_values)
    assert (explained.x[0], explained.x[-1]) == ("2024-01-08 12:00", "2024-03-31 12:00")
    assert [n for n, symbol in enumerate(explained.marker.symbol) if "open" in symbol] == [5]
    assert set(band.y) == {0.87, 0.93, None} and np.nanmax(get_y_values(expected)) == 0.9


def test_map_is_to_scale_with_one_marker_per_location_in_most_severe_state(tmp_path):
    locations = {"a": (60, 179.99), "b": (60, 179.99), "c": (60.01, -179.99)}
    register = Register(
        tuple(Detector(name, place=location) for name, location in locations.items())
    )
    deviations = np.array([[1, 1, 1], [1, 1, 1], [1, 2, np.nan]], np.float32)
    outputs = (
        Hourly(MONDAY + 49 * HOUR, tuple(locations), deviations),
        *create_events("x", 1, (2, {})),
    )
    meta = {"register of default": to_builtins(register)}
    figures = sensorpca.figures(
        create_store(tmp_path, np.ones(50), HOUR, *outputs, owner="replay", **meta)
    )
    markers = figures["map"].data[0]
    assert markers.text == ("c: ok", "a: faulty<br>b: ok")
    # At 60° a degree of longitude is half as long as one of latitude.
    np.testing.assert_allclose(np.diff([markers.x, markers.y]), -1.112, rtol=0.01)
    assert figures["map_deviation"].data[0].hovertext == ("not known", "1.5 σ")
    assert figures["map_vd1"].data[0].marker.color == (0, 0.5)


def test_forecast_is_plotted_at_target_time_and_only_if_issued_before_cutoff(tmp_path):
    hours = np.arange(50)
    ahead = np.array([1, 3])
    table = ((hours[:, None] + ahead)[..., None] + [0.0, -1, 2])[..., None]  # value = target hour
    forecast = Forecast(MONDAY + HOUR * hours, HOUR * ahead, 1, table, ("a",), table)
    create_store(tmp_path, np.ones(50), HOUR, forecast, owner="replay")
    figure = sensorpca.figures(tmp_path, until="2024-01-08T20:00")["vd1_forecast"]
    band, earlier, _, latest = figure.data
    plotted = {x: y for x, y in zip(earlier.x, get_y_values(earlier), strict=True) if y == y}
    assert plotted == {f"2024-01-08 {hour:02}:00": hour for hour in range(3, 20)}
    assert (np.nanmin(get_y_values(band)), np.nanmax(get_y_values(band))) == (2, 21)
    assert (latest.x, latest.y) == (("2024-01-08 20:00", "2024-01-08 22:00"), (20, 22))
    assert (latest.error_y.arrayminus, latest.error_y.array) == ((1, 1), (2, 2))


@pytest.mark.parametrize(
    "pattern",
    [
        "urn:ngsi-ld:TrafficFlowObserved:Hamburg-K{}-eastbound-through-lane.{}",
        "A" * 40 + "{}" + "z" * 40 + ".{}",
        "環状七号線外回り環状七号線外回り{}番交差点の東側の車線の感知器.{}",
    ],
)
def test_abbreviation_preserves_distinguishing_words(pattern):
    parts = [(str(number), measure) for number in (711, 712, 90) for measure in ("count", "speed")]
    labels = shorten_names([pattern.format(*part) for part in parts], 24)
    assert max(map(len, labels)) <= 24
    assert all(
        number in label and measure in label
        for (number, measure), label in zip(parts, labels, strict=True)
    )


def test_abbreviations_are_unique_when_names_differ_inside_a_word():
    names = ["a" * 40 + letter + "z" * 40 for letter in "bcd"]
    assert len(set(shorten_names(names, 20))) == 3


@pytest.mark.parametrize(("row_count", "channel_count"), [(60, 5), (20, 700)])
def test_fit_without_time_column_renders_every_page(tmp_path, row_count, channel_count):
    table = generate_low_rank(row_count, channel_count, rank=3)
    pl.DataFrame(table, orient="row").write_csv(tmp_path / "table.csv")
    run_cli("fit", tmp_path / "table.csv", "--out", tmp_path / "out", "--set=model.components=3")
    figures = sensorpca.figures(tmp_path / "out")
    assert list(figures["spe"].data[0].x) == list(range(1, row_count + 1))
    assert any(shape.name.startswith("kaiser") for shape in figures["scree"].layout.shapes)
    names = figures["correlation"].data[0].x
    columns = [int(name.removeprefix("column_")) for name in names]
    expected = np.corrcoef(table[:, columns].T)
    assert np.abs(figures["correlation"].data[0].z - expected).mean() < 0.01
    with open_for_reading(tmp_path / "out") as database:
        pages = AreaPages(StoreSnapshot(database))
        rendered = [pages.render_page(view) for view in VIEW_TITLES] + [
            pages.render_page("channels", names[0])
        ]
    assert "A batch analysis" in rendered[0]["html"]
    assert "is not monitored" in rendered[1]["html"] and "none" not in rendered[1]["html"]
    assert not any("1970" in page["html"] for page in rendered)


def test_cache_reloads_only_the_changed_day(tmp_path, monkeypatch):
    create_store(tmp_path, np.full(24, 0.5), HOUR)
    cache = VersionedCache()
    days_read = []
    read_day = History.load_day_results

    def record_read(history, area, day_start):
        days_read.append(day_start)
        return read_day(history, area, day_start)

    monkeypatch.setattr(History, read_day.__name__, record_read)
    for hour in (24, 25):
        row = Results(np.array([MONDAY + hour * HOUR]), np.ones(1), 1, *np.ones((2, 1, 6)))
        with open_for_writing(tmp_path / FILE_NAME, None) as database:
            History(database).add_output("default", row)
            database.commit()
            assert len(StoreSnapshot(database, cache).create_area_view(None, 7).results) == hour + 1
    assert days_read == [MONDAY, MONDAY + DAY, MONDAY + DAY]


def test_rounding_preserves_small_range_at_large_offset():
    assert to_rounded_list(1e9 + np.array([0.123456, 1.5])) == [1e9 + 0.123, 1e9 + 1.5]
    assert to_rounded_list(np.array([1.234567e-6, 0, 123.456])) == [1.235e-6, 0, 123.5]


def test_every_report_link_resolves_to_a_page(replay_directory, tmp_path):
    run_cli("report", replay_directory, "-o", tmp_path / "new" / "report.html", "--days", 10)
    text = (tmp_path / "new" / "report.html").read_text(encoding="utf-8")
    encoded_pages = re.search(r'id="pages"[^>]*>([^<]*)', text)[1]
    pages = dict(
        line.split(b" ", 1)
        for line in gzip.decompress(base64.b64decode(encoded_pages)).splitlines()
    )
    all_html = "".join(json.loads(page)["html"] for page in pages.values())
    links = {link.replace("&amp;", "&").encode() for link in re.findall('href="(.*?)"', all_html)}
    assert len(links) > len(VIEW_TITLES) + len(CHANNELS)
    assert links <= set(pages)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"area": "north"}, "no area 'north', only default"),
        ({"days": 0}, "above zero"),
        ({"days": float("nan")}, "above zero"),
        ({"until": "soon"}, "not a time"),
        ({"until": "2020-01-01"}, "nothing is stored before Mon 8 Jan 2024"),
        ({"channel": "J9.count"}, "not among the channels"),
        ({"incident": "none"}, "not among the incidents"),
    ],
)
def test_figures_rejects_invalid_argument(replay_directory, arguments, message):
    with pytest.raises(UserError, match=message):
        sensorpca.figures(replay_directory, **arguments)


def test_report_rejects_missing_store_and_store_as_output(replay_directory, tmp_path):
    assert FILE_NAME in run_cli("report", tmp_path, "-o", tmp_path / "r.html", exit_code=2).stderr
    assert (
        "the store itself"
        in run_cli(
            "report", replay_directory, "-o", replay_directory / FILE_NAME, exit_code=2
        ).stderr
    )
    assert not (tmp_path / "r.html").exists()


def test_status_and_pages_agree_on_explained_variance_and_descriptions(replay_directory):
    rows = read_virtual(replay_directory).drop_nulls("explained")
    status_output = run_cli("status", replay_directory).stdout
    match = re.search(
        r"explaining ([\d.]+)% on a typical recent day \(about \d+% of the rest", status_output
    )
    unexplained = pl.col("spe") * pl.col("coverage")
    pooled = 1 - unexplained.sum() / (unexplained / (1 - pl.col("explained"))).sum()
    days = rows.group_by(pl.col("time").cast(str).str.head(10), maintain_order=True).agg(pooled)
    assert float(match[1]) == pytest.approx(100 * days[-7:, 1].median(), abs=0.2)
    with open_for_reading(replay_directory) as database:
        pages = AreaPages(StoreSnapshot(database), days=1)
        overview_page, virtual_page = (
            pages.render_page(view)["html"] for view in ("overview", "virtual")
        )
    assert match[0] in overview_page and match[0] in virtual_page
    lines = re.findall(r"^  (vd\d)  (.+)$", status_output, re.MULTILINE)
    assert len(lines) == 3 and all(f"{name}: {line}" in virtual_page for name, line in lines)


def test_virtual_detector_band_spans_its_earlier_scores(tmp_path):
    figure = sensorpca.figures(create_store(tmp_path, np.ones(4 * 24), HOUR), days=1)["vd2"]
    earlier = np.random.default_rng(0).normal(size=(4, 24, 2))[:3, :, 1]
    outline = [*earlier.max(axis=0), *earlier.min(axis=0)[::-1]]
    np.testing.assert_allclose(get_y_values(figure.data[1])[:-1], outline, rtol=1e-3)


def test_status_lists_incidents_without_importing_numpy(replay_directory):
    result = run_cli("status", replay_directory, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    assert "J0_1" in result.stdout and "sqlite3" in result.stderr and "numpy" not in result.stderr
