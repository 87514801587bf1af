import os

import numpy as np
import pytest
from PIL import Image

from harness.reports import picture
from trtcmp._compare.gates import thresholds
from trtcmp._compare.scoring import Scoring
from trtcmp._leaves.score import score
from trtcmp._util.errors import InputError


def write(folder, names, kind="PNG", clip=False):
    """The nth name gets the nth picture. In a clip, each is nearly the last."""
    for seed, name in enumerate(names):
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        pixels = np.roll(picture(), seed, axis=1) if clip else picture(seed)
        Image.fromarray(np.uint8(255 * pixels)).save(path, kind)


@pytest.fixture
def scored(tmp_path):
    def run(**options):
        return score(tmp_path / "a", tmp_path / "b", thresholds("none"), Scoring(), **options)

    return run


def failures(result):
    return {sample.name: sample.failure for sample in result.samples if sample.failure}


@pytest.mark.parametrize(
    ("reference_names", "candidate_names", "loosely"),
    [
        (["x/1.png", "y/1.png", "1.png"], ["x/1.bmp", "y/1.PNG", "1"], False),
        (["a.png", "a.jpg"], ["a.png", "a.jpg"], False),
        (["Cat 1.png", "dog-02.png"], ["cat_001.png", "DOG2.png"], True),
        (["2027-01-01/cat.png", "2027-01-01/dog.png"], ["2027-01-02/cat.png", "dog.png"], True),
        (["fp16_8.png", "fp16_16.png", "cover.png"], ["Fp8_00008_.png", "Fp8_00016_.png", "cover.png"], True),
    ],
)
def test_files_pair_as_a_person_would_pair_them(tmp_path, scored, reference_names, candidate_names, loosely):
    write(tmp_path / "a", reference_names)
    write(tmp_path / "b", candidate_names)
    result = scored()
    assert (result.verdict, len(result.samples), result.metrics["mae"].max) == (
        "pass",
        len(reference_names),
        0,
    )
    assert any(note.startswith("Paired by similar names") for note in result.notes) == loosely


@pytest.mark.parametrize(
    ("name", "kind"),
    [("1.avif", "AVIF"), ("1.jfif", "JPEG"), ("1.tga", "TGA"), ("1.qoi", "QOI"), ("1.dat", "PNG")],
)
def test_whatever_pillow_reads_is_a_sample(tmp_path, scored, name, kind):
    write(tmp_path / "a", ["1.png"])
    write(tmp_path / "b", [name], kind)
    assert scored().metrics["psnr_db"].mean > 25


def test_what_cannot_be_paired_or_read_fails_with_its_reason(tmp_path, scored):
    write(tmp_path / "a", ["ok.png", "twin.png", "deep/er/only.png", "phone.png"])
    write(tmp_path / "b", ["ok.png", "twin.jpg", "twin.bmp"])
    (tmp_path / "b/phone.heic").write_bytes(b"\0\0\0\x18ftypheic")
    result = scored()
    assert result.verdict == "fail"
    assert failures(result) == {
        "deep/er/only": f"it is missing from {tmp_path}/b",
        "phone": f"{tmp_path}/b/phone.heic is not an image that Pillow can read. Save it as PNG.",
        "twin": "it cannot be paired: twin.png would share twin.bmp, twin.jpg",
        "twin.bmp": "it cannot be paired: twin.bmp, twin.jpg would share twin.png",
        "twin.jpg": "it cannot be paired: twin.bmp, twin.jpg would share twin.png",
    }


def test_files_that_are_no_samples_are_named_and_links_do_not_loop(tmp_path, scored):
    write(tmp_path / "a", ["1.png", ".ipynb_checkpoints/1.png", "._1.png"])
    write(tmp_path / "b", ["1.png"])
    (tmp_path / "b/prompts.txt").write_text("a cat")
    os.mkfifo(tmp_path / "b/pipe")
    (tmp_path / "b/again").symlink_to(tmp_path / "b")
    result = scored()
    (note,) = result.notes
    assert (result.verdict, len(result.samples)) == ("pass", 1)
    assert ".ipynb_checkpoints" in note and "prompts.txt" in note and "._1" not in note


def test_a_subfolder_is_a_video_only_if_it_looks_like_one(tmp_path, scored):
    for folder in "ab":
        write(tmp_path / folder / "clip", [f"frame{at}.png" for at in range(1, 5)], clip=True)
        write(tmp_path / folder / "stills", [f"{at:04}.png" for at in range(4)])
    result = scored()
    assert [sample.name for sample in result.samples] == ["clip", *(f"stills/000{at}" for at in range(4))]
    assert result.notes == ("Read as the frames of a video: clip.",)
    assert [sample.name for sample in scored(frames=True).samples] == ["clip", "stills"]


def test_frames_never_hide_what_is_beside_them(tmp_path, scored):
    for folder in "ab":
        write(tmp_path / folder, ["0.png", "1.png", "more/2.png"])
    with pytest.raises(InputError, match="also holds more"):
        scored(frames=True)
