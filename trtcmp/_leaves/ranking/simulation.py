"""Generates samples with the source model in eager PyTorch, with chosen layers quantized as in a variant.

That tells what any set of layers does to the final picture, with no graph built and no plan compiled.
"""

import tempfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir.tensor_adapters import to_torch_dtype
from safetensors.torch import load_file, save_file

from trtcmp._bundle.manifest import REFERENCE
from trtcmp._config.precisions import PRECISIONS
from trtcmp._config.sampling import Sample, batches
from trtcmp._core.compiler.estimate import size_ratio
from trtcmp._core.compiler.kernels import LayerId
from trtcmp._core.graph.files import load_graph
from trtcmp._core.graph.operators import load
from trtcmp._core.loaders.identity import fingerprint
from trtcmp._core.pipelines.components import PipelineComponent
from trtcmp._core.pipelines.generation import Generated
from trtcmp._core.pipelines.prompts import prepare_prompts
from trtcmp._core.pipelines.protocol import Pipeline
from trtcmp._core.quantization.modules import layer_module
from trtcmp._core.quantization.quantizers import Scales
from trtcmp._core.quantization.simulation import QuantizedLayer, simulated
from trtcmp._runtime.config import RunConfig
from trtcmp._runtime.host_pipeline import host_pipeline
from trtcmp._runtime.runner import Runner, open_runner
from trtcmp._runtime.skipping import StepSkipper
from trtcmp._runtime.steps import hooked
from trtcmp._util import hardware
from trtcmp._util.errors import InputError, StageError
from trtcmp._util.files import digest, sha256, versions
from trtcmp._util.store import Stage, Store

_BATCH, _SMALL_MODELS_BATCH = 2, 8
_SMALL_MODEL_MACS = 1e11  # for one sample. Below this, Python takes longer than the arithmetic.
_COMPARED_WEIGHTS = 32
_SAME_WEIGHT = 0.01  # relative L2: above 16-bit rounding, which a fused LoRA can go through twice


class Errors(NamedTuple):
    """What quantizing some layers does to each sample."""

    mses: list[float | None]  # None for a sample that the safety checker blanked
    in_16_bits: bool  # whether the unquantized layers ran in 16 bits


_ERRORS: Stage[str, Errors] = Stage("layer-errors", Errors, revision=2)


class Simulation:
    """A variant's stand-in in PyTorch, with its LoRAs and skipped steps. It runs in one process.

    The model is loaded only when a sample must be generated. `samples` are all those that may be asked for,
    so that under offloading their prompts are encoded first.
    """

    def __init__(
        self, run_config: RunConfig, samples: Sequence[Sample], *, prompts_given: bool = False
    ) -> None:
        self.run_config, self._samples, self._prompts_given = run_config, samples, prompts_given
        bundle = run_config.bundle
        self._components = {name: c for name, c in run_config.variant.components.items() if c.precision}
        self._references = bundle.manifest.variants[REFERENCE].components
        self._key, self._store = self._setting_key(), Store()
        self._stack = ExitStack()
        self._runner: Runner | None = None
        self._graphs: dict[str, _Graphs] = {}
        self._unquantized: dict[str, list[Generated]] = {}  # by the digest of their samples

    def _setting_key(self) -> str:
        """Return a key for everything that a result depends on, beside its layers and samples."""
        config, gpu = self.run_config, hardware.find_gpu() if self.run_config.on_gpu else None
        graphs = [*self._components.values(), *self._references.values()]
        return digest(
            [sha256(config.bundle.file(path)) for graph in graphs for path in graph.graph_paths()],
            fingerprint(config.bundle, config.model, eager=True),
            config.sampling,
            {name: sha256(path) for name, path in config.sampling.files().items()},
            config.loras,
            config.schedule,
            gpu and gpu.name,
            versions("torch", "diffusers", "transformers"),
        )

    def load(self) -> Runner:
        """Load the source model, unless that was done already."""
        if self._runner:
            return self._runner
        config, bundle = self.run_config, self.run_config.bundle
        batch_size = _SMALL_MODELS_BATCH if macs_per_sample(config) < _SMALL_MODEL_MACS else _BATCH
        if "num_frames" in bundle.manifest.served:  # PyTorch takes any batch, but a video fills a GPU alone
            batch_size = 1
        eager = replace(config, eager=True, sampling=config.sampling.with_(batch_size=batch_size))
        # This refuses at once if the engines, which the caller opens later, will not fit.
        pipeline = host_pipeline(eager, [replace(config, name=REFERENCE), config])
        for name, component in self._components.items():
            paths = component.with_all_weights.graph_paths(), self._references[name].graph_paths()
            (onnx, _, scales, *_), (reference, *_) = (list(map(bundle.file, files)) for files in paths)
            graphs = _Graphs(load_graph(onnx).graph, load_file(scales), load_graph(reference).graph)
            self._check_same_model(pipeline, name, graphs.reference)
            self._graphs[name] = graphs
        prepare_prompts(pipeline, self._samples, config.sampling, from_user=self._prompts_given)
        self._runner = self._stack.enter_context(open_runner(eager, pipeline, self._samples))
        return self._runner

    def close(self) -> None:
        """Take the LoRAs out of the model, and let go of it."""
        self._stack.close()
        self._runner = None

    def generate(
        self, layers: Collection[LayerId], samples: Sequence[Sample], *, every_step: bool = False
    ) -> list[Generated]:
        """Generate the samples with only these layers quantized."""
        runner, schedule = self.load(), None if every_step else self.run_config.schedule
        outputs = []
        with ExitStack() as stack:
            for name, component in self._components.items():
                root, (graph, scales, reference) = _module(runner.pipeline, name), self._graphs[name]
                names = [layer for owner, layer in layers if owner == name]
                before_lora = reference if self.run_config.loras else None
                stack.enter_context(
                    only_quantized(root, names, component.quantized, graph, scales, before_lora)
                )
            for batch in batches(samples, runner.sampling.batch_size):
                # PyTorch still computes a skipped step, and the hook puts the prediction in its place.
                with hooked(runner.pipeline, *([StepSkipper(schedule)] if schedule else [])):
                    outputs += runner.generate(batch, runner.sampling.with_(batch_size=len(batch)))
        return outputs

    def knows_errors(self, layers: Sequence[LayerId], samples: Sequence[Sample]) -> bool:
        """Tell whether `errors` has its answer in the cache."""
        return self._store.find(_ERRORS, digest(self._key, samples, layers)) is not None

    def errors(self, layers: Sequence[LayerId], samples: Sequence[Sample]) -> Errors:
        """Measure each sample with only these layers quantized, against the same with none."""

        def measure(folder: Path) -> Errors:
            if (key := digest(samples)) not in self._unquantized:
                self._unquantized[key] = self.generate((), samples)
            dtype = next(_module(self.load().pipeline, layers[0][0]).parameters()).dtype
            return Errors(
                _mses(self._unquantized[key], self.generate(layers, samples)), dtype != torch.float32
            )

        return self._store.run(_ERRORS, digest(self._key, samples, layers), measure).result

    def _check_same_model(self, pipeline: Pipeline, component: str, reference: ir.Graph) -> None:
        """Refuse a model whose weights are not those of the reference, judging by some of its layers."""
        parameters = dict(_module(pipeline, component).named_parameters(remove_duplicate=False))
        weights = (f"{layer}.weight" for layer in self._components[component].quantized)
        names = [name for name in weights if name in reference.initializers]
        for name in names[:: max(1, len(names) // _COMPARED_WEIGHTS)]:
            built, weight = _initializer(reference, name).float(), parameters.get(name)
            if (
                weight is None
                or weight.shape != built.shape
                or (weight.detach().float().cpu() - built).norm() > _SAME_WEIGHT * built.norm() + 1e-6
            ):
                raise InputError(
                    f"The model is not the one that {self.run_config.bundle.root} was built from: "
                    f"{component}'s {name} differs. Give that one with --model, or run `trtcmp build` again."
                )


class _Graphs(NamedTuple):
    """One component's quantized graph with its scales, and the reference's graph."""

    quantized: ir.Graph
    scales: Mapping[str, torch.Tensor]
    reference: ir.Graph


def macs_per_sample(run_config: RunConfig) -> float:
    """Return the multiply-adds that the engines spend on one sample, with every step."""
    manifest, sampling = run_config.bundle.manifest, run_config.sampling
    batch_macs = sum(
        layer.macs * info.calls_per_sample
        for info in manifest.recorded.values()
        for layer in info.layers.values()
    )
    growth = size_ratio(manifest, sampling, ("height", "width", "num_frames", "num_inference_steps"))
    return batch_macs * growth / manifest.sampling.batch_size


def _module(pipeline: Pipeline, component: str) -> torch.nn.Module:
    return PipelineComponent(component).module(pipeline)


@contextmanager
def only_quantized(
    root: torch.nn.Module,
    names: Sequence[str],
    precisions: Mapping[str, str],
    graph: ir.Graph,
    scales: Mapping[str, torch.Tensor],
    before_lora: ir.Graph | None = None,
) -> Iterator[None]:
    """Make the named layers of a PyTorch module compute as they do in a quantized graph.

    `precisions`, `graph` and `scales` are those of the variant's component. If a LoRA is merged into the
    module, `before_lora` is the reference's graph.
    """
    attentions = {
        name: {role: scales[f"{name}.{role}_scale"] for role in ("query", "key", "value", "softmax")}
        for name in names
        if f"{name}.query_scale" in scales
    }
    with tempfile.TemporaryDirectory() as scratch:
        layers = {}
        for name in (name for name in names if name not in attentions):
            module, layer_scales = layer_module(root, name), Scales.stored(precisions[name], scales, name)
            bias_change = None
            if module.bias is not None and (key := f"{name}.bias") in graph.initializers:
                bias = _initializer(graph, key)
                original = _initializer(before_lora, key) if before_lora else module.bias.detach().cpu()
                bias_change = bias.float() - original.to(bias.dtype).float()
                bias_change -= QuantizedLayer(layer_scales).centre_product(module)
            if before_lora and _differs(module.weight, _initializer(before_lora, f"{name}.weight")):
                layers[name] = QuantizedLayer(_refitted(layer_scales, module.weight), None, bias_change)
                continue
            stored = {"weight": f"{name}.weight_packed", "blocks": f"{name}.weight_block_scales"}
            tensors = {
                role: _initializer(graph, key) for role, key in stored.items() if key in graph.initializers
            }
            save_file(tensors, packed := Path(scratch, f"{name}.safetensors"))
            layers[name] = QuantizedLayer(layer_scales, packed, bias_change)
        with simulated(root, layers, attentions):
            yield


def _differs(weight: torch.Tensor, stored: torch.Tensor) -> bool:
    return not torch.equal(weight.detach().to("cpu", stored.dtype), stored)


def _refitted(scales: Scales, weight: torch.Tensor) -> Scales:
    """Return the scales with which a swap rounds a weight that a LoRA has changed: each row's follows it."""
    if not scales.weight.ndim:
        return scales
    peaks = scales.smooth_weight(weight.detach().float().cpu()).flatten(1).abs().amax(1)
    row_scales = peaks / PRECISIONS[scales.precision].largest
    return replace(scales, weight=torch.where(peaks > 0, row_scales, scales.weight))


def _initializer(graph: ir.Graph, name: str) -> torch.Tensor:
    """Read one of the graph's initializers as a tensor on the CPU."""
    tensor = graph.initializers[name].const_value
    assert tensor is not None
    loaded = load(tensor, torch.device("cpu"))
    return loaded if tensor.dtype == ir.DataType.FLOAT4E2M1 else loaded.to(to_torch_dtype(tensor.dtype))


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
