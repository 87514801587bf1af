"""The three questions of `--gate auto`, on photographs with planted changes."""

import functools
import io
import math

import numpy as np
import pytest
from PIL import Image, ImageFilter
from scipy import stats
from skimage import data

from harness import alterations
from harness.alterations import altered
from trtcmp._compare.gates import thresholds
from trtcmp._compare.judge import judge_quality
from trtcmp._compare.scoring import Scoring, score_frames
from trtcmp._core.metrics import perceptual
from trtcmp._core.metrics.damage import damage_gate, trait_changes
from trtcmp._core.metrics.ruin import find_ruin, ruin_gate
from trtcmp._core.metrics.schema import SampleResult

EMPTY = SampleResult(index=0, seed=0, prompt=None, file=None, reference_file=None, metrics=None)


@functools.cache
def photographs(size=64, frames=1):
    """Eight different parts of photographs, each FxHxWx3. A video pans by a pixel a frame."""
    clips = []
    for name in ("astronaut", "coffee", "chelsea", "immunohistochemistry"):
        pixels = np.array(Image.fromarray(getattr(data, name)()).resize((2 * size + frames,) * 2))
        for start in (0, size):
            rows = pixels[start : start + size]
            clips.append(np.array([rows[:, start + at : start + at + size] for at in range(frames)]))
    return clips


def planted(alteration, clips):
    return [altered(alteration, clip, seed) for seed, clip in enumerate(clips)]


def scored(references, candidates):
    pairs = enumerate(zip(references, candidates, strict=True))
    return [score_frames(EMPTY.with_(index=index), *pair, Scoring()) for index, pair in pairs]


def gates_of(references, candidates, limits=None, **options):
    def reread(sample, of_reference):
        return (references if of_reference else candidates)[sample.index]

    quality = judge_quality(scored(references, candidates), limits or thresholds(), reread, **options)
    return {gate.name: gate for gate in quality.gates}


def failed(gates):
    return [name for name, gate in gates.items() if gate.status == "fail"]


@pytest.fixture
def no_model(monkeypatch, tmp_path):
    def forget():
        perceptual.load.cache_clear()
        perceptual._dinov2_model.cache_clear()

    forget()
    monkeypatch.setenv("TRTCMP_DINOV2", str(tmp_path))
    yield
    forget()


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("blur", "less fine detail"),
        ("sharpening", "more fine detail"),
        ("grain", "grain"),
        ("checkerboard", "a grid"),
        ("grid", "a grid"),
        ("JPEG blocks", "block edges"),
        ("banding", "banding"),
        ("warm cast", "a colour cast towards red"),
        ("lost contrast", "less contrast, by 1.9 dB"),  # 20 log10(0.8)
        ("washed-out colour", "less colour saturation"),
    ],
)
@pytest.mark.parametrize("diverged", [False, True])
def test_shared_damage_is_named_even_in_pictures_that_moved(name, words, diverged):
    base = planted(alterations.moved, photographs()) if diverged else photographs()
    gate = damage_gate(scored(photographs(), planted(alterations.DAMAGE[name], base)))
    assert gate.status == "fail" and (words.partition(", by")[0] if diverged else words) in gate.detail


@pytest.mark.parametrize(("name", "words"), [("flicker", "flicker"), ("frozen", "less motion")])
def test_damage_over_time_is_named(name, words):
    videos = photographs(32, 6)
    gate = damage_gate(scored(videos, planted(alterations.VIDEO_DAMAGE[name], videos)))
    assert gate.status == "fail" and words in gate.detail


@pytest.mark.parametrize("name", alterations.HARMLESS)
@pytest.mark.parametrize("shape", [(64, 1), (32, 4)])
def test_a_harmless_change_is_neither_damage_nor_ruin(name, shape):
    references = photographs(*shape)
    samples = scored(references, planted(alterations.HARMLESS[name], references))
    assert damage_gate(samples).status != "fail" and ruin_gate(samples).status == "pass"


def test_an_error_under_two_levels_is_never_damage():
    flat = [clip // 8 + 100 for clip in photographs()]
    sign = np.indices((64, 64)).sum(0)[..., None] % 2 * 2 - 1
    statuses = [
        damage_gate(scored(flat, [(clip + levels * sign).astype(np.uint8) for clip in flat])).status
        for levels in (1, 3)
    ]
    assert statuses == ["pass", "fail"]


def test_damage_must_be_significant_as_well_as_visible():
    def status(changes):
        metrics = {"mse": 100.0}
        return damage_gate([EMPTY.with_(metrics=metrics, changes={"contrast": db}) for db in changes])

    assert status([-0.3] * 500).status == "pass"  # certain, but small
    doubtful = status([-2, -2, -2, 1, -2, 1])
    assert doubtful.status == "not measured" and "too few samples (6)" in doubtful.detail
    assert "less contrast, by 1.0 dB" in doubtful.detail
    assert status([-2, -2, -2, 1, -2, 1] * 8).status == "fail"
    assert "less contrast in 12 of them, by 6.0 dB" in status([-6] * 12 + [0] * 52).detail
    assert status([-6] * 12 + [6] * 8 + [0] * 44).status == "pass"
    assert status([-2] * 3).status == status([0] * 3).status == "not measured"


@pytest.mark.parametrize("name", alterations.RUIN)
@pytest.mark.parametrize("size", [16, 96])
def test_one_ruined_sample_is_found_without_a_network(name, size):
    references = photographs(size)
    candidates = planted(alterations.noise(1), references)
    candidates[2] = altered(alterations.RUIN[name], candidates[2])
    gate = ruin_gate(scored(references, candidates))
    assert gate.status == "fail" and gate.detail.startswith("1 of 8 samples ruined: sample 2 ")


@pytest.mark.parametrize("name", alterations.VIDEO_RUIN)
@pytest.mark.parametrize("diverged", [False, True])
def test_one_broken_frame_is_found_and_named(name, diverged):
    reference = photographs(32, 6)[0]
    sound = altered(alterations.moved, reference) if diverged else reference
    candidate = altered(alterations.VIDEO_RUIN[name], sound)
    (broken,) = np.flatnonzero((candidate != sound).any((1, 2, 3)))
    fault, frame = find_ruin(reference, candidate)
    assert frame == broken and f"frame {broken}" in fault


def test_strong_flicker_ruins_even_a_single_video():
    reference = photographs(32, 6)[2]
    candidate = altered(lambda frames, random: frames + np.resize([10, -10], (6, 1, 1, 1)), reference)
    assert "flickers" in find_ruin(reference, candidate)[0]


def test_ruin_is_held_against_the_samples_own_reference():
    dark = altered(alterations.RUIN["near-black"], photographs()[0])
    static = altered(alterations.RUIN["noise"], dark)
    for reference in (dark, static):
        assert find_ruin(reference, altered(alterations.moved, reference)) is None


def test_an_inpainted_region_may_differ_while_the_rest_is_exact():
    reference, other = photographs()[0], photographs()[2]
    candidate = reference.copy()
    candidate[:, 20:50, 20:50] = other[:, 20:50, 20:50]
    assert "broken region" in find_ruin(reference, candidate)[0]
    assert find_ruin(reference, candidate, inpainted=True) is None


def test_a_small_broken_region_of_a_large_picture_is_found_and_placed():
    reference = np.array(Image.fromarray(data.astronaut()).resize((1024, 768)))[None]
    candidate = reference.copy()
    candidate[0, -64:, :64] = np.random.default_rng(0).integers(0, 256, (64, 64, 3))
    assert find_ruin(reference, candidate) == ("has a region of noise at the bottom left", 0)


@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 2, 40), (3, 5, 5), (2, 9, 7), (1, 600, 9)])
def test_any_size_can_be_inspected(shape):
    reference, candidate = np.random.default_rng(0).integers(100, 256, (2, *shape, 3), np.uint8)
    assert all(map(math.isfinite, trait_changes(reference, candidate).values()))
    assert not any(trait_changes(reference, reference).values())
    assert "nearly black" in find_ruin(reference, candidate // 32)[0]


@pytest.mark.parametrize(
    ("limits", "fails"),
    [
        *((thresholds(name), True) for name in ("auto", "recommended", "good", "strict")),
        (thresholds("none", always_ruin=True), True),
        (thresholds("none"), False),
    ],
)
def test_noise_among_64_good_samples_fails_every_gate_but_none(limits, fails, monkeypatch):
    monkeypatch.setattr(perceptual, "why_unavailable", lambda name: pytest.fail("noise needs no model"))
    references = photographs(16) * 8
    candidates = [altered(alterations.RUIN["noise"], references[0]), *references[1:]]
    gates = gates_of(references, candidates, limits)
    assert ("ruin" in failed(gates)) == bool(failed(gates)) == fails
    assert not fails or "sample 0 is noise" in gates["ruin"].detail


@pytest.mark.parametrize(("count", "percent"), [(1, 95), (8, 32), (32, 9), (128, 3), (1000, 0.3)])
def test_the_bound_is_clopper_and_pearsons_rounded_up(count, percent):
    assert percent * 0.7 < 100 * stats.beta.ppf(0.95, 1, count) <= percent + 1e-9
    detail = ruin_gate([EMPTY.with_(metrics={})] * count).detail
    assert f"no ruined sample in {count}: under {percent}% at 95%" in detail
    assert ("too few samples" in detail) == (count == 1)


def test_no_bound_is_claimed_beside_a_sample_that_failed():
    assert "%" not in ruin_gate([EMPTY.with_(metrics={})] * 31 + [EMPTY.with_(failure="NaN")]).detail


def test_without_the_model_only_what_pixels_settle_passes(no_model):
    assert not failed(gates_of(photographs(), planted(alterations.noise(1), photographs())))
    gates = gates_of(photographs(), planted(alterations.moved, photographs()))
    assert "same_picture" in failed(gates)
    assert "dinov2 cannot be loaded" in gates["same_picture"].detail
    assert "hf download facebook/dinov2-small" in gates["same_picture"].detail


@pytest.mark.trained
def test_moved_pictures_pass_and_unrelated_ones_fail():
    references = photographs()[::2]
    moved = planted(alterations.moved, references)
    assert not failed(gates_of(references, moved))
    assert "psnr_db" in failed(gates_of(references, moved, thresholds(min_psnr=30)))
    assert {"ruin", "same_picture"} <= set(failed(gates_of(references, moved[1:] + moved[:1])))
    one_other = gates_of(references, [*references[:3], references[2]], thresholds("recommended"))
    assert failed(one_other)[0] == "ruin" and "sample 3 " in one_other["ruin"].detail


def test_distance_is_read_between_the_noise_floor_and_unrelated_samples(monkeypatch):
    """The stand-in puts references at right angles, 1 apart, and each candidate 0.55 from its own."""
    references = photographs()
    candidates = [clip[:, ::-1, ::-1].copy() for clip in references]  # so that the layout discounts nothing
    axes, cosine = np.eye(9), 0.45
    vectors = {clip.tobytes(): axis for clip, axis in zip(references, axes, strict=False)}
    for clip, axis in zip(candidates, axes, strict=False):
        vectors[clip.tobytes()] = cosine * axis + math.sqrt(1 - cosine**2) * axes[8]
    monkeypatch.setattr(perceptual, "why_unavailable", lambda name: None)
    monkeypatch.setattr(perceptual, "dinov2_embedding", lambda frame: vectors[frame.tobytes()])
    plain, floored = (
        gates_of(references, candidates, noise_floor=floor)["same_picture"] for floor in (0, 0.4)
    )
    assert (plain.status, plain.value) == ("fail", pytest.approx(0.55, abs=0.02))
    assert (floored.status, floored.value) == ("pass", pytest.approx(0.15 / 0.6, abs=1e-3))
    assert "from the noise floor" in floored.detail


def test_jpeg_of_high_quality_is_no_damage_but_bleeding_colours_are():
    def as_jpeg(clip):
        Image.fromarray(clip[0]).save(stored := io.BytesIO(), "JPEG", quality=95)
        return np.array(Image.open(stored))[None]

    def bleeding(clip):
        luma, *chroma = Image.fromarray(clip[0]).convert("YCbCr").split()
        blurred = [plane.filter(ImageFilter.GaussianBlur(4)) for plane in chroma]
        return np.array(Image.merge("YCbCr", [luma, *blurred]).convert("RGB"))[None]

    clips = photographs(128) * 2
    assert damage_gate(scored(clips, map(as_jpeg, clips))).status == "pass"
    assert "less colour detail" in damage_gate(scored(clips, map(bleeding, clips))).detail


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda image: image.point(lambda level: level // 3), "has lost most of its contrast"),
        (lambda image: image.filter(ImageFilter.GaussianBlur(8)), "is badly blurred"),
    ],
)
def test_one_dim_or_smeared_sample_is_ruined(change, words):
    clip = photographs(128)[1]
    assert find_ruin(clip, np.array(change(Image.fromarray(clip[0])))[None]) == (words, 0)
