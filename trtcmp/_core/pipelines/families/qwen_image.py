"""Qwen-Image and Qwen-Image-Edit."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import diffusers
import torch

from trtcmp._core.pipelines.adapting import end_blocks, padded, rounded_up, unrounded_conditions
from trtcmp._core.pipelines.calls import Fields
from trtcmp._core.pipelines.family import Arguments, Family
from trtcmp._core.pipelines.patching import replaced, wrapped
from trtcmp._core.pipelines.protocol import Pipeline
from trtcmp._util.errors import InputError

_TEXT_TOKENS = 512  # the pipeline's default max_sequence_length
_ENCODER_TOKENS = 1024 + 34  # the most that the pipeline tokenizes, with its prompt template


def _skip_list(denoiser: torch.nn.Module) -> list[str]:
    """Keep everything outside the transformer blocks in 16 bits, and two blocks at either end."""
    outside = [name for name, _ in denoiser.named_children() if name != "transformer_blocks"]
    return outside + end_blocks(denoiser, "transformer_blocks", 2)


@contextmanager
def _calling(pipeline: Pipeline, arguments: Arguments) -> Iterator[Arguments]:
    """Map the guidance scale to true CFG, and pad every encoded prompt to one of a few lengths."""
    if "guidance_scale" in arguments and not pipeline.transformer.config.guidance_embeds:
        if "true_cfg_scale" in arguments:
            raise InputError(
                "--guidance-scale sets Qwen-Image's true_cfg_scale. Give only one of the two.",
                option="guidance_scale",
                reason="This model's guidance is already set, as true_cfg_scale.",
            )
        arguments["true_cfg_scale"] = arguments.pop("guidance_scale")
    # The pipeline ignores the scale without a negative prompt. With embeddings, the caller passes both.
    if arguments.get("true_cfg_scale", 4) > 1 and "prompt" in arguments:
        arguments.setdefault("negative_prompt", [" "] * len(arguments["prompt"]))

    def encode(
        original: Callable[..., tuple[torch.Tensor, torch.Tensor | None]], *args: object, **kwargs: object
    ) -> tuple[torch.Tensor, torch.Tensor]:
        text, mask = original(*args, **kwargs)
        tokens = arguments.get("max_sequence_length", _TEXT_TOKENS)
        # The edit pipeline never truncates, and its image adds to the text, so that may exceed `tokens`.
        return padded(text, mask, tokens if text.shape[1] <= tokens else rounded_up(text.shape[1], 128))

    with wrapped(pipeline, "encode_prompt", encode):
        yield arguments


def _token_limit(pipeline: Pipeline, arguments: Arguments, limit: int) -> int:
    """Lower the tokenizer's limit: the pipeline drops its template's start, and cuts the encoded text."""
    return min(limit, pipeline.prompt_template_encode_start_idx + arguments["max_sequence_length"])


def _denoiser_arguments(arguments: Arguments) -> Arguments:
    """Pad the text to one shape, and pass the image's size as a tensor so that no graph freezes it."""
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


def _encoding(arguments: Arguments, call: Callable[[Arguments], Any]) -> object:
    """Run the text encoder on one shape for every prompt. It is causal, so the padding has no effect."""
    if arguments.get("pixel_values") is not None:
        return call(arguments)
    length = arguments["input_ids"].shape[1]
    ids, mask = padded(arguments["input_ids"], arguments["attention_mask"], _ENCODER_TOKENS)
    result = call(
        arguments | {"input_ids": ids, "attention_mask": mask, "use_cache": False, "logits_to_keep": 1}
    )
    return Fields(hidden_states=[state[:, :length] for state in result.hidden_states])


def _angles(
    rope: "diffusers.models.transformers.transformer_qwenimage.QwenEmbedRope",
    grids: list[torch.Tensor],
    image_tokens: int,
    text_tokens: int,
) -> list[torch.Tensor]:
    """Compute the rotary angles of the image tokens and of the text tokens.

    Each grid holds an image's frames, height and width in tokens. No shape depends on those values.
    """
    token, positions, furthest = torch.arange(image_tokens), torch.tensor(0), torch.tensor(0)
    for index, (frames, height, width) in enumerate(grids):
        row, column = token // width % height - (height + 1) // 2, token % width - (width + 1) // 2
        positions = torch.where(
            token >= 0, torch.stack([token // (height * width) + index, row, column]), positions
        )
        token = token - frames * height * width
        furthest = torch.maximum(furthest, torch.maximum(height, width) // 2)
    rates = [rope.theta ** -(torch.arange(0, size, 2) / size) for size in rope.axes_dim]
    image = torch.cat([positions[axis].float()[:, None] * rate for axis, rate in enumerate(rates)], dim=1)
    return [image, (torch.arange(text_tokens) + furthest).float()[:, None] * torch.cat(rates)]


@contextmanager
def _exporting(module: "diffusers.ModelMixin") -> Iterator[None]:
    """Replace the denoiser's rotary embedding, which reads the image's size in Python, with `_angles`."""
    from diffusers.models.transformers import transformer_qwenimage as source

    if type(getattr(module, "pos_embed", None)) is not source.QwenEmbedRope:
        yield
        return

    def forward(original: Callable[..., object], **arguments: Any) -> object:
        tokens = [arguments[name].shape[1] for name in ("hidden_states", "encoder_hidden_states")]
        angles = _angles(module.pos_embed, arguments["img_shapes"][0], *tokens)
        tables = [torch.complex(angle.cos(), angle.sin()) for angle in angles]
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
    """Rescale each token of the guided prediction to the norm that it has in the conditional one."""
    return guided * (conditional.norm(dim=-1, keepdim=True) / guided.norm(dim=-1, keepdim=True))


FAMILY = Family(
    denoisers=("QwenImageTransformer2DModel",),
    skip_list=_skip_list,
    dtype="bfloat16",
    calling=_calling,
    token_limit=_token_limit,
    denoiser_arguments=_denoiser_arguments,
    after_guidance=_after_guidance,
    encoding=_encoding,
    exporting=_exporting,
)
