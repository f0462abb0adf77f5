import pytest
from support import CONFIGS

from sensorpca.config.loading import load_config
from sensorpca.config.schema import Config
from sensorpca.pca.settings import ModelSettings
from sensorpca.util.channels import extract_group
from sensorpca.util.durations import DAY, HOUR, MINUTE, SECOND
from sensorpca.util.errors import UserError


def test_example_config_equals_defaults():
    assert load_config(CONFIGS / "example.yaml", ["interval=null"]) == Config()


def test_textbook_config_selects_classical_pca():
    model = load_config(CONFIGS / "textbook.yaml").model
    assert (model.matrix, model.components, model.axes) == ("covariance", 0.99, "principal")
    assert model.half_life is None


def test_empty_values_use_defaults_and_timezone_is_case_insensitive():
    config = load_config(None, ["state=", "model=", "timezone=europe/berlin"])
    assert config == Config(timezone="Europe/Berlin")


def test_components_preserves_int_and_float_types():
    values = [load_config(None, [f"model.components={n}"]).model.components for n in ("1", "1.0")]
    assert list(map(type, values)) == [int, float]


def test_overrides_take_precedence_over_layout_defaults():
    config = load_config(None, ["detectors.include=^MQ_03"], "muenster")
    assert (config.timezone, config.detectors.include) == ("Europe/Berlin", "^MQ_03")
    assert extract_group("MQ_03050_FV3_R.count", config.detectors.group) == "03050"


def test_areas_inherit_top_level_settings():
    overrides = [
        "interval=5m",
        "model.components=4",
        "areas.north.model.refresh=1h",
        "areas.south=",
    ]
    north, south = load_config(None, overrides).all_areas.values()
    assert (north.interval, north.model.components, north.model.refresh) == (5 * MINUTE, 4, HOUR)
    assert south.model == ModelSettings(4)


def test_patience_key_sets_silence_timeout_and_is_inherited():
    overrides = ["patience=5m", "areas.north.patience=1h", "areas.south="]
    north, south = load_config(None, overrides).all_areas.values()
    assert (north.silence_timeout, south.silence_timeout) == (HOUR, 5 * MINUTE)
    assert load_config(None, ["patience=5m"]).all_areas["default"].silence_timeout == 5 * MINUTE


@pytest.mark.parametrize(
    ("interval", "refresh", "warm_up"),
    [(20 * SECOND, HOUR, DAY), (5 * MINUTE, DAY, DAY), (HOUR, DAY, 7 * DAY)],
)
def test_model_defaults_depend_on_interval(interval, refresh, warm_up):
    settings = ModelSettings().resolve_defaults(interval)
    assert (settings.refresh, settings.warm_up) == (refresh, warm_up)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("model: {half_live: 3d}", r"unknown key model.half_live; did you mean model.half_life\?"),
        ("components: 3", r"did you mean model.components\?"),
        ("mqtt: {subscribe: [{topik: a}]}", r"did you mean mqtt.subscribe.topic\?"),
        ("patience: 0s", "patience must be above zero"),
        ("silence_timeout: 1h", "unknown key silence_timeout"),
        ("interval: 300", "interval: 300 is not a duration"),
        ("interval: 5m\nperiod: 2m", "no multiple of period"),
        ("interval: 5m\ninterval: 1h", "line 2: .* interval is given twice"),
        ("timezone: Europe/Bonn", "Europe/Bonn"),
        ("model: {components: 90.0}", "share of variance"),
        ("detectors: {include: '('}", "include is not a regular expression"),
        ("mqtt: {publish: 'a/#'}", "cannot begin a topic"),
        ("mqtt: {url: 'me:hunter2@broker'}", "url must look like"),
        ("mqtt:\n\turl: mqtt://me:hunter2@broker", "line 2: not valid YAML"),
        ("areas: {a/b: {}}", "area name"),
        ("- 1", "key: value"),
        ("[" * 5000, "nested too deeply"),
    ],
)
def test_invalid_config_error_names_cause_without_password(tmp_path, text, message):
    (tmp_path / "config.yaml").write_text(text)
    with pytest.raises(UserError, match=message) as error_info:
        load_config(tmp_path / "config.yaml")
    assert "hunter2" not in str(error_info.value)


def test_choices_are_case_insensitive():
    config = load_config(None, ["layout.stamp=End", "model.components=Kaiser"])
    assert (config.layout.stamp, config.model.components) == ("end", "kaiser")
