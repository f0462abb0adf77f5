from typing import Annotated, Literal, Self, get_args

import msgspec

from sensorpca.pca.transforms import TransformName
from sensorpca.util.durations import DAY, HOUR, MINUTE, Duration

MatrixKind = Literal["correlation", "covariance", "autocorrelation"]
AxesMode = Literal["stable", "principal"]
SelectionRule = Literal["auto", "kaiser", "broken-stick", "scree", "per-channel"]
ComponentSpec = int | float | SelectionRule
Share = Annotated[float, msgspec.Meta(ge=0, le=1)]


class ModelSettings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Durations are in the unit of the model's clock: milliseconds in a stream, else rows."""

    components: ComponentSpec | None = None  # default: `auto` in a stream, 0.9 in a batch
    matrix: MatrixKind = "correlation"
    axes: AxesMode = "stable"
    half_life: Duration | None = Duration(14 * DAY)
    refresh: Duration | None = None
    warm_up: Duration | None = None
    retire_after: Duration = Duration(14 * DAY)
    min_coverage: Share = 0.25
    scale_floor: Share | None = None  # default: 0.1 in a stream, 0 in a batch
    channel_share: Share = 0.8  # explained variance per channel, for `per-channel`
    transform: TransformName | float = "none"

    def __post_init__(self) -> None:
        requested = self.requested_components
        if requested not in get_args(SelectionRule) and not (
            requested >= 1
            if isinstance(requested, int)
            else isinstance(requested, float) and 0 < requested <= 1
        ):
            raise ValueError(
                f"components is {requested}: give a count such as 10, a share of variance such as"
                f" 0.9, or one of {', '.join(get_args(SelectionRule))}"
            )
        if not (isinstance(self.transform, str) or 0.1 <= self.transform <= 2):
            raise ValueError(f"transform is {self.transform}: a power must be from 0.1 to 2")
        for name in ("half_life", "refresh", "warm_up", "retire_after"):
            if (duration := getattr(self, name)) is not None and duration <= 0:
                raise ValueError(f"{name} must be above zero")

    @property
    def requested_components(self) -> ComponentSpec:
        return 0.9 if self.components is None else self.components

    @property
    def effective_scale_floor(self) -> float:
        return self.scale_floor or 0

    def resolve_defaults(self, interval: int) -> Self:
        """Return a copy with the stream defaults filled in, most derived from `interval`."""
        refresh = DAY if interval >= 5 * MINUTE else min(HOUR, 360 * interval)
        # At least a day, so that the first basis covers night and peak; capped in days and rows.
        warm_up = min(max(288 * interval, DAY), 7 * DAY, 4320 * interval)
        return msgspec.structs.replace(
            self,
            components=self.components or "auto",
            refresh=self.refresh or Duration(refresh),
            warm_up=self.warm_up or Duration(warm_up),
            scale_floor=0.1 if self.scale_floor is None else self.scale_floor,
        )
