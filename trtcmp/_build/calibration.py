"""Running the stock pipeline over the calibration set, once for all precisions."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from trtcmp._build.stages import CalibrationConfig, CalibrationResult
from trtcmp._bundle.calls import STOCK, Tensors, storable
from trtcmp._bundle.manifest import ComponentInfo, StockSample
from trtcmp._config.sampling import Sample, Sampling, batches
from trtcmp._core.inputs.media import key_frames
from trtcmp._core.pipelines.calls import Call, first_difference, join_result, split_result
from trtcmp._core.pipelines.components import PipelineComponent, intercepted
from trtcmp._core.pipelines.family import has_own_sampler
from trtcmp._core.pipelines.generation import Generated, generate
from trtcmp._core.pipelines.offload import encoded_first
from trtcmp._core.pipelines.probing import shapes_only
from trtcmp._core.pipelines.protocol import Pipeline
from trtcmp._core.quantization.statistics import CALLS, InputReservoir, Statistics, is_held_out
from trtcmp._util.console import progress
from trtcmp._util.errors import InputError
from trtcmp._util.files import sha256

_DECODER = PipelineComponent("vae_decoder")


class GoldenCallRecorder:
    """An early, a middle and a late call of each part with PyTorch's outputs, from one trajectory."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._held: dict[str, dict[int, Tensors]] = {}

    def offer(self, part: str, index: int, inputs: Tensors, outputs: Tensors) -> None:
        held = self._held.setdefault(part, {})
        held[index] = storable({"input": inputs, "output": outputs})
        stride = 1 << max(0, index.bit_length() - 3)  # holds at most nine, evenly spaced
        for dropped in [earlier for earlier in held if earlier % stride and earlier != index]:
            del held[dropped]

    def save(self, beside: dict[str, dict[str, Tensors]]) -> dict[str, tuple[int, ...]]:
        calls = {}
        for part, held in self._held.items():
            last = max(held)
            calls[part] = tuple(sorted({0, min(held, key=lambda index: abs(index - last / 2)), last}))
            tensors = storable(
                {str(i): held[index] for i, index in enumerate(calls[part])} | beside.get(part, {})
            )
            save_file(tensors, self._folder / f"{part}.controls.safetensors")
        return calls


def calibrate(
    pipeline: Pipeline,
    surveyed: dict[str, ComponentInfo],
    job: CalibrationConfig,
    samples: Sequence[Sample],
    folder: Path,
) -> CalibrationResult:
    """Leave in `folder` each part's statistics and controls, and the kept calls."""
    statistics = {name: Statistics(name) for name in surveyed}
    kept, controls = InputReservoir(folder / CALLS, job.calibration.budget_bytes), GoldenCallRecorder(folder)
    sampling = job.calibration.sampling
    # Controls must fit the engines, so calibration at another size cannot supply them.
    fitting = job.sampling.with_(num_inference_steps=sampling.num_inference_steps, latents=None)
    controlled = 0 if sampling == fitting else -1  # the trajectory that does

    def handle(trajectory: int, name: str, index: int, call: Call, proceed: Callable[[], Any]) -> Any:
        module = PipelineComponent(name).module(pipeline)
        with statistics[name].watching(module, call=index, counting=not is_held_out(trajectory)):
            result = proceed()
        outputs, _ = split_result(result)
        if trajectory >= 0 and PipelineComponent(name).role == "denoiser":
            kept.offer(name, trajectory, call.tensors, outputs)
        if trajectory == controlled:
            controls.offer(name, index, call.tensors, outputs)
        return result

    shapes: dict[str, Any] = {}
    whole: list[Generated] = []  # the sample that the controls are of, if there was room to decode it

    def run(trajectory: int, own: Sampling, batch: Sequence[Sample]) -> list[Generated]:
        decoded = trajectory == controlled

        def decode(call: Call, proceed: Callable[[], Any]) -> Any:
            nonlocal decoded
            if decoded:
                with suppress(torch.OutOfMemoryError):
                    return proceed()
            decoded = False
            return _for_its_shape(shapes, call, proceed)

        with _numbered_calls(pipeline, surveyed, partial(handle, trajectory), decode):
            outputs = generate(pipeline, own, batch)
        whole.extend(each for each in outputs[:1] if decoded and each.finite and not each.blanked)
        return outputs

    with (
        encoded_first(pipeline, sampling, samples, statistics),
        progress("Recording" if job.prequantized else "Calibrating", len(samples)) as advance,
    ):
        for trajectory, batch in enumerate(batches(samples, sampling.batch_size)):
            outputs = run(trajectory, sampling, batch)
            advance(len(batch))
    if sampling != fitting:
        outputs = run(controlled, fitting, samples[:1])
    for name, gathered in statistics.items():
        save_file(gathered.tensors(), folder / f"{name}.statistics.safetensors")
    stock, beside = None, {}
    if whole:
        inputs = {name: sha256(path) for name, path in fitting.files().items()}
        stock = StockSample(sample=samples[0], num_inference_steps=fitting.num_inference_steps, inputs=inputs)
        beside = {next(iter(surveyed)): {STOCK: {"frames": torch.from_numpy(key_frames(whole[0].frames))}}}
    calls = controls.save(beside)
    recorded = {
        name: part.with_(overflows=statistics[name].overflows(), control_calls=calls[name])
        for name, part in surveyed.items()
    }
    *frames, height, width, _ = outputs[0].frames.shape
    sizes = {"batch_size": job.sampling.batch_size, "height": height, "width": width}
    sizes |= {"num_frames": frames[0]} if frames else {}
    asked = {name: getattr(job.sampling, name) or size for name, size in sizes.items()}
    served = {name: job.layout.ranges.get(name, (size, size)) for name, size in asked.items()}
    return CalibrationResult(
        recorded=recorded,
        served=served,
        prompted=samples[0].prompt is not None,
        stock_sample=stock,
        public_calls=not (job.calibration.samples or fitting.files() or has_own_sampler(pipeline)),
    )


def _for_its_shape(known: dict[str, Any], call: Call, proceed: Callable[[], Any]) -> Any:
    """Nobody looks at calibration's other images, and decoding one costs about as much as a step.

    Each shape is worked out once, since an offloaded VAE would send the denoiser to the host and back.
    """
    if (key := str(call.shapes())) not in known:
        with shapes_only():
            outputs, nesting = split_result(proceed())
        known[key] = {n: partial(t.new_zeros(()).new_zeros, t.shape) for n, t in outputs.items()}, nesting
    makers, nesting = known[key]
    return join_result({name: zeros() for name, zeros in makers.items()}, nesting)


@contextmanager
def _numbered_calls(
    pipeline: Pipeline, parts: Collection[str], handle: Callable[..., Any], decode: Callable[..., Any]
) -> Iterator[None]:
    counts: Counter[str] = Counter()
    firsts: dict[str, dict[str, Any]] = {}

    def numbered(name: str, call: Call, proceed: Callable[[], Any]) -> Any:
        now = dict.fromkeys(call.tensors, "a tensor") | call.frozen()
        if odd := first_difference(first := firsts.setdefault(name, now), now):
            raise InputError(
                f"{type(pipeline).__name__} calls its {name} in two ways, which one engine cannot serve: "
                f"{odd} is {first.get(odd)} in one call and {now.get(odd)} in another."
            )
        counts[name] += 1
        return handle(name, counts[name] - 1, call, proceed)

    with ExitStack() as stack:
        for name in parts:
            stack.enter_context(intercepted(pipeline, PipelineComponent(name), partial(numbered, name)))
        if hasattr(getattr(pipeline, "vae", None), "decode") and _DECODER.name not in parts:
            stack.enter_context(intercepted(pipeline, _DECODER, decode))
        yield
