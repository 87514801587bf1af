"""Z-Image.

Its denoiser takes lists of tensors, each as long as its prompt, and arranges them in Python. A trace would
freeze those lengths, so the graph is traced from an equivalent `forward` that takes one padded batch.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import diffusers
import torch

from trtcmp._core.pipelines.adapting import padded, rounded_up
from trtcmp._core.pipelines.family import Arguments, Family
from trtcmp._core.pipelines.patching import replaced
from trtcmp._util.errors import InputError

_TEXT_TOKENS = 512  # the pipeline's default max_sequence_length
# The model pads the image and the text to a multiple of this, with learnt tokens that attention does see.
_MULTIPLE = 32


def _denoiser_arguments(arguments: Arguments) -> Arguments:
    """Stack the lists into one batch, with the text padded to one shape for every prompt."""
    rest: Arguments = arguments | {"return_dict": False}  # its pipelines differ in this, but all read item 0
    images, timestep, prompts = (rest.pop(name) for name in ("x", "t", "cap_feats"))
    if isinstance(images[0], list) or "control_context" in rest:
        raise InputError("Z-Image's Omni and ControlNet pipelines cannot be built. Use its plain ones.")
    tokens = max(_TEXT_TOKENS, rounded_up(max(map(len, prompts)), 4 * _MULTIPLE))
    text, mask = map(torch.cat, zip(*(padded(prompt[None], None, tokens) for prompt in prompts), strict=True))
    return {"hidden_states": torch.stack(images), "timestep": timestep, "text": text, "mask": mask} | rest


def _eager_call(method: Callable[..., Any], arguments: Arguments) -> tuple[torch.Tensor]:
    """Undo `_denoiser_arguments`, call the PyTorch denoiser with its lists, and stack its outputs."""
    rest = dict(arguments)
    images, timestep, text, mask = (rest.pop(name) for name in ("hidden_states", "timestep", "text", "mask"))
    prompts = [prompt[is_token.bool()] for prompt, is_token in zip(text, mask, strict=True)]
    return (torch.stack(method(x=list(images), t=timestep, cap_feats=prompts, **rest)[0]),)


def _forward(
    model: "diffusers.ZImageTransformer2DModel",
    hidden_states: torch.Tensor,
    timestep: torch.Tensor,
    text: torch.Tensor,
    mask: torch.Tensor,
    **_: object,
) -> tuple[torch.Tensor]:
    """Compute what the model's `forward` does, on a padded batch. No shape depends on a prompt's length."""
    batch, channels, frames, height, width = hidden_states.shape
    grid, count = (frames, height // 2, width // 2), frames * (height // 2) * (width // 2)
    patches = hidden_states.reshape(batch, channels, *grid[:2], 2, grid[2], 2).permute(0, 2, 3, 5, 4, 6, 1)
    token, word = torch.arange(rounded_up(count, _MULTIPLE)), torch.arange(text.shape[1])
    image = model.all_x_embedder["2-1"](patches.reshape(batch, count, -1)[:, token % count])
    image = torch.where((token < count)[:, None], image, model.x_pad_token)
    text = torch.where(mask.bool()[..., None], model.cap_embedder(text), model.cap_pad_token)
    length = rounded_up(mask.sum(1, keepdim=True), _MULTIPLE)

    def rotations(used: torch.Tensor, *positions: torch.Tensor) -> torch.Tensor:
        ids = torch.stack([position * used.long() for position in positions], dim=-1)
        return model.rope_embedder(ids.flatten(0, 1)).reshape(batch, used.shape[1], -1)

    frame, row, column = token // (grid[1] * grid[2]), token // grid[2] % grid[1], token % grid[2]
    image_rope = rotations((token < count).expand(batch, -1), frame + length + 1, row, column)
    text_rope = rotations(attended := word < length, word + 1, word * 0, word * 0)
    time = model.t_embedder(timestep * model.t_scale)
    for block in model.noise_refiner:
        image = block(image, None, image_rope, time)
    for block in model.context_refiner:
        text = block(text, attended, text_rope)
    joint, joint_rope = torch.cat([image, text], dim=1), torch.cat([image_rope, text_rope], dim=1)
    attended = torch.arange(joint.shape[1]) < length + image.shape[1]
    for block in model.layers:
        joint = block(joint, attended, joint_rope, time)
    patches = model.all_final_layer["2-1"](joint[:, :count], c=time).reshape(batch, *grid, 2, 2, channels)
    return (patches.permute(0, 6, 1, 2, 4, 3, 5).reshape(hidden_states.shape),)


def _exporting(module: torch.nn.Module) -> AbstractContextManager[None]:
    is_denoiser = hasattr(module, "cap_pad_token")
    return replaced(module, "forward", partial(_forward, module)) if is_denoiser else nullcontext()


FAMILY = Family(
    denoisers=("ZImageTransformer2DModel",),
    skip_list=lambda denoiser: ["all_x_embedder", "t_embedder", "cap_embedder", "all_final_layer"],
    dtype="bfloat16",
    denoiser_arguments=_denoiser_arguments,
    eager_call=_eager_call,
    exporting=_exporting,
)
