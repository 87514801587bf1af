"""A source module that computes as its quantized graph will, for the span of a block."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from trtcmp._config.precisions import FP8
from trtcmp._core.pipelines.offload import spare_bytes
from trtcmp._core.pipelines.patching import intercepted_attention
from trtcmp._core.quantization.quantizers import Packed, Scales, pack, round_trip, unpack

Attentions = Mapping[str, Mapping[str, torch.Tensor]]  # the FP8 scales of each, by role

_LOGITS_AT_A_TIME = 1 << 24
_HELD_ON_HOST_BYTES = 1 << 30  # of weights that stay unpacked. The others are unpacked again at each call.


@dataclass(frozen=True)
class QuantizedLayer:
    scales: Scales
    rounded: Path | None = None  # a packed weight; None for the nearest to the module's own
    bias_change: torch.Tensor | None = None
    smoothed: Callable[[], torch.Tensor] | None = None  # a checkpoint's weight, in place of the module's

    def packed(self, module: Any) -> Packed:
        if self.rounded:
            return load_file(self.rounded)
        return pack(self.unrounded(module), self.scales.weight, self.scales.precision)

    def unrounded(self, module: Any) -> torch.Tensor:
        if self.smoothed:
            return self.smoothed()
        return self.scales.smoothed(module.weight.detach().float().cpu())

    def weight(self, module: Any) -> torch.Tensor:
        """Worked out where the module is. On the host, that would take far longer than the call."""
        scale = self.scales.weight.to(module.weight.device)
        if self.rounded or self.smoothed:
            return unpack({key: each.to(scale.device) for key, each in self.packed(module).items()}, scale)
        return round_trip(self.scales.smoothed(module.weight.detach().float()), scale, self.scales.precision)

    def bias(self, module: Any) -> torch.Tensor | None:
        if module.bias is None:
            return None
        return module.bias.detach().float().cpu() + (0 if self.bias_change is None else self.bias_change)


@contextmanager
def simulated(
    root: torch.nn.Module, layers: Mapping[str, QuantizedLayer], attentions: Attentions | None = None
) -> Iterator[None]:
    held: dict[str, dict[str, Any]] = {}
    own: dict[str, dict[str, Any]] = {}
    room: int | None = None

    def enter(name: str, module: Any, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        nonlocal room
        layer, (x, *rest) = layers[name], inputs
        own[name] = dict(module._parameters)
        room = (spare_bytes(root) or _HELD_ON_HOST_BYTES) if room is None else room
        if (parameters := held.get(name)) is None:
            parameters = {"weight": torch.empty_like(module.weight).copy_(layer.weight(module))}
            parameters |= {} if (bias := layer.bias(module)) is None else {"bias": bias.to(module.bias)}
            if module.weight.nbytes <= room:
                held[name], room = parameters, room - module.weight.nbytes
        module._parameters.update(parameters)
        return (layer.scales.round_input(x.float()).to(x.dtype), *rest)

    def leave(name: str, module: Any, _: Any, output: torch.Tensor | None) -> torch.Tensor | None:
        bias = module.bias
        module._parameters.update(own.pop(name, {}))
        return None if output is None else layers[name].scales.round_output(output, bias)

    with ExitStack() as stack:
        for name in layers:
            module = root.get_submodule(name)
            stack.enter_context(module.register_forward_pre_hook(partial(enter, name)))
            stack.enter_context(module.register_forward_hook(partial(leave, name), always_call=True))
        if attentions:
            stack.enter_context(intercepted_attention(root, partial(_attention, attentions)))
        yield


def _attention(
    attentions: Attentions, name: str, original: Any, query: Any, key: Any, value: Any, **options: Any
) -> torch.Tensor:
    """Some queries at a time, since PyTorch's fused kernel has no way in to round the softmax."""
    if name not in attentions:
        return original(query, key, value, **options)

    def rounded(role: str, x: torch.Tensor) -> torch.Tensor:
        return round_trip(x.float(), attentions[name][role], FP8.name)

    root, mask, dtype = options["scale"] ** 0.5, options["attn_mask"], query.dtype
    if options["enable_gqa"]:
        key, value = (t.repeat_interleave(query.shape[-3] // t.shape[-3], dim=-3) for t in (key, value))
    query, key, value = rounded("query", query * root), rounded("key", key * root).mT, rounded("value", value)
    queries, keys = query.shape[-2], key.shape[-1]
    if options["is_causal"]:
        mask = query.new_ones(queries, keys, dtype=torch.bool).tril()
    rows, pieces = max(1, _LOGITS_AT_A_TIME // (query.shape[:-2].numel() * keys)), []
    for start in range(0, queries, rows):
        logits = query[..., start : start + rows, :] @ key
        if mask is not None:
            own = mask.expand(*mask.shape[:-2], queries, keys)[..., start : start + rows, :]
            logits += ~own * torch.finfo(dtype).min / 2 if own.dtype == torch.bool else own
        pieces.append(rounded("softmax", logits.softmax(-1)) @ value)
    return torch.cat(pieces, -2).to(dtype)
