"""Making a source module compute in PyTorch what its quantized graph will compute."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from trtcmp._config.precisions import FP8
from trtcmp._core.pipelines.offload import spare_bytes
from trtcmp._core.pipelines.patching import intercepted_attention
from trtcmp._core.quantization.modules import LayerModule, layer_module
from trtcmp._core.quantization.quantizers import Packed, Scales, pack, round_trip, unpack
from trtcmp._util.hardware import spare_host_bytes

AttentionScales = Mapping[str, Mapping[str, Tensor]]  # by attention, and by query, key, value and softmax

_LOGITS_AT_A_TIME = 1 << 24


@dataclass(frozen=True)
class QuantizedLayer:
    """How one layer is quantized. It holds no weight, so its methods take the layer's module."""

    scales: Scales
    packed_file: Path | None = None  # a weight that is rounded already; None rounds to the nearest codes
    bias_change: Tensor | None = None
    checkpoint_weight: Callable[[], Tensor] | None = None  # smoothed already; replaces the module's weight

    def unrounded(self, module: LayerModule) -> Tensor:
        """Return the smoothed FP32 weight, on the host."""
        if self.checkpoint_weight:
            return self.checkpoint_weight()
        return self.scales.smooth_weight(module.weight.detach().float().cpu())

    def packed(self, module: LayerModule) -> Packed:
        if self.packed_file:
            return load_file(self.packed_file)
        return pack(self.unrounded(module), self.scales.weight, self.scales.precision)

    def weight(self, module: LayerModule) -> Tensor:
        """Compute the dequantized weight on the module's device. The host would take longer than the call."""
        scale = self.scales.weight.to(module.weight.device)
        if self.packed_file or self.checkpoint_weight:
            return unpack({key: t.to(scale.device) for key, t in self.packed(module).items()}, scale)
        smoothed = self.scales.smooth_weight(module.weight.detach().float())
        return round_trip(smoothed, scale, self.scales.precision)

    def bias(self, module: LayerModule) -> Tensor | None:
        """Return the corrected FP32 bias, on the host."""
        if module.bias is None:
            return None
        bias = module.bias.detach().float().cpu() + (0 if self.bias_change is None else self.bias_change)
        return bias + self.centre_product(module)

    def centre_product(self, module: LayerModule) -> Tensor | float:
        """Return what centring the input takes from each output channel."""
        if self.scales.centre is None:
            return 0.0
        weight = module.weight.detach()
        return (weight.float() @ self.scales.centre.to(weight.device)).cpu()


@contextmanager
def simulated(
    root: torch.nn.Module, layers: Mapping[str, QuantizedLayer], attentions: AttentionScales | None = None
) -> Iterator[None]:
    """Quantize these layers and attentions within the block.

    The quantized weights take the place of the module's own, so each is read once and needs no more room on
    the GPU. The originals wait on the host, or on the disk if the host has no room for them.
    """

    def before_layer(scales: Scales, module: LayerModule, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return (scales.round_input(inputs[0].float()).to(inputs[0].dtype), *inputs[1:])

    def after_layer(scales: Scales, module: LayerModule, inputs: object, output: Tensor) -> Tensor:
        return scales.round_output(output, module.bias)

    if layers:  # This brings an offloaded module to the GPU, where its weights are rounded sooner.
        spare_bytes(root)
    uses = Counter(id(tensor) for _, tensor in root.named_parameters(remove_duplicate=False))
    with ExitStack() as stack:
        scratch, free_bytes = Path(stack.enter_context(TemporaryDirectory())), spare_host_bytes()
        for position, (name, layer) in enumerate(layers.items()):
            module = layer_module(root, name)
            for field, value in (("weight", layer.weight(module)), ("bias", layer.bias(module))):
                if value is None:
                    continue
                parameter = getattr(module, field)
                if uses[id(parameter)] > 1:  # its other users must go on reading the original
                    stack.callback(setattr, module, field, parameter)
                    setattr(module, field, torch.nn.Parameter(value.to(parameter), requires_grad=False))
                    continue
                free_bytes -= parameter.nbytes
                file = scratch / f"{position}.{field}.safetensors" if free_bytes < 0 else None
                stack.enter_context(_overwritten(parameter, value, file))
            stack.enter_context(module.register_forward_pre_hook(partial(before_layer, layer.scales)))
            stack.enter_context(module.register_forward_hook(partial(after_layer, layer.scales)))
        if attentions:
            stack.enter_context(intercepted_attention(root, partial(_fp8_attention, attentions)))
        yield


@contextmanager
def _overwritten(parameter: Tensor, value: Tensor, file: Path | None) -> Iterator[None]:
    """Give a parameter another value within the block. The original waits in `file`, or else on the host."""
    held = {"original": parameter.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)}
    if file:
        save_file(held, file)
        held.clear()
    try:
        parameter.data.copy_(value)
        del value
        yield
    finally:
        parameter.data.copy_((held or load_file(str(file)))["original"])


def _fp8_attention(
    attentions: AttentionScales,
    name: str,
    original: Callable[..., Tensor],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    **options: Any,
) -> Tensor:
    """Compute an attention a few queries at a time. PyTorch's fused kernel cannot round the softmax."""
    if name not in attentions:
        return original(query, key, value, **options)

    def rounded(role: str, x: Tensor) -> Tensor:
        return round_trip(x.float(), attentions[name][role], FP8.name)

    sqrt_scale, mask, dtype = options["scale"] ** 0.5, options["attn_mask"], query.dtype
    if options["enable_gqa"]:
        key, value = (t.repeat_interleave(query.shape[-3] // t.shape[-3], dim=-3) for t in (key, value))
    query, key = rounded("query", query * sqrt_scale), rounded("key", key * sqrt_scale).mT
    value, queries, keys = rounded("value", value), query.shape[-2], key.shape[-1]
    if options["is_causal"]:
        mask = query.new_ones(queries, keys, dtype=torch.bool).tril()
    rows, pieces = max(1, _LOGITS_AT_A_TIME // (query.shape[:-2].numel() * keys)), []
    for start in range(0, queries, rows):
        logits = query[..., start : start + rows, :] @ key
        if mask is not None:
            mask_rows = mask.expand(*mask.shape[:-2], queries, keys)[..., start : start + rows, :]
            logits += ~mask_rows * torch.finfo(dtype).min / 2 if mask.dtype == torch.bool else mask_rows
        pieces.append(rounded("softmax", logits.softmax(-1)) @ value)
    return torch.cat(pieces, -2).to(dtype)
