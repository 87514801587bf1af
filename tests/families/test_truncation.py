"""A prompt is reported as truncated where its end stops reaching the denoiser."""

import pytest
import torch

from miniatures import image_transformers as images
from miniatures import unets
from miniatures.families import MINIATURES, PICTURED
from miniatures.video_transformers import Guardrail
from trtcmp._config.sampling import Sample, Sampling
from trtcmp._core.pipelines.components import find_components
from trtcmp._core.pipelines.probing import probe
from trtcmp._core.pipelines.prompts import prepare_prompts
from trtcmp._core.pipelines.truncation import truncations

TEMPLATE_END = 80  # the most tokens that a miniature's template puts after the prompt
UNTESTED = ("DDPM", "SD 2.1", "SD3", "Wan 2.2 A14B", "Wan 2.2 5B", *PICTURED)  # no prompt, or as another


@pytest.mark.parametrize("family", [name for name in MINIATURES if name not in UNTESTED])
def test_the_limit_is_the_one_that_the_pipeline_applies(family):
    make, options = MINIATURES[family]
    pipeline = make()
    if family == "Cosmos":
        pipeline.register_modules(safety_checker=Guardrail())
    sampling = Sampling(num_inference_steps=2, **options)
    cuts = truncations(pipeline, sampling, Sample(0, 0, "x" * 2000))
    encoders = [name for name, value in pipeline.components.items() if "text_encoder" in name and value]
    assert sorted(cut.encoder for cut in cuts) == sorted(encoders)
    longest = max(2000 - (cut.tokens - cut.limit) for cut in cuts)  # each letter is a token

    def reads_the_end(length):
        denoiser = find_components(pipeline)[:1]
        samples = (Sample(0, 0, "x" * (length - 1) + end) for end in "ab")
        calls = (probe(pipeline, denoiser, sampling, sample, for_shapes=False) for sample in samples)
        one, other = (probes[denoiser[0].name].call.tensors for probes in calls)
        return any(not torch.equal(one[name], other[name]) for name in one)

    assert reads_the_end(longest) and not reads_the_end(longest + TEMPLATE_END)
    counts = [len(truncations(pipeline, sampling, Sample(0, 0, "x" * (longest + more)))) for more in (0, 1)]
    assert counts[0] < counts[1] == len(cuts)


def test_each_encoder_and_the_negative_prompt_get_a_warning(capsys):
    sampling = Sampling(negative_prompt="n" * 50, pipeline_args={"max_sequence_length": 40})
    samples = [Sample(0, 0, "short"), Sample(1, 1, "x" * 100), Sample(2, 2, "y" * 60)]
    prepare_prompts(images.flux(), samples, sampling, from_user=True)
    said = capsys.readouterr().err
    assert "truncates 1 of the prompts to 77 tokens for text_encoder. The first has 102" in said
    assert "truncates 2 of the prompts to 40 tokens for text_encoder_2" in said
    assert "truncates 1 of the negative prompts to 40 tokens for text_encoder_2" in said


def test_an_encoder_needs_no_weights():
    pipeline = unets.sdxl()
    pipeline.text_encoder.to("meta")
    assert [cut.limit for cut in truncations(pipeline, Sampling(), Sample(0, 0, "x" * 100))] == [77, 77]


def test_a_pipeline_that_cannot_be_watched_is_held_to_its_tokenizers_limit():
    pipeline = images.qwen_image_edit()  # it encodes a prompt only together with an image
    pipeline.tokenizer.model_max_length = 4
    pipeline.register_modules(tokenizer=pipeline.processor)
    assert [cut.limit for cut in truncations(pipeline, Sampling(), Sample(0, 0, "a red boat"))] == [4]
