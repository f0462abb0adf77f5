from sensorpca.store.migrations.plain_checkpoint import PlainCheckpoint, nest_fields, rename_fields


def migrate_to_format_2(checkpoint: PlainCheckpoint) -> None:
    """Keep only the routing of the config, split the model and the assembler, and rename."""
    if checkpoint.owner == "run":
        state = checkpoint.tree
        config = state.pop("config")
        state["routing"] = {
            "timezone": config["timezone"],
            "subscribe": config["mqtt"]["subscribe"],
            "detectors": config["detectors"],
            "areas": {name: area["detectors"] for name, area in config["areas"].items()},
            "running": config["running"],
        }
        rename_fields(state, record="entry")
        for area in state["areas"].values():
            rename_fields(area["combiner"]["cadence"], slots="per_interval")
            assembler = area["assembler"]
            times = "closed_until", "feed_time", "last_arrival", "last_reading", "last_advance"
            nest_fields(assembler, "deadlines", "timing", "clock", "reached", *times)
            rename_fields(
                assembler["registry"], strangers="unconfirmed", on_probation="provisional"
            )
    for reducer in checkpoint.reducers.values():
        rename_fields(reducer, estimator="imputer")
        model = reducer["model"]
        model["recount"] |= model["basis"] is None
        nest_fields(model, "solver", "starts", "lazy_filler")
        nest_fields(model, "recent", "pending", "pending_rows", "window")
        nest_fields(model, "membership", "last_seen", "candidates")
        nest_fields(model, "count", "shortfalls", "shortfalls_allowed", "recount")
