"""Lumina Image 2.0.

Its denoiser reads each prompt's length in Python, to put the image tokens right after the text. A trace
would freeze that length, so the graph is traced from an equivalent `forward`.
"""

from contextlib import AbstractContextManager, nullcontext
from functools import partial

import diffusers
import torch

from trtcmp._core.pipelines.family import Family
from trtcmp._core.pipelines.patching import replaced


def _forward(
    model: "diffusers.Lumina2Transformer2DModel",
    hidden_states: torch.Tensor,
    timestep: torch.Tensor,
    encoder_hidden_states: torch.Tensor,
    encoder_attention_mask: torch.Tensor,
    **unused: object,
) -> tuple[torch.Tensor]:
    """Compute what the model's `forward` does, but leave the padding between the text and the image.

    The padding is masked out, and every token has the position that it would have without it.
    """
    (batch, _, height, width), patch = hidden_states.shape, model.config.patch_size
    rows, columns, mask = height // patch, width // patch, encoder_attention_mask.long()
    time, text = model.time_caption_embed(hidden_states, timestep, encoder_hidden_states)
    patches = hidden_states.reshape(batch, -1, rows, patch, columns, patch).permute(0, 2, 4, 3, 5, 1)
    image = model.x_embedder(patches.reshape(batch, rows * columns, -1))
    token, word = torch.arange(rows * columns).expand(batch, -1), torch.arange(text.shape[1]) * mask

    def rotations(*positions: torch.Tensor) -> torch.Tensor:
        tables = zip(model.rope_embedder.freqs_cis, positions, strict=True)
        return torch.cat([table[position] for table, position in tables], dim=-1).to(torch.complex64)

    text_rope = rotations(word, word * 0, word * 0)
    image_rope = rotations(token * 0 + mask.sum(1, keepdim=True), token // columns, token % columns)
    for block in model.context_refiner:
        text = block(text, mask.bool(), text_rope)
    for block in model.noise_refiner:
        image = block(image, None, image_rope, time)
    joint, joint_rope = torch.cat([text, image], dim=1), torch.cat([text_rope, image_rope], dim=1)
    attended = torch.cat([mask, token + 1], dim=1).bool()
    for block in model.layers:
        joint = block(joint, attended, joint_rope, time)
    patches = model.norm_out(joint[:, text.shape[1] :], time).reshape(batch, rows, columns, patch, patch, -1)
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
