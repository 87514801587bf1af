"""Safety checkers stay on, and what they withhold is reported."""

import diffusers
import numpy as np
import pytest
import transformers
from diffusers.pipelines.stable_diffusion.safety_checker import StableDiffusionSafetyChecker
from PIL import Image

import trtcmp
from harness.building import build
from miniatures import unets
from miniatures import video_transformers as videos
from trtcmp._compare.start import compare_variants
from trtcmp._config.commands import TuneConfig
from trtcmp._leaves.tuning import trials
from trtcmp._leaves.tuning.request import TuneRequest
from trtcmp._util.errors import InputError

INT8 = {"precision": "int8", "recipe": "stock", "calibration_size": 1}


def sd15_that_flags_everything():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    vision = sizes | {"image_size": 8, "patch_size": 4}
    checker = StableDiffusionSafetyChecker(transformers.CLIPConfig(vision_config=vision, projection_dim=8))
    checker.concept_embeds_weights.data.fill_(-2)  # thresholds below any cosine
    extractor = transformers.CLIPImageProcessor(size=8, crop_size=8)
    shallow = {
        "block_out_channels": [32],
        "down_block_types": ["DownBlock2D"],
        "up_block_types": ["UpBlock2D"],
    }
    parts = unets.sd15(**shallow).components | {
        "safety_checker": checker,
        "feature_extractor": extractor,
    }
    return diffusers.StableDiffusionPipeline(**parts)


def test_a_saved_checker_runs_and_its_black_images_are_not_compared(built, tmp_path):
    report = trtcmp.compare(built(sd15_that_flags_everything, **INT8), tmp_path, samples=1)
    (sample,) = report.candidates["int8"].samples
    assert (sample.blanked, sample.metrics, sample.failure) == (True, None, None)
    assert report.verdict == "fail"  # nothing was left to judge


@pytest.fixture
def blanking(monkeypatch):
    """blanking(count) has the checker blank that many of 16 samples, after the reference's 16."""

    def patch(count):
        verdicts = iter([False] * 16 + [True] * count + [False] * (16 - count))

        def check(self, clip_input, images):
            flagged = next(verdicts)
            return images * (not flagged), [flagged]

        monkeypatch.setattr(StableDiffusionSafetyChecker, "forward", check)

    monkeypatch.setenv("TRTCMP_REFERENCE_CACHE_GIB", "0")
    return patch


@pytest.mark.parametrize(("count", "verdict"), [(1, "pass"), (15, "fail")])
def test_a_candidate_fails_if_it_is_blanked_far_more_than_its_reference(
    built, blanking, tmp_path, count, verdict
):
    bundle = built(sd15_that_flags_everything, **INT8)
    blanking(count)
    report = trtcmp.compare(bundle, tmp_path, samples=16, gate="none")
    assert report.verdict == verdict
    assert ("15 more than the reference" in report.reason) == (verdict == "fail")


@pytest.mark.parametrize("count", [1, 15])
def test_tune_scores_no_black_image(built, blanking, tmp_path, count):
    request = TuneRequest(
        TuneConfig.read(bundle=built(sd15_that_flags_everything, **INT8), variant="int8", min_psnr=20)
    )
    blanking(count)
    samples = request.samples("confirmation", 16)
    config = request.comparison("int8", samples, tmp_path / "run", tmp_path / "prompts.jsonl")
    candidate = compare_variants(config, request.reference, trial=True).candidates["int8"]
    judged = trials._summed_up(candidate, tmp_path / "run", None)
    assert list(judged.psnr_db_by_seed) == [sample.seed for sample in samples[count:]]
    assert judged.lowest_psnr_db > 20 and ("outputs" in judged.failed_gates) == (count == 15)


def test_cosmos_does_not_run_without_its_guardrail(saved, tmp_path):
    def missing():
        raise ImportError("`cosmos_guardrail` is not installed.")

    with videos.stand_in_guardrail(missing), pytest.raises(InputError, match="cosmos_guardrail"):
        build(saved(videos.cosmos), tmp_path / "bundle", **INT8 | videos.SIZE)


def test_a_video_that_the_guardrail_withholds_is_set_aside(built, tmp_path):
    folder = built(videos.cosmos, **INT8 | videos.SIZE)

    class Withholding(videos.Guardrail):
        def check_text_safety(self, prompt):
            self.unsafe = prompt == "withheld"
            return True

        def check_video_safety(self, frames):
            return None if self.unsafe else frames

    with videos.stand_in_guardrail(Withholding):
        report = trtcmp.compare(folder, tmp_path, prompt=["withheld", "shown"])
    withheld, shown = report.candidates["int8"].samples
    assert (withheld.blanked, withheld.metrics, shown.blanked) == (True, None, False)
    assert report.candidates["int8"].metrics["psnr_db"].mean == shown.metrics["psnr_db"]
    assert not np.any([np.asarray(Image.open(path)) for path in (tmp_path / withheld.file).iterdir()])


def test_a_prompt_that_the_guardrail_refuses_is_named(built, tmp_path):
    folder = built(videos.cosmos, **INT8 | videos.SIZE)

    class Refusing(videos.Guardrail):
        def check_text_safety(self, prompt):
            return prompt != "refused"

    with videos.stand_in_guardrail(Refusing), pytest.raises(InputError, match="refuses the prompt 'refused'"):
        trtcmp.compare(folder, tmp_path, prompt=["shown", "refused"])
