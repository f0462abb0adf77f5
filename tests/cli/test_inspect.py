from datetime import datetime, timedelta

import msgspec
import numpy as np
import pytest
from support import read_virtual, run_cli

from sensorpca.cli.inspect import inspect
from sensorpca.config.loading import load_config
from sensorpca.formats.layouts import load_shipped_layout
from sensorpca.util.errors import UserError


@pytest.fixture
def log_path(tmp_path):
    rng = np.random.default_rng(0)
    lines = ["Zeit;A1;A2;A3;AX;B;Copy;Dead;Rare"]
    for hour in [*range(30), *range(35, 96)]:
        a, b, c, d = rng.poisson(50 + 40 * np.sin(hour / 4), 4)
        cells = a, b, c, a + b + c, d, d, 0, "" if hour % 3 else -1 if hour == 3 else a % 7
        time = datetime(2027, 1, 4) + timedelta(hours=hour)
        lines.append(f"{time:%d.%m.%Y %H:%M};" + ";".join(map(str, cells)))
    (tmp_path / "counts.csv").write_text("\n".join([*lines, "Summe;1"]))
    return tmp_path / "counts.csv"


def test_inspect_prints_layout_gaps_and_suspicious_channels(log_path, capsys):
    inspect([str(log_path)])
    output = capsys.readouterr().out
    for expected in (
        "separated by ';': time in 'Zeit'",
        "1h\n",
        "2027-01-04 00:00:00+00:00 to 2027-01-08 00:00:00+00:00",
        "667 used, 0 duplicate, 1 invalid",
        "5h from 2027-01-05 06:00",
        "totals of other channels: AX\n",
        "copies of another channel: Copy\n",
        "never changing: Dead\n",
        "half the time: Rare\n",
        "layout.missing?): Rare\n",
        "counts.csv, line 93: not a time",
    ):
        assert expected in output


def test_written_config_replays_unknown_layout(log_path, tmp_path):
    config = tmp_path / "city.yaml"
    run_cli("inspect", log_path, "--set", "timezone=Europe/Prague", "--write-config", config)
    run_cli("replay", log_path, "-c", config, "--out", tmp_path / "out")
    virtual = read_virtual(tmp_path / "out")
    assert virtual["time"][0] == "2027-01-04T00:00:00+01:00"
    assert virtual["vd1"].count() > len(virtual) / 3
    assert "exclude: '^(AX)$'" in config.read_text()


@pytest.mark.parametrize("format_name", ["sumo", "pems", "portal", "webtris"])
def test_written_config_equals_shipped_layout(shared_data, tmp_path, format_name):
    directory = shared_data / {"portal": "portland"}.get(format_name, format_name)
    inspect([str(directory)], tmp_path / "city.yaml", format_name)
    written = load_config(tmp_path / "city.yaml")
    shipped = load_shipped_layout(format_name)
    assert written.timezone == (shipped.timezone or "UTC")
    assert written.layout == msgspec.structs.replace(shipped, timezone=None)


def test_user_config_is_not_overwritten_and_its_password_is_not_copied(log_path, tmp_path):
    user_config = tmp_path / "own.yaml"
    user_config.write_text(
        "mqtt: {url: 'mqtt://me:secret@127.0.0.1', subscribe: [{topic: 'a/#'}]}\n"
    )
    with pytest.raises(UserError, match="overwritten"):
        inspect([str(log_path)], user_config)
    inspect([str(log_path)], tmp_path / "new.yaml", config=user_config)
    assert "secret" not in (tmp_path / "new.yaml").read_text()
    assert load_config(tmp_path / "new.yaml").mqtt.subscribe[0].topic == "a/#"
