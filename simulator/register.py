"""The detector register: fictional street names and coordinates for the network."""

import math
from typing import Any

from .network import GRID_SIZE, Network
from .scenario import Scenario

_AVENUES = ("Elm", "Oak", "Ash", "Birch", "Cedar", "Maple", "Rowan", "Willow", "Hazel", "Linden")
_STREETS = ("Mill", "Market", "Bridge", "Station", "Church", "Castle", "Garden", "Forge", "Quay")
# The origin is the north-west corner.
_ORIGIN_LATITUDE = 50.0
_ORIGIN_LONGITUDE = 10.0
_METRES_PER_DEGREE = 111_200
# Distances in metres.
_JUNCTION_SPACING = 700
_JUNCTION_OFFSET_STD = 50
_DETECTOR_SETBACK = 90
_LANE_WIDTH = 25  # exaggerated, so that lanes are distinguishable on a map
# By side: the direction of travel, and the south and east components of its unit vector.
_HEADINGS = (("south", 1, 0), ("east", 0, 1), ("north", -1, 0), ("west", 0, -1))


def build_register(scenario: Scenario, network: Network) -> list[dict[str, Any]]:
    districts_per_row = math.ceil(math.sqrt(network.district[-1] + 1))
    junction_count = len(network.lane_counts) // 4
    rng = scenario.create_rng("places")
    junction_offsets = rng.normal(0, _JUNCTION_OFFSET_STD, (junction_count, 2)).tolist()
    longitude_scale = math.cos(math.radians(_ORIGIN_LATITUDE))
    records = []
    for detector, approach in zip(
        network.detectors, network.detector_approach.tolist(), strict=True
    ):
        junction, side = divmod(approach, 4)
        district_row, district_column = divmod(junction // GRID_SIZE**2, districts_per_row)
        row = junction % GRID_SIZE
        column = junction // GRID_SIZE % GRID_SIZE
        avenue = _format_road_name(_AVENUES, district_column * GRID_SIZE + column, "Avenue")
        street = _format_road_name(_STREETS, district_row * GRID_SIZE + row, "Street")
        road, cross_road = (street, avenue) if side % 2 else (avenue, street)
        heading, southward, eastward = _HEADINGS[side]
        lane = int(detector[-1])
        south_offset, east_offset = junction_offsets[junction]
        # One empty grid line separates districts.
        south = (district_row * (GRID_SIZE + 1) + row) * _JUNCTION_SPACING + south_offset
        east = (district_column * (GRID_SIZE + 1) + column) * _JUNCTION_SPACING + east_offset
        # A detector is upstream of its junction, and traffic drives on the right.
        south += lane * _LANE_WIDTH * eastward - _DETECTOR_SETBACK * southward
        east -= lane * _LANE_WIDTH * southward + _DETECTOR_SETBACK * eastward
        latitude = _ORIGIN_LATITUDE - south / _METRES_PER_DEGREE
        longitude = _ORIGIN_LONGITUDE + east / _METRES_PER_DEGREE / longitude_scale
        records.append(
            {
                "detector": detector,
                "name": f"{road} {heading}bound at {cross_road}, lane {lane}",
                "group": f"{avenue} / {street}",
                "latitude": round(latitude, 6),
                "longitude": round(longitude, 6),
            }
        )
    return records


def _format_road_name(names: tuple[str, ...], road_index: int, road_type: str) -> str:
    """Cycle through `names`, with a numeric suffix from the second cycle on."""
    cycle, name_index = divmod(road_index, len(names))
    return f"{names[name_index]} {road_type}" + (f" {cycle + 1}" if cycle else "")
