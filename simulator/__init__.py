"""A seeded road network simulator that generates detector messages and their ground truth.

The pipeline: demand -> traffic on the network -> detector readings -> faults -> delivery.
"""

from .scenario import Scenario
from .simulation import Simulation

__all__ = ["Scenario", "Simulation"]
