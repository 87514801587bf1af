"""Components with precisions of their own. The support table's test builds each family's."""

import pytest
import torch

import trtcmp
from harness.building import build
from miniatures import image_transformers as images
from trtcmp._bundle.bundle import open_bundle
from trtcmp._core.device import cuda
from trtcmp._util.errors import StageError

QUICK = {"precision": "fp8", "recipe": "stock", "calibration_size": 1, "num_inference_steps": 2}


def pixart_whose_vae_overflows():
    """As SDXL's does: large values on the way, which a norm brings back."""
    pipeline = images.pixart()
    pipeline.vae.decoder.up_blocks[0].upsamplers[0].conv.weight.data *= 1e5
    return pipeline


def formats(folder):
    components = open_bundle(folder).manifest.variants["fp8"].components
    return {name: (part.dtype, part.precision) for name, part in components.items()}


@pytest.fixture
def in_16_bits(monkeypatch):
    """The source model is loaded and run in the dtypes that it gets on a GPU."""

    class Gpu:
        available = staticmethod(lambda: True)
        device = staticmethod(lambda: torch.device("cpu"))

        def __getattr__(self, name):
            return getattr(cuda, name)

    monkeypatch.setattr("trtcmp._build.source_model.cuda", Gpu())


def test_each_component_has_its_own_precision(saved, tmp_path):
    build_options = {"components": "all", "component_precision": "vae_decoder=fp32,text_encoder=int8"}
    folder = build(saved(images.pixart), tmp_path / "bundle", **QUICK | build_options)
    assert formats(folder) == {
        "transformer": ("float16", "fp8"),
        "text_encoder": ("float16", "int8"),
        "vae_decoder": ("float32", None),
    }
    report = trtcmp.compare(folder, tmp_path / "run", samples=1)
    assert report.verdict == "pass"
    ran = {"fp8/transformer.onnx", "fp8/text_encoder.onnx", "reference/vae_decoder.onnx"}
    assert ran <= report.candidates["fp8"].files.keys()


@pytest.mark.parametrize("as_on_a_gpu", [False, True])
@pytest.mark.slow
def test_a_component_that_overflows_fp16_is_kept_wider(
    as_on_a_gpu, request, saved, tmp_path, capsys, monkeypatch
):
    monkeypatch.setenv("TRTCMP_CACHE", str(tmp_path / "cache"))
    if as_on_a_gpu:
        request.getfixturevalue("in_16_bits")
    model = saved(pixart_whose_vae_overflows)
    folder = build(model, tmp_path / "bundle", components="vae_decoder", **QUICK)
    assert formats(folder) == {"transformer": ("float16", "fp8"), "vae_decoder": ("bfloat16", None)}
    assert "FP16 overflow: vae_decoder's decoder.up_blocks.0.upsamplers.0.conv" in capsys.readouterr().err
    assert trtcmp.compare(folder, tmp_path / "run", samples=1).verdict == "pass"
    with pytest.raises(StageError, match="Build vae_decoder in bf16 or fp32"):
        build(model, folder, component_precision="vae_decoder=fp16", **QUICK)


def test_a_bf16_pipeline_runs_with_a_wider_text_encoder(in_16_bits, saved, tmp_path):
    build_options = {
        "components": "text_encoder_2",
        "component_precision": "text_encoder_2=fp32",
        "guidance_scale": 3.7,
    }
    folder = build(saved(images.flux), tmp_path / "bundle", **QUICK | images.SIZE | build_options)
    assert formats(folder) == {"transformer": ("bfloat16", "fp8"), "text_encoder_2": ("float32", None)}
    report = trtcmp.compare(folder, tmp_path / "run", samples=1)
    assert report.verdict == "pass"
    assert max(control.relative_l2 for control in report.reference.controls) < 0.02
