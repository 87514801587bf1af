"""The figures of `trtcmp weights`, which layers it measures, and what it prints."""

import json
import subprocess
import sys
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file
from typer.testing import CliRunner

from trtcmp._cli.main import app
from trtcmp._leaves.weights.measure import Tally, measure_weights
from trtcmp._util.errors import InputError


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


@pytest.fixture
def save(tmp_path):
    def save(tensors):
        save_file(tensors, tmp_path / "model.safetensors")
        return str(tmp_path / "model.safetensors")

    return save


@pytest.fixture
def model(save):
    spiked = normal(8, 64)
    spiked[:, 0] = 300
    weights = {f"blocks.{name}.weight": normal(8, 64) for name in ("1.to_q", "1.to_k", "10.to_q")}
    others = {"out.bias": normal(8), "norm.weight": normal(8), "table": normal(2, 8)}
    return save(weights | others | {"out.weight": spiked, "position_ids": np.arange(4)[None]})


def names(result):
    return {row["name"] for row in result["formats"]["int8"]["layers"]}


def test_figures_of_a_case_worked_out_on_paper(save):
    path = save({"w": np.float32([[127, 0.25, -1.5, 3], [-254, 1, 0, 2.5]])})  # steps of 1 and 2
    entry = measure_weights(path, ["INT8"], histogram=True)["formats"]["int8"]
    assert (entry["max_abs"], entry["rmse"]) == (1, pytest.approx((1.5625 / 8) ** 0.5))
    assert [entry["median"], entry["p95"]] == pytest.approx([0.125, 0.825], rel=0.004)
    assert [(row["low"], row["count"]) for row in entry["histogram"]] == [(0, 4), (0.25, 1), (0.5, 2), (1, 1)]


@pytest.mark.parametrize("seed", range(20))
def test_quantiles_hold_at_any_magnitude_and_count(seed):
    random = np.random.default_rng(seed)
    errors = random.lognormal(random.uniform(-30, 30), random.uniform(0, 6), 1 + seed**3).astype(np.float32)
    errors[: random.integers(len(errors))] = 0
    tally = Tally()
    tally.add(errors)
    assert tally.quantiles(0.5, 0.95) == pytest.approx(np.quantile(errors, [0.5, 0.95]), rel=0.004, abs=0)


def test_only_weights_are_measured_and_the_worst_comes_first(model):
    result = measure_weights(model, ["int8"])
    assert (result["weights"], result["other_values"]) == (4 * 512, 36)
    assert result["formats"]["int8"]["layers"][0]["name"] == "out"


@pytest.mark.parametrize(
    ("include", "exclude", "expected"),
    [
        (["blocks.1"], [], {"blocks.1.to_q", "blocks.1.to_k"}),
        (["to_q", "out"], ["blocks.10"], {"blocks.1.to_q", "out"}),
        ([], ["*to_*"], {"out"}),
    ],
)
def test_patterns(model, include, exclude, expected):
    result = measure_weights(model, ["int8"], include=include, exclude=exclude)
    assert names(result) == expected
    assert result["excluded_weights"] == 512 * (4 - len(expected))


def test_a_pattern_that_names_a_top_module_goes_no_deeper(save):
    path = save({"proj_out.weight": normal(2, 2), "blocks.0.proj_out.weight": normal(2, 2)})
    assert names(measure_weights(path, ["int8"], exclude=["proj_out"])) == {"blocks.0.proj_out"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"include": ["outt"]}, "matches no layer. Did you mean 'out'"),
        ({"exclude": ["vae"]}, "--exclude 'vae' matches no layer"),
        ({"exclude": ["*"]}, "leaves no layer"),
        ({"precisions": ["nvfp"]}, "Did you mean 'nvfp4'"),
        ({"precisions": []}, "names no format"),
        ({"revision": "main"}, "is for a Hub id"),
        ({"weight_variant": "fp16"}, "is one file"),
    ],
)
def test_bad_options(model, options, message):
    with pytest.raises(InputError, match=message):
        measure_weights(model, **options)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("b.weight", np.int8),
        ("b.weight", np.uint8),
        ("b.weight", ml_dtypes.float8_e4m3fn),
        ("b.qweight", np.int32),
        ("a.weight_scale", np.float32),
    ],
)
def test_quantized_weights_are_refused(save, name, dtype):
    with pytest.raises(InputError, match=f"already quantized: it holds {name}"):
        measure_weights(save({"a.weight": normal(4, 4), name: np.ones((4, 4), dtype)}))


@pytest.mark.parametrize("value", [np.nan, -np.inf, 3e38])
@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_a_weight_that_no_scale_covers_is_named(save, value, dtype):
    weight = normal(3, 100_000)
    weight[1, 5] = value
    with pytest.raises(InputError, match=r"^broken in .* --exclude broken"):
        measure_weights(save({"broken.weight": weight.astype(dtype)}))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("scale", [0, 1e-42, 1e-36, 1e-20, 1e36])
def test_dead_tiny_and_huge_weights_give_finite_figures(save, scale):
    for entry in measure_weights(save({"w": normal(8, 64) * np.float32(scale)}))["formats"].values():
        assert 0 <= entry["median"] <= entry["p95"] <= entry["max_abs"] <= 5 * scale
        assert entry["relative_l2"] <= (0.2 if scale > 1 else 1)


@pytest.mark.parametrize("shape", [(2048, 4096), (1, 2**23), (2**23, 1)])
def test_memory_does_not_follow_the_size_of_a_tensor(save, shape):
    path = save({"w": np.ones(shape, np.float32)})  # 32 MiB
    tracemalloc.start()
    try:
        measure_weights(path, ["int8", "nvfp4"])
        assert tracemalloc.get_traced_memory()[1] < 12 * 2**20
    finally:
        tracemalloc.stop()


def test_the_table(model):
    options = ["--precision", "int8, FP8", "--top", "1", "--histogram", "--exclude", "to_k"]
    result = CliRunner().invoke(app, ["weights", model, *options])
    expected = measure_weights(model, exclude=["to_k"])["formats"]["fp8"]
    assert result.exit_code == 0
    assert "1,536 weights in 3 layer(s)" in result.stdout
    assert f"{expected['rmse']:.3e}  {expected['max_abs']:.3e}" in result.stdout
    assert "int8: worst 1 of 3 layers" in result.stdout and "int4" not in result.stdout
    counts = [int(line.split()[3]) for line in result.stdout.rpartition("absolute error\n")[2].splitlines()]
    assert sum(counts) == 1536


def test_the_command_prints_only_json_and_needs_no_torch(model):
    script = "import sys; sys.modules['torch'] = None; from trtcmp._cli.main import main; main()"
    done = subprocess.run([sys.executable, "-c", script, "weights", model, "--json"], capture_output=True)
    assert done.returncode == 0, done.stderr
    formats = json.loads(done.stdout)["formats"]
    assert list(formats) == ["int8", "fp8", "int4", "nvfp4", "mxfp8"]
    assert formats["int8"].keys() >= {"rmse", "max_abs", "p95", "median", "layers"}
