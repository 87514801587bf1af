"""A denoiser's forward for one rank of several: its share of the tokens, and Ulysses attention.

Each rank is given the whole inputs and its number, so one graph serves them all. An attention trades a
rank's tokens of every head for every token of its own heads, and trades back.
"""

from dataclasses import replace
from typing import Any

import torch

from trtcmp._build.split_plan import Forward, Site, Survey, Tokens, attending, by_plan
from trtcmp._build.workarounds import additive
from trtcmp._bundle.manifest import RANK
from trtcmp._graph.collectives import ALL_GATHER, ALL_TO_ALL, DOMAIN, OPERATOR, attributes
from trtcmp._pipelines.probing import Probe


class _Collective(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: torch.Tensor, operation: str, ranks: int, dtype: Any, axes: int) -> Any:
        return torch.cat([x] * ranks) if operation == ALL_GATHER else x.clone()

    @staticmethod
    def symbolic(g: Any, x: Any, operation: str, ranks: int, dtype: Any, axes: int) -> Any:
        given = attributes(operation, ranks).items()
        typed = {f"{name}_{'s' if isinstance(value, str) else 'i'}": value for name, value in given}
        kind = x.type().with_dtype(dtype).with_sizes([None] * axes)
        return g.op(f"{DOMAIN}::{OPERATOR}", x, **typed).setType(kind)


def with_rank(probe: Probe) -> Probe:
    return replace(probe, call=replace(probe.call, tensors=probe.call.tensors | {RANK: torch.tensor([0])}))


class OneRank:
    """The forward of one rank, which takes its number as RANK. Its collectives only give shapes."""

    def __init__(self, module: Any, forward: Forward, found: Survey, ranks: int) -> None:
        self._found, self._ranks = found, ranks
        self._forward = by_plan(module, forward, self._split, self._gather)
        self.sent_values = 0  # by the last call, to the other ranks

    def __call__(self, **arguments: Any) -> Any:
        self._rank, self._keys, self.sent_values = arguments.pop(RANK).long(), iter(self._found.keys), 0
        self._lengths: dict[Site, Any] = {}  # under the exporter they are traced, and so follow the inputs
        with attending(self._attention):
            return self._forward(**arguments)

    def _share(self, length: Any) -> Any:
        return (length + self._ranks - 1) // self._ranks

    def _split(self, site: Site, x: Any, axis: int) -> Any:
        """Padding repeats the last token, so it stays in the range that was calibrated."""
        length = self._lengths.setdefault(self._found.sequences[site], x.shape[axis])
        places = torch.arange(self._share(length), device=x.device) + self._rank * self._share(length)
        return x.index_select(axis, torch.minimum(places, torch.as_tensor(length - 1)))

    def _gather(self, site: Site, x: torch.Tensor, axis: int) -> torch.Tensor:
        whole = self._collective(x.transpose(0, axis), ALL_GATHER)
        return whole[: self._lengths[self._found.gathered[site]]].transpose(0, axis)

    def _collective(self, x: torch.Tensor, operation: str) -> torch.Tensor:
        block = int(x.numel()) // (self._ranks if operation == ALL_TO_ALL else 1)
        self.sent_values += block * (self._ranks - 1)
        return _Collective.apply(x, operation, self._ranks, x.dtype, x.ndim)

    def _own_heads(self, x: torch.Tensor) -> torch.Tensor:
        """Batch, heads, tokens, size. Tokens go first on the way, so that they arrive already joined."""
        blocks = x.transpose(1, 2).unflatten(2, (self._ranks, -1)).permute(2, 1, 0, 3, 4)
        return self._collective(blocks, ALL_TO_ALL).flatten(0, 1).permute(1, 2, 0, 3)

    def _own_tokens(self, x: torch.Tensor) -> torch.Tensor:
        blocks = self._collective(x.permute(2, 0, 1, 3).unflatten(0, (self._ranks, -1)), ALL_TO_ALL)
        return blocks.permute(2, 1, 0, 3, 4).flatten(2, 3).transpose(1, 2)

    def _attention(
        self, original: Any, query: Any, key: Any, value: Any, attn_mask: Any = None, **options: Any
    ) -> Any:
        if not (keys := next(self._keys)):
            return original(query, key, value, attn_mask, **options)
        if (mask := attn_mask) is not None:  # it goes the way of the keys
            by_head = additive(mask, query.dtype).expand(*query.shape[:2], 1, key.shape[2])
            mask = self._own_heads(by_head.transpose(2, 3)).transpose(2, 3)
        served = (self._found.lengths[site] for site in keys)
        if any(len({*lengths}) > 1 or lengths[0] % self._ranks for lengths in served):
            padding = additive(~self._padding(keys, query.device), query.dtype)
            mask = padding if mask is None else torch.minimum(mask, padding)
        return self._own_tokens(original(*map(self._own_heads, (query, key, value)), mask, **options))

    def _padding(self, keys: Tokens, device: torch.device) -> torch.Tensor:
        """Which of the exchanged keys are padding. They come rank by rank, each with all its sequences."""
        lengths = [self._lengths[site] for site in keys]
        places = (torch.arange(self._share(each) * self._ranks, device=device) for each in lengths)
        beyond = [(own >= each).reshape(self._ranks, -1) for own, each in zip(places, lengths, strict=True)]
        return torch.cat(beyond, 1).reshape(1, 1, 1, -1)
