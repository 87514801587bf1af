"""A VAE that decodes by frames or tiles gets graphs for one piece. Stock diffusers is the judge."""

import gc

import numpy as np
import pytest
import torch

import trtcmp
from harness.building import build
from miniatures import image_transformers as images
from miniatures import video_transformers as videos
from trtcmp._bundle.bundle import open_bundle
from trtcmp._core.graph.files import load_graph
from trtcmp._core.pipelines.families import cosmos
from trtcmp._util.errors import InputError, StageError

DECODER = {"components": "vae_decoder", "precision": "none", "calibration_size": 1}
EXACT = DECODER | {"dtype": "fp32", "component_precision": "vae_decoder=fp32"}
WAN = EXACT | videos.SIZE | {"frames_range": "1:13"}


def decoder_of(folder, variant="reference"):
    return open_bundle(folder).manifest.variants[variant].components["vae_decoder"]


def worst_frame_db(pipeline, stock, **size):
    def frames(pipe):
        generator = torch.Generator().manual_seed(0)
        return pipe(prompt="a boat", num_inference_steps=3, generator=generator, output_type="np", **size)[0][
            0
        ]

    ours, theirs = frames(pipeline), frames(stock)
    assert ours.shape == theirs.shape
    return -10 * np.log10(np.square(ours - theirs).mean(axis=(-3, -2, -1)).max() + 1e-12)


def small_tiles(vae):
    vae.enable_tiling(16, 16, 12, 12)
    return vae


@pytest.mark.parametrize(
    ("make", "side", "lengths"),
    [
        (videos.wan, 16, (1, 3, 5, 7, 13)),
        pytest.param(videos.wan22_5b, 16, (1, 3, 13), marks=pytest.mark.slow),
        pytest.param(videos.hunyuan_video, 32, (1, 5, 17, 21, 25, 29), marks=pytest.mark.slow),
        pytest.param(videos.ltx, 32, (9, 17, 25), marks=pytest.mark.slow),
        pytest.param(videos.cosmos, 16, (5, 9, 17), marks=pytest.mark.slow),
    ],
)
def test_every_frame_is_stocks_at_each_length(make, side, lengths, built):
    size = {"height": side, "width": side}
    options = WAN | size | {"num_frames": lengths[2], "frames_range": f"{lengths[0]}:{lengths[-1]}"}
    with videos.stand_in_guardrail():
        pipeline, stock = trtcmp.load(built(make, **options), variant="reference"), make()
    stock.safety_checker = getattr(pipeline, "safety_checker", None)
    with cosmos._without_torchvision():
        for length in lengths:
            assert worst_frame_db(pipeline, stock, num_frames=length, **size) > 50, length


def test_the_graphs_do_not_depend_on_the_length(built):
    short, long = (built(videos.wan, **EXACT | videos.SIZE | {"num_frames": n}) for n in (5, 21))
    for name in ("vae_decoder.onnx", "vae_decoder.first.onnx"):
        assert (short / "reference" / name).read_bytes() == (long / "reference" / name).read_bytes()
    # 21 frames are 11 latents: the first, and ten steps.
    assert [graph.pieces.calls for graph in decoder_of(long).graphs] == [10, 1]


def test_both_graphs_are_judged_packed_and_verified(built, tmp_path):
    folder = built(videos.wan, **WAN)
    report = trtcmp.compare(folder, tmp_path / "run", samples=1, candidate="reference")
    assert report.verdict == "pass"
    assert "reference/vae_decoder.first.onnx" in report.reference.files
    assert "vae_decoder" in {call.component for call in report.reference.controls}
    pack = trtcmp.pack(folder, tmp_path / "pack")
    assert trtcmp.verify(pack, report=tmp_path / "run", graphs=True).verdict == "pass"
    (pack / "reference/vae_decoder.first.plan").write_text("another")
    assert trtcmp.verify(pack).verdict == "fail"
    with pytest.raises(InputError, match=r"serve 1 to 13.*--frames-range 1:17"):
        trtcmp.generate(folder, tmp_path / "out", num_frames=17, variant="reference")


def test_a_tiled_video_is_stocks(tmp_path):
    stock, size = videos.wan(), {"height": 16, "width": 32, "num_frames": 7}
    small_tiles(stock.vae)
    folder = build(stock, tmp_path / "bundle", **EXACT | size)
    assert decoder_of(folder).signature.inputs[0].max_shape == (1, 4, 1, 8, 8)
    model = videos.wan()
    assert worst_frame_db(trtcmp.load(folder, model=model, variant="reference"), stock, **size) > 50


def tiling_flux():
    pipeline = images.flux()
    vae = type(pipeline.vae).from_config(pipeline.vae.config, sample_size=16)
    vae.load_state_dict(pipeline.vae.state_dict())
    pipeline.register_modules(vae=vae.eval())
    return pipeline


def test_one_engine_for_a_tile_decodes_pictures_of_any_size_in_the_range(built, tmp_path):
    sides = {"height": 32, "width": 32, "height_range": "16:52", "width_range": "16:52"}
    folder = built(tiling_flux, vae_tiling=True, **EXACT | sides)
    (latents,) = decoder_of(folder).signature.inputs
    assert (latents.min_shape[2:], latents.max_shape[2:]) == ((1, 1), (8, 8))
    pipeline, stock = trtcmp.load(folder, variant="reference"), tiling_flux()
    assert worst_frame_db(pipeline, stock, height=32, width=32) < 40  # tiles change a random VAE's picture
    stock.vae.enable_tiling()
    for height, width in ((16, 16), (32, 32), (52, 28)):
        assert worst_frame_db(pipeline, stock, height=height, width=width) > 50
    with pytest.raises(InputError, match="was built with --vae-tiling"):
        trtcmp.generate(folder, tmp_path, vae_tiling=False, variant="reference")


def faint(make):
    """Its decoder's last layer scales the picture down, and with it whatever rounding has changed."""
    pipeline = make()
    pipeline.vae.decoder.conv_out.weight.data *= 0.02
    return pipeline


def with_outliers(make):
    """In each block, one channel that nothing reads is so large that INT8 rounds the others to zero."""
    pipeline = make()
    for block in pipeline.vae.decoder.modules():
        if hasattr(block, "norm2"):
            next(block.norm2.parameters()).data[0] *= 3000
            block.conv2.weight.data[:, 0] = 0
    return pipeline


@pytest.mark.parametrize(("make", "size"), [(images.flux, images.SIZE), (videos.wan, videos.SIZE)])
def test_a_decoder_is_quantized_only_if_that_is_harmless(make, size, tmp_path):
    options = (
        DECODER | size | {"precision": "int8", "recipe": "stock", "component_precision": "vae_decoder=int8"}
    )
    folder = build(faint(make), tmp_path / "harmless", **options)
    decoder = decoder_of(folder, "int8")
    assert decoder.quantized and decoder.checks["decoded_psnr_db"] > 45
    model = faint(make)
    assert trtcmp.compare(folder, tmp_path / "run", samples=1, model=model).verdict == "pass"
    with pytest.raises(StageError, match=r"decoder alone takes a sample to [123]?\d\.\d dB"):
        build(with_outliers(make), tmp_path / "harmful", **options)


@pytest.mark.parametrize(
    ("make", "dtype", "folded"),
    [
        (images.flux, "fp32", "ConvTranspose"),
        (images.flux, "bf16", "upsamplers.0.conv.weight.folded_11"),
        (images.qwen_image, "fp32", "conv_in.weight.last_frame"),
    ],
)
def test_a_rewritten_decoder_computes_what_pytorch_does(make, dtype, folded, built):
    options = {"component_precision": f"vae_decoder={dtype}", "height": 32, "width": 48}
    folder = built(make, **EXACT | options)
    decoder = decoder_of(folder)
    graph = load_graph(folder / decoder.onnx).graph
    operators = {node.op_type for node in graph}
    assert "Resize" not in operators
    assert any(name.endswith(folded) for name in (*operators, *graph.initializers))
    # A tap in the wrong place would give an error near 1. BF16 rounds each weight by up to 2**-9.
    assert max(decoder.checks["relative_l2"].values()) < {"fp32": 1e-4, "bf16": 0.02}[dtype]
    recorded = open_bundle(folder).manifest.recorded["vae_decoder"].layers
    upsampler = next(name for name in recorded if "upsamplers" in name)
    assert decoder.macs[upsampler] * 9 == recorded[upsampler].macs * 4


def test_a_request_leaves_no_tensor_to_the_garbage_collector(built):
    pipeline = trtcmp.load(built(videos.wan, **WAN), variant="reference")
    pipeline("a boat")
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        pipeline("a kite")
        gc.collect()
        assert not [item for item in gc.garbage if type(item) is torch.Tensor]
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
