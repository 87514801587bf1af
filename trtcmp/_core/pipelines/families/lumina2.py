"""Lumina Image 2.0. Its denoiser reads each prompt's length in Python, to put the image right after it."""

from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch

from trtcmp._core.pipelines.family import Family
from trtcmp._core.pipelines.patching import replaced


def _forward(model: Any, hidden_states: Any, timestep: Any, **given: Any) -> Any:
    """The padding stays between the two, and is masked out. Positions are what they would be without it."""
    (batch, _, height, width), side = hidden_states.shape, model.config.patch_size
    rows, columns, mask = height // side, width // side, given["encoder_attention_mask"].long()
    time, text = model.time_caption_embed(hidden_states, timestep, given["encoder_hidden_states"])
    patches = hidden_states.reshape(batch, -1, rows, side, columns, side).permute(0, 2, 4, 3, 5, 1)
    image = model.x_embedder(patches.reshape(batch, rows * columns, -1))
    token, word = torch.arange(rows * columns).expand(batch, -1), torch.arange(text.shape[1]) * mask

    def rotations(*places: torch.Tensor) -> Any:
        tables = zip(model.rope_embedder.freqs_cis, places, strict=True)
        return torch.cat([table[place] for table, place in tables], dim=-1).to(torch.complex64)

    of_text = rotations(word, word * 0, word * 0)
    of_image = rotations(token * 0 + mask.sum(1, keepdim=True), token // columns, token % columns)
    for block in model.context_refiner:
        text = block(text, mask.bool(), of_text)
    for block in model.noise_refiner:
        image = block(image, None, of_image, time)
    both, of_both = torch.cat([text, image], dim=1), torch.cat([of_text, of_image], dim=1)
    seen = torch.cat([mask, token + 1], dim=1).bool()
    for block in model.layers:
        both = block(both, seen, of_both, time)
    patches = model.norm_out(both[:, text.shape[1] :], time).reshape(batch, rows, columns, side, side, -1)
    return (patches.permute(0, 5, 1, 3, 2, 4).reshape(batch, -1, height, width),)


def _exporting(module: torch.nn.Module) -> AbstractContextManager[None]:
    is_denoiser = hasattr(module, "time_caption_embed")
    return replaced(module, "forward", partial(_forward, module)) if is_denoiser else nullcontext()


FAMILY = Family(
    denoisers=("Lumina2Transformer2DModel",),
    skip_list=lambda denoiser: ["time_caption_embed"],
    dtype="bfloat16",
    exporting=_exporting,
)
