"""Recovers the daemon's state at startup. It only reads the store, so an error cannot change it."""

import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path

from sensorpca.config.schema import AreaConfig, Config
from sensorpca.config.wiring import create_reducer
from sensorpca.daemon.channel_renames import apply_register_renames
from sensorpca.daemon.pipeline import DaemonState, PendingWrites, Pipeline
from sensorpca.forecast.forecaster import Forecaster
from sensorpca.store.checkpoint import load_checkpoint, load_reducers
from sensorpca.store.codec import encode
from sensorpca.store.database import (
    FILE_NAME,
    FORMAT_VERSION,
    Database,
    check_integrity,
    open_for_reading,
)
from sensorpca.store.journal import Journal
from sensorpca.store.records.history import History
from sensorpca.store.records.renaming import NameMapping
from sensorpca.stream.aggregation.combiner import Combiner
from sensorpca.stream.aggregation.revisions import Revision
from sensorpca.stream.assembly.assembler import Assembler
from sensorpca.stream.assembly.watermark import TimingSettings, Watermark
from sensorpca.stream.live import LiveArea
from sensorpca.stream.reducer import Reducer
from sensorpca.stream.results import Output
from sensorpca.util.durations import Duration
from sensorpca.util.errors import UserError

log = logging.getLogger(__name__)


def check_config(config: Config) -> None:
    """Raise `UserError` if the daemon cannot run with `config`."""
    _apply_config(DaemonState(), config, {})
    config.mqtt.read_credentials()
    if config.mqtt.parse_address().uses_tls:
        config.mqtt.tls.create_ssl_context()


def recover_pipeline(
    config: Config, warm_start: Path | None, should_abort: Callable[[], bool] = lambda: False
) -> Pipeline:
    """Load the checkpoint, replay the journal, and apply `warm_start` and `config`.

    The replay and all later processing raise `EntryAborted` once `should_abort()` is true.
    """
    load_saved_area = partial(_load_saved_area, config)
    pipeline = Pipeline(DaemonState(), load_saved_area)
    if (config.state_directory / FILE_NAME).exists():
        with open_for_reading(config.state_directory) as database:
            if (owner := database.get("owner")) != "run":
                raise UserError(
                    f"{config.state} holds the output of `sensorpca {owner}`: choose another"
                    " `state` folder, and begin from this one with --warm-start"
                )
            check_integrity(database)
            pipeline = Pipeline(
                load_checkpoint(database, DaemonState) or DaemonState(), load_saved_area
            )
            pipeline.pending_writes.needs_checkpoint = database.format_version != FORMAT_VERSION
            pipeline.should_abort = should_abort
            _replay_journal(pipeline, database)
    pipeline.should_abort = should_abort
    state = pipeline.state
    pending = pipeline.pending_writes
    warm_reducers = _load_warm_reducers(warm_start, config, state, pending) if warm_start else {}
    previous_settings = _encode_settings(state)
    pending.channel_renames = _apply_config(state, config, warm_reducers)
    dropped = [_drop_excluded_channels(name, area, config) for name, area in state.areas.items()]
    pending.needs_checkpoint |= (
        bool(warm_reducers) or any(dropped) or _encode_settings(state) != previous_settings
    )
    pipeline.reload_routing()
    return pipeline


def _replay_journal(pipeline: Pipeline, database: Database) -> None:
    """Replay the journal up to the last entry whose outputs were committed.

    This uses the checkpoint's settings, so that the outputs equal those already published.
    """
    journal = Journal(database)
    history = History(database)
    state = pipeline.state
    last_published_id = database.get("published_record", 0)
    while state.last_entry_id < last_published_id and (
        entry := journal.load_next_entry(state.last_entry_id)
    ):
        for area, output in pipeline.process_entry(entry):
            if isinstance(output, Revision):
                continue  # committed together with `published_record`
            if (unsaved := history.select_unstored(area, output)) is not None:
                pipeline.pending_writes.outputs.append((area, unsaved))


def _encode_settings(state: DaemonState) -> bytes:
    """Serialise the settings that `_apply_config` copies into `state`, for comparison."""
    settings: list[object] = [state.routing]
    for area in state.areas.values():
        model = area.reducer.model
        monitor = area.reducer.monitor
        settings += area.assembler.timing, area.assembler.channel_index.max_channel_count
        settings += (
            model.settings,
            monitor.settings,
            monitor.calendar,
            monitor.register,
            monitor.planned_work.plan,
        )
        settings.append(area.reducer.forecaster and area.reducer.forecaster.settings)
    return encode(settings)


def _load_saved_area(config: Config, name: str) -> LiveArea:
    state = None
    if (config.state_directory / FILE_NAME).exists():
        with open_for_reading(config.state_directory) as database:
            state = load_checkpoint(database, DaemonState)
    if state is None:
        _apply_config(state := DaemonState(), config, {})
    return state.areas[name]


def _load_warm_reducers(
    directory: Path, config: Config, state: DaemonState, pending: PendingWrites
) -> dict[str, Reducer]:
    """Load reducers from `directory` for the areas that have processed no interval yet.

    Other areas are unaffected, so --warm-start may remain in a systemd unit.
    """
    trained_areas = {name for name, area in state.areas.items() if area.reducer.interval_count}
    if not (untrained_areas := [name for name in config.all_areas if name not in trained_areas]):
        log.info("Going on from the state, which has a model of its own, not from %s", directory)
        return {}
    with open_for_reading(directory) as database:
        stored = {
            name: reducer
            for name, reducer in load_reducers(database).items()
            if reducer.model.basis
        }
        acks = database.get("acks", {})
        accepted = {name: History(database).load_accepted_events(name) for name in stored}
    sources = {name: name for name in untrained_areas if name in stored}
    if len(stored) == len(config.all_areas) == 1:
        sources = dict(zip(untrained_areas, stored, strict=True))
    if not sources and not trained_areas:
        raise UserError(
            f"{directory} holds no model that the area {untrained_areas[0]} can start from"
        )
    for name, source in sources.items():
        log.info("The area %s starts from the model in %s", name, directory)
        pending.inherited_outputs[name] = _load_inherited_outputs(directory, source, stored[source])
        pending.accepted_events[name] = accepted[source]
        pending.acks |= {
            name + incident.removeprefix(source): ack | {"area": name}
            for incident, ack in acks.items()
            if ack["area"] == source
        }
    return {name: stored[source].create_warm_start() for name, source in sources.items()}


def _load_inherited_outputs(directory: Path, area: str, reducer: Reducer) -> list[Output]:
    """Load the area's past virtual detectors for `similar`, in one basis to save space."""
    from sensorpca.analysis.queries.score_source import (
        open_score_source,
    )  # slow to import, and rarely needed

    basis = reducer.model.basis
    assert basis is not None
    try:
        with open_score_source(directory, area, with_inherited=True) as scored:
            return [basis, *scored.convert_to_basis(basis)] if scored.timezone else []
    except UserError as error:
        log.warning("`similar` will not search the history in %s: %s", directory, error)
        return []


def _drop_excluded_channels(name: str, area: LiveArea, config: Config) -> bool:
    """Remove the channels that `config` excludes, so that they are not reported as missing.

    Returns whether any was removed.
    """
    subscription_areas = {
        subscription.area
        for subscription in config.mqtt.subscribe
        if subscription.area in (None, name)
    }
    excluded = {
        channel
        for channel in area.assembler.channel_index.detectors
        if all(
            config.routing.find_area(channel, subscription_area) != name
            for subscription_area in subscription_areas or [name]
        )
    }
    if excluded:
        log.info("The config takes %d channels out of the area %s", len(excluded), name)
        area.remove_channels(
            excluded
            | set(map(config.all_areas[name].detectors.full_register.resolve_channel, excluded))
        )
    return bool(excluded)


def _apply_config(
    state: DaemonState, config: Config, warm_reducers: dict[str, Reducer]
) -> dict[str, NameMapping]:
    """Create or reconfigure each area of `config` in `state`.

    Returns the channel renames that the register caused, by area.
    """
    areas = config.all_areas
    renames = {}
    if removed_areas := [name for name in state.areas if name not in areas]:
        raise UserError(
            f"the state in {config.state} holds the area {removed_areas[0]}, which the config"
            " lacks: put it back, or choose another `state` folder"
        )
    for name, area in areas.items():
        if (interval := area.interval) is None:
            raise UserError("the daemon needs `interval` in its config, as in `interval: 5m`")
        timing = TimingSettings(
            interval, area.period, area.wait_for_late, area.effective_silence_timeout
        )
        if name not in state.areas:
            state.areas[name] = LiveArea(
                Assembler(Watermark.from_timing(timing)),
                Combiner(interval, area.period),
                create_reducer(area, interval, config.timezone, filled=True),
            )
        live_area = state.areas[name]
        live_area.retry_thresholds = (0, 0)  # reset the backoff: the cause may have been fixed
        source = f"the area {name} in {config.state}"
        if name in warm_reducers:
            live_area.reducer = warm_reducers[name]
            source = "the model of --warm-start"
            known_channels = live_area.reducer.model.channels + live_area.reducer.monitor.channels
            live_area.assembler.channel_index.add_established(known_channels)
        if channel_renames := apply_register_renames(live_area, area.detectors.full_register):
            log.info("The register renames %d channels of the area %s", len(channel_renames), name)
            renames[name] = channel_renames
        live_area.combiner.register = area.detectors.register
        _reconfigure_reducer(live_area.reducer, area, config.timezone, source)
        live_area.assembler.watermark.reconfigure(timing)
        live_area.assembler.channel_index.max_channel_count = area.max_channels
        live_area.combiner.period = area.period
    state.routing = config.routing
    return renames


def _reconfigure_reducer(reducer: Reducer, area: AreaConfig, timezone: str, source: str) -> None:
    model = reducer.model
    monitor = reducer.monitor
    for key, old, new in (
        ("interval", Duration(model.step), area.interval),
        ("model.matrix", model.settings.matrix, area.model.matrix),
    ):
        if old != new:
            raise UserError(
                f"{source} was learned with {key} {old}, and its virtual detectors would mean"
                f" something else with {new}: set it back, or choose another `state` folder"
            )
    model.reconfigure(area.model)
    reducer.forecaster = Forecaster.from_settings(area.forecast, model.step, reducer.forecaster)
    monitor.settings = area.monitor
    monitor.calendar = area.get_calendar(timezone)
    monitor.register = area.detectors.full_register
    monitor.planned_work.plan = area.build_work_plan(timezone)
    monitor.planned_work.update_pauses(model, monitor.channels)
