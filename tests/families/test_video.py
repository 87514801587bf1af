import imageio_ffmpeg
import onnx
import pytest
from PIL import Image

import trtcmp
from harness.building import build
from miniatures import video_transformers as videos
from trtcmp._bundle.bundle import open_bundle
from trtcmp._util.errors import InputError

INT8 = {"precision": "int8", "recipe": "stock", "calibration_size": 1, **videos.SIZE}


def test_a_video_is_saved_and_scored_by_frame_and_by_view(built, tmp_path):
    folder = built(videos.wan, **INT8 | {"num_frames": 9})
    report = trtcmp.compare(folder, tmp_path, samples=1, fps=12, views=3)

    metrics = report.candidates["int8"].metrics
    for part in ("first_frame", "middle_frame", "worst_frame", "view_0", "view_2"):
        assert 25 < metrics[f"{part}.psnr_db"].mean < 100
    assert metrics["worst_frame.psnr_db"].mean < metrics["psnr_db"].mean
    assert metrics["temporal_mae"].mean > 0
    for side in ("reference", "int8"):
        assert len(list((tmp_path / side / "0000").iterdir())) == 9
        assert imageio_ffmpeg.count_frames_and_secs(tmp_path / side / "0000.mp4") == (
            9,
            pytest.approx(0.75, abs=0.1),
        )
        (key_frames,) = (tmp_path / side).glob("0000*.png")
        assert Image.open(key_frames).size == (48, 16)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"num_frames": 5}, "--num-frames is 5, but .* only 9"), ({"views": 2}, "there are 9 frames")],
)
def test_frames_that_do_not_fit_are_refused(options, message, built, tmp_path):
    with pytest.raises(InputError, match=message):
        trtcmp.compare(built(videos.wan, **INT8 | {"num_frames": 9}), tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


def test_wan_rotates_without_scatters_and_keeps_its_fp32_modules(built):
    folder = built(videos.wan, **INT8 | {"num_frames": 9})
    graph = onnx.load(folder / "reference/transformer.onnx", load_external_data=False).graph
    assert not {node.op_type for node in graph.node} & {"ScatterND", "If", "Loop"}
    types = {weight.name: onnx.TensorProto.DataType.Name(weight.data_type) for weight in graph.initializer}
    assert types["blocks.0.attn1.to_q.weight"] == "BFLOAT16"
    for name in (
        "rope.freqs_cos",
        "blocks.0.scale_shift_table",
        "condition_embedder.time_embedder.linear_1.weight",
    ):
        assert types[name] == "FLOAT"


def test_both_of_wan22s_denoisers_must_be_calibrated(saved, tmp_path):
    with pytest.raises(InputError, match=r"never calls transformer_2.*--calibration-steps"):
        build(saved(videos.wan22), tmp_path / "bundle", calibration_steps=1, **INT8)


def test_wan22_5b_takes_a_timestep_for_each_token_under_the_default_recipe(saved, tmp_path):
    folder = build(saved(videos.wan22_5b), tmp_path / "bundle", precision="int8", **videos.SIZE)
    inputs = open_bundle(folder).manifest.variants["int8"].components["transformer"].signature.inputs
    assert [(spec.dtype, spec.shape) for spec in inputs if spec.name == "timestep"] == [("float32", (1, 12))]
    assert trtcmp.compare(folder, tmp_path / "run", samples=1, gate="strict").verdict == "pass"


def test_cosmos_has_its_frame_rate_built_in(built, tmp_path):
    with pytest.raises(InputError, match="fps fixed at 30, not 12"):
        trtcmp.compare(built(videos.cosmos, **INT8), tmp_path, fps=12)
