import pytest

from raynas import RaynasError
from raynas.inputs.spaces import build_supernet
from raynas.request.files import read_settings
from raynas.request.settings import parse_settings

CLEAN = """data: digits
limits:
  macs: 50M
training:
  epochs: 10
  weight_decay: 1e-4
  flip: true
"""


def from_file(tmp_path, content):
    (tmp_path / "s.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return parse_settings(read_settings(tmp_path / "s.yaml"))


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace(": 10", ": 010").replace("true", "Yes") + "search:\nseed:\n",
    ],
)
def test_files_options_and_python_fill_the_same_settings(tmp_path, content):
    training = {"epochs": 10, "weight_decay": 1e-4, "flip": True}
    python = parse_settings({"data": "digits", "limits": {"macs": 50e6}, "training": training})
    options = {f"training.{name}": str(value) for name, value in training.items()}
    assert parse_settings({"data": "digits", "limits.macs": "50M"}, options) == python
    assert from_file(tmp_path, content) == python == parse_settings(python.model_dump(mode="json"))


def test_a_later_layer_overrides_only_what_it_names():
    file = {"data": {"source": "a", "size": 16}, "training": {"epochs": 3, "batch": 8}}
    settings = parse_settings(file, {"data": "digits", "training.epochs": 5})
    assert (settings.data.source, settings.data.size) == ("digits", (16, 16))
    assert (settings.training.epochs, settings.training.batch) == (5, 8)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("epochs", "epocs"), "training: .*'epocs'; did you mean 'epochs'"),
        (CLEAN.replace("limits", "limit"), "did you mean 'limits'"),
        (CLEAN + "epochs: 3", "did you mean 'training.epochs'"),
        (CLEAN.replace("10", "0"), "training.epochs='0': .*greater than 0"),
        (CLEAN.replace("50M", "1,5M"), "limits.macs='1,5M'"),
        (CLEAN + "objectives: [flops]", "no objective 'flops'; .* macs"),
        (CLEAN + "search: random", "group of settings"),
        (CLEAN + "training: {}", "'training' is given twice"),
        ("seed: 1", "no data"),
        ("data: &a digits\nspace: *a", "aliases"),
        ("data: [" * 2000, "cannot read settings"),
        ("digits", "should hold settings"),
    ],
)
def test_bad_settings_are_explained(tmp_path, content, message):
    with pytest.raises(RaynasError, match=message):
        from_file(tmp_path, content)


@pytest.mark.parametrize(
    ("space", "scale", "message"),
    [
        ("nasbench-201", {}, "did you mean 'nasbench201'"),
        ("nasbench201", {"widht": 8}, "did you mean 'width'"),
        ("nasbench201", {"depth": "0"}, "scale.depth='0'"),
        ("missing.py:network", {}, "cannot import"),
        ("toys:missing", {}, "cannot import"),
        (lambda channels: None, {}, r"\(channels, classes\)"),
        (lambda channels, classes: None, {}, "returns NoneType"),
    ],
)
def test_a_bad_space_setting_is_explained(space, scale, message):
    with pytest.raises(RaynasError, match=message):
        build_supernet(space, scale, (1, 8, 8), 10, 0)


def test_a_scale_given_as_text_reaches_a_user_s_function_as_a_number():
    assert build_supernet("toys:chain", {"depth": "2"}, (1, 8, 8), 10, 0).space.size == 9


def test_deep_nesting_is_refused(tmp_path):
    (file := tmp_path / "deep.yaml").write_text("scale: " + "[" * 30_000 + "]" * 30_000)
    with pytest.raises(RaynasError, match="nested more than 10 levels"):
        read_settings(file)
