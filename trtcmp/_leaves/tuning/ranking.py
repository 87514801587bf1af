"""Ranking groups of layers by the error that each adds to the output, for the time that it saves."""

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
    CARDS,
    WORST,
    Card,
    Case,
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
from trtcmp._leaves.tuning.request import TuneRequest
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


def estimated_savings(
    asked: TuneRequest, shares: Mapping[LayerId, float]
) -> tuple[dict[LayerId, float], list[LayerId]] | None:
    """Each layer's saving, and the layers that are slower in 8 bits at both ends of the estimate."""
    plan = next(iter(asked.quantized.values())).current_plan
    target = plan.target if plan else "a variant with no plan"
    try:
        if not (card := next((card for card in CARDS if f"sm{card.capability}" == target), None)):
            raise NoEstimate(f"no card's peaks are known for {target}")
        best, worst = (saved_ms(asked, partial(_estimated_ms, asked.bundle, card, c)) for c in (BEST, WORST))
        mean_ms = {layer: (best[layer] + worst[layer]) / 2 for layer in shares if layer in best}
        slower = [layer for layer in mean_ms if max(best[layer], worst[layer]) < 0]
        for part in asked.quantized:
            if sum(ms for (own, _), ms in mean_ms.items() if own == part) <= 0:
                raise NoEstimate(
                    f"{part} as a whole is estimated to be no faster in 8 bits on one {card.name}"
                )
    except NoEstimate as reason:
        say(f"Weighing layers by their multiply-adds: {reason}")
        return None
    say(f"Weighing layers by their estimated time on one {card.name}")
    savings = timed_savings(shares, mean_ms) or shares
    return {layer: ms for layer, ms in savings.items() if layer not in slower}, slower


def saved_ms(
    asked: TuneRequest, times_ms: Callable[[str, str], Mapping[str, float | None]]
) -> dict[LayerId, float]:
    """For a sample: each layer's time in the reference's plan, less its time in the variant's.

    `times_ms(variant, component)` is of one call.
    """
    saved = {}
    for part in asked.quantized:
        before, after = times_ms(REFERENCE, part), times_ms(asked.source_name, part)
        for name, wide in before.items():
            if wide and (narrow := after.get(name)):
                saved[part, name] = (wide - narrow) * asked.bundle.manifest.recorded[part].calls_per_sample
    return saved


def _estimated_ms(bundle: Bundle, card: Card, case: Case, variant: str, part: str) -> dict[str, float]:
    listing, _ = listing_for(bundle, bundle.manifest.variants[variant].components[part], card)
    return module_times_ms(listing, bundle.manifest.recorded[part].layers, card, case)


@contextmanager
def only_quantized(
    root: torch.nn.Module,
    names: Sequence[str],
    precisions: Mapping[str, str],
    graph: ir.Graph,
    scales: Mapping[str, torch.Tensor],
) -> Iterator[None]:
    """`precisions`, `graph` and `scales` are those of the variant's component."""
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
            held = {"weight": f"{name}.weight_packed", "blocks": f"{name}.weight_block_scales"}
            save_file({key: stored(graph, n) for key, n in held.items() if n in graph.initializers}, packed)
            if module.bias is not None and f"{name}.bias" in graph.initializers:
                bias = stored(graph, f"{name}.bias")
                bias_change = bias.float() - module.bias.detach().cpu().to(bias.dtype).float()
            layers[name] = QuantizedLayer(Scales.stored(precisions[name], scales, name), packed, bias_change)
        with simulated(root, layers, attentions):
            yield


def stored(graph: ir.Graph, name: str) -> torch.Tensor:
    tensor = graph.initializers[name].const_value
    assert tensor is not None
    found = load(tensor, torch.device("cpu"))
    return found if tensor.dtype == ir.DataType.FLOAT4E2M1 else found.to(to_torch_dtype(tensor.dtype))


@dataclass(frozen=True)
class Ranking:
    groups: list[LayerGroup]  # the first is the first to go back to 16 bits
    returnable: int  # how many may
    work: Work
    slower: int  # how many of the first are estimated to be slower in 8 bits


def rank(asked: TuneRequest, setting: str) -> Ranking:
    """`setting` is a key for the variant and all else that every measurement depends on."""
    shares = macs_shares(asked.bundle.manifest, asked.variant)
    if in_nvfp4(asked.variant):
        return _rank_nvfp4(asked, setting, shares)
    estimated = None if asked.runtime == TENSORRT else estimated_savings(asked, shares)
    savings, slower = estimated or (shares, [])
    work: Work = "estimated time" if estimated else "multiply-adds"
    losing = make_groups({layer: shares[layer] for layer in slower}, 1)
    gaining = make_groups({layer: s for layer, s in shares.items() if layer not in slower}, asked.most_groups)
    groups = _with_errors(asked, setting, [*losing, *gaining])
    if asked.runtime == TENSORRT:
        if timed := timed_savings(shares, saved_ms(asked, partial(_profiled_ms, asked.bundle, setting))):
            savings, work = timed, "profiled time"
        else:
            warn("TensorRT's profile shows no saving by layer, so layers are weighed by their multiply-adds.")
    rest, returnable = ranked(with_savings(groups[len(losing) :], savings))
    return Ranking([*groups[: len(losing)], *rest], len(losing) + returnable, work, len(losing))


def _rank_nvfp4(asked: TuneRequest, setting: str, shares: Mapping[LayerId, float]) -> Ranking:
    """By multiply-adds, since no plan tells what these layers take in FP8."""
    narrow, groups = in_nvfp4(asked.variant), []
    for wanted in (True, False):
        own = {layer: share for layer, share in shares.items() if (layer in narrow) == wanted}
        groups += make_groups(own, asked.most_groups * len(own) // len(shares))
    steps = [
        step
        for group in with_savings(_with_errors(asked, setting, groups), shares)
        for step in (by_way_of_fp8(group) if group.ids[0] in narrow else [group.with_(macs_share=0.0)])
    ]
    return Ranking(*ranked(steps), "multiply-adds", 0)


def _with_errors(asked: TuneRequest, setting: str, groups: Sequence[LayerGroup]) -> list[LayerGroup]:
    bundle, samples = asked.bundle, asked.samples("ranking")
    # PyTorch takes any batch, but a video fills a GPU by itself.
    batch_size = 1 if "num_frames" in bundle.manifest.served else min(_BATCH, len(samples))
    spec = asked.spec(asked.source_name)
    whole = replace(spec, whole=True, sampling=spec.sampling.with_(batch_size=batch_size))
    pipeline = host_pipeline(whole, [asked.spec(REFERENCE), spec])  # a lack of room shows before the ranking
    _check_same_model(asked, pipeline)
    prepare_prompts(pipeline, [*samples, *asked.samples("confirmation")], given=asked.prompts_given)

    def outputs() -> list[Generated]:
        return [one for batch in batches(samples, batch_size) for one in runner.generate(batch)]

    unquantized = cache(outputs)
    graphs = {part: load_graph(bundle.file(c.onnx)).graph for part, c in asked.quantized.items()}
    scales = {part: load_file(bundle.file(c.scales or "")) for part, c in asked.quantized.items()}
    store, keys = Store(), [digest(setting, samples, group.ids) for group in groups]
    missing = sum(store.find(_ERRORS, key) is None for key in keys)
    if missing < len(groups):
        say(f"Reusing the ranking of {len(groups) - missing} of {len(groups)} groups of layers")

    def measure(group: LayerGroup, folder: Path) -> list[float | None]:
        part, expected = group.component, unquantized()
        root, precisions = PipelineComponent(part).module(pipeline), asked.quantized[part].quantized
        with only_quantized(root, group.layers, precisions, graphs[part], scales[part]):
            mses = _mses(expected, outputs())
        advance(1)
        return mses

    with (
        open_runner(whole, pipeline, samples if missing else ()) as runner,
        progress("Ranking layers", missing) as advance,
    ):
        errors = [
            store.run(_ERRORS, key, partial(measure, group)).result
            for group, key in zip(groups, keys, strict=True)
        ]
    narrow = next(PipelineComponent(groups[0].component).module(pipeline).parameters()).dtype != torch.float32
    typical = typical_errors(errors)
    # In 16 bits, any change at all reshuffles the rounding of all that follows. That is no layer's own.
    floor = min(typical) if narrow else 0
    return [group.with_(mse=error - floor) for group, error in zip(groups, typical, strict=True)]


def typical_errors(errors: Sequence[Sequence[float | None]]) -> list[float]:
    """Each group's, from its MSE on each sample, or None where that was blanked.

    Some seeds magnify every error a hundredfold, and would decide a plain mean by themselves. Mean PSNR
    gives each seed the same say, so each sample's errors are first scaled to the same total.
    """
    table = np.ma.masked_invalid(np.array(errors, dtype=float))
    totals = np.ma.maximum(table.mean(axis=0), 1e-30)
    return ((table / totals).mean(axis=1) * np.exp(np.ma.log(totals).mean())).tolist()


def _mses(wanted: Sequence[Generated], found: Sequence[Generated]) -> list[float | None]:
    """Before rounding to 8 bits, which would hide most single layers. NaN counts as the largest error."""
    if any(one.failure for one in wanted):
        raise StageError("The unquantized pipeline gives NaN or infinity. See `trtcmp compare`.")
    errors = [
        None
        if a.blanked or b.blanked
        else float(np.nan_to_num(np.square(a.frames - b.frames).mean(dtype=np.float64), nan=1, posinf=1))
        for a, b in zip(wanted, found, strict=True)
    ]
    if all(error is None for error in errors):
        raise StageError("The safety checker blanked every ranking sample. Give other --prompts.")
    return errors


def _check_same_model(asked: TuneRequest, pipeline: Pipeline) -> None:
    """A variant rebuilt from other weights would sit in the bundle beside a reference that is not its own."""
    for part, component in asked.quantized.items():
        reference = asked.bundle.manifest.variants[REFERENCE].components[part]
        asked.bundle.file(reference.data)
        asked.bundle.file(component.data)
        graph = load_graph(asked.bundle.file(reference.onnx)).graph
        own = dict(PipelineComponent(part).module(pipeline).named_parameters(remove_duplicate=False))
        names = [f"{name}.weight" for name in component.quantized if f"{name}.weight" in graph.initializers]
        for name in names[:: max(1, len(names) // _COMPARED_WEIGHTS)]:
            built, weight = stored(graph, name).float(), own.get(name)
            if (
                weight is None
                or weight.shape != built.shape
                or (weight.detach().float().cpu() - built).norm() > _SAME_WEIGHT * built.norm() + 1e-6
            ):
                raise InputError(
                    f"The model is not the one that {asked.bundle.root} was built from: {part}'s {name} "
                    "differs. Give that one with --model, or run `trtcmp build` again."
                )


def _profiled_ms(bundle: Bundle, setting: str, variant: str, part: str) -> dict[str, float | None]:
    def profile(folder: Path) -> dict[str, float | None]:
        return {name: ran.time_ms for name, ran in profile_component(bundle, variant, part)[1].items()}

    return (
        Store()
        .run(_TIMES, digest(setting, files_to_run(bundle, variant, TENSORRT), variant, part), profile)
        .result
    )
