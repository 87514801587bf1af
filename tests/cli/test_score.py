import json
import re
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import trtcmp
from harness.reports import noisy, picture
from trtcmp._cli.main import main
from trtcmp._core.inputs.media import save_output

CLIP = np.stack([picture(seed) for seed in range(4)])


@pytest.fixture
def score(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "80")

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["trtcmp", "score", *arguments])
        with pytest.raises(SystemExit) as stopped:
            main()
        out, err = capsys.readouterr()
        status = stopped.value.code
        return status, err if status > 1 else json.loads(out) if "--json" in arguments else out

    return run


def test_two_images(score, tmp_path):
    levels = np.rint(picture() * 255)
    save_output(levels / 255, tmp_path / "a", None)
    save_output((levels + 5) / 255, tmp_path / "b", None)
    status, result = score("a.png", "b.png", "--json")
    assert (status, result["verdict"], result["metrics"]["mae"]["mean"]) == (0, "pass", 5)
    assert result["samples"][0]["metrics"]["psnr_db"] == pytest.approx(34.1514, abs=1e-4)
    assert json.loads(trtcmp.score("a.png", "b.png").model_dump_json()) == result
    assert trtcmp.score("a.png", "b.png", max_mae=4).verdict == "fail"
    status, text = score("a.png", "b.png", "--gate", "STRICT")
    assert status == 1 and "34.151" in text and "mean MAE is 5, but must be at most 3" in text
    status, text = score("a.png", "b.png", "--gate", "strict", "--max-mae", "5")
    assert status == 0 and "Gate custom (--max-mae 5)" in text and "strict" not in text
    assert (result["gate"], result["reason"]) == ("auto", "Every measured gate passed. Not measured: damage.")
    overrides = {
        "min-psnr": "40",
        "min-worst-psnr": "40",
        "min-cosine": "1",
        "max-relative-l2": "0",
        "min-ssim": "1",
    }
    for option, limit in overrides.items():
        assert score("a.png", "b.png", f"--{option}", limit)[0] == 1


def test_close_pictures_are_judged_without_torch(tmp_path):
    save_output(picture(), tmp_path / "a", None)
    save_output(noisy(picture(), 3), tmp_path / "b", None)
    command = [
        sys.executable,
        "-X",
        "importtime",
        "-m",
        "trtcmp",
        "score",
        tmp_path / "a.png",
        tmp_path / "b.png",
    ]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    packages = set(re.findall(r"\| +(\w+)[\w.]*$", done.stderr, re.MULTILINE))
    assert "numpy" in packages and "torch" not in packages


def test_two_blank_images_do_not_match(score, tmp_path):
    save_output(np.zeros((8, 8, 3)), tmp_path / "a", None)
    status, text = score("a.png", "a.png", "--gate", "none")
    assert status == 1 and "both outputs are blank" in text


def test_folders_are_paired_by_name_and_a_gap_fails(score, tmp_path):
    for seed, name in enumerate(["2", "10", "caf\u00e9 [red]"]):
        save_output(picture(seed), tmp_path / "a" / name, None)
        save_output(noisy(picture(seed), seed), tmp_path / "b" / name.replace("\u00e9", "e\u0301"), None)
    Image.open("b/2.png").save("b/2.bmp")
    (tmp_path / "b/2.png").unlink()
    status, text = score("a", "b")
    assert status == 0 and "3 of 3 samples" in text and "caf\u00e9 [red]" in text
    assert max(map(len, text.splitlines())) <= 80

    (tmp_path / "b/2.bmp").unlink()
    (tmp_path / "b/10.png").write_text("damaged")
    save_output(picture(), tmp_path / "b" / "extra", None)
    status, result = score("a", "b", "--json")
    assert status == 1
    assert [(sample["name"], (sample["failure"] or "")[:24]) for sample in result["samples"]] == [
        ("2", "it is missing from b"),
        ("10", "b/10.png is not an image"),
        ("caf\u00e9 [red]", ""),
        ("extra", "it is missing from a"),
    ]


def test_videos_as_files_frames_and_folders_of_them(score, tmp_path):
    save_output(CLIP, tmp_path / "a" / "clip", 8)
    save_output(noisy(CLIP, 2), tmp_path / "b" / "clip", 8)

    def only_sample(*arguments):
        status, result = score(*arguments, "--json", "--gate", "none")
        (sample,) = result["samples"]
        assert status == 0 and sample["metrics"]["temporal_mae"] > 0
        return sample["metrics"]

    lossless = only_sample("a", "b")
    assert only_sample("a/clip", "b/clip") == lossless
    assert 20 < only_sample("a/clip", "b/clip.mp4")["psnr_db"] < lossless["psnr_db"]
    (tmp_path / "a/clip").rename("x")
    (tmp_path / "b/clip").rename("y")
    assert len(score("x", "y", "--json")[1]["samples"]) == 4
    assert only_sample("x", "y", "--frames") == lossless
    assert "view_1.psnr_db" in score("x", "y", "--views", "2")[1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("a/0.png gone.png", "gone.png does not exist"),
        ("a/0.png b/1.png", "a/0.png is 32x32, but b/1.png is 16x16"),
        ("a b", "No name is in both folders"),
        ("a empty", "empty holds no images"),
        ("a/0.png a/0.png --views 2", "these are images"),
        ("a/0.png a/0.png --frames", "--frames is for folders"),
        ("a a --gate god", "Did you mean 'good'"),
        ("a a --perceptual lpips", "pip install 'lpips>="),
    ],
)
def test_mistakes_exit_with_2(score, tmp_path, monkeypatch, arguments, message):
    monkeypatch.setitem(sys.modules, "lpips", None)
    save_output(picture(), tmp_path / "a" / "0", None)
    save_output(picture(side=16), tmp_path / "b" / "1", None)
    (tmp_path / "empty").mkdir()
    status, text = score(*arguments.split())
    assert status == 2 and message in text
