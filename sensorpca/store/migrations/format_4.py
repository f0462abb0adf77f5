"""Restructures the monitor, replaces display texts by codes, and renames fields."""

from collections.abc import Iterator

import numpy as np

from sensorpca.store.codec import array_to_plain
from sensorpca.store.migrations.format_4_renames import FIELD_RENAMES
from sensorpca.store.migrations.plain_checkpoint import (
    PlainCheckpoint,
    Tree,
    nest_fields,
    rename_fields,
)

_CAUSE_NAMES = "silent impossible stuck zero frozen constant low high erratic".split()  # noqa: SIM905
_LOSS_CODES = {
    "late: its interval has closed": "late",
    "dated in the future": "future",
    "dated before 2000": "before_2000",
    "too many new channels": "channel_limit",
    "unreadable": "unreadable",
}


def migrate_to_format_4(checkpoint: PlainCheckpoint) -> None:
    for reducer in checkpoint.reducers.values():
        _restructure_reducer(reducer, checkpoint)
    roots = {"reducer": list(checkpoint.reducers.values()), "state": []}
    if checkpoint.owner == "run":
        roots["state"] = [checkpoint.tree]
        for area in checkpoint.tree["areas"].values():
            if losses := area["assembler"].get("losses"):  # format 1 had none
                losses["lost"] = {_LOSS_CODES[text]: lost for text, lost in losses["lost"].items()}
                tracker = losses["incidents"]
                tracker["open"] = dict(
                    zip(["dropped readings"], tracker["open"].values(), strict=False)
                )
    for path, new_names in FIELD_RENAMES.items():
        root, *fields = path.split(".")
        for struct in _iter_structs(roots[root], fields):
            rename_fields(struct, **new_names)


def _iter_structs(structs: list[Tree], fields: list[str]) -> Iterator[Tree]:
    """Follow a path of `fields` from each of `structs`. `*` is any item of a list or dict."""
    if not fields:
        yield from structs
        return
    field, *remaining_fields = fields
    for struct in structs:
        if field == "*":
            children = list(struct.values() if isinstance(struct, dict) else struct)
        else:
            children = [struct.get(field)]
        yield from _iter_structs([child for child in children if child], remaining_fields)


def _restructure_reducer(reducer: Tree, checkpoint: PlainCheckpoint) -> None:
    """Parts that formats 1 and 2 lacked may be absent."""
    monitor = reducer["monitor"]
    monitor["calendar"] = [monitor.pop("timezone"), [5, 6]]
    monitor["channels"] = monitor["faults"]["channels"]
    reducer["incident_tracker"] = _pop_incident_tracker(monitor)
    reducer["expectation"] = _pop_expectation(monitor, checkpoint)
    _restructure_feed(monitor)
    _restructure_faults(monitor, checkpoint)
    _restructure_traffic(monitor, checkpoint)
    _restructure_drift(reducer, checkpoint)
    if work := monitor.get("work"):
        _restructure_planned_work(work, checkpoint)


def _pop_incident_tracker(monitor: Tree) -> Tree:
    """Monitors with one condition now have a fixed key. The others keep the id as their key."""
    keys = {
        monitor["feed"].pop("incident"): "feed outage",
        monitor.get("totals", {}).pop("incident", None): "cumulative counts",
        monitor["traffic"].pop("area", None): "area traffic",
        monitor["drift"].pop("incident"): "model drift",
    }
    tracker: Tree = monitor.pop("incidents")
    tracker["open"] = {keys.get(name, name): event for name, event in tracker["open"].items()}
    return tracker


def _pop_expectation(monitor: Tree, checkpoint: PlainCheckpoint) -> Tree:
    expectation: Tree = monitor.pop("expectation")
    weights, weighted_sums = checkpoint.decode_array(expectation.pop("habits")).swapaxes(0, 1)
    expectation["slot_statistics"] = {
        "channels": expectation.pop("channels"),
        "weights": array_to_plain(weights.copy()),
        "weighted_sums": array_to_plain(weighted_sums.copy()),
    }
    return expectation


def _build_seasonal_table(means: np.ndarray, visit_counts: np.ndarray) -> Tree:
    """Both arrays have a row for each quarter, or one for each slot, which its quarters repeat."""
    means = means.reshape(len(means), -1).repeat(288 // len(means), axis=0)
    visit_counts = visit_counts.reshape(len(visit_counts), -1).repeat(288 // len(visit_counts), 0)
    return {
        "channels": [""] * means.shape[1],
        "mean": array_to_plain(means.astype(float)),
        "visit_count": array_to_plain(visit_counts.astype(float)),
    }


def _restructure_feed(monitor: Tree) -> None:
    if "visits" in (feed := monitor["feed"]):
        visit_counts = np.array(feed.pop("visits"))
        shares = np.where(visit_counts, feed.pop("silence"), np.nan)
        feed["silence_shares"] = _build_seasonal_table(shares, visit_counts)
    if zeros := monitor.get("zeros"):
        shares = np.array(zeros.pop("shares"), float)
        zeros["nonzero_shares"] = _build_seasonal_table(shares, ~np.isnan(shares))


def _restructure_faults(monitor: Tree, checkpoint: PlainCheckpoint) -> None:
    monitor["faults"]["cause_names"] = _CAUSE_NAMES
    states = monitor["findings"]
    states["cause_names"] = _CAUSE_NAMES
    checkpoint.split_array(
        states,
        "facts",
        "cause",
        "is_warning",
        "onset",
        "last_fault_end",
        "observed_value",
        "expected_value",
        "affected_vehicles",
        "cause_hours",
        "hard_fault_hours",
        "debounce_hours",
    )
    checkpoint.map_array(states, "cause", lambda cause_plus_one: cause_plus_one - 1)
    checkpoint.split_array(states, "day", "day_error_sum", "day_excess_sum", "day_scale_sum")
    start, end = states.pop("today", (0, 0))
    states["day"] = {"start": start, "end": end}
    for group in monitor["cases"]["cases"]:
        group["cause"] = _CAUSE_NAMES[group["cause"]]
    nest_fields(monitor, "faults", "faults", "findings", "cases")


def _restructure_traffic(monitor: Tree, checkpoint: PlainCheckpoint) -> None:
    if cusum := monitor.pop("falls", None):
        deviations = checkpoint.decode_array(cusum.pop("area_spread"))
        cusum["area_deviations"] = _build_seasonal_table(deviations, np.zeros_like(deviations))
        monitor["traffic"]["cusum"] = cusum


def _restructure_drift(reducer: Tree, checkpoint: PlainCheckpoint) -> None:
    monitor = reducer["monitor"]
    residuals = monitor["drift"]["residuals"] = monitor.pop("misfit", {})
    rename_fields(residuals, evidence="area_evidence")
    checkpoint.split_array(
        residuals, "tests", "evidence", "is_active", "onset", "mean_squared_error"
    )
    daily = monitor["drift"]["daily"] = monitor.pop("days", {})
    nest_fields(daily, "day", "start", "end")
    checkpoint.split_array(
        daily, "residuals", "residual_sums", "short_term_residuals", "long_term_residuals"
    )
    # The headline starts from a week of the references' days, or else from the pooled ratio.
    unexplained, signal = reducer.pop("unexplained"), reducer.pop("signal")
    references = zip(daily.get("references", ()), (5, 1, 1), strict=False)
    week = [ratio for reference, count in references for ratio in reference["recent"][-count:]]
    daily["published_explained"] = week or ([1 - unexplained / signal] if signal else [])
    daily["published_unexplained_sum"] = daily.get("unexplained", 0)


def _restructure_planned_work(work: Tree, checkpoint: PlainCheckpoint) -> None:
    """Put the current hour's sums of closed roads into the first of its twelve ticks."""
    sums, counts = checkpoint.decode_array(work.pop("closed_sums"))
    is_first_tick = np.arange(12)[:, None] == 0
    work["closure_accumulator"] = {
        "channels": work.pop("channels"),
        "row_count": int(counts.max(initial=0)),
        "tick_sums": array_to_plain(sums * is_first_tick),
        "tick_counts": array_to_plain(counts * is_first_tick),
    }
