"""Compares the speed of sensorpca with its peers, through every interface, with monitoring on.

The Python parts run on simulated traffic, complete and with a tenth missing, and on a log if one
is given. Each peer gets its best BLAS thread count. `statistics` needs process-improve installed,
and `replay` needs pyarrow.
"""

import numpy as np
import speed_processes
import speed_python
from common import create_parser, load_dataset, simulate_dataset

# By the name that `--only` takes: (function, title).
PYTHON_BENCHMARKS = {
    "rows": (speed_python.compare_rows, "learn_one + transform_one / river's EwaCovariance"),
    "statistics": (speed_python.compare_rows_with_statistics, "with T² and SPE / AdaptivePCA"),
    "blocks": (speed_python.compare_blocks, "learn_many + transform_many / IncrementalPCA"),
    "filling": (
        speed_python.compare_blocks_with_imputation,
        "the same, with the peer's mean fill timed",
    ),
    "bare": (speed_python.compare_blocks_with_scatter_update, "the same / a bare rank-288 update"),
}
PROCESS_BENCHMARKS = {
    "replay": speed_processes.measure_replay,
    "growth": speed_processes.measure_replay_scaling,
    "run": speed_processes.measure_daemon_throughput,
    "latency": speed_processes.measure_latency,
    "large": speed_processes.measure_large_area,
    "startup": speed_processes.measure_startup,
    "install": speed_processes.measure_installation,
}


def iter_input_matrices(arguments):
    """Yield (title, values of shape (rows, channels))."""
    for channel_count in arguments.channels:
        days = 12 if channel_count < 5000 else 3
        dataset, _ = simulate_dataset(detectors=-(-channel_count // 2), days=days)
        # Every third channel is a speed, which is missing whenever the count is 0.
        without_speeds = np.delete(dataset.table.values, np.s_[2::3], axis=1)
        complete = np.ascontiguousarray(without_speeds[:, :channel_count])
        yield f"{channel_count} complete", complete
        is_missing = np.random.default_rng(0).random(complete.shape) < 0.1
        yield f"{channel_count}, 10% missing", np.where(is_missing, np.nan, complete)
    if arguments.log:
        values = load_dataset(arguments).table.values[: 12 * 288]
        values = values[:, np.nanstd(np.nan_to_num(values[:288]), axis=0) > 0]
        yield f"{values.shape[1]} of the log", values


def main():
    parser = create_parser(__doc__, log_nargs="*")
    names = [*PYTHON_BENCHMARKS, *PROCESS_BENCHMARKS]
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--channels", nargs="+", type=int, default=[30, 200, 1000, 10_000])
    parser.add_argument("--repeats", type=int, default=3, help="each side's best one counts")
    parser.add_argument("--components", type=int, default=speed_python.COMPONENT_COUNT)
    arguments = parser.parse_args()
    speed_python.COMPONENT_COUNT = arguments.components
    for name in arguments.only:
        if name in PROCESS_BENCHMARKS:
            print(f"\n{name}", flush=True)
            PROCESS_BENCHMARKS[name]()
            continue
        compare_rates, title = PYTHON_BENCHMARKS[name]
        print(f"\n{title}")
        for input_title, rows in iter_input_matrices(arguments):
            if rows.shape[1] > 5000 and name in ("rows", "statistics"):
                continue  # the peers take minutes per row
            rates = [compare_rates(rows) for _ in range(arguments.repeats)]
            our_rate, peer_rate = np.max(rates, axis=0)
            print(
                f"  {input_title:20}{our_rate:10,.0f} /{peer_rate:10,.0f} rows/s"
                f" = {our_rate / peer_rate:6.2f}×",
                flush=True,
            )


if __name__ == "__main__":
    main()
