"""A daemon's pipeline, driven by a simulated clock and without a broker."""

import json

import numpy as np
from support import MONDAY

from sensorpca.config.loading import load_config
from sensorpca.daemon.recovery import recover_pipeline
from sensorpca.monitor.incidents import Event
from sensorpca.pca.block import concatenate_blocks
from sensorpca.store.journal import JournalEntry
from sensorpca.stream.results import Filled, Results
from sensorpca.util.durations import SECOND


class Feed:
    """Passes messages to a pipeline and collects its outputs. All times are in milliseconds."""

    def __init__(self, *settings, now=MONDAY, warm_start=None):
        self.config = load_config(None, ["state=/nonexistent/state", *settings])
        self.pipeline = recover_pipeline(self.config, warm_start)
        self.area = next(iter(self.pipeline.state.areas.values()))
        self.now = now  # the wall clock
        self.listening_time = 0  # time spent connected, which `shift_clock` does not change
        self.outputs = []
        self.output_times = []  # the value of `now` at which each output was emitted

    def process_entry(self, messages, clock_step=0):
        entry = JournalEntry(1, self.now, self.listening_time, messages, clock_step)
        for _, output in self.pipeline.process_entry(entry):
            self.outputs.append(output)
            self.output_times.append(self.now)

    def shift_clock(self, offset):
        self.now += offset
        self.process_entry([], max(offset, 0))

    def wait_until(self, time, tick=5 * SECOND):
        while self.now < time:
            step = min(tick, time - self.now)
            self.now += step
            self.listening_time += step
            if self.pipeline.needs_tick(self.listening_time):
                self.process_entry([])

    def send(self, *messages, topic="traffic/x"):
        self.process_entry([(topic, json.dumps(message).encode(), False) for message in messages])

    def replay_simulation(self, simulation, backlog=False):
        """Send each message at its send time, or with `backlog` without advancing the clock."""
        for chunk in simulation.messages():
            for message in chunk.iter_rows(named=True):
                send_time = message.pop("sent")
                self.wait_until(0 if backlog else send_time)
                self.send(message)

    @property
    def readings(self):
        return self.pipeline.build_summary()["readings"]

    def get_outputs(self, output_type):
        return [output for output in self.outputs if isinstance(output, output_type)]

    def get_events(self, kind=None):
        return [event for event in self.get_outputs(Event) if kind in (None, event.kind)]

    def get_observed_block(self):
        """Return the filled rows as one block of all channels, with estimates set to NaN."""
        records = self.get_outputs(Filled)
        for record in records:
            record.block.values[record.estimated] = np.nan
        return concatenate_blocks([record.block for record in records], self.area.channels)

    def get_result_times(self):
        """Map each interval's start to the time at which its result was emitted."""
        return {
            start: output_time
            for output, output_time in zip(self.outputs, self.output_times, strict=True)
            if isinstance(output, Results)
            for start in output.times.tolist()
        }
