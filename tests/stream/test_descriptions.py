"""Descriptions and signs of virtual detectors, on synthetic traffic with known patterns."""

import msgspec
import numpy as np
import pandas as pd
import pytest
from support import MONDAY

from sensorpca.config.loading import load_config
from sensorpca.config.wiring import create_reducer
from sensorpca.pca.basis import Basis
from sensorpca.pca.block import Block
from sensorpca.stream.descriptions import describe_components
from sensorpca.stream.records import iter_records
from sensorpca.stream.reducer import Reducer
from sensorpca.stream.results import Results
from sensorpca.util.durations import DAY, HOUR
from sensorpca.util.register import Detector, Register

CHANNELS = tuple(f"J{junction}_{lane}.count" for junction in range(10) for lane in "abc")
HOURS = np.arange(21 * 24)
TIME_OF_DAY = HOURS % 24
IS_WORKING_DAY = HOURS // 24 % 7 < 5
MORNING = IS_WORKING_DAY & np.isin(TIME_OF_DAY, [7, 8])
EVENING = IS_WORKING_DAY & np.isin(TIME_OF_DAY, [16, 17, 18])
WEEKEND_NIGHT = ~IS_WORKING_DAY & np.isin(TIME_OF_DAY, [23, 0, 1])
RANDOM_HOURS = np.random.default_rng(1).random(len(HOURS)) < 0.1


def generate_traffic(pattern, sign=1):
    """A common daily cycle, plus `pattern`, which moves traffic from J7 and J4_b to J2."""
    daily_cycle = 600 - 300 * np.cos(2 * np.pi * TIME_OF_DAY / 24)
    pattern_loadings = np.zeros(len(CHANNELS))
    pattern_loadings[6:9] = 1
    pattern_loadings[21:24] = -0.75
    pattern_loadings[13] = -0.75
    noise = np.random.default_rng(0).normal(0, 8, (len(HOURS), len(CHANNELS)))
    return daily_cycle[:, None] + 200 * sign * np.outer(pattern, pattern_loadings) + noise


def make_reducer(*settings, step=HOUR) -> Reducer:
    default_settings = [r"detectors.group=^(J\d)", "monitor.quarantine=false", "model.components=2"]
    return create_reducer(
        load_config(None, [*default_settings, *settings]), step, "UTC", filled=False
    )


def run_reducer(rows, reducer: Reducer | None = None, start=MONDAY) -> tuple[list[Basis], list]:
    reducer = reducer or make_reducer()
    times = start + reducer.model.step * np.arange(len(rows))
    outputs = list(reducer.process_block(Block(times, CHANNELS, rows)))
    virtual_blocks = [
        output.virtual for output in outputs if isinstance(output, Results) and output.basis
    ]
    return [output for output in outputs if isinstance(output, Basis)], virtual_blocks


@pytest.mark.parametrize(
    ("sign", "location_text"),
    [
        (1, "more traffic at J2, less at J7 and J4_b"),
        (-1, "more traffic at J7 and J4_b, less at J2"),
    ],
)
@pytest.mark.parametrize(
    ("pattern", "time_text"),
    [
        (MORNING, "working-day morning peak (07–09 h)"),
        (WEEKEND_NIGHT, "weekend night (23–02 h)"),
        (
            MORNING - 0.7 * EVENING,
            "working-day morning peak (07–09 h) against evening peak (16–19 h)",
        ),
    ],
)
def test_description_names_peak_time_and_locations_with_positive_sign(
    pattern, time_text, sign, location_text
):
    bases, scored = run_reducer(generate_traffic(pattern, sign))
    assert bases[-1].descriptions == ("all traffic in the area", f"{time_text}: {location_text}")
    vd2 = np.vstack(scored)[:, 1]
    assert np.corrcoef(vd2, pattern[-len(vd2) :])[0, 1] > 0.9


def test_aperiodic_pattern_has_no_peak_time():
    bases, _ = run_reducer(generate_traffic(RANDOM_HOURS, -1))
    assert bases[-1].descriptions[1] == "no daily pattern: more traffic at J2, less at J7 and J4_b"


def test_first_component_of_single_site_increases_with_traffic():
    # The short, deep night is the most prominent part of the day.
    flow = np.where(np.isin(TIME_OF_DAY, range(1, 6)), 100, 900)
    rows = np.random.default_rng(0).normal(flow[:, None], 20, (len(HOURS), 2)) / (1, 50)
    block = Block(MONDAY + HOUR * HOURS, ("A.count", "A.occupancy"), rows)
    basis = [output for output in make_reducer().process_block(block) if isinstance(output, Basis)][
        -1
    ]
    assert (basis.loadings[:, 0] > 0).all()
    assert basis.descriptions[0] == "all traffic in the area"


def test_daily_interval_has_no_peak_time():
    bases, _ = run_reducer(
        generate_traffic(MORNING)[:60], make_reducer("model.warm_up=30d", step=DAY)
    )
    assert bases[-1].descriptions[1] == "more traffic at J2, less at J7 and J4_b"


@pytest.mark.parametrize("sign", [1, -1])
def test_warm_start_retains_signs_and_orients_only_added_components(sign):
    rows = generate_traffic(MORNING, sign)
    reducer = make_reducer("model.components=1")
    run_reducer(rows[: 14 * 24], reducer)
    reducer.model.basis = reducer.model.basis.apply_signs(np.array([-1.0]))
    reducer = reducer.create_warm_start()
    reducer.model.reconfigure(msgspec.structs.replace(reducer.model.settings, components=2))
    bases, _ = run_reducer(rows[14 * 24 :], reducer, MONDAY + 14 * DAY)
    assert all((basis.loadings[:, 0] < 0).all() for basis in bases)
    first, second = bases[-1].descriptions
    assert first == "all traffic in the area; upside down"
    assert second.startswith("working-day morning peak") and "upside" not in second


def test_basis_record_has_descriptions_and_loads_as_dataframe():
    basis = run_reducer(generate_traffic(MORNING)[:170])[0][0]
    ((_, message),) = iter_records("a", basis, "UTC")
    assert (message["description_vd1"], message["description_vd2"]) == basis.descriptions
    assert len(pd.DataFrame(message)) == len(CHANNELS)


def test_description_uses_dominant_measure_and_register_labels():
    channels = tuple(f"D{n}.{measure}" for measure in ("count", "speed") for n in range(8))
    loadings = np.zeros((16, 2))
    loadings[8:, 0] = 8**-0.5
    loadings[[0, 9], 1] = (0.28, -0.96)
    ones = np.ones(16)
    basis = Basis(1, 0, channels, ones, ones, loadings, ones[:2], np.eye(2), ones)
    descriptions = describe_components(basis, Register((Detector("D1", "Mill Lane"),)))
    assert descriptions == ("all speeds in the area", "slower at Mill Lane (D1)")
