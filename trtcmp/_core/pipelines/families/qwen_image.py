"""Qwen-Image and Qwen-Image-Edit."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from trtcmp._core.pipelines.adapting import end_blocks, padded, rounded_up, unrounded_conditions
from trtcmp._core.pipelines.calls import Fields
from trtcmp._core.pipelines.family import Arguments, Family
from trtcmp._core.pipelines.patching import replaced, wrapped
from trtcmp._core.pipelines.protocol import Pipeline
from trtcmp._util.errors import InputError

_TEXT_TOKENS = 512  # the pipeline's default max_sequence_length
_ENCODER_TOKENS = 1024 + 34  # the most that it tokenizes, with its template


def _skip_list(denoiser: Any) -> list[str]:
    outside = [name for name, _ in denoiser.named_children() if name != "transformer_blocks"]
    return outside + end_blocks(denoiser, "transformer_blocks", 2)


@contextmanager
def _calling(pipeline: Pipeline, arguments: Arguments) -> Iterator[Arguments]:
    if "guidance_scale" in arguments and not pipeline.transformer.config.guidance_embeds:
        if "true_cfg_scale" in arguments:
            raise InputError("--guidance-scale sets Qwen-Image's true_cfg_scale. Give only one of the two.")
        arguments["true_cfg_scale"] = arguments.pop("guidance_scale")
    # Without a negative prompt the scale is ignored. Whoever brings embeddings brings both.
    if arguments.get("true_cfg_scale", 4) > 1 and "prompt" in arguments:
        arguments.setdefault("negative_prompt", [" "] * len(arguments["prompt"]))

    def encode(original: Any, *args: Any, **kwargs: Any) -> Any:
        text, mask = original(*args, **kwargs)
        tokens = arguments.get("max_sequence_length", _TEXT_TOKENS)
        # Editing cuts nothing, and its picture counts as text. A few lengths then serve all prompts.
        return padded(text, mask, tokens if text.shape[1] <= tokens else rounded_up(text.shape[1], 128))

    with wrapped(pipeline, "encode_prompt", encode):
        yield arguments


def _denoiser_arguments(arguments: Arguments) -> Arguments:
    """One shape for every prompt, and the image's size as a tensor, so that no graph freezes it."""
    text, mask = padded(
        arguments["encoder_hidden_states"], arguments.get("encoder_hidden_states_mask"), _TEXT_TOKENS
    )
    images = arguments["img_shapes"][0]  # the model reads only the first sample's
    grids = [torch.as_tensor(grid) for grid in (images if isinstance(images, list) else [images])]
    return arguments | {
        "encoder_hidden_states": text,
        "encoder_hidden_states_mask": mask,
        "img_shapes": [grids],
    }


def _encoding(arguments: Arguments, call: Callable[[Arguments], Any]) -> Any:
    """One shape for every prompt. The encoder is causal, so what follows a prompt does not change it."""
    if arguments.get("pixel_values") is not None:
        return call(arguments)
    length = arguments["input_ids"].shape[1]
    ids, mask = padded(arguments["input_ids"], arguments["attention_mask"], _ENCODER_TOKENS)
    result = call(
        arguments | {"input_ids": ids, "attention_mask": mask, "use_cache": False, "logits_to_keep": 1}
    )
    return Fields(hidden_states=[state[:, :length] for state in result.hidden_states])


def _angles(rope: Any, grids: list[torch.Tensor], image_tokens: int, text_tokens: int) -> list[torch.Tensor]:
    """The rotary angles of the image's tokens and the text's. No shape depends on the grids' values."""
    token, places, furthest = torch.arange(image_tokens), torch.tensor(0), torch.tensor(0)
    for index, (frames, height, width) in enumerate(grids):
        row, column = token // width % height - (height + 1) // 2, token % width - (width + 1) // 2
        places = torch.where(
            token >= 0, torch.stack([token // (height * width) + index, row, column]), places
        )
        token = token - frames * height * width
        furthest = torch.maximum(furthest, torch.maximum(height, width) // 2)
    rates = [rope.theta ** -(torch.arange(0, size, 2) / size) for size in rope.axes_dim]
    image = torch.cat([places[axis].float()[:, None] * rate for axis, rate in enumerate(rates)], dim=1)
    return [image, (torch.arange(text_tokens) + furthest).float()[:, None] * torch.cat(rates)]


@contextmanager
def _exporting(module: Any) -> Iterator[None]:
    from diffusers.models.transformers import transformer_qwenimage as source

    if type(getattr(module, "pos_embed", None)) is not source.QwenEmbedRope:
        yield
        return

    def forward(original: Any, **arguments: Any) -> Any:
        tokens = [arguments[name].shape[1] for name in ("hidden_states", "encoder_hidden_states")]
        angles = _angles(module.pos_embed, arguments["img_shapes"][0], *tokens)
        tables = [torch.complex(each.cos(), each.sin()) for each in angles]
        # With zero_cond_t the model adds a timestep of zero for the images that it edits.
        timestep = arguments["timestep"]
        timestep = torch.cat([timestep, timestep * 0]) if module.zero_cond_t else timestep
        with (
            replaced(module.pos_embed, "forward", lambda *args, **kwargs: tables),
            unrounded_conditions(module, timestep),
        ):
            return original(**arguments)

    with wrapped(module, "forward", forward):
        yield


def _after_guidance(guided: torch.Tensor, conditional: torch.Tensor) -> torch.Tensor:
    """Each token keeps the length that it had without guidance."""
    return guided * (conditional.norm(dim=-1, keepdim=True) / guided.norm(dim=-1, keepdim=True))


FAMILY = Family(
    denoisers=("QwenImageTransformer2DModel",),
    skip_list=_skip_list,
    dtype="bfloat16",
    calling=_calling,
    denoiser_arguments=_denoiser_arguments,
    after_guidance=_after_guidance,
    encoding=_encoding,
    exporting=_exporting,
)
