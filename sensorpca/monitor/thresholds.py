"""Every threshold by which the monitor decides, with its unit and its reason.

`CusumParameters` are the threshold, the minimum number of steps to activate, and the minimum number
to deactivate. A step is a tick for traffic, an hour for detectors, and a day for persistence.
"""

from sensorpca.monitor.cusum import CusumParameters
from sensorpca.util.durations import DAY, HOUR, MINUTE

# Values that no working detector gives.
MAX_SPEED = 250  # km/h
MAX_OCCUPANCY = 100.5  # %: rounding may push a full interval just over 100
STUCK_OCCUPANCY = 99  # %: no queue is so dense for an hour
MAX_PEER_RATIO = 3  # times the busy channels: a station of several lanes may exceed one's capacity
SENTINELS = (255, 999, 9999, 32767, 65535, 99999, 999999, 2**31 - 1, 2**32 - 1)  # error codes
SPIKE_RATIO = 10  # times the maximum of both a channel and the busy ones of its measure
MIN_SPEEDS_PER_ZERO_RUN = 48  # a detector that sends all zeros more often means an empty lane

# A broken detector, by the hour. The thresholds are in nats: 12 is one chance in 160,000.
FAULT_TESTS = {
    "silent": CusumParameters(12.0, 1.0, 1.0),
    "impossible": CusumParameters(12.0, 2.0, 4.0),  # excluded at once; two hours are an incident
    "stuck": CusumParameters(12.0, 2.0, 1.0),
    "zero": CusumParameters(12.0, 1.0, 1.0),
    "frozen": CusumParameters(15.0, 2.0, 1.0),  # chance repeats come in runs
    "constant": CusumParameters(12.0, 24.0, 1.0),  # traffic has a daily cycle
    "low": CusumParameters(9.0, 3.0, 3.0),
    "high": CusumParameters(9.0, 5.0, 3.0),  # real surges are commoner than dips
    "erratic": CusumParameters(9.0, 5.0, 3.0),
}
MIN_TRAFFIC_LIKE_HOURS = 7.0  # to activate on what resembles a jam or an event, which end sooner
MAX_NATS_PER_ABSENCE = 4.0  # for one missing interval, of which three an hour count
MAX_NATS_PER_REPEAT = 4.0  # for one repeated value, since detectors round
MIN_VEHICLES_PER_PERCENT = 20.0  # that occupy a loop for 1% of an hour
IMPOSSIBLE_SHARE = 0.25  # of an hour's values
CONSTANT_TOLERANCE = 0.005  # of its level
GAIN_ERROR = 0.4  # of its level: the alternative hypothesis. About half of it is never detected
MIN_SHIFT = 1.5  # standard errors, so that an hour with little traffic does not show a fault
MIN_SHIFT_IF_SUSPECT = 0.4  # standard errors, so that it does not clear one either
INITIAL_ZERO_HOURS = 72  # of only zeros since a channel's first reading, to activate
UNTRUSTED_EVIDENCE = 0.6  # from which an hour is not learned
MAX_ROUTINE_HOURS = 60  # a shorter silence or run of zeros may be routine, such as a weekend

# From suspect to warning. Most changes of gain end by themselves within three days.
PERSISTENCE_TEST = CusumParameters(0.3, 3.0, 1.0)  # on the misread share of a day's total
TOLERATED_ERROR_SHARE = 0.24
MIN_INCONSISTENCY_AGE = 3 * DAY  # of the fault itself, since the days before it may count too
MIN_HARD_FAULT_HOURS = 12  # a shorter fault is over before a crew comes
MIN_AFFECTED_VEHICLES = 500  # miscounted or uncounted, to justify a crew
MIN_REPLACEMENT_EVIDENCE = 0.7  # below it, readings are published as reported again
MIN_RECALIBRATION_HOURS = 12  # from which a new level is measured
ORIGINAL_LEVEL_TOLERANCE = 0.2  # a channel within this share of its original level is back at it

# The lifecycle of a fault incident.
DEBOUNCE_HOURS = 2  # before it ends or changes cause
WARNING_DEBOUNCE_HOURS = 12
ONSET_TOLERANCE = 12 * HOUR  # faults in one group that begin so close have one cause
FEED_FAULT_SHARE = 0.8  # of a group's detectors, for the fault to be the feed's
MIN_SIMULTANEOUS_DETECTORS = 4  # likewise, of detectors without a group that stop in one hour
RECURRENCE_WINDOW = 30 * DAY  # in which earlier incidents are counted
REMINDER_PERIOD = 7 * DAY  # at which a warning's figures are updated

# The whole feed.
MIN_OUTAGE = 15 * MINUTE  # and at least two intervals
ROUTINE_SILENCE_SHARE = 1 / 3  # of the recent visits to a quarter hour
SILENCE_MEMORY_VISITS = 10  # four consecutive outages become routine
ZERO_FEED_TEST = CusumParameters(25.0, 1.0, 1.0)  # nats, by the interval
MIN_NONZERO_RATIO = 0.1  # of the baseline share of values that are not zero
MIN_PATTERN_DETECTORS = 3  # fewer are no area-wide pattern: they are tested one by one
COUNTER_MIN_DURATION = 23 * HOUR  # traffic falls every day, and a counter may be reset each night
COUNTER_MIN_RISES = 12
COUNTER_MIN_RISES_OVER_CAPACITY = 24
COUNTER_MIN_RISES_PER_RESET = 6

# Unusual traffic, by the tick, on drops below the profile in standard deviations.
LOCAL_DROP_TEST = CusumParameters(2.0, 2.0, 2.0)
LOCAL_DROP_ALLOWANCE = 2.0  # standard deviations, up to `SMALL_AREA_DETECTORS`
SMALL_AREA_DETECTORS = 5
ALLOWANCE_GROWTH = 0.45  # for each factor of e in detectors, which keeps the false alarm rate
# A city always has a queue somewhere. One on a street that still passes its traffic must last.
FREEWAY_SPEED = 70  # km/h: the baseline speed from which a road is no street
BLOCKED_FLOW_SHARE = 0.6  # of a detector's baseline flow
QUEUE_DELAY_PER_DETECTOR = 4 * MINUTE  # for each beyond `MIN_AREA_DETECTORS`
MAX_QUEUE_DELAY = 2 * HOUR
MIN_RELATIVE_STD = 0.04  # of the baseline: a smaller change is irrelevant, however steady the site
LANE_CORRELATION = 0.5  # within a group
MIN_PROFILE_VISITS = 3  # to a quarter, before it is tested
NEIGHBOUR_DISTANCE = 1.0  # km, by the register: the length of a queue
NEIGHBOUR_CORRELATION = 0.8  # speeds that correlate so well are on one road
AREA_DROP_TEST = CusumParameters(2.0, 2.0, 4.0)
AREA_DROP_ALLOWANCE = 3.5
AREA_MIN_STD = 0.08  # with the allowance, a drop by about a quarter in daytime
AREA_TIMEOUT_HOURS = 72  # without a testable tick, after which the area's drop ends
MIN_AREA_DETECTORS = 8  # for their sum to represent the area
WIDESPREAD_SHARE = 0.25  # of the detectors. A drop that is widespread and severe is a warning
SEVERE_BASELINE_SHARE = 0.5
SEVERE_HOLIDAY_SHARE = 0.75  # of the lowest day type's baseline, which a severe drop is also below

# Drift.
RESIDUAL_TEST = CusumParameters(6.0, 3.0, 24.0)  # hourly, in standard errors beyond the allowance
RESIDUAL_ALLOWANCE = 1.5  # standard errors
MIN_RESIDUAL_SIZE = 0.2  # standard deviations of the channel
DRIFT_CHANNEL_SHARE = 0.07  # of the channels of one measure
WIDESPREAD_RESIDUAL_TEST = CusumParameters(1.0, 8.0, 4.0)  # hourly: longer than a festival
ESTABLISHED_FAULT_HOURS = 30  # after which a channel's fault is its own and no part of a drift
EXPLAINED_LOSS_TEST = CusumParameters(0.08, 4.0, 4.0)  # daily, beyond the allowance
EXPLAINED_LOSS_ALLOWANCE = 0.035  # a little over half of the 0.06 that must be detected
MAX_HOLIDAY_HOURS = 6  # from which a day is not tested for drift
MIN_DAILY_COVERAGE = 0.2  # likewise
REFERENCE_DAYS = 10  # of one day type, whose median is the reference
MIN_REFERENCE_DAYS = 3
SETTLING_DAYS = 14  # in which a new model's component count and reference may still change
MIN_DRIFT_DURATION = 3 * DAY
MAX_DRIFT_DURATION = 28 * DAY  # after which the new state becomes the reference
