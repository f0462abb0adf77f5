from itertools import product

import numpy as np
import pytest

from sensorpca.expectation.seasonal_table import SeasonalTable

WORKING_DAY, SATURDAY, SUNDAY = 0, 96, 192  # the first quarter of each day type


@pytest.mark.parametrize(
    ("day", "fallback_order"),
    [
        (WORKING_DAY, [WORKING_DAY, SATURDAY, SUNDAY]),
        (SATURDAY, [SATURDAY, SUNDAY, WORKING_DAY]),
        (SUNDAY, [SUNDAY, SATURDAY, WORKING_DAY]),
    ],
)
def test_each_column_falls_back_to_the_most_similar_visited_day_type(day, fallback_order):
    # One column for each subset of visited day types, in the order of `product`.
    columns = list(product([1, np.nan], [2, np.nan], [3, np.nan]))
    table = SeasonalTable(channels=tuple("abcdefgh"))
    table.mean[np.add(fallback_order, 40)] = np.transpose(columns)
    np.testing.assert_array_equal(table.look_up(day + 40.0), [1, 1, 1, 1, 2, 2, 3, np.nan])
    assert np.isnan(table.look_up(day + 41.0)).all()


@pytest.mark.parametrize("day", [WORKING_DAY, SATURDAY, SUNDAY])
def test_short_intervals_are_interpolated_periodically_within_the_day_type(day):
    table = SeasonalTable.create_scalar()
    means = np.random.default_rng(0).uniform(0, 100, 96)
    table.mean[SATURDAY:SUNDAY, 0] = means
    positions = np.arange(3 * 96) / 3
    expected = np.interp(positions + 1 / 6, np.arange(96) + 0.5, means, period=96)
    actual = [table.look_up(day + position, length=1 / 3).item() for position in positions]
    np.testing.assert_allclose(actual, expected)


def test_an_unvisited_adjacent_quarter_causes_no_fallback():
    table = SeasonalTable.create_scalar(initial_mean=99)
    table.mean[40:42, 0] = 7, np.nan
    assert table.look_up(40 + 2 / 3, length=1 / 3).item() == 7


def test_the_first_update_replaces_the_initial_mean_and_later_ones_are_weighted():
    table = SeasonalTable.create_scalar(initial_mean=99)
    for value in (8, 16, 2):
        table.update_scalar(SATURDAY + 5, value, weight=0.25)
    assert table.get_all_day_types(SUNDAY + 5)[:, 0].tolist() == [99, 0.75 * 10 + 0.25 * 2, 99]
    assert table.visit_count[SATURDAY + 5, 0] == table.visit_count.sum() == 3
