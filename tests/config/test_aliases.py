import pytest

from sensorpca.config.loading import load_config
from sensorpca.util.errors import UserError


def build_exponential_yaml(template):
    """Each of 12 levels has 10 aliases of the level below."""
    levels = [f"&a{n + 1} " + template % ", ".join([f"*a{n}"] * 10) for n in range(12)]
    return f"[&a0 {{x: 1}}, {', '.join(levels)}]"


@pytest.mark.parametrize("is_override", [False, True])
@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("&a {otherwise: *a}", "refers to its own anchor"),
        ("&a [*a, *a]", "refers to its own anchor"),
        ("&a {<<: *a}", "refers to its own anchor"),
        ("[" * 60 + "]" * 60, "more than 50 levels"),
        (build_exponential_yaml("[%s]"), "expand to over 1 MiB"),
        (f"[&a {'x' * 2000}{', *a' * 2000}]", "expand to over 1 MiB"),
    ],
    ids=["mapping cycle", "list cycle", "merge cycle", "deep", "exponential", "long scalar"],
)
def test_unbounded_yaml_is_rejected(tmp_path, is_override, value, message):
    (path := tmp_path / "config.yaml").write_text(f"layout: {value}")
    with pytest.raises(UserError, match=f"line 1: .*{message}"):
        load_config(None, [f"layout={value}"]) if is_override else load_config(path)


@pytest.mark.parametrize("template", ["{<<: [%s]}", "{? [%s] : 1}"])
def test_exponential_merges_and_keys_are_rejected(template):
    with pytest.raises(UserError, match="expand to over 1 MiB"):
        load_config(None, [f"layout={build_exponential_yaml(template)}"])


def test_anchors_and_merge_keys_work_at_any_depth(tmp_path):
    (path := tmp_path / "config.yaml").write_text("""
areas:
  north: {model: &small {components: 3, matrix: covariance}}
  south: {model: &large {<<: *small, components: 8}}
  west: {model: *large}
model: {<<: *large, axes: principal}
""")
    config = load_config(path)
    models = [area.model for area in (config, *config.areas.values())]
    assert [model.components for model in models] == [8, 3, 8, 8]
    assert {(model.matrix, model.axes) for model in models} == {("covariance", "principal")}
