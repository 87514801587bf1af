"""Each format against ModelOpt, and the rounding against ml_dtypes."""

import ml_dtypes
import numpy as np
import pytest
import torch
from modelopt.torch.quantization.config import QuantizerAttributeConfig
from modelopt.torch.quantization.nn import TensorQuantizer
from modelopt.torch.quantization.qtensor import MXFP8QTensor, NVFP4QTensor
from safetensors.torch import save_file

from trtcmp._leaves.weights import layers
from trtcmp._leaves.weights.formats import FORMATS, round_e2m1, round_e4m3
from trtcmp._leaves.weights.measure import measure_weights


def modelopt_round_trip(name, weight):
    """Its fake quantizer needs CUDA for NVFP4 and MXFP8, so those are packed and unpacked."""
    if name == "mxfp8":
        packed, scale = MXFP8QTensor.quantize(weight)
        return packed.dequantize(scale=scale)
    if name == "nvfp4":
        padded = torch.nn.functional.pad(weight, (0, -weight.shape[1] % 16))
        packed, scale, outer = NVFP4QTensor.quantize(padded, 16)
        unpacked = packed.dequantize(scale=scale, double_scale=outer, block_sizes={-1: 16})
        return unpacked[:, : weight.shape[1]]
    config = {
        "int8": {"num_bits": 8, "axis": 0},
        "fp8": {"num_bits": (4, 3)},
        "int4": {"num_bits": 4, "block_sizes": {-1: 128}},
    }[name]
    return TensorQuantizer(QuantizerAttributeConfig(**config))(weight)


def assert_agrees(entry, errors, weights):
    errors, weights = errors.double().numpy(), weights.double().numpy()
    assert entry["rmse"] == pytest.approx(np.sqrt(np.mean(errors**2)), rel=1e-4)
    assert entry["max_abs"] == pytest.approx(errors.max(), rel=1e-4)
    assert entry["relative_l2"] == pytest.approx(np.linalg.norm(errors) / np.linalg.norm(weights), rel=1e-4)
    assert [entry["median"], entry["p95"]] == pytest.approx(np.quantile(errors, [0.5, 0.95]), rel=0.004)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(("tile_values", "threads"), [(layers.TILE_VALUES, 1), (256, 3)])
def test_every_figure_agrees_with_modelopt(tmp_path, monkeypatch, dtype, tile_values, threads):
    monkeypatch.setattr(layers, "TILE_VALUES", tile_values)
    generator = torch.Generator().manual_seed(0)
    shapes = {
        "even": (32, 256),
        "ragged": (45, 75),
        "long": (3, 1000),
        "conv": (8, 20, 3, 3),
        "thin": (99, 5),
    }
    weights = {name: torch.randn(shape, generator=generator) * 0.02 for name, shape in shapes.items()}
    weights["even"][3] = 0
    weights["ragged"] *= torch.logspace(-5, 1, 45)[:, None]
    weights["long"][1, 900] = -30
    weights = {name: weight.to(dtype) for name, weight in weights.items()}
    save_file({f"{name}.weight": weight for name, weight in weights.items()}, tmp_path / "m.safetensors")

    result = measure_weights(str(tmp_path / "m.safetensors"), threads=threads)

    matrices = {name: weight.flatten(1).float() for name, weight in weights.items()}
    for precision in FORMATS:
        entry = result["formats"][precision]
        errors = {name: (modelopt_round_trip(precision, w.clone()) - w).abs() for name, w in matrices.items()}
        assert {row["name"] for row in entry["layers"]} == set(shapes)
        for row in entry["layers"]:
            assert_agrees(row, errors[row["name"]], matrices[row["name"]])
        assert_agrees(entry, *(torch.cat([t.flatten() for t in d.values()]) for d in (errors, matrices)))


@pytest.mark.parametrize(
    ("rounding", "dtype"), [(round_e4m3, ml_dtypes.float8_e4m3fn), (round_e2m1, ml_dtypes.float4_e2m1fn)]
)
def test_rounding_at_and_beside_every_tie(rounding, dtype):
    values = (np.arange(0x7F80, dtype=np.uint32) << 16).view(np.float32)
    values = values[values <= float(ml_dtypes.finfo(dtype).max)]
    values = np.concatenate([values, np.nextafter(values, 0), np.nextafter(values, np.inf)])
    np.testing.assert_array_equal(rounding(values.copy()), values.astype(dtype).astype(np.float32))
