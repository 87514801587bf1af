"""`trtcmp inspect`, and the causes of a slow candidate. The kernels and their times here are made up."""

import json
import os
import subprocess
import sys

import pytest
import torch
from typer.testing import CliRunner

import trtcmp
from miniatures import planted
from trtcmp._bundle.manifest import Layer
from trtcmp._cli.main import app
from trtcmp._core.graph.files import load_graph
from trtcmp._core.graph.layers import LAYER, tagged
from trtcmp._leaves.inspection.inspection import shares, slow_layers

FAST, FELL_BACK = "mid_block.resnets.0.conv1", "mid_block.resnets.0.conv2"


@pytest.fixture(scope="module")
def bundle(built):
    return built(planted.unet, **planted.OPTIONS)


def inspect(*words):
    result = CliRunner().invoke(app, ["inspect", *map(str, words)], catch_exceptions=False)
    return json.loads(result.stdout) if "--json" in words else result.stdout


def test_without_a_gpu_it_imports_no_torch(bundle):
    code = (
        "import sys; from trtcmp._cli.main import app; app(sys.argv[1:], standalone_mode=False);"
        "assert 'torch' not in sys.modules;"
        # Nor may what every comparison imports from here bring in the builder's libraries.
        "import trtcmp._compare.compare; assert not {'modelopt', 'polygraphy'} & sys.modules.keys()"
    )
    command, env = [sys.executable, "-c", code, "inspect", bundle], os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    shown = subprocess.run(command, env=env, capture_output=True, text=True, check=True).stdout
    for part in ("sample: float16 [1, 3, 8, 8]", "quantized share", "(there is no GPU)"):
        assert part in shown


def test_the_summary_comes_first_and_one_variant_has_its_layers(bundle):
    overview, single = inspect(bundle), inspect(bundle, "--variant", "int8")
    assert all("quantized share" in shown.splitlines()[1] for shown in (overview, single))
    assert planted.UNET_LAYER not in overview and overview.endswith(f"inspect {bundle} --variant int8\n")
    layers = inspect(bundle, "--json")["variants"]["int8"]["components"]["unet"]["layers"]
    quantized = {layer["name"] for layer in layers if layer["precision"] == "int8"}
    assert quantized and quantized <= {line.split()[0] for line in single.splitlines() if line}


def test_shares_and_scales_are_the_models_and_the_graphs(bundle):
    variants = inspect(bundle, "--json")["variants"]
    component, graph = variants["int8"]["components"]["unet"], load_graph(bundle / "int8/unet.onnx").graph
    unet, macs, weights = planted.unet().unet, {}, {}
    for name, module in unet.named_modules():
        if isinstance(module, torch.nn.Conv2d | torch.nn.Linear):
            weights[name] = module.weight.numel()
            module.register_forward_hook(
                lambda m, _, y, n=name: macs.update({n: y.numel() * m.weight[0].numel()})
            )
    unet(torch.zeros(1, 3, 8, 8), 1)
    packed = [name for name in macs if f"{name}.weight_packed" in graph.initializers]
    for field, sizes in (("quantized_macs", macs), ("quantized_weights", weights)):
        assert component["shares"][field] == pytest.approx(sum(map(sizes.get, packed)) / sum(sizes.values()))
        assert variants["reference"]["components"]["unet"]["shares"][field] == 0
    scales = {layer["name"]: layer["scales"] for layer in component["layers"] if layer["scales"]}
    assert sorted(scales) == sorted(packed)
    for field in ("input_scale", "weight_scale"):
        stored = graph.initializers[f"{FAST}.{field}"].const_value.numpy()
        assert scales[FAST][field] == {"min": stored.min(), "max": stored.max(), "count": stored.size}


def test_attention_is_counted_apart_and_slow_patterns_are_named():
    layers = {
        "wide": Layer(kind="conv", macs=10, weight_shape=(32, 32, 7, 7)),
        "fine": Layer(kind="linear", macs=20, weight_shape=(32, 32)),
        "kept": Layer(kind="linear", macs=30, weight_shape=(32, 32)),
        "attn": Layer(kind="attention", macs=40, head_size=40),
    }
    quantized = dict.fromkeys(["wide", "fine", "attn"], "fp8")
    result = shares(layers, quantized)
    assert (result.quantized_macs, result.attention_macs, result.quantized_attention_macs) == (0.5, 0.4, 1)
    slow = slow_layers(layers, quantized)
    assert [(one.layers, one.macs_share) for one in slow] == [(("attn",), 0.4), (("wide",), 0.1)]
    assert "not 40" in slow[0].reason and "not 49" in slow[1].reason


def test_an_unknown_variant_is_refused(bundle):
    with pytest.raises(trtcmp.InputError, match="Did you mean 'int8'"):
        inspect(bundle, "--variant", "int9")


def give_kernels(gpu, bundle, cost_ms):
    nodes = {
        name: runs[0].name
        for name, runs in tagged(load_graph(bundle / "int8/unet.onnx").graph, LAYER).items()
    }

    def kernel(name, kind, dtype, node):
        return {
            "Name": name,
            "LayerType": kind,
            "Inputs": [{"Datatype": dtype}],
            "Metadata": f"[ONNX Layer: {node}]",
        }

    kernels = (
        kernel("copy", "Reformat", "Half", nodes[FAST]),
        kernel("a", "CaskConvolution", "Int8", nodes[FAST]),
        kernel("b", "CaskConvolution", "Half", nodes[FELL_BACK]),
        kernel("c", "kgen", "Half", "/attn/Softmax"),
    )
    plan = (bundle / "int8/unet.plan").read_bytes()
    gpu.tensorrt.plans[plan] = gpu.tensorrt.plans[plan]._replace(layers=kernels, cost_ms=cost_ms)


def test_with_a_gpu_it_says_how_each_layer_ran(bundle, stand_in):
    with stand_in(bundle) as gpu:
        give_kernels(gpu, bundle, cost_ms=8)
        component, shown = (
            inspect(bundle, "--json")["variants"]["int8"]["components"]["unet"],
            inspect(bundle),
        )
    assert {layer["name"]: layer["ran"] for layer in component["layers"] if layer["ran"]} == {
        FAST: {"precision": "int8", "time_ms": 2},
        FELL_BACK: {"precision": "fp16", "time_ms": 2},
    }
    assert "4 kernels take 8 ms, of which reformatting takes 2 ms. Attention: not fused." in shown
    assert "Stand-in GPU" in shown and "Not measured" not in shown


def test_a_plan_for_another_gpu_is_still_described(bundle, stand_in):
    with stand_in(bundle, capability=(7, 5)):
        shown = inspect(bundle, "--variant", "int8")
    assert planted.UNET_LAYER in shown and "--target sm75" in shown


@pytest.mark.parametrize("cost_ms", [0.5, 8])
def test_only_a_slower_candidate_comes_with_causes(bundle, stand_in, tmp_path, cost_ms):
    with stand_in(bundle) as gpu:
        give_kernels(gpu, bundle, cost_ms)
        report = trtcmp.compare(bundle, tmp_path, samples=1, warmup_runs=1, measure_runs=1, loop="pipeline")
    causes = " ".join(report.candidates["int8"].slow_causes)
    expected = [
        f"16 or 32 bits: {FELL_BACK}, 2 of 8 ms",
        "attention is not fused",
        "reformatting takes 2 of 8",
    ]
    assert [part in causes for part in expected] == [cost_ms > 1] * 3
    assert bool(causes) == (cost_ms > 1)


@pytest.mark.gpu(tensorrt=True)
def test_on_a_gpu(saved, tmp_path):
    bundle = trtcmp.build(saved(planted.unet), tmp_path / "bundle", num_inference_steps=3, **planted.OPTIONS)
    component = inspect(bundle, "--json")["variants"]["int8"]["components"]["unet"]
    assert component["profile"]["total_ms"] > 0
    assert "int8" in {layer["ran"]["precision"] for layer in component["layers"] if layer["ran"]}
