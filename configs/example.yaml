# Every key, with its default. All are optional, except that `run` needs `interval`.
# Any of them can be set on the command line: --set model.components=10
# Durations take the units ms, s, m, h, d and w.

timezone: UTC          # of times without an offset, of the calendar, and of times written out
interval: 5m           # one row of the model; no default, but `replay` infers it
period: null           # what one reading covers, if less than the interval; null infers it
wait_for_late: 90s     # how long a live interval stays open for stragglers
patience: null         # how long a silent or stalled feed is waited for;
                       # null is 1h, or twice wait_for_late if that is longer
max_channels: 20000    # of one area; further ones are invalid live, and refuse a log
state: ./state         # the daemon's folder, relative to the working directory

mqtt:
  url: mqtt://127.0.0.1:1883  # or mqtts://, ws://host:port/path, wss://
  protocol: auto       # 5, "3.1.1", or auto: 5 if the broker speaks it
  client_id: null      # null makes one up and keeps it in the state
  username: null
  password_env: SENSORPCA_MQTT_PASSWORD  # the environment variable that holds the password
  password_file: null  # or a file that does
  tls:                 # PEM files; the broker's certificate and name are always verified
    ca: null           # null trusts the system's authorities
    cert: null         # a client certificate
    key: null          # and its unencrypted key
  subscribe:           # patterns, payload mappings and `area`: see docs/payloads.md
    - topic: traffic/#
  publish: sensorpca   # the prefix of all topics published
  publish_filled: false

http: 127.0.0.1:8490   # dashboard, /metrics and /healthz; false turns it off

# Mail or chat messages: see docs/notifications.md. `notify: {}` turns them on with these defaults.
notify: null
#  urls_env: SENSORPCA_NOTIFY  # the environment variable that holds the Apprise URLs
#  urls_file: null             # or a file that does
#  digest: '07:00'             # in `timezone`; null sends only critical incidents

retention:             # of a daemon's state; null keeps for ever
  journal: 7d          # the messages as they came
  filled: 90d          # all channels' values, for export --filled
  forecasts: 7d        # those that were published, for export
  history: 400d        # virtual detectors, bases, closed incidents, and figures by hour and day

# The first three are regular expressions, searched for in a detector's id.
detectors:
  include: null        # such as '^MQ_'
  exclude: null
  group: null          # its bracket names the junction, such as 'MQ_(\d+)'
  register: null       # a CSV of names, groups, places and former ids: see docs/register.md
  register_columns: null  # its own headings, such as {detector: Site, name: Street}

model:
  components: null     # auto (2 to 20), a count (1 is one), a share of variance (1.0 is all), or
                       # a rule: kaiser, broken-stick, scree or per-channel. null is auto for a
                       # new model, as it was for a saved one, and 0.9 for `fit` and its kin
  channel_share: 0.8   # how much of every channel the rule per-channel explains
  transform: none      # or sqrt, log (of 1 + x), a power from 0.1 to 2; `fit` also has box-cox
  matrix: correlation  # or covariance, or autocorrelation (raw second moments)
  axes: stable         # or principal: exact eigenvectors, which may swap at a refresh
  half_life: 14d       # null never forgets
  refresh: null        # on multiples since the epoch, UTC; null is 1d, or 1h below 5m intervals
  warm_up: null        # data before the first basis; null is 288 intervals, from 1d to 7d
  retire_after: 14d    # a channel silent for this long leaves the basis
  min_coverage: 0.25   # an interval with a smaller share of the channels is blind
  scale_floor: null    # no channel's scale is below this share of its measure's median;
                       # null is 0.1, or 0 for `fit` and its kin

monitor:
  quarantine: true     # false reports faults, but lets their values through
  accept_after: 7d     # a channel at a new level for this long is taken as normal
  lane_capacity: 3000  # vehicles an hour; more is impossible, unless like channels carry as much

calendar:
  weekend: null        # up to three days, such as [fri, sat]; null is [sat, sun], or in `fit`
                       # the weekend of the country of --holidays

forecast:              # see docs/forecasts.md
  ahead: []            # multiples of the interval, such as [15m, 30m, 1h]; up to 8, and up to 1d
  channels: null       # a regular expression for the channels to publish, such as '^D1';
                       # null is all. The virtual detectors are always published

# Closures and maintenance: see docs/planned-work.md. Dates are in `timezone`, and both days count.
planned: []
#  - {detectors: '^D1', from: 2027-03-01, until: 2027-03-12, kind: closed, note: resurfacing}
#  - {detectors: '^D27$', from: 2027-04-06 22:00, until: 2027-04-07 05:00, kind: maintenance}

# How logs are laid out, for `replay` and `publish`: see docs/logs.md.
layout: {}

# Several models. A channel goes to the first area that wants it. An area may override
# interval, period, wait_for_late, patience, max_channels, detectors, model, monitor, calendar and
# forecast, and add to planned.
areas: {}
#  north: {detectors: {include: '^N'}}
#  south: {detectors: {include: '^S'}, model: {components: 10}}
