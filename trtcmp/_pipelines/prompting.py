"""Fitting prompts to a pipeline."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from trtcmp._core.console import warn
from trtcmp._core.errors import InputError
from trtcmp._inputs.sampling import Sample
from trtcmp._pipelines.running import parameters


def fitted_samples(pipeline: Any, samples: Sequence[Sample], *, given: bool) -> list[Sample]:
    """The samples without their prompts, for a model that takes none. `given` is false for built-in ones."""
    if "prompt" in parameters(pipeline):
        if given:
            _warn_of_truncation(pipeline, samples)
        return list(samples)
    if given:
        raise InputError(
            f"Prompts would have no effect: {type(pipeline).__name__} takes none. Leave them out."
        )
    return [replace(sample, prompt=None, negative_prompt=None) for sample in samples]


def _warn_of_truncation(pipeline: Any, samples: Sequence[Sample]) -> None:
    tokenizer = getattr(pipeline, "tokenizer", None)
    tokenizer = getattr(tokenizer, "tokenizer", tokenizer)  # it may be a processor of text and pictures
    if tokenizer is None:
        return
    limit = tokenizer.model_max_length
    texts = dict.fromkeys(
        text for sample in samples for text in (sample.prompt, sample.negative_prompt) if text
    )
    cut = [text for text in texts if len(tokenizer(text, verbose=False).input_ids) > limit]
    if cut:
        warn(
            f"The tokenizer truncates {len(cut)} of the prompts to {limit} tokens. "
            f"The first is {cut[0][:80]!r}."
        )
