"""Transfers a detector's learned state to the new id that a changed register assigns to it.

The assembler uses the ids as sent. The combiner and all later stages use the current names.
"""

from sensorpca.store.records.renaming import NameMapping, replace_names
from sensorpca.stream.live import LiveArea
from sensorpca.util.register import Register


def apply_register_renames(area: LiveArea, register: Register) -> NameMapping:
    """Rename the area's channels according to `register`. Returns the new names by old name.

    The area's monitor must still hold the previous register.
    """
    old_register = area.reducer.monitor.register or Register()
    received_ids = area.assembler.channel_index.get_channels()
    # If a channel was received under several ids, the most recent id determines its new name.
    former_ids_first = sorted(
        received_ids, key=lambda name: old_register.resolve_channel(name) == name
    )
    targets = {
        old_register.resolve_channel(name): register.resolve_channel(name)
        for name in former_ids_first
    }
    # A former id that the register no longer lists would be reported as a silent detector.
    if unlisted := {
        name
        for name in received_ids
        if targets[old_register.resolve_channel(name)] != register.resolve_channel(name)
    }:
        area.assembler.remove_channels(unlisted)
        area.channels = tuple(name for name in area.channels if name not in unlisted)

    renames = {old: new for old, new in targets.items() if old != new}
    if renames:
        # The model may have learned the new id as a separate detector. So the two swap names, and
        # the duplicate is dropped under the old name, unless it has already replaced the original.
        model_channels = set(area.reducer.model.channels)
        swaps: dict[str, str] = {}
        for old, new in renames.items():
            if (old in model_channels or new not in model_channels) and swaps.keys().isdisjoint(
                (old, new)
            ):
                swaps |= {old: new, new: old}
        area.reducer = replace_names(area.reducer, swaps)
        area.reducer.drop_channels(renames.keys() - targets.values())
    return renames
