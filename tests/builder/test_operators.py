"""Classic TensorRT's parser needs a GPU, so exports are held to its documentation instead.

tests/families/test_support_table.py does the same for every family, with the stock recipe.
"""

import onnx
import pytest

from miniatures import unets
from miniatures.image_transformers import SIZE, flux
from tests.support.operators import unchecked_operators

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (unets.ddpm, {}),
        (unets.ddpm, {"precision": "int8", "recipe": "smoothquant", "dtype": "bf16"}),
        (unets.sd21, {"precision": "fp8", "recipe": "fp8-attention", "batch_range": "1:2"}),
        (flux, SIZE | {"recipe": "dynamic"}),
        (flux, SIZE | {"recipe": "stock", "swap_lora": True}),
        (flux, SIZE | {"recipe": "dynamic", "precision": "fp8", "context_parallel": 2}),
    ],
)
def test_exports_hold_only_checked_operators(built, make, options):
    assert not unchecked_operators(built(make, **options))


def test_other_operators_types_and_axes_are_found(tmp_path):
    text = """<ir_version: 10, opset_import: ["": 20]>
    g (double[2, 2] x, int64[1] axes, int8[2, 2] w) => (float y) <float[2] rows = {1, 2}> {
        a = Neg(x)  b = Cast<to = 1>(axes)  c = Det(b)  y = ReduceSum(b, axes)  d = DequantizeLinear(w, rows)
    }"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "g.onnx")
    assert unchecked_operators(tmp_path) == {
        "Neg of DOUBLE",
        "Det of FLOAT",
        "ReduceSum along computed axes",
        "DequantizeLinear of an input, by channel",
    }
