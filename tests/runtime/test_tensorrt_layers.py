"""The layers here are made up, in the forms that TensorRT's inspector is published to print."""

import json

import pytest

from trtcmp._core.compiler.tensorrt_layers import read_profile


def layer(name, kind="kgen", inputs=("Half",), nodes=(), tactic="", version=10):
    key = "Format/Datatype" if version == 10 else "Datatype"
    return {
        "Name": name,
        "LayerType": kind,
        "Inputs": [{"Name": "x", key: dtype} for dtype in inputs],
        "Outputs": [{"Name": "y", key: "Int8"}],
        "TacticName": tactic,
        "Metadata": "\x1f".join(f"[ONNX Layer: {node}]" for node in nodes),
    }


def read(*layers, **times_ms):
    return read_profile(json.dumps({"Layers": layers}).replace("\\u001f", "\x1f"), times_ms)


@pytest.mark.parametrize("version", [10, 11])
@pytest.mark.parametrize(
    ("inputs", "tactic", "expected"),
    [
        (["Half"], "", "fp16"),
        (["BFloat16"], "", "bf16"),
        (["Float", "FP8"], "", "fp8"),
        (["FP4E2M1", "FP8"], "", "nvfp4"),
        (["Row major linear FP32"], "", "fp32"),
        (["Thirty-two wide channel vectorized row major Int8 format"], "", "int8"),
        (["UInt8", "Int64", "N/A due to dynamic shapes"], "", "unknown"),
        ([], "", "unknown"),
        (["Half"], "sm89_xmma_gemm_e4m3e4m3_e4m3f32_f32_tn_n_tilesize128x128x64", "fp8"),
        (["Int8"], "sm80_xmma_fprop_implicit_gemm_f16f16_f16f32_f32_nhwckrsc_nhwc", "fp16"),
        ([], "sm80_xmma_fprop_implicit_gemm_interleaved_i8i8_i8i32_f32_nchw", "int8"),
        (["Int8"], "sm80_xmma_gemm_i8f32_i8i32_f32_tn_n", "int8"),
        (["Half"], "sm80_xmma_gemm_bf16bf16_bf16f32_f32_tn_n", "bf16"),
        (["FP8"], "sm89_xmma_gemm_e4m3f16_e4m3f32_f32_tn_n", "fp8"),
        (["Int8"], "sm80_xmma_gemm_i8f32_f32f32_f32_tn_n", "int8"),
    ],
)
def test_precision_comes_from_the_kernel_or_the_operands(version, inputs, tactic, expected):
    assert read(layer("a", inputs=inputs, tactic=tactic, version=version)).layers[0].precision == expected


FUSED = layer("_gemm_mha_v2_myl0_3", nodes=["/a/MatMul", "/a/Softmax", "/a/MatMul_1"])
ALONE = layer("__myl_MaxSubExpSumDivMul_myl0_5", nodes=["/b/Softmax"])
PLAIN = layer("/softmax_head/Conv", "CaskConvolution", nodes=["/softmax_head/Conv"])
QUANTIZER = layer("q", nodes=["/a/softmax_quantizer/QuantizeLinear"])


@pytest.mark.parametrize(
    ("layers", "attention", "unfused"),
    [
        ([FUSED, PLAIN, QUANTIZER], "fused", ()),
        ([FUSED | {"Name": "renamed"}], "fused", ()),
        ([FUSED, layer("__myl_Mul_myl0_2", nodes=["/a/Softmax"])], "fused", ()),
        ([FUSED, ALONE], "partly fused", ("/b/Softmax",)),
        ([ALONE, ALONE], "not fused", ("/b/Softmax",)),
        ([PLAIN], "none", ()),
        ([PLAIN, FUSED | {"Name": "{ForeignNode[/a/MatMul.../a/Add]}"}], "unknown", ()),
        (["only", "names"], "unknown", ()),
    ],
)
def test_attention(layers, attention, unfused):
    parsed = read(*layers)
    assert (parsed.attention, parsed.unfused_softmaxes) == (attention, unfused)


def test_times_join_by_name_and_none_is_lost_or_counted_twice():
    layers = [layer("copy", "Reformat"), layer("copy", "Reformat"), layer("__myl_TranReshMove_myl1_2")]
    layers += [layer("__myl_TranMulAdd_myl1_3", nodes=["/blocks[0]/Mul", "/x/Add"]), layer("idle", "NoOp")]
    times_ms = {"copy": 1, "__myl_TranReshMove_myl1_2": 2, "__myl_TranMulAdd_myl1_3": 4, "unlisted": 8}
    parsed = read(*layers, **times_ms)
    assert (parsed.total_ms, parsed.reformat_ms) == (15, 3)
    assert [one.time_ms for one in parsed.layers] == [1, None, 2, 4, None, 8]
    assert parsed.layers[3].onnx_nodes == ("/blocks[0]/Mul", "/x/Add")
    assert (parsed.layers[-1].type, parsed.layers[-1].precision) == ("unknown", "unknown")
