"""Reads a log into temporary storage, or raises an error with the layout keys that it needs."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import msgspec

from sensorpca.formats.errors import LayoutError, LayoutKeys
from sensorpca.formats.layouts import Layout
from sensorpca.formats.messages.subscriptions import Subscription
from sensorpca.formats.times.date_formats import DateParser, MonthFirstError
from sensorpca.logs.decoding.files import find_files
from sensorpca.logs.duplicates.conflicts import Conflicts, find_conflicts
from sensorpca.logs.duplicates.diagnosis import ConflictDiagnoser
from sensorpca.logs.log import Log
from sensorpca.logs.parsing.log_reader import LogReader, Progress
from sensorpca.logs.read_report import ChannelCheck, ReadReport
from sensorpca.logs.shards import Shard, ShardReader, read_in_shards
from sensorpca.logs.spill import Spill, SpillFile
from sensorpca.stream.readings import Convention, DetectorSettings
from sensorpca.util.errors import UserError
from sensorpca.util.executors import Cluster

# Suggested layout keys are tried on logs up to this size, to find further missing keys.
_MAX_RETRY_BYTES = 16 << 20
_MAX_RETRY_COUNT = 4


@contextmanager
def open_log(
    sources: Sequence[str],
    layout: Layout,
    timezone: str,
    detectors: DetectorSettings,
    progress: Progress | None = None,
    subscriptions: Sequence[Subscription] = (),
    period: int | None = None,
    cluster: Cluster | None = None,
    channel_check: ChannelCheck | None = None,
) -> Iterator[Log]:
    """Read files, directories or globs into temporary storage, which is deleted on exit.

    `timezone` and `detectors` apply as given: the caller merges in those of `layout`. `progress` is
    called with the bytes read and the total bytes. `subscriptions` decode captured broker messages;
    if empty, the default payload formats are accepted on any topic. `period` is the configured
    duration of a reading, in milliseconds. With a `cluster`, its workers read the files.
    `channel_check` is called while reading, to fail early on too many channels.
    """
    source = LogSource(
        find_files(sources), layout, timezone, detectors, subscriptions, channel_check
    )
    with ExitStack() as stack:
        with source.complete_layout_errors():
            if cluster:
                spill, report, _ = read_in_shards(source.create_shard_reader, source.paths, cluster)
            else:
                file = stack.enter_context(tempfile.TemporaryFile(prefix="sensorpca-"))
                spill, report, _ = source.read_shard(file, progress=progress)
            conflicts = source.check_conflicts(spill, report)
        if not spill.reading_count:
            raise UserError(f"{', '.join(sources[:3])}: {_describe_empty_log(report)}")
        timestamp_position = layout.stamp or ("end" if report.has_end_timestamps else None)
        if layout.slots:  # the reader returns the start time of each slot
            timestamp_position = None
        log = Log(
            spill, report, Convention.from_settings(timestamp_position, layout.cumulative), period
        )
        if timestamp_position and not layout.stamp:
            log.notes.append("times are taken as the ends of periods; see layout.stamp")
        log.notes += conflicts.format_notes()
        yield log


class LogSource(msgspec.Struct, frozen=True):
    """A log's files, and the settings to read them with."""

    paths: list[Path]
    layout: Layout
    timezone: str
    detectors: DetectorSettings
    subscriptions: Sequence[Subscription]
    channel_check: ChannelCheck | None = None

    def read_shard(
        self, file: SpillFile, day_first: bool | None = None, progress: Progress | None = None
    ) -> Shard:
        """Sort the readings into `file`. `day_first` is the date order found in other shards."""

        def read_files(date_reader: DateParser, report: ReadReport) -> Shard:
            spill = Spill()
            reader = LogReader(self.layout, self.subscriptions, date_reader, report)
            spill.write_runs(reader.read_files(self.paths, progress or (lambda *_: None)), file)
            return Shard(
                spill, report, date_reader.day_first if date_reader.is_order_known else None
            )

        return self._retry_with_date_order(read_files, day_first)

    def create_shard_reader(self, paths: list[Path]) -> ShardReader:
        return msgspec.structs.replace(self, paths=paths).read_shard

    def check_conflicts(self, spill: Spill, report: ReadReport) -> Conflicts:
        """Return the conflicts. Raises UserError if several detectors share one channel."""
        conflicts = find_conflicts(spill, report, self.timezone)
        # Detectors that never share a timestamp cause no conflicts, so check their names too.
        for column, names in report.detector_candidates.items():
            if len(names) > 1 and not (conflicts.select_significant() or report.format_hint):
                raise LayoutError(
                    f"{self.paths[0]}: column {column!r} names several places, whose readings "
                    "would be mixed (if they are one, layout.detector is [])",
                    {"detector": column},
                )
        self._reject_conflicts(conflicts)
        return conflicts

    @contextmanager
    def complete_layout_errors(self) -> Iterator[None]:
        """Extend a LayoutError's keys with those of the errors that would follow it."""
        try:
            yield
        except LayoutError as error:
            causes = [error.cause]
            layout_keys = error.suggested_keys
            is_small = sum(path.stat().st_size for path in self.paths) <= _MAX_RETRY_BYTES
            for _ in range(_MAX_RETRY_COUNT if layout_keys and is_small else 0):
                next_error = self._with_layout_keys(layout_keys)._find_layout_error()
                if not next_error or not next_error.suggested_keys:
                    break
                causes.append(next_error.cause.partition(": ")[2])
                layout_keys = _merge_layout_keys(layout_keys, next_error.suggested_keys)
            raise type(error)("; then ".join(causes), layout_keys) from None

    def _with_layout_keys(self, layout_keys: LayoutKeys) -> LogSource:
        layout = msgspec.convert(
            _merge_layout_keys(msgspec.to_builtins(self.layout), layout_keys), Layout
        )
        return msgspec.structs.replace(self, layout=layout)

    def _find_layout_error(self) -> LayoutError | None:
        with tempfile.TemporaryFile(prefix="sensorpca-") as file, suppress(UserError):
            try:
                spill, report, _ = self.read_shard(file)
                self.check_conflicts(spill, report)
            except LayoutError as error:
                return error
        return None

    def _reject_conflicts(self, conflicts: Conflicts) -> None:
        """Raise a UserError with a diagnosis if the conflicts exceed the tolerance."""
        if self.layout.duplicates == "first" or not (significant := conflicts.select_significant()):
            return

        def read_files(
            date_reader: DateParser, report: ReadReport
        ) -> tuple[ConflictDiagnoser, ReadReport]:
            diagnoser = ConflictDiagnoser(conflicts, report, self.timezone)
            reader = LogReader(
                self.layout, self.subscriptions, date_reader, report, diagnoser.collect_rows
            )
            for _ in reader.read_files(self.paths, lambda *_: None):
                if diagnoser.is_full:
                    break
            return diagnoser, report

        diagnoser, report = self._retry_with_date_order(read_files)
        location, reason, layout_keys = diagnoser.diagnose_conflicts(self.layout)
        cause = (
            f"{location or self.paths[0]}: {conflicts.conflict_count:,} of "
            f"{conflicts.reading_counts.total():,} "
            "readings have the channel and time of another but not its value, "
            f"as in {significant[0].channel!r}"
        )
        if report.format_hint:
            raise UserError(f"{cause} ({report.format_hint})")
        if layout_keys:
            raise LayoutError(f"{cause}; {reason}", layout_keys)
        raise LayoutError(
            f"{cause}; no column or file name seems to tell them apart. If they are parts of one "
            "total, such as vehicle classes, layout.duplicates=sum adds them up; if they are "
            "corrections, remove the superseded rows or files"
        )

    def _retry_with_date_order[T](
        self, read_files: Callable[[DateParser, ReadReport], T], known_day_first: bool | None = None
    ) -> T:
        """Call `read_files`, and call it again if a date proves that the month comes first."""
        if known_day_first is None or self.layout.day_first is not None:
            date_reader = DateParser(self.timezone, self.layout.day_first)
        else:
            date_reader = DateParser(self.timezone, day_first=known_day_first, is_inferred=True)
        try:
            return read_files(date_reader, ReadReport(self.detectors, self.channel_check))
        except MonthFirstError:
            return self._retry_with_date_order(read_files, known_day_first=False)


def _merge_layout_keys(layout_keys: LayoutKeys, update: LayoutKeys) -> LayoutKeys:
    if "otherwise" in layout_keys.keys() & update.keys():
        update = update | {
            "otherwise": _merge_layout_keys(layout_keys["otherwise"], update["otherwise"])
        }
    return layout_keys | update


def _describe_empty_log(report: ReadReport) -> str:
    if report.counts.excluded and not report.counts.invalid:
        causes = ["detectors.include and detectors.exclude leave out every detector with readings"]
    else:
        causes = report.format_notes() or ["there are no values below the header"]
    advice = "a city's own layout needs --format NAME, or layout keys such as time and time_format"
    return f"no valid reading: {'; '.join(causes)} ({advice})"
