"""Wan 2.1 and 2.2, from text or from an image. Wan 2.2's second denoiser needs nothing special."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import diffusers
import torch

from trtcmp._core.pipelines.adapting import end_blocks
from trtcmp._core.pipelines.family import Family
from trtcmp._core.pipelines.patching import wrapped


def _skip_list(denoiser: torch.nn.Module) -> list[str]:
    return ["patch_embedding", "condition_embedder", "proj_out", *end_blocks(denoiser, "blocks", 3)]


def _self_attention(
    attention: "diffusers.models.transformers.transformer_wan.WanAttention",
    original: Callable[..., torch.Tensor],
    x: torch.Tensor,
    text: torch.Tensor | None,
    mask: torch.Tensor | None,
    cos_and_sin: Sequence[torch.Tensor],
) -> torch.Tensor:
    """Run self-attention, applying the rotary embedding to the query and the key as they leave their norms.

    The processor would write them into strided slices, which export as gathers and selections.
    """
    rotations = torch.complex(*(table[..., ::2] for table in cos_and_sin))

    def rotated(norm: Callable[[torch.Tensor], torch.Tensor], projected: torch.Tensor) -> torch.Tensor:
        normed = norm(projected)
        pairs = torch.view_as_complex(
            normed.unflatten(2, (attention.heads, -1)).float().unflatten(3, (-1, 2))
        )
        return torch.view_as_real(pairs * rotations).flatten(3).to(normed.dtype).flatten(2)

    with wrapped(attention.norm_q, "forward", rotated), wrapped(attention.norm_k, "forward", rotated):
        return original(x, text, mask, None)


@contextmanager
def _exporting(module: torch.nn.Module) -> Iterator[None]:
    with ExitStack() as stack:
        for name, attention in module.named_modules():
            if name.endswith(".attn1"):
                stack.enter_context(wrapped(attention, "forward", partial(_self_attention, attention)))
        yield


FAMILY = Family(
    denoisers=("WanTransformer3DModel",),
    skip_list=_skip_list,
    dtype="bfloat16",
    shared_image=True,
    exporting=_exporting,
)
