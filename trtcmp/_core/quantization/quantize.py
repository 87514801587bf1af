"""Making a quantized graph from the reference graph, with ModelOpt's outputs to check it against.

FP8's steps are relative, so a scale that is a power of two larger rounds alike, but for the smallest values.
INT8's are not, so its weights by channel are scaled anew at each swap, outside Q/DQ.

Precision is added to the graph, not traced from a quantized model: ModelOpt's export drops or adds
quantizers without a word, and one trace then serves every variant.
"""

import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.passes.common import RemoveUnusedNodesPass
from onnx_ir.tensor_adapters import TorchTensor, to_torch_dtype
from safetensors.torch import load_file, save_file
from torch.nn import functional

from trtcmp._bundle.calls import EXPECTED, Tensors, save_groups
from trtcmp._config.precisions import FP8, PRECISIONS
from trtcmp._core.graph.editing import dtype_of
from trtcmp._core.graph.epilogue import add_offsets
from trtcmp._core.graph.files import load_graph, save_graph
from trtcmp._core.graph.layers import ATTENTION, LAYER, bare_projections, tagged, weight_dtype
from trtcmp._core.graph.nvfp4 import quantize_linear
from trtcmp._core.graph.qdq import (
    STORED_AS,
    PackedLayer,
    quantize_attention,
    quantize_layer,
    unsqueeze_modulations_first,
)
from trtcmp._core.graph.tidy import open_group_norms_before
from trtcmp._core.loaders.modelopt_state import Checkpoint
from trtcmp._core.pipelines.calls import TIMESTEP
from trtcmp._core.quantization import speedups
from trtcmp._core.quantization.corrections import Candidates, Denoiser, Layers, correct
from trtcmp._core.quantization.modelopt_scales import attention_ranges, layer_scales_from
from trtcmp._core.quantization.quantizers import (
    Scales,
    choose_scales,
    fake_quantize,
    to_scale,
    with_tighter_input,
)
from trtcmp._core.quantization.recipes import QuantizeArgs, Recipe
from trtcmp._core.quantization.simulation import Attentions, QuantizedLayer
from trtcmp._core.quantization.speedups import choose_token_scales
from trtcmp._util.errors import StageError

_FLOATING_WEIGHTS, _FLOATING_INPUTS = 8, 4
_INTEGER_WEIGHTS = 2  # of the few with one scale for all channels

_ROLES = ("query", "key", "value")
_HAIR = 2**-10  # far more than the rounding error of FP32, and far less than a step of 8 bits


def with_headroom(
    candidates: Mapping[str, Candidates], attentions: Attentions
) -> tuple[dict[str, Candidates], Attentions]:
    layers = {
        name: Candidates(_widened(each.own), *(s and _widened(s) for s in (each.ranges, each.on_trial)))
        for name, each in candidates.items()
    }
    return layers, {
        name: {role: scale * (1 if role == "softmax" else _FLOATING_INPUTS) for role, scale in scales.items()}
        for name, scales in attentions.items()
    }


def _widened(scales: Scales) -> Scales:
    integer = PRECISIONS[scales.precision].integer
    if not scales.weight.ndim:
        scales = replace(scales, weight=scales.weight * (_INTEGER_WEIGHTS if integer else _FLOATING_WEIGHTS))
    return scales if integer or scales.per_token else replace(scales, input=scales.input * _FLOATING_INPUTS)


@torch.no_grad()
def quantize(
    denoiser: Denoiser,
    statistics_file: Path,
    order: QuantizeArgs,
    checkpoint: Checkpoint | None,
    folder: Path,
) -> dict[str, Any]:
    """Write the graph and its scales into `folder`, and return what the manifest says of them.

    With a `checkpoint`, precisions, ranges and smoothing are its own.
    """
    reference, recipe = order.reference, order.recipe
    model, statistics = load_graph(reference), load_file(statistics_file)
    graph = model.graph
    work = _Work(denoiser, statistics, order, checkpoint, model, tagged(graph, LAYER))
    judge = speedups.SpeedupTrials(denoiser, recipe.speedup_limit_db)
    candidates = work.candidates()
    if "scales" in recipe.speedups:
        candidates = speedups.with_shared_scales(graph, candidates, judge)
    candidates, token_trials = choose_token_scales(graph, candidates, recipe, statistics, judge)
    optional = not (recipe.fp8_attention or checkpoint)  # then attention in FP8 is a speed-up
    in_fp8 = work.attention_scales(only_long=optional)
    if order.swappable:
        candidates, in_fp8 = with_headroom(candidates, in_fp8)

    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        corrected = correct(denoiser, candidates, recipe.corrections, Path(scratch))
        layers, offsets = corrected.layers, corrected.offsets
        allows = judge.against(layers, offsets)
        if optional and in_fp8 and not allows("attention", layers, in_fp8):
            in_fp8 = {}
        if "outputs" in recipe.speedups:
            changed = speedups.with_rounded_outputs(graph, layers, denoiser, statistics)
            if changed and allows("outputs", layers | changed, in_fp8 if optional else {}):
                layers |= changed
        if checkpoint:
            layers = {n: replace(each, smoothed=partial(checkpoint.weight, n)) for n, each in layers.items()}
        expected = work.write(layers, in_fp8)
        if offsets:
            add_offsets(graph, next(value for value in graph.inputs if value.name == TIMESTEP), offsets)
        RemoveUnusedNodesPass()(model)
        save_graph(model, folder / reference.name)

    scales = {f"{n}.{field}": t for n, each in layers.items() for field, t in each.scales.tensors().items()}
    scales |= {f"{n}.{role}_scale": t for n, each in in_fp8.items() for role, t in each.items()}
    save_file({key: t.clone() for key, t in scales.items()}, folder / f"{reference.stem}.scales.safetensors")
    save_groups(folder / EXPECTED, expected)
    precisions = dict.fromkeys(in_fp8, FP8.name) | {n: each.scales.precision for n, each in layers.items()}
    quantized = {name: precisions[name] for name in order.selected if name in precisions}
    return {"quantized": quantized, "corrections": token_trials | corrected.trials, "speedups": judge.trials}


@dataclass(frozen=True)
class _Work:
    """One component's graph, with its module and what calibration learnt of it."""

    denoiser: Denoiser
    statistics: Tensors
    order: QuantizeArgs
    checkpoint: Checkpoint | None
    model: ir.Model
    layers: dict[str, list[ir.Node]]

    def candidates(self) -> dict[str, Candidates]:
        """Layers that the graph lacks run in PyTorch, but no output depends on them."""
        graph, order, part, found = self.model.graph, self.order, self.order.reference.stem, {}
        for name in (name for name in order.selected if f"{name}.weight" in graph.initializers):
            if name not in self.layers:
                raise StageError(
                    f"{name} is not a plain Conv or Linear in the graph. Add it to --ignored-layers."
                )
            module, dtype = self.denoiser.module(name), to_torch_dtype(weight_dtype(graph, name))
            precision = FP8.name if name in order.recipe.fp8_layers.get(part, ()) else order.precision
            found[name] = (
                Candidates(layer_scales_from(self.checkpoint, name, dtype))
                if self.checkpoint
                else layer_candidates(module, name, self.statistics, order.recipe, precision, dtype)
            )
        return found

    def attention_scales(self, only_long: bool) -> Attentions:
        attentions, found = tagged(self.model.graph, ATTENTION), {}
        names = [name for name in self.order.selected if name in attentions]
        for name in speedups.long_attentions(names, self.denoiser.shapes) if only_long else names:
            last, root = attentions[name][0], self.statistics[f"example/{name}/root"]
            dtype = to_torch_dtype(dtype_of(last.outputs[0]))
            known = attention_ranges(self.checkpoint, name, root) if self.checkpoint else self.statistics
            ranges = {role: known[f"amax/{name}/{role}"].max() for role in _ROLES}
            ranges["softmax"] = torch.tensor(1.0)
            scales = {role: to_scale(amax, FP8.name, dtype) for role, amax in ranges.items()}
            if "scales" in self.order.recipe.speedups and len(bare_projections(last)) == len(_ROLES):
                scales = speedups.with_one_step(scales, root[0].to(dtype).float())
            found[name] = {role: scale.to(dtype).float() for role, scale in scales.items()}
        return found

    def write(self, layers: Layers, in_fp8: Attentions) -> dict[str, Tensors]:
        """Put them into the graph, and return ModelOpt's answers for each."""
        products = {node for name in layers for node in self.layers[name] if node.op_type != "Conv"}
        open_group_norms_before(self.model.graph, products)
        if any(layer.scales.per_token for layer in layers.values()):
            unsqueeze_modulations_first(self.model.graph, self.denoiser.shapes)
        expected = {name: self._write_layer(name, layer) for name, layer in layers.items()}
        self.model.graph.sort()  # layers share their smoothing
        runs = tagged(self.model.graph, ATTENTION)
        return expected | {name: self._write_attention(name, runs[name], in_fp8[name]) for name in in_fp8}

    def _write_layer(self, name: str, layer: QuantizedLayer) -> Tensors:
        graph, runs, module = self.model.graph, self.layers[name], self.denoiser.module(name)
        scales, dtype = layer.scales, to_torch_dtype(weight_dtype(graph, name))
        number, shape = PRECISIONS[scales.precision], ir.Shape(module.weight.shape)
        bias = None if (exact := layer.bias(module)) is None else exact.to(dtype).float()
        if bias is not None and layer.bias_change is not None:
            graph.initializers[f"{name}.bias"].const_value = TorchTensor(bias.to(dtype))

        def codes() -> ir.TensorProtocol:
            """Packed when it is saved, so that no two layers' codes are in memory at once."""
            held = layer.packed(module)["weight"].contiguous()
            return ir.Tensor(held.float().numpy().astype(number.dtype)) if number.block else TorchTensor(held)

        sums = layer.weight(module).sum(1).cpu() if scales.centred else None
        packed = PackedLayer(
            ir.LazyTensor(codes, STORED_AS[number.name], shape),
            **scales.arrays(),
            channels_after=self.order.swappable
            or ("scales" in self.order.recipe.speedups and runs[0].op_type == "Conv"),
            row_sums=None if sums is None else sums.numpy(),
        )
        if number.block:
            blocks = TorchTensor(layer.packed(module)["blocks"].contiguous())
            quantize_linear(
                self.model, name, runs, packed, blocks, f"example/{name}/odd_rank" in self.statistics
            )
        else:
            quantize_layer(graph, name, runs, packed)

        x, own = _off_ties(self.statistics[f"example/{name}"]), module.weight.detach().float().cpu()
        weight = layer.weight(module).cpu()
        if not layer.rounded:
            # A weight on a tie may round either way, so it leans by a hair to the side that was stored.
            weight = layer.unrounded(module).lerp(weight, _HAIR)
        if not (layer.rounded and number.block):  # ModelOpt would choose other block scales
            weight = fake_quantize(weight, scales.weight, scales.precision)
        output = _apply(module, scales.round_input(x, fake_quantize), weight, bias)
        if sums is not None:  # the graph has them in its own type
            output += torch.mul(*scales.of_tokens(scales.smooth_input(x))) * (sums.to(dtype) - sums)
        unquantized = _apply(module, x, own, bias)
        return {"input/0": x, "output": scales.round_output(output, bias), "unquantized": unquantized}

    def _write_attention(self, name: str, runs: list[ir.Node], scales: Mapping[str, torch.Tensor]) -> Tensors:
        quantize_attention(self.model.graph, name, runs, {role: t.numpy() for role, t in scales.items()})

        def rounded(role: str, x: torch.Tensor) -> torch.Tensor:
            return fake_quantize(x, scales[role], FP8.name)

        query, key, value = (_off_ties(self.statistics[f"example/{name}/{role}"]) for role in _ROLES)
        weights = (rounded("query", query) @ rounded("key", key).T).softmax(-1)
        return {
            "input/0": query,
            "input/1": key.T.contiguous(),
            "input/2": value,
            "input/3": torch.zeros(1),  # the mask, where there is one
            "output": rounded("softmax", weights) @ rounded("value", value),
            "unquantized": (query @ key.T).softmax(-1) @ value,
        }


def layer_candidates(
    module: Any, name: str, statistics: Tensors, recipe: Recipe, precision: str, dtype: torch.dtype
) -> Candidates:
    amax, histogram = statistics[f"amax/{name}"], statistics[f"histogram/{name}"]
    precision = PRECISIONS[precision].for_layer(tuple(module.weight.shape)).name
    if PRECISIONS[precision].block:
        ranges = (amax.max(), module.weight.detach().abs().max().cpu())
        input_scale, weight_scale = (to_scale(each, precision, dtype) for each in ranges)
        return Candidates(Scales(precision, input_scale, weight_scale, None))
    scales = choose_scales(module.weight.detach().float().cpu(), amax, histogram, recipe, precision, dtype)
    if "ranges" not in recipe.corrections:
        return Candidates(scales)
    on_trial = with_tighter_input(scales, statistics[f"fitting_by_call/{name}"], histogram, dtype)
    if not PRECISIONS[precision].integer:  # its range comes from the histogram, which holds no held-out call
        return Candidates(scales, on_trial, on_trial)
    tighter = with_tighter_input(scales, statistics[f"by_call/{name}"], histogram, dtype)
    return Candidates(scales, tighter, on_trial)


def _off_ties(example: torch.Tensor) -> torch.Tensor:
    """Move each value by a hair, so that the graph and ModelOpt must round it the same way.

    A 16-bit value over a 16-bit scale often lies exactly halfway between two codes. The graph divides and
    ModelOpt multiplies by a reciprocal, so the two can break such a tie differently, and both are right.
    """
    return example * (1 + _HAIR * torch.rand(example.shape, generator=torch.Generator().manual_seed(0)))


def _apply(module: Any, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """The layer's Conv or product alone, without any padding that its module does first."""
    if weight.ndim == 2:
        return functional.linear(x, weight, bias)
    convolve = getattr(functional, f"conv{weight.ndim - 2}d")
    padding = module.padding if module.padding_mode == "zeros" else 0
    return convolve(x, weight, bias, module.stride, padding, module.dilation, module.groups)
