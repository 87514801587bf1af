"""Z-Image. Its denoiser takes lists, with a tensor as long as each prompt, and lays them out in Python."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch

from trtcmp._core.pipelines.adapting import padded, rounded_up
from trtcmp._core.pipelines.family import Arguments, Family
from trtcmp._core.pipelines.patching import replaced
from trtcmp._util.errors import InputError

_TEXT_TOKENS = 512  # the pipeline's default max_sequence_length
_MULTIPLE = 32  # to which the model fills up both sequences, with learnt tokens that attention does see


def _denoiser_arguments(arguments: Arguments) -> Arguments:
    """One batch, of one shape for every prompt."""
    rest: Arguments = arguments | {"return_dict": False}  # its pipelines differ, and all read item 0
    images, timestep, texts = (rest.pop(name) for name in ("x", "t", "cap_feats"))
    if isinstance(images[0], list) or "control_context" in rest:
        raise InputError("Z-Image's Omni and ControlNet pipelines cannot be built. Use its plain ones.")
    tokens = max(_TEXT_TOKENS, rounded_up(max(map(len, texts)), 4 * _MULTIPLE))
    text, mask = map(torch.cat, zip(*(padded(each[None], None, tokens) for each in texts), strict=True))
    return {"hidden_states": torch.stack(images), "timestep": timestep, "text": text, "mask": mask} | rest


def _stock_call(method: Callable[..., Any], arguments: Arguments) -> Any:
    rest = dict(arguments)
    images, timestep, text, mask = (rest.pop(name) for name in ("hidden_states", "timestep", "text", "mask"))
    texts = [each[own.bool()] for each, own in zip(text, mask, strict=True)]
    return (torch.stack(method(x=list(images), t=timestep, cap_feats=texts, **rest)[0]),)


def _forward(model: Any, hidden_states: Any, timestep: Any, text: Any, mask: Any, **_: Any) -> Any:
    """The model's own steps on the whole batch. The prompts' lengths decide values, and no shape."""
    batch, channels, frames, height, width = hidden_states.shape
    grid, count = (frames, height // 2, width // 2), frames * (height // 2) * (width // 2)
    patches = hidden_states.reshape(batch, channels, *grid[:2], 2, grid[2], 2).permute(0, 2, 3, 5, 4, 6, 1)
    token, word = torch.arange(rounded_up(count, _MULTIPLE)), torch.arange(text.shape[1])
    image = model.all_x_embedder["2-1"](patches.reshape(batch, count, -1)[:, token % count])
    image = torch.where((token < count)[:, None], image, model.x_pad_token)
    text = torch.where(mask.bool()[..., None], model.cap_embedder(text), model.cap_pad_token)
    length = rounded_up(mask.sum(1, keepdim=True), _MULTIPLE)

    def rotations(used: torch.Tensor, *places: torch.Tensor) -> Any:
        ids = torch.stack([place * used.long() for place in places], dim=-1)
        return model.rope_embedder(ids.flatten(0, 1)).reshape(batch, used.shape[1], -1)

    frame, row, column = token // (grid[1] * grid[2]), token // grid[2] % grid[1], token % grid[2]
    of_image = rotations((token < count).expand(batch, -1), frame + length + 1, row, column)
    of_text = rotations(seen := word < length, word + 1, word * 0, word * 0)
    time = model.t_embedder(timestep * model.t_scale)
    for block in model.noise_refiner:
        image = block(image, None, of_image, time)
    for block in model.context_refiner:
        text = block(text, seen, of_text)
    both, of_both = torch.cat([image, text], dim=1), torch.cat([of_image, of_text], dim=1)
    seen = torch.arange(both.shape[1]) < length + image.shape[1]
    for block in model.layers:
        both = block(both, seen, of_both, time)
    patches = model.all_final_layer["2-1"](both[:, :count], c=time).reshape(batch, *grid, 2, 2, channels)
    return (patches.permute(0, 6, 1, 2, 4, 3, 5).reshape(hidden_states.shape),)


def _exporting(module: torch.nn.Module) -> AbstractContextManager[None]:
    is_denoiser = hasattr(module, "cap_pad_token")
    return replaced(module, "forward", partial(_forward, module)) if is_denoiser else nullcontext()


FAMILY = Family(
    denoisers=("ZImageTransformer2DModel",),
    skip_list=lambda denoiser: ["all_x_embedder", "t_embedder", "cap_embedder", "all_final_layer"],
    dtype="bfloat16",
    denoiser_arguments=_denoiser_arguments,
    stock_call=_stock_call,
    exporting=_exporting,
)
