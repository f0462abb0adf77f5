import pytest
from log_reading import get_error_message, write_lines

from sensorpca.batch.replay import replay_logs
from sensorpca.batch.staging import open_tables
from sensorpca.config.loading import load_config
from sensorpca.util.errors import UserError

AREAS = "areas={a: {detectors: {include: A}}, b: {detectors: {include: B}, max_channels: 2}}"


@pytest.fixture
def sources(tmp_path):
    names = "A1", "A2", "A3", "B1", "B2", "B3"
    lines = [f"2027-01-14 0{hour}:00,{name},loop,{hour}" for hour in range(3) for name in names]
    return [str(write_lines(tmp_path / "log.csv", "time,detector,kind,cars", lines))]


@pytest.mark.parametrize(
    ("setting", "message"),
    [("max_channels=5", "max_channels is 5"), (AREAS, "b.max_channels is 2")],
)
def test_replay_and_fit_refuse_too_many_channels(tmp_path, sources, setting, message):
    config = load_config(None, [setting])
    with pytest.raises(UserError, match=message):
        replay_logs(sources, config, tmp_path / "out")
    with pytest.raises(UserError, match=message), open_tables(sources, config):
        pass


def test_text_columns_and_excluded_detectors_do_not_count(sources):
    config = load_config(None, ["max_channels=5", "detectors.exclude=B3"])
    with open_tables(sources, config) as staged:
        assert len(staged.tables["default"].channels) == 5


def test_a_wide_header_is_refused_before_its_rows_are_parsed(tmp_path):
    header = ",".join(["time", *(f"D{index}" for index in range(601))])
    lines = ["2027-01-14 00:00" + ",1" * 601] * 60 + ['"unbalanced']
    path = write_lines(tmp_path / "log.csv", header, lines)
    assert "max_channels is 600" in get_error_message(path, "max_channels=600")
