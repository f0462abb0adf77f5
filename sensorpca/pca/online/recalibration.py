import msgspec
import numpy as np

from sensorpca.pca.covariance.moments import Moments
from sensorpca.pca.transforms import IDENTITY, Transform


class Recalibration(msgspec.Struct, frozen=True):
    """A change in a channel's response: new value = offset + gain × old value + noise."""

    channel: str
    gain: float
    offset: float
    noise_variance: float

    def convert_to_transformed(
        self, transform: Transform, mean: float, std: float
    ) -> Recalibration:
        """Express the change in transformed units, linearised between `mean` and `mean + std`."""
        if transform == IDENTITY:
            return self
        raw_points = np.array([mean, mean + std])
        old_points = transform.forward(raw_points)
        new_points = transform.forward(self.offset + self.gain * raw_points)
        gain = float((new_points[1] - new_points[0]) / (old_points[1] - old_points[0]))
        slope = float(new_points[1] - new_points[0]) / (self.gain * std)
        offset = float(new_points[0] - gain * old_points[0])
        return Recalibration(self.channel, gain, offset, self.noise_variance * slope**2)

    def apply(self, moments: Moments, column: int, unique_variance: float) -> None:
        """Rescale the channel's moments in place, so that the virtual detectors stay unchanged."""
        moments.origin[column] = self.offset + self.gain * moments.origin[column]
        moments.mean_offset[column] *= self.gain
        moments.scatter[column] *= self.gain
        moments.scatter[:, column] *= self.gain
        added_variance = max(self.noise_variance - self.gain**2 * unique_variance, 0)
        moments.scatter[column, column] += added_variance * moments.divisor
