"""A guard for river's `clone`, which copies learned attributes over new parameters."""

from typing import Any, Self

from river import base


class CloneGuardMixin(base.Estimator):
    """For an estimator whose learned state embeds its parameters, which therefore cannot change."""

    def clone(
        self, new_params: dict[str, Any] | None = None, include_attributes: bool = False
    ) -> Self:
        """As in river. Raises ValueError if `include_attributes` would override `new_params`."""
        parameters = self._get_params()
        if include_attributes and parameters | (new_params or {}) != parameters:
            raise ValueError(
                f"new_params={new_params} cannot apply to the learned state of"
                f" {type(self).__name__}; clone it with include_attributes=False"
            )
        return super().clone(new_params, include_attributes)
