"""Making a quantized graph from the reference graph, along with ModelOpt's outputs to check it against.

Q/DQ nodes are added to the reference graph, and not traced from a quantized model. ModelOpt's export
silently drops or adds quantizers, and this way one trace serves every variant.
"""

import tempfile
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.passes.common import RemoveUnusedNodesPass
from onnx_ir.tensor_adapters import TorchTensor, to_torch_dtype
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.nn import functional

from trtcmp._bundle.calls import EXPECTED, Tensors, save_groups
from trtcmp._bundle.manifest import Trial
from trtcmp._config.precisions import FP8, PRECISIONS
from trtcmp._core.graph.editing import dtype_of
from trtcmp._core.graph.epilogue import add_offsets
from trtcmp._core.graph.files import load_graph, save_graph
from trtcmp._core.graph.layers import ATTENTION, LAYER, direct_projections, tagged, weight_dtype
from trtcmp._core.graph.nvfp4 import quantize_linear
from trtcmp._core.graph.qdq import (
    STORED_AS,
    PackedLayer,
    quantize_attention,
    quantize_layer,
    unsqueeze_modulations_first,
)
from trtcmp._core.graph.tidy import expand_group_norms_before
from trtcmp._core.loaders.modelopt_state import Checkpoint
from trtcmp._core.pipelines.calls import TIMESTEP
from trtcmp._core.quantization import modelopt_scales, speedups
from trtcmp._core.quantization.centring import try_centring
from trtcmp._core.quantization.corrections import Candidates, Denoiser, Layers, correct
from trtcmp._core.quantization.modules import LayerModule
from trtcmp._core.quantization.quantizers import (
    Scales,
    choose_scales,
    fake_quantize,
    to_scale,
    with_tighter_input,
)
from trtcmp._core.quantization.recipes import QuantizeArgs, Recipe
from trtcmp._core.quantization.simulation import AttentionScales, QuantizedLayer
from trtcmp._core.quantization.workload import planned_calls
from trtcmp._util.console import counted, progress
from trtcmp._util.errors import StageError

# The factors by which scales grow with --swap-lora, so that an adapter's weights and activations fit.
_FP8_WEIGHT_HEADROOM, _FP8_INPUT_HEADROOM = 8, 4
_INT8_WEIGHT_HEADROOM = 2  # for the few weights that have one scale for all channels

_ROLES = ("query", "key", "value")
_NUDGE = 2**-10  # far more than the rounding error of FP32, and far less than a step of 8 bits


@torch.no_grad()
def quantize(
    denoiser: Denoiser,
    statistics_file: Path,
    args: QuantizeArgs,
    checkpoint: Checkpoint | None,
    folder: Path,
) -> dict[str, Any]:
    """Write a quantized graph, its scales and its expected outputs into `folder`.

    Return the component's fields for the manifest. With a ModelOpt `checkpoint`, the precisions, activation
    ranges and smoothing are taken from that.
    """
    modules = dict(denoiser.root.named_modules(remove_duplicate=False))
    layers = [name for name in args.selected if isinstance(modules.get(name), LayerModule)]
    linear = speedups.worth_a_trial(denoiser, (n for n in layers if modules[n].weight.ndim == 2), layers)
    calls = planned_calls(args.recipe, args.precision, denoiser.kept, linear=linear)
    with progress(f"Testing the corrections of {args.reference.stem}", calls, only_if_slow=True) as advance:

        def run(inputs: Tensors) -> Tensors:
            advance(1)
            return denoiser.run(inputs)

        return _quantize(replace(denoiser, run=run), statistics_file, args, checkpoint, folder)


def _quantize(
    denoiser: Denoiser, statistics_file: Path, args: QuantizeArgs, checkpoint: Checkpoint | None, folder: Path
) -> dict[str, Any]:
    reference, recipe = args.reference, args.recipe
    model, statistics = load_graph(reference), load_file(statistics_file)
    graph, quantizer = model.graph, _GraphQuantizer(model, denoiser, statistics, args, checkpoint)
    judge = speedups.SpeedupTrials(denoiser, recipe.speedup_limit_db)
    candidates = quantizer.layer_candidates()
    if "scales" in recipe.speedups:
        candidates = speedups.with_shared_scales(graph, candidates, judge)
    candidates, token_trials = speedups.choose_token_scales(graph, candidates, recipe, statistics, judge)
    centring_trials: dict[str, Trial] = {}
    if "centring" in recipe.corrections:
        candidates, centring_trials = try_centring(graph, candidates, denoiser, statistics)
    attention_is_speedup = not (recipe.fp8_attention or checkpoint)
    attentions = quantizer.attention_scales(only_long=attention_is_speedup)
    if args.swappable:
        candidates = {name: layer.map(_with_headroom) for name, layer in candidates.items()}
        attentions = {
            name: {**scales, **{role: scales[role] * _FP8_INPUT_HEADROOM for role in _ROLES}}
            for name, scales in attentions.items()
        }

    with tempfile.TemporaryDirectory(dir=folder) as scratch:  # holds rounded weights until the graph is saved
        corrected = correct(denoiser, candidates, recipe.corrections, Path(scratch))
        layers, offsets = corrected.layers, corrected.offsets
        allows = judge.against(layers, offsets)
        if attention_is_speedup and attentions and not allows("attention", layers, attentions):
            attentions = {}
        if "outputs" in recipe.speedups:
            changed = speedups.with_rounded_outputs(graph, layers, denoiser, statistics)
            if changed and allows("outputs", layers | changed, attentions if attention_is_speedup else {}):
                layers |= changed
        if checkpoint:
            layers = {
                name: replace(layer, checkpoint_weight=partial(checkpoint.weight, name))
                for name, layer in layers.items()
            }
        expected = quantizer.write(layers, attentions)
        if offsets:
            add_offsets(graph, next(value for value in graph.inputs if value.name == TIMESTEP), offsets)
        RemoveUnusedNodesPass()(model)
        save_graph(model, folder / reference.name)

    _save_scales(folder / f"{reference.stem}.scales.safetensors", layers, attentions)
    save_groups(folder / EXPECTED, expected)
    precisions = dict.fromkeys(attentions, FP8.name) | {n: q.scales.precision for n, q in layers.items()}
    quantized = {name: precisions[name] for name in args.selected if name in precisions}
    trials = token_trials | centring_trials | corrected.trials
    return {"quantized": quantized, "corrections": trials, "speedups": judge.trials}


def layer_candidates(
    module: LayerModule, name: str, statistics: Tensors, recipe: Recipe, precision: str, dtype: torch.dtype
) -> Candidates:
    """Choose a layer's scales by the recipe, and tighter ones if the "ranges" correction will be tried."""
    amax, histogram = statistics[f"amax/{name}"], statistics[f"histogram/{name}"]
    precision = PRECISIONS[precision].for_layer(tuple(module.weight.shape)).name
    if PRECISIONS[precision].block:
        weight_scale = to_scale(module.weight.detach().abs().max().cpu(), precision, dtype)
        return Candidates(Scales(precision, to_scale(amax.max(), precision, dtype), weight_scale, None))
    scales = choose_scales(module.weight.detach().float().cpu(), amax, histogram, recipe, precision, dtype)
    if "ranges" not in recipe.corrections:
        return Candidates(scales)
    return Candidates(
        scales, with_tighter_input(scales, statistics[f"fitting_by_call/{name}"], histogram, dtype)
    )


def _with_headroom(scales: Scales) -> Scales:
    """Widen a layer's scales, to leave room for LoRA adapters that are swapped in later.

    FP8's steps are relative, so a scale that is larger by a power of two rounds alike, except for the
    smallest values. INT8's are not, so its per-channel weight scales are chosen again at each swap instead,
    and applied outside Q/DQ.
    """
    integer = PRECISIONS[scales.precision].integer
    if not scales.weight.ndim:
        headroom = _INT8_WEIGHT_HEADROOM if integer else _FP8_WEIGHT_HEADROOM
        scales = replace(scales, weight=scales.weight * headroom)
    if integer or scales.per_token:
        return scales
    return replace(scales, input=scales.input * _FP8_INPUT_HEADROOM)


def _save_scales(path: Path, layers: Layers, attentions: AttentionScales) -> None:
    tensors = {
        f"{n}.{field}": t for n, layer in layers.items() for field, t in layer.scales.tensors().items()
    }
    tensors |= {f"{n}.{role}_scale": t for n, scales in attentions.items() for role, t in scales.items()}
    save_file({key: t.clone() for key, t in tensors.items()}, path)  # safetensors refuses shared tensors


class _GraphQuantizer:
    """Chooses the first scales for one component's graph, and writes the final ones into it."""

    def __init__(
        self,
        model: ir.Model,
        denoiser: Denoiser,
        statistics: Tensors,
        args: QuantizeArgs,
        checkpoint: Checkpoint | None,
    ) -> None:
        self.model, self.graph, self.denoiser = model, model.graph, denoiser
        self.statistics, self.args, self.checkpoint = statistics, args, checkpoint
        self.layer_runs, self.attention_runs = tagged(model.graph, LAYER), tagged(model.graph, ATTENTION)

    def layer_candidates(self) -> dict[str, Candidates]:
        """Choose scales for the selected layers. The graph lacks any that run but affect no output."""
        recipe, component, candidates = self.args.recipe, self.args.reference.stem, {}
        for name in (name for name in self.args.selected if f"{name}.weight" in self.graph.initializers):
            if name not in self.layer_runs:
                raise StageError(
                    f"{name} is not a plain Conv or Linear in the graph. Add it to --ignored-layers."
                )
            module, dtype = self.denoiser.module(name), to_torch_dtype(weight_dtype(self.graph, name))
            precision = FP8.name if name in recipe.fp8_layers.get(component, ()) else self.args.precision
            candidates[name] = (
                Candidates(modelopt_scales.layer_scales(self.checkpoint, name, dtype))
                if self.checkpoint
                else layer_candidates(module, name, self.statistics, recipe, precision, dtype)
            )
        return candidates

    def attention_scales(self, only_long: bool) -> AttentionScales:
        """Choose FP8 scales for the selected attentions."""
        names = [name for name in self.args.selected if name in self.attention_runs]
        if only_long:
            names = speedups.long_attentions(
                {name: self.attention_runs[name] for name in names}, self.denoiser.shapes
            )
        return {name: self._scales_of_attention(name) for name in names}

    def _scales_of_attention(self, name: str) -> Tensors:
        last, sqrt_scale = self.attention_runs[name][0], self.statistics[f"example/{name}/root"]
        dtype = to_torch_dtype(dtype_of(last.outputs[0]))
        if self.checkpoint:
            amax = modelopt_scales.attention_amax(self.checkpoint, name, sqrt_scale)
        else:
            amax = {role: self.statistics[f"amax/{name}/{role}"] for role in _ROLES}
        amax["softmax"] = torch.tensor(1.0)
        scales = {role: to_scale(amax[role].max(), FP8.name, dtype) for role in amax}
        if "scales" in self.args.recipe.speedups and len(direct_projections(last)) == len(_ROLES):
            scales = speedups.with_common_step(scales, sqrt_scale[0].to(dtype).float())
        return {role: scale.to(dtype).float() for role, scale in scales.items()}

    def write(self, layers: Layers, attentions: AttentionScales) -> dict[str, Tensors]:
        """Quantize the graph. Return an example for each module, with the output that ModelOpt gives."""
        products = {node for name in layers for node in self.layer_runs[name] if node.op_type != "Conv"}
        expand_group_norms_before(self.graph, products)
        if any(layer.scales.per_token for layer in layers.values()):
            unsqueeze_modulations_first(self.graph, self.denoiser.shapes)
        expected = {
            name: self._write_layer(name, layers[name]) for name in counted("Quantizing the layers", layers)
        }
        self.graph.sort()  # a node that layers share may have been inserted after one of its readers
        runs = tagged(self.graph, ATTENTION)  # in their new order
        return expected | {n: self._write_attention(n, runs[n], scales) for n, scales in attentions.items()}

    def _write_layer(self, name: str, layer: QuantizedLayer) -> Tensors:
        runs, module, scales = self.layer_runs[name], self.denoiser.module(name), layer.scales
        dtype, number = to_torch_dtype(weight_dtype(self.graph, name)), PRECISIONS[scales.precision]
        bias = None if (exact := layer.bias(module)) is None else exact.to(dtype).float()
        if bias is not None and (layer.bias_change is not None or scales.centre is not None):
            self.graph.initializers[f"{name}.bias"].const_value = TorchTensor(bias.to(dtype))

        def pack_weight() -> ir.TensorProtocol:
            """Run only when the graph is saved, so that no two layers' codes are in memory at once."""
            codes = layer.packed(module)["weight"].contiguous()
            return (
                ir.Tensor(codes.float().numpy().astype(number.dtype)) if number.block else TorchTensor(codes)
            )

        row_sums = layer.weight(module).sum(1).cpu() if scales.centres_tokens else None
        packed = PackedLayer(
            ir.LazyTensor(pack_weight, STORED_AS[number.name], ir.Shape(module.weight.shape)),
            weight_scale=scales.weight.numpy(),
            input_scale=scales.input.numpy(),
            smoothing=None if scales.smoothing is None else scales.smoothing.numpy(),
            centre=None if scales.centre is None else scales.centre.numpy(),
            output_scale=None if scales.output is None else scales.output.numpy(),
            channels_after=self.args.swappable
            or ("scales" in self.args.recipe.speedups and runs[0].op_type == "Conv"),
            per_token=scales.per_token,
            row_sums=None if row_sums is None else row_sums.numpy(),
        )
        if number.block:
            block_scales = TorchTensor(layer.packed(module)["blocks"].contiguous())
            flatten = f"example/{name}/odd_rank" in self.statistics
            quantize_linear(self.model, name, runs, packed, block_scales, flatten)
        else:
            quantize_layer(self.graph, name, runs, packed)

        x, weight = _off_ties(self.statistics[f"example/{name}"]), _weight_by_modelopt(layer, module)
        output = _apply(module, scales.round_input(x, fake_quantize), weight, bias)
        if row_sums is not None:  # the graph rounds them to its dtype
            token_centres = torch.mul(*scales.token_scales(scales.prepare_input(x)))
            output += token_centres * (row_sums.to(dtype) - row_sums)
        unquantized = _apply(module, x, module.weight.detach().float().cpu(), bias) - layer.centre_product(
            module
        )
        return {"input/0": x, "output": scales.round_output(output, bias), "unquantized": unquantized}

    def _write_attention(self, name: str, runs: list[ir.Node], scales: Mapping[str, Tensor]) -> Tensors:
        quantize_attention(self.graph, name, runs, {role: t.numpy() for role, t in scales.items()})

        def rounded(role: str, x: Tensor) -> Tensor:
            return fake_quantize(x, scales[role], FP8.name)

        query, key, value = (_off_ties(self.statistics[f"example/{name}/{role}"]) for role in _ROLES)
        probabilities = (rounded("query", query) @ rounded("key", key).T).softmax(-1)
        return {
            "input/0": query,
            "input/1": key.T.contiguous(),
            "input/2": value,
            "input/3": torch.zeros(1),  # the mask, where there is one
            "output": rounded("softmax", probabilities) @ rounded("value", value),
            "unquantized": (query @ key.T).softmax(-1) @ value,
        }


def _weight_by_modelopt(layer: QuantizedLayer, module: LayerModule) -> Tensor:
    """Return the layer's weight as ModelOpt rounds it, to check the stored codes against."""
    weight, scales = layer.weight(module).cpu(), layer.scales
    if not layer.packed_file:
        # A weight on a tie may round either way, so it is nudged towards the code that was stored.
        weight = layer.unrounded(module).lerp(weight, _NUDGE)
    elif PRECISIONS[scales.precision].block:  # ModelOpt would not choose the block scales that were searched
        return weight
    return fake_quantize(weight, scales.weight, scales.precision)


def _off_ties(example: Tensor) -> Tensor:
    """Nudge each value, so that the graph and ModelOpt must round it the same way.

    A 16-bit value over a 16-bit scale often lies exactly halfway between two codes. The graph divides and
    ModelOpt multiplies by a reciprocal, so the two can break such a tie differently, and both are right.
    """
    return example * (1 + _NUDGE * torch.rand(example.shape, generator=torch.Generator().manual_seed(0)))


def _apply(module: LayerModule, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Compute only the layer's convolution or product, without any padding that its module does first."""
    if isinstance(module, torch.nn.Linear):
        return functional.linear(x, weight, bias)
    convolve = getattr(functional, f"conv{weight.ndim - 2}d")
    padding = module.padding if module.padding_mode == "zeros" else 0
    return convolve(x, weight, bias, module.stride, padding, module.dilation, module.groups)
