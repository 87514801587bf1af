"""Ranks groups of layers by the error that each adds to the output, for the time that it saves."""

import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir.tensor_adapters import to_torch_dtype
from safetensors.torch import load_file, save_file

from trtcmp._bundle.bundle import Bundle
from trtcmp._bundle.manifest import REFERENCE
from trtcmp._config.sampling import batches
from trtcmp._core.compiler.estimate import (
    BEST,
    WORST,
    Card,
    Efficiency,
    NoEstimate,
    listing_for,
    module_times_ms,
)
from trtcmp._core.graph.files import load_graph
from trtcmp._core.graph.operators import load
from trtcmp._core.pipelines.components import PipelineComponent
from trtcmp._core.pipelines.generation import Generated
from trtcmp._core.pipelines.prompts import prepare_prompts
from trtcmp._core.pipelines.protocol import Pipeline
from trtcmp._core.quantization.quantizers import Scales
from trtcmp._core.quantization.simulation import QuantizedLayer, simulated
from trtcmp._leaves.inspection.profiling import profile_component
from trtcmp._leaves.tuning.groups import (
    LayerGroup,
    LayerId,
    Work,
    by_way_of_fp8,
    in_nvfp4,
    macs_shares,
    make_groups,
    ranked,
    timed_savings,
    with_savings,
)
from trtcmp._leaves.tuning.request import TuneRequest, card_for
from trtcmp._runtime.backends import TENSORRT, files_to_run
from trtcmp._runtime.host_pipeline import host_pipeline
from trtcmp._runtime.runner import open_runner
from trtcmp._util.console import progress, say, warn
from trtcmp._util.errors import InputError, StageError
from trtcmp._util.files import digest
from trtcmp._util.store import Stage, Store

# A group's mean squared error on each sample, and each layer's time in a plan.
_ERRORS: Stage[str, list[float | None]] = Stage("layer-errors", list[float | None])
_TIMES: Stage[str, dict[str, float | None]] = Stage("layer-times", dict[str, float | None])

_BATCH = 2
_COMPARED_WEIGHTS = 32
_SAME_WEIGHT = 0.01  # relative L2: above 16-bit rounding, which a fused LoRA can go through twice


def _estimated_savings(
    request: TuneRequest, shares: Mapping[LayerId, float]
) -> tuple[dict[LayerId, float], list[LayerId]] | None:
    """Estimate the time that each layer saves, and list those that are slower in 8 bits even at best.

    Return None if there is no estimate.
    """
    try:
        card = card_for(next(iter(request.quantized.values())))
        best, worst = (
            _saved_ms(request, partial(_estimated_ms, request.bundle, card, case)) for case in (BEST, WORST)
        )
        mean_ms = {layer: (best[layer] + worst[layer]) / 2 for layer in shares if layer in best}
        slower = [layer for layer in mean_ms if max(best[layer], worst[layer]) < 0]
        for component in request.quantized:
            if sum(ms for (owner, _), ms in mean_ms.items() if owner == component) <= 0:
                raise NoEstimate(
                    f"{component} as a whole is estimated to be no faster in 8 bits on one {card.name}"
                )
    except NoEstimate as reason:
        say(f"Weighing layers by their multiply-adds: {reason}")
        return None
    say(f"Weighing layers by their estimated time on one {card.name}")
    savings = timed_savings(shares, mean_ms) or shares
    return {layer: ms for layer, ms in savings.items() if layer not in slower}, slower


def _saved_ms(
    request: TuneRequest, times_ms: Callable[[str, str], Mapping[str, float | None]]
) -> dict[LayerId, float]:
    """Return each layer's time for one sample in the reference's plan, less its time in the variant's.

    `times_ms(variant, component)` gives the layers' times in one call.
    """
    saved = {}
    for component in request.quantized:
        before, after = times_ms(REFERENCE, component), times_ms(request.source_name, component)
        for name, reference_ms in before.items():
            if reference_ms and (quantized_ms := after.get(name)):
                saved[component, name] = (reference_ms - quantized_ms) * request.bundle.manifest.recorded[
                    component
                ].calls_per_sample
    return saved


def _estimated_ms(
    bundle: Bundle, card: Card, case: Efficiency, variant: str, component: str
) -> dict[str, float]:
    listing, _ = listing_for(bundle, bundle.manifest.variants[variant].components[component], card)
    return module_times_ms(listing, bundle.manifest.recorded[component].layers, card, case)


@contextmanager
def only_quantized(
    root: torch.nn.Module,
    names: Sequence[str],
    precisions: Mapping[str, str],
    graph: ir.Graph,
    scales: Mapping[str, torch.Tensor],
) -> Iterator[None]:
    """Make the named layers of a PyTorch module compute as they do in a quantized graph.

    `precisions`, `graph` and `scales` are those of the variant's component.
    """
    attentions = {
        name: {role: scales[f"{name}.{role}_scale"] for role in ("query", "key", "value", "softmax")}
        for name in names
        if f"{name}.query_scale" in scales
    }
    with tempfile.TemporaryDirectory() as scratch:
        layers = {}
        for name in (name for name in names if name not in attentions):
            module: Any = root.get_submodule(name)
            packed, bias_change = Path(scratch, f"{name}.safetensors"), None
            initializers = {"weight": f"{name}.weight_packed", "blocks": f"{name}.weight_block_scales"}
            save_file(
                {
                    key: _initializer(graph, stored_name)
                    for key, stored_name in initializers.items()
                    if stored_name in graph.initializers
                },
                packed,
            )
            if module.bias is not None and f"{name}.bias" in graph.initializers:
                bias = _initializer(graph, f"{name}.bias")
                bias_change = bias.float() - module.bias.detach().cpu().to(bias.dtype).float()
            layers[name] = QuantizedLayer(Scales.stored(precisions[name], scales, name), packed, bias_change)
        with simulated(root, layers, attentions):
            yield


def _initializer(graph: ir.Graph, name: str) -> torch.Tensor:
    """Read one of the graph's initializers as a tensor on the CPU."""
    tensor = graph.initializers[name].const_value
    assert tensor is not None
    loaded = load(tensor, torch.device("cpu"))
    return loaded if tensor.dtype == ir.DataType.FLOAT4E2M1 else loaded.to(to_torch_dtype(tensor.dtype))


@dataclass(frozen=True)
class Ranking:
    """The groups of a variant's quantized layers, with the worst to quantize first."""

    groups: list[LayerGroup]  # in the order in which they are kept in more bits
    keepable: int  # how many of the first may be kept
    work: Work
    slower: int  # how many of the first are estimated to be slower in 8 bits


def rank_layers(request: TuneRequest, setting: str) -> Ranking:
    """Rank the tuned variant's layers. `setting` is a key for all that every measurement depends on."""
    shares = macs_shares(request.bundle.manifest, request.variant)
    if in_nvfp4(request.variant):
        return _rank_nvfp4(request, setting, shares)
    estimated = None if request.runtime == TENSORRT else _estimated_savings(request, shares)
    savings, slower = estimated or (shares, [])
    work: Work = "estimated time" if estimated else "multiply-adds"
    slower_groups = make_groups({layer: shares[layer] for layer in slower}, 1)
    faster_groups = make_groups(
        {layer: share for layer, share in shares.items() if layer not in slower}, request.config.groups
    )
    groups = _with_errors(request, setting, [*slower_groups, *faster_groups])
    if request.runtime == TENSORRT:
        if timed := timed_savings(shares, _saved_ms(request, partial(_profiled_ms, request.bundle, setting))):
            savings, work = timed, "profiled time"
        else:
            warn("TensorRT's profile shows no saving by layer, so layers are weighed by their multiply-adds.")
    rest, keepable = ranked(with_savings(groups[len(slower_groups) :], savings))
    return Ranking(
        [*groups[: len(slower_groups)], *rest], len(slower_groups) + keepable, work, len(slower_groups)
    )


def _rank_nvfp4(request: TuneRequest, setting: str, shares: Mapping[LayerId, float]) -> Ranking:
    """Rank by multiply-adds, since no plan tells how long these layers would take in FP8."""
    nvfp4_layers, groups = in_nvfp4(request.variant), []
    for is_nvfp4 in (True, False):
        selected = {layer: share for layer, share in shares.items() if (layer in nvfp4_layers) == is_nvfp4}
        groups += make_groups(selected, request.config.groups * len(selected) // len(shares))
    moves = [
        move
        for group in with_savings(_with_errors(request, setting, groups), shares)
        for move in (by_way_of_fp8(group) if group.ids[0] in nvfp4_layers else [group.with_(macs_share=0.0)])
    ]
    return Ranking(*ranked(moves), "multiply-adds", 0)


def _with_errors(request: TuneRequest, setting: str, groups: Sequence[LayerGroup]) -> list[LayerGroup]:
    """Measure each group's error in eager PyTorch, with only that group quantized."""
    bundle, samples = request.bundle, request.samples("ranking")
    # PyTorch takes any batch, but a video fills a GPU by itself.
    batch_size = 1 if "num_frames" in bundle.manifest.served else min(_BATCH, len(samples))
    run_config = request.spec(request.source_name)
    eager = replace(run_config, eager=True, sampling=run_config.sampling.with_(batch_size=batch_size))
    pipeline = host_pipeline(
        eager, [request.spec(REFERENCE), run_config]
    )  # refuses now if the engines will not fit
    _check_same_model(request, pipeline)
    prepare_prompts(
        pipeline, [*samples, *request.samples("confirmation")], given=request.config.prompts is not None
    )

    def outputs() -> list[Generated]:
        return [output for batch in batches(samples, batch_size) for output in runner.generate(batch)]

    unquantized = cache(outputs)
    graphs = {name: load_graph(bundle.file(files.onnx)).graph for name, files in request.quantized.items()}
    scales = {name: load_file(bundle.file(files.scales or "")) for name, files in request.quantized.items()}
    store, keys = Store(), [digest(setting, samples, group.ids) for group in groups]
    missing = sum(store.find(_ERRORS, key) is None for key in keys)
    if missing < len(groups):
        say(f"Reusing the ranking of {len(groups) - missing} of {len(groups)} groups of layers")

    def measure(group: LayerGroup, folder: Path) -> list[float | None]:
        component, expected = group.component, unquantized()
        root, precisions = (
            PipelineComponent(component).module(pipeline),
            request.quantized[component].quantized,
        )
        with only_quantized(root, group.layers, precisions, graphs[component], scales[component]):
            mses = _mses(expected, outputs())
        advance(1)
        return mses

    with (
        open_runner(eager, pipeline, samples if missing else ()) as runner,
        progress("Ranking layers", missing) as advance,
    ):
        errors = [
            store.run(_ERRORS, key, partial(measure, group)).result
            for group, key in zip(groups, keys, strict=True)
        ]
    in_16_bits = (
        next(PipelineComponent(groups[0].component).module(pipeline).parameters()).dtype != torch.float32
    )
    typical = typical_errors(errors)
    # In 16 bits, any change at all reshuffles the rounding of all that follows. That is no one layer's error.
    floor = min(typical) if in_16_bits else 0
    return [group.with_(mse=error - floor) for group, error in zip(groups, typical, strict=True)]


def typical_errors(errors: Sequence[Sequence[float | None]]) -> list[float]:
    """Return each group's typical error, from its MSE on each sample. A blanked sample's is None.

    Some seeds magnify every error a hundredfold, and would decide a plain mean by themselves. Mean PSNR gives
    each seed the same say, so each sample's errors are first scaled to the same total.
    """
    table = np.ma.masked_invalid(np.array(errors, dtype=float))
    totals = np.ma.maximum(table.mean(axis=0), 1e-30)
    return ((table / totals).mean(axis=1) * np.exp(np.ma.log(totals).mean())).tolist()


def _mses(expected: Sequence[Generated], actual: Sequence[Generated]) -> list[float | None]:
    """Return each sample's MSE, or None if it was blanked. NaN counts as the largest error.

    The frames are not rounded to 8 bits, which would hide the error of most single layers.
    """
    if any(output.failure for output in expected):
        raise StageError("The unquantized pipeline gives NaN or infinity. See `trtcmp compare`.")
    errors = [
        None
        if reference.blanked or candidate.blanked
        else float(
            np.nan_to_num(
                np.square(reference.frames - candidate.frames).mean(dtype=np.float64), nan=1, posinf=1
            )
        )
        for reference, candidate in zip(expected, actual, strict=True)
    ]
    if all(error is None for error in errors):
        raise StageError("The safety checker blanked every ranking sample. Give other --prompts.")
    return errors


def _check_same_model(request: TuneRequest, pipeline: Pipeline) -> None:
    """Refuse a model whose weights are not those of the reference, from a sample of its layers.

    Otherwise the new variant would sit in the bundle beside a reference of another model.
    """
    for component, quantized in request.quantized.items():
        reference = request.bundle.manifest.variants[REFERENCE].components[component]
        request.bundle.file(reference.data)
        request.bundle.file(quantized.data)
        graph = load_graph(request.bundle.file(reference.onnx)).graph
        parameters = dict(
            PipelineComponent(component).module(pipeline).named_parameters(remove_duplicate=False)
        )
        names = [f"{name}.weight" for name in quantized.quantized if f"{name}.weight" in graph.initializers]
        for name in names[:: max(1, len(names) // _COMPARED_WEIGHTS)]:
            built, weight = _initializer(graph, name).float(), parameters.get(name)
            if (
                weight is None
                or weight.shape != built.shape
                or (weight.detach().float().cpu() - built).norm() > _SAME_WEIGHT * built.norm() + 1e-6
            ):
                raise InputError(
                    f"The model is not the one that {request.bundle.root} was built from: {component}'s "
                    f"{name} differs. Give that one with --model, or run `trtcmp build` again."
                )


def _profiled_ms(bundle: Bundle, setting: str, variant: str, component: str) -> dict[str, float | None]:
    """Return each layer's time in one call of a plan, from TensorRT's profiler."""

    def profile(folder: Path) -> dict[str, float | None]:
        return {name: ran.time_ms for name, ran in profile_component(bundle, variant, component)[1].items()}

    key = digest(setting, files_to_run(bundle, variant, TENSORRT), variant, component)
    return Store().run(_TIMES, key, profile).result
