"""Loading recipes, and the layers that they select."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trtcmp import InputError
from trtcmp._bundle.manifest import ComponentInfo, Layer
from trtcmp._core.quantization.recipes import Recipe, check_recipe, load_recipe, select_layers
from trtcmp._util.files import data_dir


def conv(*shape, groups=1):
    return Layer(kind="conv", macs=1, weight_shape=shape, groups=groups)


LINEAR = Layer(kind="linear", macs=1, weight_shape=(64, 64))
LAYERS = {
    "conv_in": conv(64, 4, 3, 3),
    "mid.0.conv1": conv(64, 64, 3, 3),
    "mid.0.wide": conv(64, 64, 7, 7),
    "mid.0.depthwise": conv(64, 1, 3, 3, groups=64),
    "mid.1.attn": Layer(kind="attention", macs=1, head_size=64),
    "mid.1.proj_out": LINEAR,
    "mid.10.attn": Layer(kind="attention", macs=1, head_size=40),
    "mid.10.proj_out": LINEAR,
    "proj_out": LINEAR,
}


def select(recipe, precision="int8", skip_list=()):
    fields = {
        "key": "",
        "role": "denoiser",
        "dtype": "float16",
        "parameters": 1,
        "shapes": "",
        "controls": "",
    }
    recorded = ComponentInfo(layers=LAYERS, skip_list=skip_list, control_calls=(), **fields)
    return select_layers(load_recipe(recipe), {"unet": precision}, {"unet": recorded})["unet"]


@pytest.mark.parametrize("path", sorted(data_dir("recipes").glob("*.json")), ids=lambda path: path.stem)
def test_each_shipped_recipe_keeps_the_stock_skip_list(path):
    assert load_recipe(path.stem.upper()).skip_list == load_recipe("stock").skip_list != ()


def test_stock_is_plain_max_calibration():
    assert load_recipe("stock").with_(skip_list=()) == Recipe(
        ranges="max", corrections=(), avoid_slow_layers=False
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_gives_what_its_json_gives(tmp_path, encoding):
    text = '{\r\n"base": "stock",\r\n"ranges": "MSE"}\r\n'
    (tmp_path / "my recipe.json").write_bytes(text.encode(encoding))
    expected = load_recipe("stock").with_(ranges="mse")
    assert load_recipe(str(tmp_path / "my recipe.json")) == load_recipe(text) == expected


def test_asking_for_ranges_turns_off_the_correction_that_would_replace_them():
    assert "ranges" in load_recipe("default").corrections
    assert load_recipe({"ranges": "max"}).corrections == ("rounding", "bias", "output")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("stok", "Did you mean 'stock'"),
        ('{"rnages": "mse"}', "Did you mean 'ranges'"),
        ('{"ranges": "mse",}', "line 1"),
        ("[1]", "JSON object"),
        ('{"base": null}', "base must be the name of a recipe"),
        ('{"smoothquant_alpha": 2}', "smoothquant_alpha is 2"),
        ('{"percentile": 99.9}', "no effect"),
        ("missing.json", "missing.json"),
    ],
)
def test_a_bad_recipe_is_explained(source, message):
    with pytest.raises(InputError, match=message):
        load_recipe(source)


@pytest.mark.parametrize(("name", "precision"), [("smoothquant", "fp8"), ("fp8-attention", "int8")])
def test_a_method_of_another_precision_is_refused(name, precision):
    with pytest.raises(InputError, match="no effect"):
        check_recipe(load_recipe(name), precision)


@pytest.mark.parametrize(
    ("pattern", "left_out"),
    [
        ("proj_out", {"proj_out"}),
        ("*proj_out", {"proj_out", "mid.1.proj_out", "mid.10.proj_out"}),
        ("mid.1", {"mid.1.proj_out"}),
        ("conv1", {"mid.0.conv1"}),
    ],
)
def test_ignored_layers(pattern, left_out):
    assert set(select("stock")) - set(select({"base": "stock", "ignored_layers": [pattern]})) == left_out


@pytest.mark.parametrize(
    ("pattern", "message"), [("cnov1", "Did you mean 'conv1'"), ("*", "Nothing in unet")]
)
def test_a_pattern_that_matches_nothing_or_everything_is_refused(pattern, message):
    with pytest.raises(InputError, match=message):
        select({"ignored_layers": [pattern]})


def test_only_stock_quantizes_what_has_no_fast_kernel():
    assert set(select("stock", "fp8")) - set(select("default", "fp8")) == {"mid.0.wide", "mid.0.depthwise"}
    assert select("default", "int8") == select("stock", "int8")
    assert set(select("fp8-attention", "fp8")) - set(select("max", "fp8")) == {"mid.1.attn"}


def test_a_familys_skip_list_can_be_turned_off():
    assert "proj_out" not in select("stock", skip_list=("proj_out",))
    assert "proj_out" in select({"family_skip_list": False}, skip_list=("proj_out",))


_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["mse", "bias", "stock", ""]),
    lambda inner: st.lists(inner, max_size=2),
    max_leaves=3,
)


@settings(derandomize=True, database=None, deadline=None, max_examples=200)
@given(st.dictionaries(st.sampled_from([*Recipe.model_fields, "base", "other"]), _VALUES, max_size=2))
def test_any_json_is_refused_or_survives_being_stored(fields):
    try:
        recipe = load_recipe(json.dumps(fields))
    except InputError:
        return
    assert load_recipe(recipe.model_dump_json()) == recipe
