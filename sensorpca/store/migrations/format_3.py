import numpy as np

from sensorpca.store.codec import array_to_plain
from sensorpca.store.migrations.plain_checkpoint import PlainCheckpoint, Tree, rename_fields


def migrate_to_format_3(checkpoint: PlainCheckpoint) -> None:
    """Convert the monitor to one expectation, and its group pattern to a register."""
    for reducer in checkpoint.reducers.values():
        monitor = reducer["monitor"]
        monitor["group"] = {"pattern": monitor["group"]}
        _split_hour_into_ticks(monitor["sums"], checkpoint)
        _convert_baseline(monitor, checkpoint)
        _derive_channel_states(monitor)
        traffic, drift, events = monitor["traffic"], monitor["drift"], monitor["incidents"]["open"]
        monitor["traffic"] = {"local": [traffic["incident"]] if traffic["incident"] else []}
        monitor["drift"] = {"reference": drift["reference"], "incident": drift["incident"]}
        if drift["incident"]:
            monitor["drift"]["known_since"] = events[drift["incident"]]["time"]
        if zeros := monitor.get("zeros"):  # format 1 had none
            zeros["evidence"] = min(zeros["evidence"] / 25, 1)
        del monitor["fits"]
        if reducer["imputer"]:
            del reducer["imputer"]["profile"]


def _split_hour_into_ticks(sums: Tree, checkpoint: PlainCheckpoint) -> None:
    """Put the current hour's sums into the first of its twelve ticks."""
    totals, counts, impossible = checkpoint.decode_array(sums.pop("sums"))
    is_first_tick = np.arange(12)[:, None] == 0
    arrays = {
        "totals": totals * is_first_tick,
        "counts": counts * is_first_tick,
        "impossible": impossible.copy(),
    }
    sums |= {name: array_to_plain(values) for name, values in arrays.items()}


def _convert_baseline(monitor: Tree, checkpoint: PlainCheckpoint) -> None:
    """Repeat each hour's mean for its four quarters, with a low weight so that they diverge."""
    monitor["expectation"] = expectation = monitor.pop("baseline")
    rename_fields(expectation, witnesses="peers")
    table = checkpoint.decode_array(expectation["profile"])
    weights, sums = (table[:-1, part, 0].repeat(4, axis=0) for part in range(2))
    level = sums / np.where(weights > 0, weights, np.nan)
    arrays = {
        "level": level,
        "spread": 0.12 * np.nan_to_num(abs(level)),
        "visits": weights.clip(max=2),
    }
    expectation["habits"] = array_to_plain(table[:, :, 1:].copy())
    expectation["profile"] = {"interval": monitor["interval"], "channels": expectation["channels"]}
    expectation["profile"] |= {name: array_to_plain(values) for name, values in arrays.items()}


def _derive_channel_states(monitor: Tree) -> None:
    """Give each channel of an open incident the state `warning`, with that incident's cause."""
    causes = "silent impossible stuck zero frozen constant low high erratic".split()  # noqa: SIM905
    channels, cases = monitor["faults"]["channels"], []
    facts, columns = (
        np.zeros((10, len(channels))),
        {name: index for index, name in enumerate(channels)},
    )
    for name, case in monitor["cases"]["cases"].items():
        event = monitor["incidents"]["open"][name]
        cause, members = causes.index(event["cause"]), list(case["members"])
        figures = (event["evidence"].get(key, np.nan) for key in ("observed", "expected"))
        row = [cause + 1, 1, event["since"], event["time"], *figures]
        facts[: len(row), [columns[member] for member in members]] = np.array(row)[:, None]
        retained_fields = {"whole_area": case["whole_area"], "most_members": case["most_members"]}
        new_fields = {
            "kind": event["kind"],
            "cause": cause,
            "since": event["since"],
            "incident": name,
        }
        cases.append(retained_fields | new_fields | {"members": members})
    monitor["cases"] = {"cases": cases}
    monitor["findings"] = {"channels": channels, "facts": array_to_plain(facts)}
