import numpy as np
import pandas as pd
import pytest

import sensorpca


@pytest.mark.parametrize(
    ("options", "expected_days_off"),
    [
        ({}, [2, 3, 9, 10]),
        ({"weekend": ["fri"]}, [1, 8]),
        ({"holidays": "SA"}, [1, 2, 8, 9]),
        ({"holidays": "SA", "weekend": ["sun"]}, [3, 10]),
        ({"holidays": "DE-BY"}, [2, 3, 9, 10]),
        ({"holidays": "DE-Augsburg"}, [2, 3, 8, 9, 10]),  # 8 August is its Peace Festival
        ({"holidays": "de-augsburg"}, [2, 3, 8, 9, 10]),
    ],
)
def test_weekend_class_uses_weekend_and_holiday_options(options, expected_days_off):
    index = pd.date_range("2025-08-01", periods=240, freq="h", tz="UTC")
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(240, 3)), index=index)
    analysis = sensorpca.fit(frame, classes="weekday", pooling="separate", **options)
    expected = frame[index.day.isin(expected_days_off)].mean()
    np.testing.assert_allclose(analysis.classes["weekend"].basis.mean, expected)
