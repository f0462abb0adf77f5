"""Builds from a config what the daemon and the batch commands share."""

import logging
from collections.abc import Iterable
from difflib import get_close_matches
from itertools import chain

from sensorpca.config.schema import AreaConfig, Config
from sensorpca.forecast.forecaster import Forecaster
from sensorpca.monitor.monitor import Monitor
from sensorpca.monitor.planned_work import PlannedWork
from sensorpca.pca.online.model import Model
from sensorpca.store.database import Database
from sensorpca.store.planned import save_plan
from sensorpca.store.register import save_detector_filters, save_register
from sensorpca.stream.imputation import Imputer
from sensorpca.stream.reducer import Reducer
from sensorpca.util.channels import split_channel
from sensorpca.util.register import Register
from sensorpca.util.text import format_list

log = logging.getLogger(__name__)


def create_reducer(area: AreaConfig, interval: int, timezone: str, filled: bool) -> Reducer:
    """With `filled`, it also publishes all channels' values with estimates in the gaps."""
    monitor = Monitor(
        area.monitor,
        interval,
        area.get_calendar(timezone),
        area.detectors.full_register,
        planned_work=PlannedWork(area.build_work_plan(timezone)),
    )
    return Reducer.create(
        Model(area.model, interval),
        monitor,
        Imputer() if filled else None,
        Forecaster.from_settings(area.forecast, interval),
    )


def save_config_metadata(database: Database, config: Config) -> None:
    """Store the parts of `config` that readers of the store need."""
    database.put("timezone", config.timezone)
    for name, area in config.all_areas.items():
        save_register(database, name, area.detectors.full_register)
        database.put(f"weekend of {name}", area.get_calendar(config.timezone).weekend)
        filters = [(level.include, level.exclude) for level in (config.detectors, area.detectors)]
        save_detector_filters(database, name, filters)
        save_plan(database, name, area.build_work_plan(config.timezone))


def warn_of_unknown_ids(config: Config, channels: Iterable[str]) -> None:
    """Warn of detectors in the plans and registers that none of `channels` belongs to.

    It is no error, since a register may be newer than the feed, or older than a log.
    """
    areas = config.all_areas.values()
    observed_ids = {split_channel(channel)[0] for channel in channels}
    current_ids = {
        area.detectors.full_register.renames.get(detector_id, detector_id)
        for area in areas
        for detector_id in observed_ids
    }
    for work in dict.fromkeys(
        chain.from_iterable(area.build_work_plan(config.timezone) for area in areas)
    ):
        if not any(map(work.matches_detector, current_ids)):
            log.warning("planned: no detector that has been heard matches %r", work.detectors)
    for register in dict.fromkeys(area.detectors.register for area in areas):
        if register is not None:
            _warn_of_unobserved_rows(config, register, observed_ids)


def _warn_of_unobserved_rows(config: Config, register: Register, observed_ids: set[str]) -> None:
    rows = [row for row in register.detectors if config.routing.find_area(f"{row.id}.count")]
    unlisted_ids = sorted(observed_ids.difference(register.renames, (row.id for row in rows)))
    missing_ids = [row.id for row in rows if observed_ids.isdisjoint((row.id, row.was))]
    missing_former_ids = [
        row.was
        for row in rows
        if row.was and row.id in observed_ids and row.was not in observed_ids
    ]
    for label, ids in (("id", missing_ids), ("former id", missing_former_ids)):
        if ids:
            matches = get_close_matches(ids[0], unlisted_ids, n=1)
            hint = f". The nearest to {ids[0]!r} is {matches[0]!r}" if matches else ""
            subject = f"{label}{'s' * (len(ids) > 1)} {format_list(map(repr, ids))}{hint}"
            log.warning("%s: no reading has had the %s", register.source, subject)
