import onnx
import pytest

import trtcmp
from miniatures import unets
from tests.support.stock import QUICK_FLAGS, build_reference, command, reference_image, same, stock_image
from trtcmp import InputError
from trtcmp._util.console import format_bytes


@pytest.mark.parametrize(
    ("size_bytes", "text"), [(0, "0 MiB"), (1000, "1 MiB"), (48 << 20, "48 MiB"), (1 << 30, "1.0 GiB")]
)
def test_small_sizes_are_given_in_mib(size_bytes, text):
    assert format_bytes(size_bytes) == text


@pytest.mark.slow
def test_tiling_is_stored_and_can_be_turned_off(saved, tmp_path):
    size, bundle = {"height": 32, "width": 32}, tmp_path / "b"
    flags = ("--height", 32, "--width", 32, "--vae-tiling", *QUICK_FLAGS)
    assert command("build", saved(unets.sd15), "--out", bundle, *flags) == 0
    stock = unets.sd15()
    whole = stock_image(stock, **size)
    stock.vae.enable_tiling()
    tiled = reference_image(bundle, tmp_path / "run")
    assert same(tiled, stock_image(stock, **size)) and not same(tiled, whole)
    assert same(reference_image(bundle, tmp_path / "run", vae_tiling=False), whole)


@pytest.mark.slow
def test_slicing_decodes_one_sample_at_a_time_and_leaves_the_pipeline_as_it_was(tmp_path):
    pipeline, batches = unets.sd15(), set()
    pipeline.vae.decoder.register_forward_pre_hook(lambda module, inputs: batches.add(len(inputs[0])))
    bundle = build_reference(pipeline, tmp_path / "b", batch_size=2, vae_slicing=True)
    reference_image(bundle, tmp_path / "run", model=pipeline)
    assert batches == {1} and not pipeline.vae.use_slicing
    reference_image(bundle, tmp_path / "run", model=pipeline, vae_slicing=False)
    assert batches == {1, 2}


@pytest.mark.parametrize(
    ("make", "options", "reason"),
    [
        (unets.ddpm, {"vae_tiling": True}, "has no VAE"),
        (unets.sd15, {"vae_tiling": True}, "16x16 pixels fit in one tile"),
        (unets.sd15, {"vae_slicing": True}, "--batch-size is 1"),
        (unets.sd15, {"offload": True}, "no GPU|loaded already"),
    ],
)
def test_build_refuses_an_option_with_no_effect(tmp_path, make, options, reason):
    with pytest.raises(InputError, match=f"would have no effect: .*({reason})"):
        build_reference(make(), tmp_path / "b", **options)


@pytest.mark.parametrize("option", ["offload", "vae_tiling", "vae_slicing"])
def test_compare_refuses_an_option_with_no_effect(built, tmp_path, option):
    bundle = built(unets.sd15, precision="int8", recipe="stock")
    with pytest.raises(InputError, match=f"--{option.replace('_', '-')} would have no effect"):
        reference_image(bundle, tmp_path / "run", runtime="onnxruntime", **{option: True})


@pytest.mark.gpu(tensorrt=True)
def test_offload_changes_no_picture(saved, tmp_path):
    bundle = build_reference(saved(unets.sd15), tmp_path / "b", offload=True, real_plans=True)
    offloaded = reference_image(bundle, tmp_path / "run", offload=True)
    assert same(offloaded, reference_image(bundle, tmp_path / "run"))


def test_weights_lie_in_one_data_file_so_that_no_graph_meets_the_2_gb_limit(built, tmp_path):
    bundle = built(unets.sd15, precision="int8", recipe="stock")
    for variant in ("reference", "int8"):
        graph = onnx.load(bundle / variant / "unet.onnx", load_external_data=False).graph
        entries = [entry for tensor in graph.initializer for entry in tensor.external_data]
        assert {entry.value for entry in entries if entry.key == "location"} == {"unet.onnx.data"}
        assert max(len(tensor.raw_data) for tensor in graph.initializer) <= 1024
    report = trtcmp.compare(bundle, tmp_path, samples=1, runtime="onnxruntime")
    assert "int8/unet.onnx.data" in report.candidates["int8"].files
