from datetime import datetime

import numpy as np
import pytest

from sensorpca.config.loading import load_config
from sensorpca.store.database import FILE_NAME, open_for_writing
from sensorpca.store.planned import load_plan, save_plan
from sensorpca.store.records.history import History
from sensorpca.stream.results import FIGURES, Results
from sensorpca.util.durations import DAY
from sensorpca.util.errors import UserError
from sensorpca.util.planned_work import PlannedWork

ENTRY = {"detectors": "'^D1'", "from": "2027-03-01", "until": "2027-03-12", "kind": "Closed"}


def format_entry(changes):
    return "{" + ", ".join(f"{key}: {value}" for key, value in (ENTRY | changes).items()) + "}"


def parse_plan(changes):
    config = load_config(None, ["timezone=Europe/Berlin", f"planned=[{format_entry(changes)}]"])
    return config.build_work_plan(config.timezone)


def parse_utc(text):
    return int(datetime.fromisoformat(f"{text}Z").timestamp()) * 1000


@pytest.mark.parametrize(
    ("until", "end"),
    [
        ("2027-03-01", "2027-03-01 23:00"),
        ("2027-03-28", "2027-03-28 22:00"),  # a day of 23 hours
        ("9999-12-31", "9999-12-31 23:00"),
        ("2027-03-12 05:30", "2027-03-12 04:30"),
        ("2027-03-12T05:30:00", "2027-03-12 04:30"),
        ("2027-03-12 05:30:00+03:00", "2027-03-12 02:30"),
    ],
)
def test_times_are_local_and_until_date_is_inclusive(until, end):
    expected = PlannedWork("^D1", parse_utc("2027-02-28 23:00"), parse_utc(end), "closed", "2027")
    assert parse_plan({"until": until, "note": 2027}) == (expected,)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"until": "2027-02-30"}, r"entry for '\^D1': until '2027-02-30' is no date like"),
        ({"from": "01.03.2027"}, "from '01.03.2027' is no date"),
        ({"until": "2027-02-28"}, "until 2027-02-28 is not after from 2027-03-01"),
        ({"until": ""}, r"planned\[0\]: this entry has no `until`"),
        ({"kind": "roadworks"}, "give closed if the road is, or maintenance"),
        ({"detectors": "0170"}, "put it in quotes"),
        ({"detectors": "'('"}, "not a regular expression"),
        ({"form": "1"}, r"did you mean planned.from\?"),
    ],
)
def test_invalid_entry_error_names_cause(changes, message):
    with pytest.raises(UserError, match=message):
        parse_plan(changes)


def test_area_entries_extend_shared_entries():
    area_override = f"areas.a.planned=[{format_entry({'detectors': 'A'})}]"
    config = load_config(None, [f"planned=[{format_entry({})}]", area_override, "areas.b.planned="])
    patterns = [
        [work.detectors for work in area.build_work_plan("UTC")] for area in config.areas.values()
    ]
    assert patterns == [["^D1", "A"], ["^D1"]]


def test_store_retains_elapsed_work_removed_from_config(tmp_path):
    days = {"over": (1, 2), "edited": (2, 9), "cut short": (3, 9), "cancelled": (7, 9)}
    initial_plan = tuple(
        PlannedWork(name, start * DAY, end * DAY, "closed") for name, (start, end) in days.items()
    )
    with open_for_writing(tmp_path / FILE_NAME, "run") as database:
        assert load_plan(database, "a") == ()
        save_plan(database, "a", initial_plan)
        times = np.arange(6) * DAY
        statistics = np.zeros((6, len(FIGURES)))
        results = Results(times, np.zeros(6, int), None, statistics, np.zeros((6, 0)))
        History(database).add_output("a", results)
        for _ in range(2):
            save_plan(database, "a", (PlannedWork("edited", 2 * DAY, 4 * DAY, "closed"),))
        ends = [(work.detectors, work.end // DAY) for work in load_plan(database, "a")]
    assert ends == [("over", 2), ("edited", 4), ("cut short", 5)]
