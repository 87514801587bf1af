"""Finding the prompts that a pipeline truncates, by watching it tokenize them.

A tokenizer's own limit does not tell: a pipeline may pass a lower one, and may wrap the prompt in a template.
"""

import copy
import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from transformers.utils import ModelOutput

from trtcmp._config.sampling import Sample, Sampling
from trtcmp._core.pipelines.calls import with_defaults
from trtcmp._core.pipelines.family import Arguments, family_of
from trtcmp._core.pipelines.protocol import Pipeline
from trtcmp._util.console import warn

_OPTIONS = ("prompt", "negative_prompt")
_MOST_LAYERS = 256  # a pipeline may read the hidden states of any layer

_Tokenize = Callable[..., Mapping[str, np.ndarray]]


@dataclass(frozen=True)
class Truncation:
    """A prompt whose end one text encoder does not get."""

    option: str  # "prompt" or "negative_prompt"
    text: str
    encoder: str  # such as "text_encoder_2"
    tokens: int  # with the pipeline's template, if it has one
    limit: int

    def __str__(self) -> str:
        return f"{self.option} is truncated from {self.tokens} to {self.limit} tokens for {self.encoder}"


def truncations(pipeline: Pipeline, sampling: Sampling, sample: Sample) -> list[Truncation]:
    """Return where the sample's prompt and negative prompt are truncated. No network is run.

    Tokenizers are not thread-safe, so call this from the thread that calls the pipeline.
    """
    prompts = {"prompt": sample.prompt, "negative_prompt": sampling.negative_for(sample)}
    return call_truncations(pipeline, sampling.pipeline_args | prompts)


def call_truncations(pipeline: Pipeline, arguments: Arguments) -> list[Truncation]:
    """Do as `truncations` does, for the arguments of a call of the pipeline."""
    arguments = with_defaults(pipeline.__call__, arguments)
    truncated = []
    for option in _OPTIONS:
        texts = arguments.get(option) or []
        # Some pipelines take a separate prompt for each encoder.
        separate = {f"prompt_{number}": arguments.get(f"{option}_{number}") for number in (2, 3)}
        for text in filter(None, dict.fromkeys([texts] if isinstance(texts, str) else texts)):
            counts = _token_counts(pipeline, arguments | separate, text)
            truncated += [
                Truncation(option, text, name.replace("tokenizer", "text_encoder"), tokens, limit)
                for name, (tokens, limit) in counts.items()
                if tokens > limit
            ]
    return truncated


def warn_of_truncations(truncated: Iterable[Truncation]) -> None:
    """Print one warning for each encoder's truncated prompts, and one for its negative prompts."""
    groups: dict[tuple[str, str], dict[str, Truncation]] = {}
    for truncation in truncated:
        groups.setdefault((truncation.option, truncation.encoder), {})[truncation.text] = truncation
    for by_text in groups.values():
        first = next(iter(by_text.values()))
        warn(
            f"The pipeline truncates {len(by_text)} of the {first.option.replace('_', ' ')}s to "
            f"{first.limit} tokens for {first.encoder}. The first has {first.tokens}: {first.text[:80]!r}."
        )


def _token_counts(pipeline: Pipeline, arguments: Arguments, text: str) -> dict[str, tuple[int, int]]:
    """Return, by tokenizer, how many tokens the pipeline makes of the text and how many it keeps at most."""
    counts: dict[str, tuple[int, int]] = {}

    def watch(name: str, tokenize: _Tokenize, /, *args: object, **kwargs: object) -> object:
        if kwargs.get("truncation") and isinstance(limit := kwargs.get("max_length"), int):
            whole = tokenize(*args, **kwargs | {"truncation": False, "padding": False, "max_length": None})
            limit = family_of(pipeline).token_limit(pipeline, arguments, limit)
            counts.setdefault(name, (np.shape(whole["input_ids"])[-1], limit))
        return tokenize(*args, **kwargs)

    components = {name: value for name, value in pipeline.components.items() if value is not None}
    tokenizers = {name: value for name, value in components.items() if name.startswith("tokenizer")}
    if not tokenizers:
        return counts
    watched = copy.copy(pipeline)
    vars(watched).update(
        {name: _StandIn(value, _zeros) for name, value in components.items() if "text_encoder" in name},
        **{name: _StandIn(value, partial(watch, name)) for name, value in tokenizers.items()},
    )
    try:
        _encode(watched, arguments, text)
    except Exception:  # it has no `encode_prompt`, or needs more of an encoder than zeros
        for name in (name for name in tokenizers if name not in counts):
            tokenizer = getattr(pipeline, name)
            tokenizer = getattr(tokenizer, "tokenizer", tokenizer)  # a processor of text and images holds one
            counts[name] = len(tokenizer(text, verbose=False).input_ids), tokenizer.model_max_length
    return counts


def _encode(pipeline: Pipeline, arguments: Arguments, text: str) -> None:
    """Encode one text on the CPU, with those of the call's arguments that `encode_prompt` takes."""
    encode = inspect.getattr_static(type(pipeline), "encode_prompt")
    available = {name: value for name, value in arguments.items() if "embeds" not in name}
    available |= {"prompt": text, "negative_prompt": None, "do_classifier_free_guidance": False}
    available |= {"device": torch.device("cpu"), "num_images_per_prompt": 1, "num_videos_per_prompt": 1}
    accepted = inspect.signature(encode).parameters
    encode(pipeline, **{name: value for name, value in available.items() if name in accepted})


class _StandIn:
    """Has a component's attributes, but sends its calls to `handle(method, ...)`."""

    def __init__(self, component: object, handle: Callable[..., object]) -> None:
        self._component, self._handle = component, handle

    def __call__(self, *args: object, **kwargs: object) -> object:
        return self._handle(self._component, *args, **kwargs)

    def __getattr__(self, name: str) -> object:
        value = getattr(self._component, name)
        return partial(self._handle, value) if name == "apply_chat_template" else value


def _zeros(encoder: object, input_ids: torch.Tensor, *args: object, **kwargs: object) -> object:
    """Answer for a text encoder, so that the pipeline goes on to its next tokenizer."""
    states = torch.zeros(*input_ids.shape, 1)
    fields = {"last_hidden_state": states, "pooler_output": states[:, 0]}
    if hasattr(encoder, "text_projection"):  # then pipelines take the pooled output from position 0
        fields = {"text_embeds": states[:, 0]} | fields
    return ModelOutput(**fields, hidden_states=(states,) * _MOST_LAYERS)
