from datetime import datetime
from zoneinfo import ZoneInfo

import numpy as np
import pytest
from support import MONDAY

from sensorpca.pca.block import Block
from sensorpca.store.files.export import (
    FORECAST_HEADINGS,
    escape_cell,
    format_wide_header,
    format_wide_rows,
)
from sensorpca.util.durations import DAY, MINUTE
from sensorpca.util.timezones import convert_to_local

ZONES = ["America/Vancouver", "Europe/Berlin", "Australia/Lord_Howe", "Africa/Casablanca", "UTC"]


@pytest.mark.parametrize("timezone", [*ZONES, "America/St_Johns", "America/Coyhaique"])
def test_csv_times_match_zoneinfo(timezone):
    times = np.arange(1_780_000_200_000, 1_780_000_200_000 + 400 * DAY, 30 * MINUTE)
    lines = (
        format_wide_rows(Block(times, ("A",), np.ones((len(times), 1))), timezone).decode().split()
    )
    expected = [datetime.fromtimestamp(time / 1000, ZoneInfo(timezone)) for time in times]
    assert lines == [f"{local_time.isoformat()},1.0" for local_time in expected]
    local = convert_to_local(times[::-1], timezone).astype("datetime64[ms]").tolist()
    assert local == [local_time.replace(tzinfo=None) for local_time in expected[::-1]]


def test_csv_times_preserve_milliseconds():
    line = format_wide_rows(
        Block(np.array([MONDAY + 500]), ("A",), np.ones((1, 1))), "Asia/Kolkata"
    )
    assert line.endswith(b"T05:30:00.500+05:30,1.0\n")


def test_channel_headings_are_distinct():
    header = format_wide_header(("time", "'time", "=A", "'=A", "vd1", "'s-Gravenweg"))
    assert header == b"time,'time,''time,'=A,''=A,vd1,'s-Gravenweg\n"
    headings = [escape_cell(name, FORECAST_HEADINGS) for name in ("ahead", "vd12", "vd1.count")]
    assert headings == ["'ahead", "'vd12", "vd1.count"]
