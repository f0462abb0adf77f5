"""Reports the number of virtual detectors of a stream, each change of it, and their descriptions.

The reducer runs as in `replay`. Without a log, traffic is simulated at several sizes.
"""

from typing import NamedTuple

from common import Dataset, create_parser, load_dataset, simulate_dataset
from threadpoolctl import threadpool_limits

from sensorpca.pca.basis import Basis
from sensorpca.stream.summary import AreaSummary, summarise_reducer
from sensorpca.util.durations import DAY

DETECTOR_COUNTS = (48, 200, 600, 2000)


class CountChange(NamedTuple):
    day: float  # since the start of the log
    component_count: int


class ComponentHistory(NamedTuple):
    changes: list[CountChange]  # starts with the first basis
    summary: AreaSummary

    def __str__(self) -> str:
        summary = self.summary
        if summary.explained is None:
            return f"{summary.channels:,} channels: the log ends within the warm-up"
        counts = ", ".join(f"{count} from day {day:.0f}" for day, count in self.changes)
        noise = "unknown" if summary.noise is None else f"{summary.noise:.2f}"
        figures = f"explained {summary.explained:.3f}, noise {noise}"
        lines = (f"  vd{index}  {line}" for index, line in enumerate(summary.descriptions, 1))
        return "\n".join([f"{summary.channels:,} channels: {counts}; {figures}", *lines])


def track_component_count(dataset: Dataset) -> ComponentHistory:
    reducer = dataset.build_reducer()
    changes: list[CountChange] = []
    with threadpool_limits(1):
        for output in reducer.process_block(dataset.table):
            if not isinstance(output, Basis):
                continue
            if not changes or changes[-1].component_count != output.components:
                day = (output.since - dataset.table.times[0]) / DAY
                changes.append(CountChange(day, output.components))
    return ComponentHistory(changes, summarise_reducer("", reducer, len(dataset.table.channels)))


def main():
    parser = create_parser(__doc__, log_nargs="*")
    parser.add_argument(
        "--detectors", type=int, nargs="+", default=DETECTOR_COUNTS, help="to simulate"
    )
    parser.add_argument("--days", type=float, default=14, help="to simulate")
    arguments = parser.parse_args()
    if arguments.log:
        print(track_component_count(load_dataset(arguments)))
        return
    for detector_count in arguments.detectors:
        dataset, _ = simulate_dataset(arguments.set, detectors=detector_count, days=arguments.days)
        print(f"{detector_count:,} detectors, {track_component_count(dataset)}", flush=True)


if __name__ == "__main__":
    main()
