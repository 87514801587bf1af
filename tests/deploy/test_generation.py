import json

import numpy as np
import pytest

import trtcmp
from miniatures import unets, video_transformers
from tests.support.deploying import files_in, gpu_for
from tests.support.stock import PROMPT, build_reference, command, same, saved_image, stock_image
from trtcmp._leaves.deployment import generation as command_module
from trtcmp._runtime.onnx_engine import OnnxEngine


def test_the_images_are_those_that_compare_judges(shared, tmp_path, capsys):
    prompts = ["--prompt", PROMPT, "--prompt", "a dog", "--seed", 7]
    assert command("generate", shared, "--variant", "INT8", "--out", tmp_path / "out", *prompts) == 0
    out, err = capsys.readouterr()
    assert f"{tmp_path}/out/0001.png" in out and "not an engine's latency" in out and "No GPU" in err
    trtcmp.compare(shared, tmp_path / "run", prompt=[PROMPT, "a dog"], seed=7, candidate="int8", gate="none")
    for index in range(2):
        assert np.array_equal(
            saved_image(tmp_path, index, "out"), saved_image(tmp_path / "run", index, "int8")
        )
    record = json.loads((tmp_path / "out/generation.json").read_text())
    assert [(sample["prompt"], sample["seed"]) for sample in record["samples"]] == [(PROMPT, 7), ("a dog", 8)]
    assert (record["device"], list(record["files"])) == ("CPU", ["int8/unet.onnx", "int8/unet.onnx.data"])
    for stages in record["stages_ms"]:
        assert stages["total"] == pytest.approx(stages["text_encoding"] + stages["loop"] + stages["decoding"])


def test_a_short_last_batch_changes_no_sample(saved, tmp_path):
    bundle = build_reference(saved(unets.ddpm), tmp_path / "b", batch_size=2, scheduler="ddim")
    generation = trtcmp.generate(bundle, tmp_path / "three", samples=3)
    assert [sample.file for sample in generation.samples] == ["0000.png", "0001.png", "0002.png"]
    assert len(generation.stages_ms) == 2
    trtcmp.generate(bundle, tmp_path / "two", seed=1)
    assert same(saved_image(tmp_path, 2, "three"), saved_image(tmp_path, 1, "two"))
    stock = unets.ddpm()
    stock.scheduler = trtcmp.load(bundle).scheduler
    assert same(saved_image(tmp_path, 0, "three"), stock_image(stock, prompt=None))
    assert len(trtcmp.load(bundle)().images) == 2


def test_video(saved, shared, tmp_path):
    bundle = build_reference(saved(video_transformers.wan), tmp_path / "b", height=16, width=16, num_frames=5)
    (sample,) = trtcmp.generate(bundle, tmp_path / "out", prompt=PROMPT).samples
    assert len(files_in(tmp_path / "out" / sample.file)) == 5 and (tmp_path / "out/0000.mp4").stat().st_size
    (tmp_path / "out/0000/notes.txt").write_text("mine")
    trtcmp.generate(shared, tmp_path / "out", force=True)
    assert files_in(tmp_path / "out") == ["0000.png", "0000/notes.txt", "generation.json"]


def test_on_a_gpu_the_times_are_the_gpus(shared, tmp_path):
    with gpu_for(shared):
        generation = trtcmp.generate(shared, tmp_path, prompt=PROMPT, samples=2)
    assert (generation.device, generation.loop, list(generation.files)) == (
        "Stand-in GPU",
        "pipeline",
        ["fp8/unet.plan"],
    )
    assert generation.stages_ms[1]["step"] == pytest.approx(
        1.0, abs=0.5
    )  # what a call costs on the stand-in's clock


def test_nothing_is_overwritten_unasked(shared, tmp_path, capsys):
    (tmp_path / "0000.png").write_text("mine")
    assert command("generate", shared, "--out", tmp_path) == 2
    assert "0000.png exists" in capsys.readouterr().err and (tmp_path / "0000.png").read_text() == "mine"
    assert command("generate", shared, "--out", tmp_path, "--force") == 0
    assert saved_image(tmp_path, side="").shape == (8, 8, 3)


def test_force_removes_what_the_earlier_run_wrote_and_nothing_else(shared, tmp_path):
    trtcmp.generate(shared, tmp_path, samples=3)
    mine = ["0002.mp4", "0007.png", "notes.txt"]
    for name in mine:
        (tmp_path / name).write_text("mine")
    trtcmp.generate(shared, tmp_path, samples=1, force=True)
    assert files_in(tmp_path) == sorted(["0000.png", "generation.json", *mine])
    (tmp_path / "generation.json").write_text("damaged")
    assert trtcmp.generate(shared, tmp_path, samples=1, force=True).samples[0].file == "0000.png"


def test_force_never_deletes_the_input_image(shared, tmp_path):
    trtcmp.generate(shared, tmp_path)
    before = (tmp_path / "0000.png").read_bytes()
    with pytest.raises(
        trtcmp.InputError, match=r"--image is .*0000\.png, which this command would overwrite"
    ):
        trtcmp.generate(shared, tmp_path, image=tmp_path / "0000.png", force=True)
    assert (tmp_path / "0000.png").read_bytes() == before


def test_an_interrupted_run_can_be_repeated_but_not_overwritten_by_another(shared, tmp_path, monkeypatch):
    def save_output(frames, stem, fps, original=command_module.save_output):
        if stem.name == "0001":
            (tmp_path / ".partial-0badf00d-0001.png").touch()
            raise KeyboardInterrupt
        return original(frames, stem, fps)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(command_module, "save_output", save_output)
        trtcmp.generate(shared, tmp_path, prompt=PROMPT, samples=2)
    with pytest.raises(trtcmp.InputError, match=r"0000\.png exists"):
        trtcmp.generate(shared, tmp_path, prompt="a dog")
    (tmp_path / "0000.txt").write_text("my caption")
    trtcmp.generate(shared, tmp_path, prompt=PROMPT, samples=2)
    assert files_in(tmp_path) == ["0000.png", "0000.txt", "0001.png", "generation.json"]


def test_nan_fails_and_leaves_no_image(shared, tmp_path, monkeypatch, capsys):
    def run(self, inputs, original=OnnxEngine.run):
        return {name: tensor * np.nan for name, tensor in original(self, inputs).items()}

    monkeypatch.setattr(OnnxEngine, "run", run)
    assert command("generate", shared, "--out", tmp_path, "--loop", "pipeline") == 3
    assert "NaN in unet's output at step 1" in capsys.readouterr().err
    assert files_in(tmp_path) == ["generation.json"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--variant", "fp9"], "Did you mean 'fp8'"),
        (["--height", 64], "serve only 8"),
        (["--guidance-scale", 1], "changes the batch"),
        (["--samples", 0], "--samples is 0"),
    ],
)
def test_bad_options_write_nothing(shared, tmp_path, capsys, options, message):
    assert command("generate", shared, "--out", tmp_path / "out", *options) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "out").exists()
