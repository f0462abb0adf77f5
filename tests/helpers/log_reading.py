"""Reads a log as a user would, applying the setting that an error message suggests."""

import shlex
from collections import defaultdict

import pytest

from sensorpca.batch.log_input import read_log
from sensorpca.config.loading import load_config
from sensorpca.util.errors import UserError


def read_series(path, *settings):
    """Return the log, and each channel's values in time order."""
    series = defaultdict(list)
    with read_log([str(path)], load_config(None, settings)) as log:
        for readings in log.iter_partitions(log.time_step or 1):
            for column, value in zip(readings.columns, readings.values.tolist(), strict=True):
                series[log.channels[column]].append(value)
    return log, dict(series)


def get_error_message(path, *settings):
    with pytest.raises(UserError) as error:
        read_series(path, *settings)
    return str(error.value)


def read_with_suggested_setting(path, *settings):
    _, setting = shlex.split(get_error_message(path, *settings).partition("; use ")[2])
    return read_series(path, *settings, setting)


def write_lines(path, header, lines):
    path.write_text("\n".join([header, *lines]) + "\n", encoding="utf-8")
    return path
